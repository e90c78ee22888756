"""What is known of a finished run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bertie.tasks.base import Mistake
from bertie.tasks.columns import Prediction
from bertie.tasks.scoring.metrics import Metrics


class MistakeStyle(NamedTuple):
    """How a task's mistakes are shown."""

    heading: str = "most confident mistakes"
    measure: str = "score"
    has_labels: bool = False  # and not answers, choices or entities, which are the user's texts


_MISTAKE_STYLES = {
    "classify": MistakeStyle(has_labels=True),
    "multilabel": MistakeStyle(has_labels=True),
    "multitarget": MistakeStyle(has_labels=True),
    "regress": MistakeStyle("largest errors", "off by", has_labels=True),
}


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    name: str
    base_model: str | None
    base_is_on_hub: bool
    base_commit: str | None = None
    base_licence: str | None = None
    summary: Mapping[str, Any]
    settings: Mapping[str, Any]
    log: Sequence[Mapping[str, Any]]
    task: str = "pre-training"
    metric: str = "mlm_loss"
    data: str = ""  # how much was trained on
    part: str = ""  # the rows that all below is about: test, valid, held-out or training
    metrics: Metrics = field(default_factory=dict)
    rare_labels: Sequence[str] = ()
    gold: Sequence[Any] = ()
    predictions: Sequence[Prediction] = ()
    mistakes: Sequence[tuple[int | str, Mistake]] = ()  # with their lines

    @property
    def mistake_style(self) -> MistakeStyle:
        return _MISTAKE_STYLES.get(self.task, MistakeStyle())
