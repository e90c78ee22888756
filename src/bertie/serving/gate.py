"""What every request passes first: the key, the limit on its size, and the counters."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Collection

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bertie.serving.batcher import failure
from bertie.serving.metrics import Metrics
from bertie.serving.refusals import RefusalError
from bertie.serving.watcher import Watcher

# The page holds nothing of the model, and checks of health seldom carry a key.
_OPEN = ("/", "/health", "/live", "/ready")
SERVICE = "bertie.service"  # in a request's scope: the model that answers all of it


# Answers a well-formed request without the framework, or gives None to leave it to that.
Shortcut = Callable[[Scope, bytes], Awaitable[Response | None]]


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        watcher: Watcher,
        metrics: Metrics,
        routes: Collection[str],
        shortcut: Shortcut,
    ) -> None:
        self._app, self._watcher, self._metrics, self._routes = app, watcher, metrics, routes
        self._options, self._shortcut = watcher.service.options, shortcut

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status = time.perf_counter(), 0
        service = scope[SERVICE] = self._watcher.service

        async def sending(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status = message["status"]
                if status != 401:
                    sha = (b"x-bertie-model-sha", service.digest.encode())
                    message["headers"] = [*message["headers"], sha]
            await send(message)

        try:
            self._check_key(scope)
            message = await self._within_limit(scope, receive)
            pending = [message]

            async def replay() -> Message:
                return pending.pop() if pending else await receive()

            answering = await self._shortcut(scope, message["body"]) or self._app
            await answering(scope, replay, sending)
        except Exception as error:
            refusal = error if isinstance(error, RefusalError) else failure(error)
            # Its frames hold the request, in a cycle that the server seldom looks for.
            error.__traceback__ = error.__context__ = None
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

    async def _within_limit(self, scope: Scope, receive: Receive) -> Message:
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
        return {**message, "body": bytes(body)}
