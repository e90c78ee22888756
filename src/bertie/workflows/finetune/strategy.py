"""What a run will do: its candidates, their methods and budgets, its sample and its split.

`strategy_for` is a pure function. A run stores its result, and then the winner, so that a resumed
run decides nothing again.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from bertie.datasets.splitting import FEWEST_HELD_OUT
from bertie.errors import InputError
from bertie.model.config import EncoderConfig
from bertie.settings import FinetuneSettings, Method
from bertie.training.clock import reading_cost, training_cost
from bertie.workflows.finetune.budget import Workload
from bertie.workflows.finetune.recipes import (
    USUAL_BATCH,
    TrainingBudget,
    default_steps,
    held_out_share,
    training_budgets,
)

_SMALL_FILE_ROWS, _FOLDS = 2000, 5
# Where each fold is fine-tuned too, three judge every row at half the cost of five.
_TUNED_FOLDS, FEW_A_LABEL = 3, 15
_MOST_UNLABELLED = 20_000
# Of the sample that a time limit leaves.
_FEWEST_ROWS_A_LABEL, _FEWEST_ROWS = 5, 100
# Of the sample on which the start is chosen. Long texts stop sooner, but not under the usual rows.
_MOST_TO_CHOOSE, _USUAL_TO_CHOOSE, _ROWS_A_LABEL_TO_CHOOSE = 1000, 100, 10
_TEXT_TOKENS_TO_CHOOSE, _WORD_TOKENS_TO_CHOOSE, _SHARE_TO_CHOOSE = 50_000, 10_000, 0.3
_MOST_SCORES_TO_CHOOSE = 2**22  # each layer keeps one for each row and label
# With fewer rows, fine-tuning gains less over a probe than they could show.
_FEWEST_ROWS_TO_TAG, _CHEAP_OPERATIONS = 500, 5e12
_FEWEST_STEPS = 10
_SAFE_SHARE = 0.8  # of the time, since costs are only estimates
_MEGABYTES_A_SECOND = 10  # that a download is assumed to reach


@dataclass(frozen=True, kw_only=True)
class Contender:
    """What the strategy needs to know of a starting model."""

    name: str
    configs: Sequence[EncoderConfig]  # at each depth where it may be cut, the deepest last
    row_tokens: float
    max_length: int
    is_listed: bool = False  # in the table of starts, and not named by the user
    can_probe: bool = True
    suits_probe: bool = False  # it was trained on such texts, so a probe is a good start for more
    keeps_head: bool = False
    is_large: bool = False
    megabytes: int = 0  # that are still to be downloaded


@dataclass(frozen=True)
class Course:
    """One way to a model: a start, the layers that are kept of it, and the method."""

    model: str | None
    layers: int | None
    method: Method  # auto is a probe, and then a try at fine-tuning
    training_budget: TrainingBudget | None = None  # where fine-tuning goes on from the probe
    lacks_time: bool = False  # to try fine-tuning


@dataclass(frozen=True, kw_only=True)
class Strategy:
    courses: tuple[Course, ...]  # the favourite's first
    workload: Workload  # the rows that it reads, which may be a sample, and how they are split
    choosing_rows: int
    is_sample: bool = False  # since the time limit leaves no more
    winner: Course | None = None
    optimism: float = 0.0  # the selection bias in the winner's held-out score
    task_fields: Mapping[str, Any] = field(default_factory=dict)  # in place of today's defaults

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        for course in (*stored["courses"], *filter(None, [stored["winner"]])):
            course["training_budget"] = (
                course["training_budget"] and course["training_budget"]._asdict()
            )
        return stored

    def as_stored(self, stored: Mapping[str, Any]) -> Self:
        """This strategy, with all that a stopped run has recorded of its own."""

        def course(fields: Mapping[str, Any]) -> Course:
            return Course(
                **{
                    **fields,
                    "training_budget": fields["training_budget"]
                    and TrainingBudget(**fields["training_budget"]),
                }
            )

        values = self.to_json() | dict(stored)
        values["courses"] = tuple(map(course, values["courses"]))
        values["winner"] = course(values["winner"])
        values["workload"] = Workload(**values["workload"])
        return type(self)(**values)


def strategy_for(
    contenders: Sequence[Contender],
    given: Workload,
    asked: Method,
    options: FinetuneSettings,
    seconds: float = math.inf,
    speed: float = 1.0,
) -> Strategy:
    """From the starts with the favourite first, the rows, and the method that the user `asked` for.

    The `seconds` that are left, and the machine's `speed` in operations a second, only shape it.
    """
    favourite, budget = contenders[0], _SAFE_SHARE * seconds * speed
    asked = asked if favourite.can_probe else "full"
    whole = replace(given, unlabelled_rows=min(given.unlabelled_rows, _MOST_UNLABELLED))
    work = whole = _with_split(whole, asked, options)
    if asked != "full" or _goes_on_from_probe(favourite, asked):
        work = _with_split(_sample_that_fits(whole, favourite, budget), asked, options)
    is_sample = work.read_rows < whole.read_rows

    choosing_rows = _choosing_rows(work, favourite, budget)
    courses: list[Course] = []
    for contender in contenders[:1] if is_sample else contenders:
        left = budget - contender.megabytes / _MEGABYTES_A_SECOND * speed * bool(courses)
        if courses and _least_cost(contender, work, asked, options) > left:
            continue
        for config in contender.configs:
            method = "probe" if is_sample or not work.rows else asked
            courses.append(_course(contender, config, work, method, options, left))
        budget = left - reading_cost(contender.configs[-1], choosing_rows * contender.row_tokens)
    return Strategy(
        courses=tuple(courses), workload=work, choosing_rows=choosing_rows, is_sample=is_sample
    )


def _with_split(work: Workload, asked: Method, options: FinetuneSettings) -> Workload:
    """How models are judged: on a validation file, by cross-validation, or on a held-out part."""
    if options.folds and (work.valid_rows or options.valid_share is not None):
        raise InputError("--folds holds out every row in turn. Leave out --valid and valid_share.")
    share = held_out_share(options, work.rows) if work.rows else 0.0
    is_small = work.rows < _SMALL_FILE_ROWS and asked != "full" and options.valid_share is None
    if work.valid_rows:
        return replace(work, folds=1, held_share=0.0)
    if options.folds or (share and is_small):
        may_gain = work.reads_whole_texts and work.rows >= max(
            FEW_A_LABEL * work.outputs, _FEWEST_ROWS
        )
        folds = options.folds or (_TUNED_FOLDS if asked == "auto" and may_gain else _FOLDS)
        return replace(work, folds=folds if work.rows >= FEWEST_HELD_OUT else 0, held_share=0.0)
    return replace(work, folds=int(share > 0), held_share=share)


def _sample_that_fits(work: Workload, contender: Contender, budget: float) -> Workload:
    share = budget / max(work.probing_cost(contender.configs[-1], contender.row_tokens), 1)
    if share >= 1:
        return work
    fewest = max(_FEWEST_ROWS, _FEWEST_ROWS_A_LABEL * work.labels)
    return replace(
        work,
        rows=min(max(int(share * work.rows), fewest), work.rows),
        valid_rows=min(max(int(share * work.valid_rows), _FEWEST_ROWS), work.valid_rows),
        unlabelled_rows=int(share * work.unlabelled_rows),
    )


def _choosing_rows(work: Workload, favourite: Contender, budget: float) -> int:
    tokens = _TEXT_TOKENS_TO_CHOOSE if work.reads_whole_texts else _WORD_TOKENS_TO_CHOOSE
    usual = min(max(tokens / favourite.row_tokens, _USUAL_TO_CHOOSE), _MOST_TO_CHOOSE)
    affordable = (
        _SHARE_TO_CHOOSE * budget / reading_cost(favourite.configs[-1], favourite.row_tokens)
    )
    wanted = max(usual, _ROWS_A_LABEL_TO_CHOOSE * work.labels)
    return int(min(wanted, affordable, _MOST_SCORES_TO_CHOOSE / work.outputs))


def _least_cost(
    contender: Contender, work: Workload, asked: Method, options: FinetuneSettings
) -> float:
    """A large model has to leave time for fine-tuning, which gains more than size does."""
    config = contender.configs[-1]
    cost = work.probing_cost(config, contender.row_tokens)
    if contender.is_large and _goes_on_from_probe(contender, asked) and work.rows:
        cheapest = _training_budgets(contender, config, work, asked, options)[0]
        cost += work.tuning_cost(config, contender.row_tokens, cheapest)
    return cost


def _course(
    contender: Contender,
    config: EncoderConfig,
    work: Workload,
    method: Method,
    options: FinetuneSettings,
    budget: float,
) -> Course:
    """The method and the training budget for one model at one depth."""
    start = (contender.name, config.num_hidden_layers)
    if method == "probe" or (method == "auto" and not _is_worth_tuning(contender, config, work)):
        return Course(*start, "probe")
    from_probe, row_tokens = _goes_on_from_probe(contender, method), contender.row_tokens
    left = budget - work.probing_cost(config, row_tokens)
    training_budget, *greater = _training_budgets(contender, config, work, method, options)
    shortest = training_budget._replace(
        steps=_FEWEST_STEPS, frozen=training_budget.frozen * from_probe
    )
    if method == "auto" and work.tuning_cost(config, row_tokens, shortest) > left:
        return Course(*start, "probe", lacks_time=True)
    if math.isfinite(budget):
        fitting = (e for e in greater if work.tuning_cost(config, row_tokens, e) <= left)
        training_budget = [training_budget, *fitting][-1]
    return Course(*start, method, training_budget if from_probe else None)


def _goes_on_from_probe(contender: Contender, method: Method) -> bool:
    """A model that the user names, and asks to have fine-tuned, gets the plain recipe."""
    is_wanted = method == "auto" or (method == "full" and contender.is_listed)
    return contender.suits_probe and is_wanted


def _is_worth_tuning(contender: Contender, config: EncoderConfig, work: Workload) -> bool:
    """Whether fine-tuning could beat the probe, and validation could show it."""
    if work.reads_whole_texts:
        # Without validation there is no telling which is better, and the likelier winner is taken.
        return bool(work.folds) or not contender.suits_probe
    if contender.keeps_head or (work.folds and work.rows >= _FEWEST_ROWS_TO_TAG):
        return True
    batch_size = min(USUAL_BATCH, work.rows)
    steps = default_steps(config, work.outputs, work.rows, batch_size)
    cost = training_cost(config, steps * batch_size * contender.row_tokens)
    return bool(work.folds) and cost < _CHEAP_OPERATIONS


def _training_budgets(
    contender: Contender,
    config: EncoderConfig,
    work: Workload,
    method: Method,
    options: FinetuneSettings,
) -> list[TrainingBudget]:
    rows = round(work.rows * (1 - work.held_share))
    examples = round(rows * max(contender.row_tokens / contender.max_length, 1))
    tokens = round(rows * contender.row_tokens)
    return training_budgets(config, examples, tokens, options, is_whole=method == "full")
