"""Fitting a model's temperature and thresholds to rows that it did not learn from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from bertie.inference.predictor import Scored
from bertie.settings import FinetuneSettings
from bertie.tasks.base import Encoded, Results, TrainableTask


class Calibrated(NamedTuple):
    task: TrainableTask  # with its thresholds
    temperature: float
    scored: Scored
    changed: bool  # whether the rows have changed the model

    def summary(self, steered: bool) -> dict[str, Any]:
        """A run's validation scores. `steered` says that the rows also picked the weights."""
        self.scored.metrics["optimistic"] = steered or self.changed
        fitted = {"temperature": self.temperature} if self.temperature != 1 else {}
        return {"valid": self.scored.metrics, **fitted}


def calibrate(
    task: TrainableTask, items: Sequence[Encoded], results: Results, options: FinetuneSettings
) -> Calibrated:
    wanted = options.recipe == "default" if options.calibrate is None else options.calibrate
    temperature = task.temperature(items, results) if wanted else 1.0
    results = [[{name: x / temperature for name, x in r.items()} for r in own] for own in results]
    tuned = task.with_thresholds(items, results)
    changed = tuned != task or temperature != 1
    return Calibrated(tuned, temperature, Scored.of(tuned, items, results), changed)
