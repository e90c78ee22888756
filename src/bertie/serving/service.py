"""What a served model can do, and how a request's inputs become its records."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, cast

from bertie.cpu import release_freed_memory
from bertie.errors import InputError, PairingError, listed
from bertie.formats.tables.records import Record
from bertie.inference.inputs import Inputs
from bertie.inference.model_tasks import (
    apply_settings,
    embedding_task,
    pretrained_task,
    remembered_reading,
    trained_task,
    with_given_prompt,
)
from bertie.inference.predictor import Predictor
from bertie.inference.runners import Runners
from bertie.model.folder import ModelFolder
from bertie.serving.hub_client import interface_of
from bertie.serving.refusals import RefusalError, refusing_faults
from bertie.settings import EmbedSettings, InferenceSettings, ReadSettings, ServeSettings
from bertie.tasks.base import Task, tokens_in
from bertie.tasks.classify import Classify
from bertie.tasks.columns import Chunk
from bertie.tasks.embed import Embed
from bertie.tasks.objective import IS_NEXT, WORDS
from bertie.tasks.pooled import PooledTask
from bertie.tasks.pretrained import MASK, PRETRAINED_TASKS, has_mask
from bertie.tasks.sequences.occlusion import MOST_SPANS, MOST_WINDOWS

EMBED = "embed"
_INFER_ALL = ReadSettings()


class Service:
    """A model that is served. It loads at once, so that a fault stops the start and no request."""

    def __init__(self, folder: ModelFolder, options: ServeSettings) -> None:
        self.folder, self.options = folder, options
        # Copied, so that no writing to the folder can change a model that is being served.
        runners = Runners(folder, None if folder.exported else folder.tensors())
        trained = trained_task(folder)
        self.digest = folder.digest
        exported_for = (folder.exported or {}).get("task")
        tasks: list[Task] = []
        if trained is not None and exported_for != EMBED:
            tasks.append(apply_settings(trained, options, folder))
        elif exported_for in (None, EMBED):
            shared = {f.name: getattr(options, f.name) for f in fields(InferenceSettings)}
            settings = EmbedSettings(**shared)
            embed = with_given_prompt(embedding_task(folder, settings), settings, folder)
            tasks.append(replace(embed, normalize=False))
        for name, head in (("fill-mask", WORDS), ("next-sentence", IS_NEXT)):
            is_of_use = not (folder.config.causal and head == WORDS)
            if trained is None and is_of_use and runners.has_head(head):
                task = pretrained_task(folder, name, [])
                tasks.append(apply_settings(task, replace(options, long_text=None), folder))
        self.predictors = {task.name: runners.predictor(task, options) for task in tasks}
        self.task = tasks[0]
        for predictor in self.predictors.values():
            predictor.runner.settle()

    def warm_up(self) -> None:
        """Runs one input, and so fails on weights that give no answer."""
        for predictor in self.predictors.values():
            passage = "a" if interface_of(predictor.task).needs_passage else None
            record = Record(f"a {MASK}", passage, choices=("a", "b"))
            predictor.run(predictor.task.encode([record], predictor.tokenizer))

    def release_memory(self) -> None:
        """Goes back to its size after a burst."""
        for predictor in self.predictors.values():
            predictor.runner.shrink()
        self.warm_up()
        release_freed_memory()

    @property
    def purpose(self) -> str:
        """What its clients rely on: the task, and the shape of an input or a vector."""
        if EMBED in self.predictors:
            return f"vectors of {cast(Embed, self.task).width(self.folder.config)} dimensions"
        columns = getattr(self.task, "targets", ()) if self.task.name == "multitarget" else ()
        name = f"{self.task.name} for {listed(sorted(columns))}" if columns else self.task.name
        if features := remembered_reading(self.folder).conventions.get("features"):
            name += f" with {listed(sorted(features))}"
        return name + (" on pairs" if getattr(self.task, "paired", None) else "")

    @property
    def is_reranker(self) -> bool:
        return self.task.name == "regress" and getattr(self.task, "paired", None) is not False

    @property
    def gives_label_list(self) -> bool:
        """Whether it answers with scored labels. Our one-output models give a number instead."""
        return isinstance(self.task, Classify) or (
            self.is_reranker and "task" not in self.folder.own
        )

    def embedding(
        self, texts: Sequence[str], prompt_name: str | None
    ) -> tuple[Predictor, list[Record]]:
        if EMBED not in self.predictors:
            raise RefusalError(
                424, f"This model is for {self.task.name}, not embeddings. Use /predict."
            )
        self.check_count(len(texts))
        predictor = self.predictors[EMBED]
        if prompt_name is not None:
            with refusing_faults():
                task = cast(Embed, predictor.task).with_prompt(prompt_name)
            predictor = replace(predictor, task=task)
        return predictor, [Record(text) for text in texts]

    def encode(self, predictor: Predictor, records: Sequence[Record], may_truncate: bool) -> Chunk:
        task = predictor.task
        self._check_size(predictor, records)
        items = Chunk.of(task.encode(records, predictor.tokenizer))
        if not may_truncate and any(items.truncated):
            raise RefusalError(
                413, f"An input has more than the model's {task.max_length} tokens. Split it."
            )
        self.check_tokens(tokens_in(items))
        return items

    def _check_size(self, predictor: Predictor, records: Sequence[Record]) -> None:
        """Refuses too many tokens while they are still cheap, before any window or copy is made."""
        task, most = predictor.task, self.options.max_request_tokens
        explains = getattr(task, "explain", False)
        is_cut = task.reads_whole_texts and task.long_text != "windows"
        if not explains and (is_cut or sum(record.characters for record in records) < most / 2):
            return
        texts = [" ".join([r.text, r.pair or "", *r.choices]) for r in records]
        lengths = self.counted(texts)
        if explains:  # each word costs a pass over its text, up to the length that is copied
            copied = task.max_length * (MOST_WINDOWS + 1) // 2
            self.check_tokens(sum(n * min(n, MOST_SPANS) if n <= copied else n for n in lengths))

    def counted(self, texts: Sequence[str]) -> list[int]:
        """Each text's number of tokens. It stops at the first that takes the request too far."""
        lengths: list[int] = []
        for text in texts:
            lengths.append(
                len(self.folder.tokenizer.ids([text], self.options.max_request_tokens + 1)[0])
            )
            self.check_tokens(sum(lengths))
        return lengths

    def check_tokens(self, count: int) -> None:
        if count > (most := self.options.max_request_tokens):
            raise RefusalError(413, f"A request may hold {most:,} tokens. Split it.")

    def prediction(self, inputs: Sequence[Any]) -> tuple[Predictor, list[Record]]:
        """The predictor and the records for some texts, tuples of two, or dicts of named fields."""
        self.check_count(len(inputs))
        pretrained = [name for name in PRETRAINED_TASKS if name in self.predictors]
        if EMBED in self.predictors and not pretrained:
            raise RefusalError(424, "This model gives embeddings. Use /embed.")
        kind = PRETRAINED_TASKS["fill-mask"] if pretrained else type(self.task)
        try:
            source = Inputs(list(inputs)).open(kind, _INFER_ALL, remembered_reading(self.folder))
            records = [record for record, _ in source.checked_rows()]
            name = pretrained[0] if pretrained else self.task.name
            if "next-sentence" in pretrained:
                judges = records[0].pair is not None and not any(map(has_mask, records))
                name = "next-sentence" if judges else name
            self.predictors[name].task.check_records(records, "the request")
        except InputError as error:
            cause = str(error)
            if isinstance(error, PairingError):  # whose remedy is for files and for Python
                cause = cause[: cause.index(". ") + 1]
                cause += " Over HTTP, a pair is [a, b], and a batch is [[a], [b]]."
            raise RefusalError(422, cause) from None
        return self.predictors[name], records

    def explaining(self, predictor: Predictor) -> Predictor:
        if not interface_of(predictor.task).is_pooled:
            raise RefusalError(422, f"explain does not apply to {predictor.task.name}.")
        return replace(predictor, task=replace(cast(PooledTask, predictor.task), explain=True))

    def check_count(self, count: int) -> None:
        if not count:
            raise RefusalError(400, "The request has no inputs.")
        if count > self.options.max_inputs:
            raise RefusalError(
                413, f"A request may hold {self.options.max_inputs} inputs, not {count}. Split it."
            )


def as_batch(inputs: Any) -> tuple[list[Any], bool]:
    """The inputs as Python takes them, and whether there was one rather than a batch."""

    def one(value: Any) -> Any:
        match value:
            case str() | dict():
                return value
            case [str(text)]:
                return text
            case [str(first), str(second)]:
                return first, second
        raise RefusalError(
            422,
            "inputs takes a text, one pair [a, b], an object of named fields, or a batch: a list "
            "of [a], of [a, b] or of objects.",
        )

    if isinstance(inputs, list) and not any(isinstance(value, str) for value in inputs):
        return [one(value) for value in inputs], False
    return [one(inputs)], True
