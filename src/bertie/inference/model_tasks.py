"""Working out what a folder's model was trained to do."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TypeVar

from bertie.errors import InputError, ModelError
from bertie.formats.tables.labels import MISSING_MARKS, label_key
from bertie.formats.tables.records import Reading, Record
from bertie.model.folder import ModelFolder
from bertie.model.hub import SCOPE_FILE
from bertie.model.prompts import known_prompts, usual_prompt
from bertie.notes import warn
from bertie.settings import EmbedSettings, Settings, flag
from bertie.tasks import TASKS
from bertie.tasks.base import Task, TrainableTask
from bertie.tasks.embed import Embed
from bertie.tasks.features import Features
from bertie.tasks.pretrained import PRETRAINED_TASKS, has_mask

AnyTask = TypeVar("AnyTask", bound=Task)

# Settings that change how a task runs, wherever they are given.
_OVERRIDES = (
    "max_length",
    "long_text",
    "stride",
    "top_k",
    "pooling",
    "normalize",
    "dimensions",
    "always_answer",
    "no_answer_threshold",
    "max_answer_length",
    "document_context",
    "review_below",
    "out_of_scope_below",
    "explain",
)


def trained_task(folder: ModelFolder) -> TrainableTask | None:
    """None for a model that has not been fine-tuned."""
    name = folder.own.get("task")
    if name == Embed.name:
        name = None
    if name and name not in TASKS:
        raise ModelError(f"{folder.name} is for the task {name!r}. Upgrade bertie to run it.")
    if name and _is_still(TASKS[name], folder):
        stored = folder.own
        if stored.get("centroids") and not (folder.path / SCOPE_FILE).exists():
            if "transformers_version" not in folder.stored:  # which saves only what it knows
                raise ModelError(
                    f"{folder.name} has lost its {SCOPE_FILE}. Copy the whole folder again."
                )
            warn(f"transformers has saved {folder.name}, so no text is flagged out of scope.")
            stored = stored | {"centroids": False, "out_of_scope_below": None}
        return TASKS[name].from_config(folder.labels, stored)
    kinds = [kind for kind in TASKS.values() if kind.architecture == folder.architecture]
    if len(kinds) > 1:
        unstated = "regression" if len(folder.labels) == 1 else "single_label_classification"
        problem = folder.stored.get("problem_type") or unstated
        kinds = [kind for kind in kinds if kind.problem_type == problem]
    if not kinds:
        return None
    if kinds[0].problem_type == "regression" and len(folder.labels) > 1:
        raise ModelError(f"{folder.name} predicts several numbers at once, and bertie only one.")
    return kinds[0].from_config(folder.labels, {}).at_usual_length(folder.config)


def _is_still(kind: type[TrainableTask], folder: ModelFolder) -> bool:
    """transformers keeps our settings even when it saves the model with another head."""
    for_each_label = folder.own.get("thresholds") or folder.own.get("class_weights")
    if kind.problem_type and folder.stored.get("problem_type") not in (None, kind.problem_type):
        return False
    has_one_output = len(folder.labels) == 1
    if kind.problem_type == ("single_label_classification" if has_one_output else "regression"):
        return False
    fits_labels = not for_each_label or len(for_each_label) == len(folder.labels)
    fits_labels &= set(folder.own.get("rare_labels", ())) <= set(folder.labels)
    return folder.architecture == kind.architecture and fits_labels


def pretrained_task(folder: ModelFolder, name: str | None, records: Sequence[Record]) -> Task:
    """By default, next sentence where there are pairs and no `[MASK]`."""
    if name is None and any(map(has_mask, records)):
        name = "fill-mask"
    elif name is None and all(record.pair is not None for record in records):
        name = "next-sentence"
    if name not in PRETRAINED_TASKS:
        hint = "\nA pre-trained model can also fill a [MASK], or judge a --pair."
        hint += " An embedding model takes --classes." if folder.is_embedder else ""
        raise no_head(folder, hint)
    if name == "next-sentence" and folder.sentence_head == "sop":
        warn(f"{folder.name} learnt sentence order: is_next says only that a pair is not swapped.")
    return PRETRAINED_TASKS[name](max_length=folder.trained_length)


def embedding_task(folder: ModelFolder, options: EmbedSettings) -> Embed:
    original = options.format == "original"
    pooling = options.pooling or ("none" if original else "mean")
    if original and (pooling not in ("none", "words") or options.combine != "join"):
        raise InputError(
            "--format=original lists each layer of each token. Leave out --pooling and --combine."
        )
    kind = Features if pooling in ("none", "words") else Embed
    task = kind(
        max_length=folder.longest_text,
        pooling=pooling,
        layers=tuple(options.layers or [-1]),
        combine=options.combine,
    )
    if (folder.path / "modules.json").exists():
        task = task.as_sentence_model(folder.path, folder.name, original or bool(options.pooling))
    if options.dimensions and options.dimensions > (width := task.width(folder.config)):
        raise InputError(f"The model's vectors have {width} dimensions. Lower --dimensions.")
    if not any((task.prompts or {}).values()):
        task = replace(task, prompts={**(task.prompts or {}), **known_prompts(folder)})
    # The user's own limit holds for both sides of a search.
    lengths = {} if options.max_length else task.side_lengths or {}
    most = folder.config.max_position_embeddings
    task = replace(task, side_lengths={side: min(length, most) for side, length in lengths.items()})
    task = task.with_side_prompts(options.query_prompt, options.document_prompt)
    if options.prompt_name is not None:
        task = task.with_prompt(options.prompt_name)
        if options.prompt_name in ("query", "document"):
            task = task.for_side(options.prompt_name)
    return apply_settings(task, options, folder)


def with_given_prompt(task: Embed, options: EmbedSettings, folder: ModelFolder) -> Embed:
    """For `embed`, a prompt that is given for one side says which side the texts are.

    Without one, a model whose card asks for a prompt on every text gets that.
    """
    prompts = {"query": options.query_prompt, "document": options.document_prompt}
    sides = [side for side, prompt in prompts.items() if prompt is not None]
    if options.prompt_name is not None or options.format == "original":
        return task
    if not sides:
        is_whole = task.reads_whole_texts and not task.prompt
        return replace(task, prompt=usual_prompt(folder)) if is_whole else task
    if len(set(prompts.values()) - {None}) > 1:
        raise InputError(
            "Both prompts are given, and a text takes one. Say which with --prompt-name=query or "
            "--prompt-name=document."
        )
    return task.for_side(sides[-1])


def no_head(folder: ModelFolder, hint: str = "") -> ModelError:
    return ModelError(
        f"{folder.name} has no trained head for this, so its answers would be random. Train one: "
        f"bertie finetune YOUR_FILE --model {folder.name} --out DIR{hint}"
    )


def apply_settings(task: AnyTask, settings: Settings, folder: ModelFolder) -> AnyTask:
    """The task under the user's settings, checked against the model."""
    given = {n: value for n in _OVERRIDES if (value := getattr(settings, n, None)) is not None}
    if foreign := given.keys() - {field.name for field in fields(task)}:
        raise InputError(f"{flag(min(foreign))} does not apply to {task.name}. Leave it out.")
    if given.keys() & {"max_length", "long_text"}:
        given.setdefault("stride", None)  # a remembered stride may not fit the new windows
    if "review_below" in given and hasattr(task, "review_labels_below"):
        given["review_labels_below"] = None  # the user's threshold is for every label
    if "no_answer_threshold" in given:
        given.setdefault("always_answer", False)
    task = replace(task, **given)
    task.check(folder.config, folder.tokenizer)
    return task


def remembered_reading(folder: ModelFolder, task: Task | None = None) -> Reading:
    """How the model's training file was read. One of its own classes never means "no label"."""
    like = Reading(None, folder.own.get("columns", {}), folder.own.get("conventions", {}))
    if not isinstance(task, TrainableTask):
        return like
    if any(label_key(name.rpartition("=")[2]) in MISSING_MARKS for name in task.label_names):
        like = replace(like, conventions={"missing_label": "", **like.conventions})
    return replace(like, task=task.name, labels=task.label_names)
