"""Running the server until it is told to stop."""

import ipaddress
import logging
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bertie.cpu import core_count
from bertie.errors import InputError
from bertie.inference.model import Model
from bertie.model.folder import ModelFolder
from bertie.notes import note, quiet
from bertie.serving.workers import on_stop_signal, run_workers
from bertie.settings import PathLike, ServeSettings

_NEEDED = {
    "fastapi": "fastapi",
    "uvicorn": "uvicorn[standard]",
    "prometheus_client": "prometheus-client",
}
_GRACE_SECONDS = 30


def serve(model: Model | PathLike, *, config: PathLike | None = None, **settings: Any) -> None:
    """Serves a model over HTTP. On Ctrl-C or SIGTERM it finishes its requests, and returns."""
    options = ServeSettings.of(settings, config)
    if isinstance(model, Model):
        stated = {k for k, v in asdict(options).items() if v != getattr(ServeSettings, k)}
        stated |= {name for name, value in settings.items() if value is not None}
        options = replace(options, **{k: v for k, v in model.settings.items() if k not in stated})
    if missing := [f"'{package}'" for module, package in _NEEDED.items() if not find_spec(module)]:
        raise InputError(f"Serving needs more packages: pip install {' '.join(missing)}")
    if options.api_key is not None and not options.api_key.strip():
        raise InputError("--api-key is empty. Give a key, or leave it out.")
    if options.api_key and options.no_api_key:
        raise InputError("A key is set, so --no-api-key cannot hold. Leave one out.")
    name = model.name if isinstance(model, Model) else model
    open_folder = partial(ModelFolder, name, options.subfolder, options.revision)
    folder = open_folder()
    if options.reload and not Path(folder.name).expanduser().is_dir():
        raise InputError(f"--reload watches a folder, and {folder.name} is none. Leave it out.")

    def announce() -> None:
        note(f"Serving {folder.name} at http://{f'[{host}]' if ':' in host else host}:{port}")

    with _bound(options) as listener:
        host, port = listener.getsockname()[:2]
        if options.workers == 1:
            _run(lambda: folder, options, listener, announce)
        else:
            threads = options.threads or max(core_count() // options.workers, 1)
            work = partial(_run, open_folder, replace(options, threads=threads))
            with _shared(listener, options.workers) as listeners:
                run_workers([partial(work, each) for each in listeners], announce)


def _run(
    open_folder: Callable[[], ModelFolder],
    options: ServeSettings,
    listener: socket.socket,
    on_ready: Callable[[], None],
) -> None:
    """Loads the model, and answers on the socket until told to stop."""
    import uvicorn

    from bertie.serving.app import create_app
    from bertie.serving.service import Service

    app = create_app(Service(open_folder(), options))
    listener.listen(2048)
    # The access log would hold query strings, and so perhaps users' text.
    setup = uvicorn.Config(
        app,
        http=impatient_protocol(options.request_timeout),
        access_log=False,
        proxy_headers=False,  # nothing here asks who the client is
        log_level="warning",
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = uvicorn.Server(setup)
    with on_stop_signal(lambda: setattr(server, "should_exit", True)):
        on_ready()
        with quiet(logging.ERROR):  # notes about an input may quote it
            server.run([listener])


def impatient_protocol(seconds: float) -> Any:
    """uvicorn's HTTP protocol, but it closes a connection whose headers do not end in time."""
    from uvicorn.protocols.http.auto import AutoHTTPProtocol

    class Impatient(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        _deadline: Any = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._watch()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._watch()

        def _watch(self) -> None:
            has_request = self.cycle is not None and not self.cycle.response_complete
            if has_request and self._deadline is not None:
                self._deadline.cancel()
                self._deadline = None
            elif not has_request and self._deadline is None:
                self._deadline = self.loop.call_later(seconds, self.transport.close)

    return Impatient


def _bound(options: ServeSettings) -> socket.socket:
    """The server's socket. It is bound first, so that a port in use is reported at once."""
    host, port = options.host, options.port
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        is_private = ipaddress.ip_address(address[0]).is_loopback
        if not (is_private or options.api_key or options.no_api_key):
            raise InputError(
                f"Anyone who can reach {host} could use the model. Set a key with --api-key or "
                "BERTIE_API_KEY, or allow that with --no-api-key."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _shared(listener: socket.socket, count: int) -> Iterator[list[socket.socket]]:
    """A socket for each worker. With only one, whichever wakes first takes a whole burst."""
    if sys.platform != "linux":  # where alone the system deals connections out evenly
        yield [listener] * count
        return
    address, family = listener.getsockname(), listener.family
    listener.close()
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(address, family=family, reuse_port=True))
            for _ in range(count)
        ]
        for each in listeners:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield listeners
