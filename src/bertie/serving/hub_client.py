"""What huggingface_hub's `InferenceClient` posts to the root, and the answers that it parses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from bertie.errors import listed
from bertie.formats.tables.tags import OUTSIDE
from bertie.inference.predictor import Predictor
from bertie.model.folder import ModelFolder
from bertie.model.tokenizer import Tokenizer
from bertie.serving import shapes
from bertie.serving.refusals import RefusalError, refusing_faults
from bertie.tasks.base import Task
from bertie.tasks.columns import Arrays, Encoded, Prediction
from bertie.tasks.multitarget import Multitarget
from bertie.tasks.pooled import PooledTask
from bertie.tasks.pretrained import ANY_MASK, FillMask
from bertie.tasks.qa import QuestionAnswering
from bertie.tasks.sequences.words import splits_a_word
from bertie.tasks.tag import Tag


class Parameters(BaseModel):
    model_config = {"extra": "forbid"}
    top_k: int | None = Field(default=None, ge=1, le=1000)
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] | None = None
    ignore_labels: list[str] | None = None
    stride: int | None = Field(default=None, ge=0)  # the tokens that two windows share
    doc_stride: int | None = Field(default=None, ge=0)
    max_seq_len: int | None = Field(default=None, ge=8)
    max_question_len: int | None = Field(default=None, ge=1)
    max_answer_len: int | None = Field(default=None, ge=1)
    handle_impossible_answer: bool | None = None
    align_to_words: bool | None = None
    targets: list[str] | None = Field(default=None, min_length=1, max_length=1000)
    candidate_labels: list[str] | None = Field(default=None, min_length=2, max_length=1000)
    hypothesis_template: str | None = Field(default=None, pattern=r"\{\}", max_length=1000)
    multi_label: Literal[False] | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    truncate: bool | None = None
    dimensions: int | None = Field(default=None, ge=1)


class Request(shapes.EmbedRequest):
    inputs: Any
    encoding_format: Literal["float"] = "float"
    parameters: Parameters = Parameters()


def sentences(inputs: dict[str, Any]) -> list[str]:
    """The source sentence of a request for similarities, and then the others."""
    others = inputs.get("sentences")
    texts = [inputs["source_sentence"], *others] if isinstance(others, list) else [None]
    if not all(isinstance(text, str) for text in texts):
        raise RefusalError(422, "source_sentence takes a text, and sentences a list of texts.")
    return [str(text) for text in texts]


class Outcome(NamedTuple):
    """What the model made of one input."""

    item: Encoded
    results: Sequence[Arrays]
    prediction: Prediction
    is_scored: bool  # whether a single output is a logit, and not a number to give as it is


@dataclass(frozen=True)
class Interface:
    """One shape of the Hub's inference interface."""

    answer: Callable[[Any, Outcome, Parameters], Any]
    parameters: tuple[str, ...] = ()
    adjust: Callable[[Any, Parameters, Tokenizer], Task] | None = None  # the task, under those
    is_pooled: bool = False  # one list of labels for a whole text
    needs_passage: bool = False

    def applied(self, predictor: Predictor, asked: Parameters, folder: ModelFolder) -> Predictor:
        """The predictor under the parameters that change how its task reads or decodes."""
        given = asked.model_dump(exclude_none=True).keys()
        if foreign := sorted(given - set(self.parameters)):
            raise RefusalError(422, f"{listed(foreign)} does not apply to {predictor.task.name}.")
        if not given or self.adjust is None:
            return predictor
        task = self.adjust(predictor.task, asked, predictor.tokenizer)
        with refusing_faults():
            task.check(folder.config, folder.tokenizer)
        return replace(predictor, task=task)


def interface_of(task: Task) -> Interface:
    """The entry of the nearest class that the task derives from."""
    return next(_INTERFACES[kind] for kind in type(task).__mro__ if kind in _INTERFACES)


def _labels(task: PooledTask, outcome: Outcome, asked: Parameters) -> list[dict[str, Any]]:
    usual: str = task.loss
    if usual == "squared":
        usual = "sigmoid" if outcome.is_scored else "none"
    function = asked.function_to_apply or usual
    return shapes.label_list(task, task.logits(outcome.results), function)[: asked.top_k]


def _target_labels(task: Multitarget, outcome: Outcome, asked: Parameters) -> list[dict[str, Any]]:
    """The best labels of one column after another, each as `column=class`."""
    return [
        {"label": f"{column}={label}", "score": score}
        for column, answer in outcome.prediction["targets"].items()
        for label, score in list(answer["scores"].items())[: asked.top_k]
    ]


def _with_overlap(task: Task, asked: Parameters, tokenizer: Tokenizer) -> Task:
    overlap = asked.stride if asked.doc_stride is None else asked.doc_stride
    if overlap is None:
        return task
    room = task.window_room(tokenizer)
    return replace(task, stride=max(room - overlap, room // 4, 1))


def _entities(task: Tag, outcome: Outcome, asked: Parameters) -> list[dict[str, Any]]:
    """Whole entities, or under the strategy `none` a tag for each word."""
    ignored = [OUTSIDE] if asked.ignore_labels is None else asked.ignore_labels
    if asked.aggregation_strategy == "none":
        text = outcome.item.record.text
        words = zip(
            outcome.item.layout.offsets, *task.word_tags(outcome.item, outcome.results), strict=True
        )
        return [
            {
                "entity": tag,
                "word": text[start:end],
                "score": float(score),
                "start": start,
                "end": end,
            }
            for (start, end), tag, score in words
            if tag not in ignored
        ]
    return [
        {"entity_group": e["label"], "word": e["text"]}
        | {k: e[k] for k in ("score", "start", "end")}
        for e in outcome.prediction["entities"]
        if e["label"] not in ignored
    ]


def _with_limits(task: QuestionAnswering, asked: Parameters, tokenizer: Tokenizer) -> Task:
    task = replace(
        task,
        top_k=asked.top_k,
        max_length=asked.max_seq_len or task.max_length,
        max_answer_length=asked.max_answer_len or task.max_answer_length,
        max_question_length=asked.max_question_len or task.max_question_length,
    )
    if asked.handle_impossible_answer is not None:
        task = replace(task, always_answer=not asked.handle_impossible_answer)
    return _with_overlap(task, asked, tokenizer)


def _spans(task: QuestionAnswering, outcome: Outcome, asked: Parameters) -> Any:
    if (asked.top_k or 1) == 1:
        return _span(outcome.item, outcome.prediction, asked)
    return [_span(outcome.item, candidate, asked) for candidate in outcome.prediction["answers"]]


def _span(item: Encoded, found: Prediction, asked: Parameters) -> dict[str, Any]:
    passage, start, end = item.record.pair or "", found["start"] or 0, found["end"] or 0
    if asked.align_to_words and end:
        while splits_a_word(passage, start):
            start -= 1
        while splits_a_word(passage, end):
            end += 1
    return {"answer": passage[start:end], "score": found["score"], "start": start, "end": end}


def _with_targets(task: FillMask, asked: Parameters, tokenizer: Tokenizer) -> Task:
    # As in transformers, a target of several pieces stands for its first.
    pieces = tokenizer.ids_after_space([word.strip() for word in asked.targets or []])
    targets = tuple(dict.fromkeys(ids[0] for ids in pieces if ids))
    return replace(task, top_k=asked.top_k or task.top_k, targets=targets)


def _fillings(task: FillMask, outcome: Outcome, asked: Parameters) -> list[dict[str, Any]]:
    """The candidates of every mask, in the one flat list that the client parses."""
    text = outcome.item.record.text
    places = [found.span() for found in ANY_MASK.finditer(text)]
    return [
        {
            "score": candidate["score"],
            "token": candidate["id"],
            "token_str": candidate["token"],
            "sequence": text[: places[number][0]] + candidate["token"] + text[places[number][1] :],
            "mask": number,
        }
        for number, candidates in enumerate(outcome.prediction["masks"])
        for candidate in candidates
    ]


_QUESTION_PARAMETERS = ("top_k", "handle_impossible_answer", "align_to_words", "doc_stride")
_QUESTION_LIMITS = ("max_answer_len", "max_seq_len", "max_question_len")
_INTERFACES: dict[type, Interface] = {
    PooledTask: Interface(_labels, ("top_k", "function_to_apply"), is_pooled=True),
    Multitarget: Interface(_target_labels, ("top_k",), is_pooled=True),
    Tag: Interface(_entities, ("aggregation_strategy", "ignore_labels", "stride"), _with_overlap),
    QuestionAnswering: Interface(
        _spans, _QUESTION_PARAMETERS + _QUESTION_LIMITS, _with_limits, needs_passage=True
    ),
    FillMask: Interface(_fillings, ("top_k", "targets"), _with_targets),
    # Where the Hub has no such task, the answer is our own prediction.
    Task: Interface(lambda task, outcome, asked: outcome.prediction),
}
