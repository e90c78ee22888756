"""What goes with what: the tasks and the method that each setting and each extra file needs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from bertie.datasets.reading import FEATURED
from bertie.errors import InputError
from bertie.settings import FinetuneSettings, Method, flag
from bertie.tasks import TASKS

_LABELLED = tuple(TASKS)
_ANY = (*_LABELLED, "embed")
_FLAGGING = ("classify", "multitarget", "tag")
PROBED = ("classify", "multilabel", "multitarget", "regress", "tag")


class Use(NamedTuple):
    tasks: tuple[str, ...]
    method: Method | None = None  # the only one that can use it


USES = {
    **dict.fromkeys(("label_descriptions", "classes"), Use(("classify", "multilabel"), "probe")),
    "names": Use(("tag",), "probe"),
    "feature": Use(FEATURED),
    "out_of_scope": Use(("classify",)),
    "unlabelled": Use(_LABELLED),  # which all but a classifier's probe leave out, with a warning
    "corpus": Use(("embed",)),
    **dict.fromkeys(("class_weights", "in_scope_share"), Use(("classify",))),
    **dict.fromkeys(("min_precision", "calibrate"), Use(_FLAGGING)),
    **dict.fromkeys(("folds", "patience", "forget_labels", "stride"), Use(_LABELLED)),
    **dict.fromkeys(("epochs", "lr", "max_steps"), Use(_ANY, "full")),
    **dict.fromkeys(("freeze", "head", "layers", "combine", "recipe"), Use(_LABELLED, "full")),
    "document_context": Use(("tag",), "full"),
    "max_answer_length": Use(("qa",)),
    **dict.fromkeys(("hard_negatives", "matryoshka", "most_pairs"), Use(("embed",))),
    **dict.fromkeys(("query_prompt", "document_prompt"), Use(("embed",))),
}


def given_in(options: FinetuneSettings, files: Mapping[str, Any]) -> dict[str, Use]:
    """The lines of the table that these settings and extra files use, by their flags."""
    values = {name: getattr(options, name, files.get(name)) for name in USES}
    values["recipe"] = options.recipe == "paper"
    return {
        "--recipe=paper" if name == "recipe" else flag(name): USES[name]
        for name, value in values.items()
        if value is not None and value is not False
    }


def method_asked(task: str, options: FinetuneSettings, files: Mapping[str, Any]) -> Method:
    """The method that the user's choices leave. Those that do not go together are refused."""
    given = given_in(options, files)
    for name, use in given.items():
        if task not in use.tasks:
            others = f"is for {use.tasks[0]}, not" if len(use.tasks) == 1 else "does not apply to"
            raise InputError(f"{name} {others} {task}. Leave it out.")
    if options.method == "probe" and task not in PROBED:
        raise InputError(
            f"A probe is for classes, sets of labels, numbers and tags, not for {task}. Leave out "
            "--method."
        )
    tuning, probing = ([n for n in given if given[n].method == m] for m in ("full", "probe"))
    if options.method == "probe" and tuning:
        raise InputError(f"{tuning[0]} is for fine-tuning. Leave it out, or use --method=full.")
    tuning += ["--method=full"] if options.method == "full" else []
    if probing and tuning:
        raise InputError(
            f"Only a probe uses {probing[0]}, and {tuning[0]} asks for fine-tuning. Leave out one "
            "or the other."
        )
    return "full" if tuning or task not in PROBED else options.method or "auto"
