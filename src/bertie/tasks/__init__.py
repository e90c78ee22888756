"""The table of tasks. A new task is one file and one line here."""

from bertie.tasks.base import TrainableTask
from bertie.tasks.choice import Choice
from bertie.tasks.classify import Classify
from bertie.tasks.multilabel import Multilabel
from bertie.tasks.multitarget import Multitarget
from bertie.tasks.qa import QuestionAnswering
from bertie.tasks.regress import Regress
from bertie.tasks.tag import Tag

TASKS: dict[str, type[TrainableTask]] = {
    "classify": Classify,
    "multilabel": Multilabel,
    "multitarget": Multitarget,
    "regress": Regress,
    "tag": Tag,
    "qa": QuestionAnswering,
    "choice": Choice,
}
