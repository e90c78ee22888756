"""What every request passes first: the key, the limit on its size, and the counters."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bertie.serving.batcher import failure
from bertie.serving.metrics import Metrics
from bertie.serving.refusals import RefusalError
from bertie.serving.watcher import Watcher

# The page holds nothing of the model, and checks of health seldom carry a key.
_OPEN = ("/", "/health", "/live", "/ready")
_SMALL_BODY, _MUCH_HELD = 4000, 200_000  # bytes
_BODIES_HELD = 32  # of the largest
_CLIENT_LEFT = 499  # as nginx counts it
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
        self._held = 0  # the bytes of the requests in hand
        self._release: asyncio.TimerHandle | None = None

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

        size = 0
        try:
            self._check_key(scope)
            chunks = list[bytes]()
            async for chunk in self._body(scope, receive):
                chunks.append(chunk)
                size, self._held = size + len(chunk), self._held + len(chunk)
                if size > _SMALL_BODY and self._held > _BODIES_HELD * self._options.max_body_bytes:
                    raise RefusalError(429, "The queue is full. Try again shortly.")
            answering = self._answer(scope, b"".join(chunks), receive, sending)
            chunks.clear()
            await (answering if size <= _SMALL_BODY else _unless_client_leaves(answering, receive))
        except Exception as error:
            refusal = error if isinstance(error, RefusalError) else failure(error)
            # Its frames hold the request, in a cycle that the server seldom looks for.
            error.__traceback__ = error.__context__ = None
            if not status:
                await refusal.response(scope["path"])(scope, receive, sending)
        finally:
            if self._held > _MUCH_HELD:  # only once the burst is over, as it stalls requests
                if self._release is not None:
                    self._release.cancel()
                loop = asyncio.get_running_loop()
                self._release = loop.call_later(
                    1, loop.run_in_executor, None, service.release_memory
                )
            self._held -= size
        # A path is a user's text too, and each new label would cost memory for ever.
        route = scope["path"] if scope["path"] in self._routes else "other"
        self._metrics.requests.labels(route, status or _CLIENT_LEFT).inc()
        self._metrics.seconds.labels(route).observe(time.perf_counter() - started)

    def _check_key(self, scope: Scope) -> None:
        key = self._options.api_key
        if key is None or (scope["method"] == "GET" and scope["path"] in _OPEN):
            return
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not secrets.compare_digest(given, key.encode()):
            raise RefusalError(401, "Send the API key in the header Authorization: Bearer KEY.")

    async def _body(self, scope: Scope, receive: Receive) -> AsyncIterator[bytes]:
        """The body's chunks. They are counted as they come, since it may declare no length."""
        limit, size, has_more = self._options.max_body_bytes, 0, True
        declared = int(dict(scope["headers"]).get(b"content-length", 0))
        deadline = asyncio.get_running_loop().time() + self._options.request_timeout
        while has_more and max(declared, size) <= limit:
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise RefusalError(408, "The request's body did not arrive in time.") from None
            size, has_more = size + len(message.get("body", b"")), message.get("more_body", False)
            yield message.get("body", b"")
        if max(declared, size) > limit:
            raise RefusalError(413, f"A request's body may hold {limit:,} bytes. Split it.")

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        pending: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        answering = await self._shortcut(scope, body) or self._app
        await answering(scope, replay, send)


async def _unless_client_leaves(answering: Awaitable[None], receive: Receive) -> None:
    """Once the body has been read, the only message left is that the connection has closed."""
    work, leaving = asyncio.ensure_future(answering), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            work.result()
    finally:
        work.cancel()
        leaving.cancel()
