"""The table of tasks. A new task is one file and one line here."""

from bertie.tasks.base import TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.regress import Regress

TASKS: dict[str, type[TrainableTask]] = {
    "classify": Classify,
    "regress": Regress,
}
