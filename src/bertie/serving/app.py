"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import lru_cache, partial
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import pydantic_core
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import Scope

from bertie.batch import Array
from bertie.formats.tables.records import Record
from bertie.inference.bulk import FLAGS
from bertie.inference.predictor import Predictor
from bertie.inference.zero_shot import class_names
from bertie.serving import hub_client, shapes
from bertie.serving.batcher import Batcher, Computed, Queued
from bertie.serving.gate import SERVICE, Gate
from bertie.serving.metrics import Metrics
from bertie.serving.refusals import RefusalError, json_response, refusing_faults
from bertie.serving.service import EMBED, Service, as_batch
from bertie.serving.watcher import Watcher
from bertie.tasks.columns import Chunk
from bertie.tasks.embed import Embed
from bertie.tasks.pooled import PooledTask
from bertie.tasks.pretrained import ANY_MASK
from bertie.tasks.scoring.calibration import sigmoid
from bertie.tasks.zero_shot import ZeroShot, background_texts
from bertie.version import __version__

_QUICK_CHARACTERS = 5000  # more are encoded in a thread, so that other requests go on
_TOKENISING = ThreadPoolExecutor(1, "bertie-tokeniser")  # one at a time bounds its memory
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; "
    "style-src 'unsafe-inline'; frame-ancestors 'none'"
)

Result = TypeVar("Result")


class Routes:
    """The answers of one model."""

    def __init__(self, service: Service, batcher: Batcher, metrics: Metrics) -> None:
        self._service, self._batcher, self._metrics = service, batcher, metrics
        folder = service.folder
        self._background: Array | None = None  # the vectors that zero-shot scores are measured from
        # Clients have no need of the server's paths.
        self._name = folder.path.resolve().name if Path(folder.name).is_dir() else folder.name

    async def predict(self, body: shapes.PredictRequest) -> Response:
        inputs, is_single = as_batch(body.inputs)
        predictor, records = self._service.prediction(inputs)
        if body.explain:
            predictor = self._service.explaining(predictor)
        if body.raw_scores and (body.explain or not self._service.gives_label_list):
            raise RefusalError(422, f"raw_scores does not apply to {predictor.task.name}.")
        computed = await self._compute(predictor, records, body.truncate)
        reply: Any
        if self._service.gives_label_list and not body.explain:
            reply = shapes.label_lists(predictor.task, computed, body.raw_scores, is_single)
        else:
            reply = computed.predictions[0] if is_single else list(computed.predictions)
        return json_response(reply, headers=_headers(computed))

    async def embed(self, body: shapes.EmbedRequest) -> Response:
        computed = await self._embedded(body.inputs, body.truncate, body.prompt_name)
        matrix = shapes.vectors(computed.predictions, body.normalize, body.dimensions)
        return json_response(matrix.tolist(), headers=_headers(computed))

    async def openai_embeddings(self, body: shapes.OpenAiRequest) -> Response:
        try:
            computed = await self._embedded(body.input, truncate=False)
        except RefusalError as refusal:  # OpenAI's clients know too long an input by this status
            raise RefusalError(
                400 if refusal.status == 413 else refusal.status, str(refusal)
            ) from None
        matrix = shapes.vectors(computed.predictions, True, body.dimensions)
        reply = shapes.openai_embeddings(matrix, body.encoding_format, self._name, computed.tokens)
        return json_response(reply, headers=_headers(computed))

    async def rerank(self, body: shapes.RerankRequest) -> Response:
        if not self._service.is_reranker:
            raise RefusalError(424, "Reranking needs a model that gives one number for a pair.")
        predictor, records = self._service.prediction([(body.query, text) for text in body.texts])
        computed = await self._compute(predictor, records, body.truncate)
        task = cast(PooledTask, predictor.task)
        # A long text is as relevant as its best window.
        values = [max(float(task.logits([w])[0]) for w in windows) for windows in computed.results]
        # Ours predict a number, which no sigmoid fits. A sigmoid also ties large values.
        is_raw = body.raw_scores or not self._service.gives_label_list
        scores = values if is_raw else sigmoid(np.array(values)).tolist()
        ranks = [
            {"index": index, "score": scores[index]}
            | ({"text": body.texts[index]} if body.return_text else {})
            for index in sorted(range(len(values)), key=lambda index: -values[index])
        ]
        return json_response(ranks, headers=_headers(computed))

    async def tokenize(self, body: shapes.TokenizeRequest) -> Response:
        return await _in_turn(partial(self._tokenized, body))

    def _tokenized(self, body: shapes.TokenizeRequest) -> Response:
        texts, tokenizer = shapes.as_texts(body.inputs), self._service.folder.tokenizer
        self._service.check_count(len(texts))
        self._service.counted(texts)
        return json_response(shapes.tokens(texts, tokenizer, body.add_special_tokens))

    async def hub(self, body: hub_client.Request) -> Response:
        """The route that huggingface_hub's client posts to. Here a list of texts is a batch."""
        service, asked, is_batch = self._service, body.parameters, isinstance(body.inputs, list)
        if isinstance(body.inputs, dict) and "source_sentence" in body.inputs:
            texts = hub_client.sentences(body.inputs)
            computed = await self._embedded(texts, body.truncate, body.prompt_name)
            source, *others = shapes.vectors(computed.predictions, True, None)
            cosines = [float(source @ other) for other in others]
            return json_response(cosines, headers=_headers(computed))
        inputs = body.inputs if is_batch else [body.inputs]
        are_texts = all(isinstance(value, str) for value in inputs)
        if asked.candidate_labels and are_texts:
            return await self._by_names(inputs, asked, is_batch)
        has_mask = are_texts and any(map(ANY_MASK.search, inputs))
        fills = has_mask and "fill-mask" in service.predictors
        if EMBED in service.predictors and are_texts and not fills:
            names = set(shapes.EmbedRequest.model_fields)
            options = body.model_dump(include=names)
            options |= asked.model_dump(include=names, exclude_none=True)
            return await self.embed(shapes.EmbedRequest(**options))

        predictor, records = service.prediction(inputs if are_texts else as_batch(inputs)[0])
        interface = hub_client.interface_of(predictor.task)
        predictor = interface.applied(predictor, asked, service.folder)
        computed = await self._compute(predictor, records, body.truncate)
        outcomes = [
            hub_client.Outcome(item, results, prediction, service.gives_label_list)
            for item, results, prediction in zip(*computed, strict=True)
        ]
        answers = [interface.answer(predictor.task, outcome, asked) for outcome in outcomes]
        reply = answers if is_batch or interface.is_pooled else answers[0]
        return json_response(reply, headers=_headers(computed))

    async def _by_names(
        self, texts: list[str], asked: hub_client.Parameters, is_batch: bool
    ) -> Response:
        """Zero-shot classification. The names are embedded for each request, as any text is."""
        service, template = self._service, asked.hypothesis_template or "{}"
        with refusing_faults():
            labels = asked.candidate_labels or []
            names = class_names(service.folder, EMBED not in service.predictors, labels)
        worded = [template.replace("{}", name.text) for name in names]
        vectors = (await self._embedded(worded, None)).predictions.columns["embedding"]
        if self._background is None:
            reader = service.predictors[EMBED]
            items = Chunk.of(reader.task.encode(background_texts(), reader.tokenizer))
            computed = await self._batcher.submit(Queued(reader, items))
            self._background = computed.predictions.columns["embedding"]
        predictor, records = service.embedding(texts, None)
        task = ZeroShot.of(
            cast(Embed, predictor.task), labels, vectors, self._background, asked.top_k
        )
        computed = await self._compute(replace(predictor, task=task), records, None)
        reply = shapes.label_lists(task, computed, raw=False, is_single=not is_batch)
        return json_response(reply, headers=_headers(computed))

    async def info(self) -> Response:
        service, task = self._service, self._service.task
        options, exported = service.options, service.folder.exported or {}
        labels = getattr(task, "labels", ())
        numbers = {label: number for number, label in enumerate(labels)}
        names = {"id2label": dict(enumerate(labels)), "label2id": numbers}
        kind = "reranker" if service.is_reranker else "classifier"
        embedding = {"pooling": getattr(task, "pooling", None)}
        info = {
            "model_id": self._name,
            "model_sha": service.digest,
            "served_model_name": self._name,
            "model_dtype": "int8"
            if options.int8 or exported.get("int8")
            else _DTYPES.get(options.precision, "float32"),
            "model_type": {kind: names} if labels else {"embedding": embedding},
            "max_concurrent_requests": options.max_queue,
            "max_input_length": task.max_length,
            "max_batch_tokens": service.predictors[task.name].runner.token_budget,
            "max_batch_requests": None,
            "max_client_batch_size": options.max_inputs,
            "auto_truncate": True,
            "tokenization_workers": 1,
            "version": __version__,
            "sha": None,
            "docker_label": None,
            "tasks": list(service.predictors),
            "paired": getattr(task, "paired", None),
            "max_body_bytes": options.max_body_bytes,
            "max_request_tokens": options.max_request_tokens,
        }
        return json_response(info)

    async def health(self) -> Response:
        if not self._batcher.is_healthy:
            raise RefusalError(503, "The worker has stopped.")
        return Response()

    async def live(self) -> Response:
        """Whether a restart is needed. A server that is only busy needs none."""
        return await self.health()

    async def ready(self) -> Response:
        """Whether it can take a request now."""
        if self._batcher.is_full:
            raise RefusalError(503, "The queue is full.")
        return await self.health()

    async def metrics(self) -> Response:
        self._metrics.waiting.set(self._batcher.waiting)
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def page(self) -> Response:
        page = resources.files("bertie.serving").joinpath("page.html").read_text(encoding="utf-8")
        return HTMLResponse(page, headers={"content-security-policy": _PAGE_POLICY})

    async def _embedded(
        self, inputs: str | list[str], truncate: bool | None, prompt_name: str | None = None
    ) -> Computed:
        predictor, records = self._service.embedding(shapes.as_texts(inputs), prompt_name)
        return await self._compute(predictor, records, truncate)

    async def _compute(
        self, predictor: Predictor, records: list[Record], truncate: bool | None
    ) -> Computed:
        encode = partial(self._service.encode, predictor, records, truncate is not False)
        is_large = sum(record.characters for record in records) > _QUICK_CHARACTERS
        items = await _in_turn(encode) if is_large else encode()
        computed = await self._batcher.submit(Queued(predictor, items))
        # The labels of a zero-shot request are a user's text, and each would cost memory for ever.
        self._metrics.count_predictions(
            computed.predictions, not isinstance(predictor.task, ZeroShot)
        )
        return computed


async def _in_turn(work: Callable[[], Result]) -> Result:
    return await asyncio.wrap_future(_TOKENISING.submit(work))


# Each path's method of `Routes`, and the shape of its body.
_POSTED: dict[str, tuple[str, Any]] = {
    "/predict": ("predict", shapes.PredictRequest),
    "/embed": ("embed", shapes.EmbedRequest),
    "/rerank": ("rerank", shapes.RerankRequest),
    "/tokenize": ("tokenize", shapes.TokenizeRequest),
    "/v1/embeddings": ("openai_embeddings", shapes.OpenAiRequest),
    "/": ("hub", hub_client.Request),
}
_FETCHED = {"/": "page", **{f"/{n}": n for n in ("info", "health", "live", "ready", "metrics")}}


def create_app(service: Service) -> FastAPI:
    metrics = Metrics()
    batcher = Batcher(service.options.max_queue, metrics.count_round)
    watcher = Watcher(service, lambda outcome: metrics.reloads.labels(outcome).inc())
    routes_of = lru_cache(1)(partial(Routes, batcher=batcher, metrics=metrics))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(watcher.close)
        await asyncio.to_thread(batcher.close)

    async def shortcut(scope: Scope, content: bytes) -> Response | None:
        """Answers without the framework, which would take longer than a small model does."""
        is_json = (b"content-type", b"application/json") in scope["headers"]
        if not (is_json and scope["method"] == "POST" and scope["path"] in _POSTED):
            return None
        name, shape = _POSTED[scope["path"]]
        try:
            body = shape.model_validate(pydantic_core.from_json(content))
        except ValueError:
            return None  # the framework says what is wrong
        return await getattr(routes_of(scope[SERVICE]), name)(body)

    def posted(name: str, shape: Any) -> Any:
        async def endpoint(request: Request, body: shape) -> Response:
            return await getattr(routes_of(request.scope[SERVICE]), name)(body)

        return endpoint

    def fetched(name: str) -> Any:
        async def endpoint(request: Request) -> Response:
            return await getattr(routes_of(request.scope[SERVICE]), name)()

        return endpoint

    # FastAPI's own pages load scripts from elsewhere.
    app = FastAPI(title="bertie", lifespan=lifespan, docs_url=None, redoc_url=None)
    for path, (name, shape) in _POSTED.items():
        app.add_api_route(path, posted(name, shape), methods=["POST"], name=name)
    for path, name in _FETCHED.items():
        app.add_api_route(path, fetched(name), methods=["GET"], name=name)
    app.add_exception_handler(RequestValidationError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    paths = {*_POSTED, *_FETCHED}
    app.add_middleware(Gate, watcher=watcher, metrics=metrics, routes=paths, shortcut=shortcut)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    """FastAPI's own errors, in our shape."""
    if isinstance(error, RequestValidationError):
        faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:3]]
        if "json" not in request.headers.get("content-type", ""):
            faults = ["Send JSON, with the header Content-Type: application/json"]
        return RefusalError(422, "; ".join(faults) + ".").response(request.url.path)
    assert isinstance(error, HTTPException)
    status = 422 if error.status_code == 400 else error.status_code
    return RefusalError(status, error.detail).response(request.url.path)


def _headers(computed: Computed) -> dict[str, str]:
    """Headers that list the inputs with each flag, for which labels and vectors have no room."""
    headers, predictions = {"x-compute-tokens": str(computed.tokens)}, computed.predictions
    if "in_scope" in predictions.columns:
        headers["x-bertie-in-scope"] = ",".join(f"{x:.4f}" for x in predictions.column("in_scope"))
    for flag in filter(predictions.columns.__contains__, FLAGS):
        if flagged := [str(index) for index, is_on in enumerate(predictions.column(flag)) if is_on]:
            headers[f"x-bertie-{flag.replace('_', '-')}"] = ",".join(flagged)
    return headers
