"""What each stage of fine-tuning costs, in the operations that take as long to read."""

from dataclasses import dataclass

from bertie.model.config import EncoderConfig
from bertie.training.clock import reading_cost, training_cost
from bertie.workflows.finetune.recipes import TrainingBudget

# All the fits of a probe take as long as so many operations for each row, fold and weight.
_FITTING_OPERATIONS, _FEWEST_OUTPUTS = 5000, 8


@dataclass(frozen=True, kw_only=True)
class Workload:
    """How much a run has to read, and of what kind."""

    rows: int  # to learn from
    valid_rows: int = 0
    unlabelled_rows: int = 0
    scored_rows: int = 0  # which only the finished model reads
    outputs: int
    labels: int
    reads_whole_texts: bool = True  # or else each word, or each place
    folds: int = 0  # 1 for a single held-out part
    held_share: float = 0.0  # of the rows, where that part is taken from them

    @property
    def read_rows(self) -> int:
        return self.rows + self.valid_rows + self.unlabelled_rows

    def probing_cost(self, config: EncoderConfig, row_tokens: float) -> float:
        """Of reading every row, and of all the linear heads."""
        rows, outputs = float(self.rows + self.unlabelled_rows), max(self.outputs, _FEWEST_OUTPUTS)
        if not self.reads_whole_texts:  # each word is a row, and has few outputs
            rows, outputs = rows * row_tokens, _FEWEST_OUTPUTS
        fitting = _FITTING_OPERATIONS * config.hidden_size * outputs * rows * max(self.folds, 1)
        return fitting + reading_cost(config, (self.read_rows + self.scored_rows) * row_tokens)

    def tuning_cost(
        self, config: EncoderConfig, row_tokens: float, training_budget: TrainingBudget
    ) -> float:
        """Of every fold and the final model, and of reading all the rows before and after."""
        tokens = (
            max(self.folds, 1) * training_budget.steps * training_budget.batch_size * row_tokens
        )
        reading = reading_cost(config, 2 * (self.rows + self.valid_rows) * row_tokens)
        return reading + training_cost(config, tokens, training_budget.frozen)
