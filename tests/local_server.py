"""A server in a thread of the test's own process."""

import socket
import threading
import time
from contextlib import contextmanager

import httpx
import uvicorn

from bertie.model.folder import ModelFolder
from bertie.serving.app import create_app
from bertie.serving.server import impatient_protocol
from bertie.serving.service import Service
from bertie.settings import ServeSettings

LONG = "we saw " * 400


@contextmanager
def running(folder, **settings):
    app = create_app(Service(ModelFolder(folder), ServeSettings(**settings)))
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            http=impatient_protocol(settings.get("request_timeout", 20)),
            log_config=None,
            ws="none",
        )
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=address, trust_env=False, timeout=20) as client:
            yield client
        server.should_exit = True
        thread.join(10)


def post(client, route, **body):
    response = client.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def as_list(prediction):
    return [{"label": label, "score": score} for label, score in prediction["scores"].items()]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
