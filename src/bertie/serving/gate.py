"""What every request passes first: the key, the limit on its size, and the counters."""

import asyncio
import secrets
import time
from collections.abc import Callable, Collection

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bertie.serving.batcher import failure
from bertie.serving.refusals import RefusalError
from bertie.settings import ServeSettings

# The page holds nothing of the model, and probes and scrapers seldom carry a key.
_OPEN = ("/", "/health", "/metrics")


class Metrics:
    def __init__(self, waiting: Callable[[], int]) -> None:
        own = self.registry = CollectorRegistry()
        self.requests = Counter("bertie_requests", "Requests.", ["route", "status"], registry=own)
        self.seconds = Histogram("bertie_request_seconds", "Their time.", ["route"], registry=own)
        self._tokens = Counter("bertie_tokens", "Tokens computed.", registry=own)
        sizes = [2**power for power in range(11)]
        self._inputs = Histogram(
            "bertie_batch_inputs", "Inputs run together.", buckets=sizes, registry=own
        )
        Gauge("bertie_queue_inputs", "Inputs that wait.", registry=own).set_function(waiting)

    def count_round(self, inputs: int, tokens: int) -> None:
        self._inputs.observe(inputs)
        self._tokens.inc(tokens)


class Gate:
    def __init__(
        self, app: ASGIApp, options: ServeSettings, metrics: Metrics, routes: Collection[str]
    ) -> None:
        self._app, self._options, self._metrics, self._routes = app, options, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status = time.perf_counter(), 0

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_key(scope)
            await self._app(scope, await self._within_limit(scope, receive), sending)
        except Exception as error:
            refusal = error if isinstance(error, RefusalError) else failure(error)
            if not status:
                await refusal.response(scope["path"])(scope, receive, sending)
        # A path is a user's text too, and each new label would cost memory for ever.
        route = scope["path"] if scope["path"] in self._routes else "other"
        self._metrics.requests.labels(route, status).inc()
        self._metrics.seconds.labels(route).observe(time.perf_counter() - started)

    def _check_key(self, scope: Scope) -> None:
        key = self._options.api_key
        if key is None or (scope["method"] == "GET" and scope["path"] in _OPEN):
            return
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not secrets.compare_digest(given, key.encode()):
            raise RefusalError(401, "Send the API key in the header Authorization: Bearer KEY.")

    async def _within_limit(self, scope: Scope, receive: Receive) -> Receive:
        """Reads the body, counting as it comes, since a chunked one declares no length."""
        limit, body = self._options.max_body_bytes, bytearray()
        declared = int(dict(scope["headers"]).get(b"content-length", 0))
        try:
            async with asyncio.timeout(self._options.request_timeout):
                while max(declared, len(body)) <= limit:
                    message = await receive()
                    body += message.get("body", b"")
                    if not message.get("more_body"):
                        break
        except TimeoutError:
            raise RefusalError(408, "The request's body did not arrive in time.") from None
        if max(declared, len(body)) > limit:
            raise RefusalError(413, f"A request's body may hold {limit:,} bytes. Split it.")
        pending = [{**message, "body": bytes(body)}]

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        return replay
