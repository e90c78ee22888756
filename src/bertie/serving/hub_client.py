"""What huggingface_hub's `InferenceClient` posts to the root, and the answers that it parses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field

from bertie.errors import listed
from bertie.formats.tables.tags import OUTSIDE
from bertie.inference.predictor import Predictor
from bertie.model.folder import ModelFolder
from bertie.serving import shapes
from bertie.serving.refusals import RefusalError, refusing_faults
from bertie.tasks.base import Arrays, Encoded, Prediction, Task
from bertie.tasks.pooled import PooledTask
from bertie.tasks.pretrained import ANY_MASK, FillMask
from bertie.tasks.qa import QuestionAnswering
from bertie.tasks.sequences.words import splits_a_word
from bertie.tasks.tag import Tag

# The parameters that each task takes.
_TAKEN = {
    "classify": {"top_k", "function_to_apply"},
    "multilabel": {"top_k", "function_to_apply"},
    "regress": {"top_k", "function_to_apply"},
    "tag": {"aggregation_strategy", "ignore_labels", "stride"},
    "qa": {
        "top_k",
        "handle_impossible_answer",
        "max_answer_len",
        "max_seq_len",
        "doc_stride",
        "max_question_len",
        "align_to_words",
    },
    "fill-mask": {"top_k", "targets"},
}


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


def with_parameters(predictor: Predictor, asked: Parameters, folder: ModelFolder) -> Predictor:
    """The predictor under the parameters that change how its task reads or decodes."""
    task = predictor.task
    given = asked.model_dump(exclude_none=True).keys()
    if foreign := sorted(given - _TAKEN.get(task.name, set())):
        raise RefusalError(422, f"{listed(foreign)} does not apply to {task.name}.")
    if not given or isinstance(task, PooledTask):
        return predictor
    if isinstance(task, QuestionAnswering):
        task = replace(
            task,
            top_k=asked.top_k,
            max_length=asked.max_seq_len or task.max_length,
            max_answer_length=asked.max_answer_len or task.max_answer_length,
            max_question_length=asked.max_question_len or task.max_question_length,
        )
        if asked.handle_impossible_answer is not None:
            task = replace(task, always_answer=not asked.handle_impossible_answer)
    if isinstance(task, FillMask):
        # As in transformers, a target of several pieces stands for its first.
        pieces = predictor.tokenizer.ids_after_space([word.strip() for word in asked.targets or []])
        targets = tuple(dict.fromkeys(ids[0] for ids in pieces if ids))
        task = replace(task, top_k=asked.top_k or task.top_k, targets=targets)
    if (overlap := asked.stride if asked.doc_stride is None else asked.doc_stride) is not None:
        room = task.window_room(predictor.tokenizer)
        task = replace(task, stride=max(room - overlap, room // 4, 1))
    with refusing_faults():
        task.check(folder.config, folder.tokenizer)
    return replace(predictor, task=task)


def answer(
    task: Task,
    item: Encoded,
    results: Sequence[Arrays],
    prediction: Prediction,
    asked: Parameters,
    is_scored: bool,
) -> Any:
    """A prediction as the Hub's inference interface gives it. Ours, where it has no such task."""
    if isinstance(task, PooledTask):
        usual = {
            "softmax": "softmax",
            "sigmoid": "sigmoid",
            "squared": "sigmoid" if is_scored else "none",
        }
        function = asked.function_to_apply or usual[task.loss]
        return shapes.label_list(task.labels, task.logits(results), function)[: asked.top_k]
    if isinstance(task, Tag):
        return _entities(task, item, results, prediction, asked)
    if isinstance(task, QuestionAnswering):
        if (asked.top_k or 1) == 1:
            return _span(item, prediction, asked)
        return [_span(item, candidate, asked) for candidate in prediction["answers"]]
    if isinstance(task, FillMask):
        return _fillings(item.record.text, prediction["masks"])
    return prediction


def _entities(
    task: Tag, item: Encoded, results: Sequence[Arrays], prediction: Prediction, asked: Parameters
) -> list[dict[str, Any]]:
    """Every strategy but `none` gives whole entities. That one gives a tag for each word."""
    ignored, text = (
        [OUTSIDE] if asked.ignore_labels is None else asked.ignore_labels,
        item.record.text,
    )
    if asked.aggregation_strategy == "none":
        words = zip(item.layout.offsets, *task.word_tags(results), strict=True)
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
        for e in prediction["entities"]
        if e["label"] not in ignored
    ]


def _span(item: Encoded, found: Prediction, asked: Parameters) -> dict[str, Any]:
    passage, start, end = item.record.pair or "", found["start"] or 0, found["end"] or 0
    if asked.align_to_words and end:
        while splits_a_word(passage, start):
            start -= 1
        while splits_a_word(passage, end):
            end += 1
    return {"answer": passage[start:end], "score": found["score"], "start": start, "end": end}


def _fillings(text: str, masks: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """The client parses one flat list, so the candidates of several masks follow one another."""
    places = [found.span() for found in ANY_MASK.finditer(text)]
    return [
        {
            "score": candidate["score"],
            "token": candidate["id"],
            "token_str": candidate["token"],
            "sequence": text[: places[number][0]] + candidate["token"] + text[places[number][1] :],
            "mask": number,
        }
        for number, candidates in enumerate(masks)
        for candidate in candidates
    ]
