from contextlib import ExitStack

import pytest
from local_server import running


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda folder, **settings: stack.enter_context(running(folder, **settings))
