"""The errors of the HTTP interface, with text-embeddings-inference's types and statuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pydantic_core
from starlette.responses import Response

from bertie.errors import InputError
from bertie.formats.writing import to_json

_TYPES = {400: "Empty", 401: "Unauthorized", 424: "Backend", 429: "Overloaded", 503: "Unhealthy"}
_OPENAI_PREFIX = "/v1/"


class RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def response(self, path: str) -> Response:
        kind, message = _TYPES.get(self.status, "Validation"), str(self)
        body: dict[str, Any] = {"error": message, "error_type": kind}
        if path.startswith(_OPENAI_PREFIX):
            kind = "invalid_request_error" if self.status == 400 else kind
            body = {"error": {"message": message, "type": kind, "param": None, "code": self.status}}
        extra = {
            408: {"connection": "close"},
            429: {"retry-after": "1"},
            401: {"www-authenticate": "Bearer"},
        }
        return json_response(body, self.status, extra.get(self.status))


def as_json(body: Any) -> bytes:
    try:
        return pydantic_core.to_json(body)  # several times quicker on floats
    except pydantic_core.PydanticSerializationError:
        return to_json(body).encode()  # which can escape half a surrogate pair


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """A body of bytes is JSON already."""
    content = body if isinstance(body, bytes) else as_json(body)
    return Response(content, status, headers, "application/json")


@contextmanager
def refusing_faults() -> Iterator[None]:
    """Turns the library's word on a request's options into a refusal."""
    try:
        yield
    except InputError as error:
        raise RefusalError(422, str(error)) from None
