"""The bodies of requests, and the answers in each interface's own shape."""

import base64
import operator
from functools import lru_cache
from itertools import islice
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from bertie.batch import Array, objects
from bertie.model.tokenizer import Tokenizer
from bertie.serving.batcher import Computed
from bertie.serving.refusals import RefusalError, as_json
from bertie.tasks.classify import Classify
from bertie.tasks.columns import Answers
from bertie.tasks.embed import unit_length
from bertie.tasks.scoring.calibration import sigmoid, softmax


class Request(BaseModel):
    """A request's body. An unknown option is refused, since ignoring it would change the answer."""

    model_config = {"extra": "forbid"}
    truncate: bool | None = None
    truncation_direction: Literal["Right", "right"] = "Right"
    prompt_name: None = None


class PredictRequest(Request):
    inputs: Any
    raw_scores: bool = False
    explain: bool = False


class EmbedRequest(Request):
    inputs: str | list[str]
    prompt_name: str | None = None  # type: ignore[assignment]
    normalize: bool = True
    dimensions: int | None = Field(default=None, ge=1)


class RerankRequest(Request):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False


class TokenizeRequest(Request):
    inputs: str | list[str]
    add_special_tokens: bool = True


class OpenAiRequest(BaseModel):
    input: str | list[str]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1)


def as_texts(inputs: str | list[str]) -> list[str]:
    return [inputs] if isinstance(inputs, str) else inputs


def label_lists(task: Any, computed: Computed, raw: bool, is_single: bool) -> bytes:
    """Each input's scored labels, as JSON. A single output is put through a sigmoid."""
    if raw or len(task.labels) == 1:
        function = "none" if raw else "sigmoid"
        lists = [label_list(task, task.logits(each), function) for each in computed.results]
        return as_json(lists[0] if is_single else lists)
    # An object for each label of each text would take longer than a small model does.
    chances = computed.predictions.columns["scores"]
    ranked = task.ranking(chances)
    scores = as_json(np.take_along_axis(chances, ranked, 1).ravel().tolist())[1:-1].split(b",")
    entries = map(operator.add, _openings(tuple(task.labels))[ranked].ravel().tolist(), scores)
    rows = [b"[%b}]" % b"},".join(islice(entries, len(row))) for row in ranked]
    return rows[0] if is_single else b"[%b]" % b",".join(rows)


@lru_cache(1)
def _openings(labels: tuple[str, ...]) -> Array:
    return objects(b'{"label":%b,"score":' % as_json(label) for label in labels)


def label_list(task: Any, logits: Array, function: str) -> list[dict[str, Any]]:
    """Each label with its score: the model's answer, and then the best first."""
    functions = {"softmax": softmax, "sigmoid": sigmoid}
    scores = logits if function == "none" else functions[function](logits)
    order, values = np.argsort(-logits, kind="stable").tolist(), scores.tolist()
    if isinstance(task, Classify):
        answer = task.decided(softmax(logits)[None])[0]
        order.sort(key=lambda number: number != answer)
    return [{"label": task.labels[n], "score": values[n]} for n in order]


def vectors(predictions: Answers, normalize: bool, dimensions: int | None) -> Array:
    matrix = predictions.columns["embedding"]
    if dimensions and dimensions > matrix.shape[1]:
        raise RefusalError(422, f"dimensions may be at most {matrix.shape[1]}.")
    matrix = matrix[:, :dimensions]
    return unit_length(matrix) if normalize else matrix


def openai_embeddings(matrix: Array, encoding: str, model: str, tokens: int) -> dict[str, Any]:
    if encoding == "float":
        rows = matrix.tolist()
    else:
        rows = [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in matrix]
    data = [{"object": "embedding", "embedding": row, "index": i} for i, row in enumerate(rows)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model, "data": data, "usage": usage}


def tokens(texts: list[str], tokenizer: Tokenizer, special: bool) -> list[list[dict[str, Any]]]:
    first, last = (
        {"id": index, "text": tokenizer.token(index), "special": True, "start": None, "stop": None}
        for index in (tokenizer.cls_id, tokenizer.sep_id)
    )
    lists: list[Any] = []
    for text, pieces in zip(texts, tokenizer.pieces(texts), strict=True):
        inner = [
            {"id": index, "text": text[start:stop], "special": False, "start": start, "stop": stop}
            for index, (start, stop) in zip(pieces.ids, pieces.offsets, strict=True)
        ]
        lists.append([first, *inner, last] if special else inner)
    return lists
