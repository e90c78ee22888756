"""The model that is being served, and replacing it when its folder changes."""

import threading
from collections.abc import Callable
from pathlib import Path

from bertie.errors import ModelError
from bertie.model.folder import ModelFolder
from bertie.model.hub import ONNX_FILE, SMALL_FILES, WEIGHT_FILES
from bertie.notes import logger
from bertie.serving.service import Service

_SECONDS_BETWEEN_LOOKS = 0.5
_FILES = (*SMALL_FILES, *WEIGHT_FILES, ONNX_FILE, "model-*.safetensors")


class Watcher:
    """Holds the service. A new model is loaded beside the old, which answers until it is whole."""

    def __init__(self, service: Service, on_reload: Callable[[str], None]) -> None:
        """`on_reload` is told whether each attempt was `loaded` or `failed`."""
        self.service, self._on_reload = service, on_reload
        self._path, self._stopping = service.folder.path, threading.Event()
        self._tried = None if service.folder.has_changed else _state(self._path)
        self._thread = threading.Thread(target=self._watch, name="bertie-watcher", daemon=True)
        if service.options.reload:
            self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        last = self._tried
        while not self._stopping.wait(_SECONDS_BETWEEN_LOOKS):
            # A folder that is still being written differs from one look to the next.
            before, last = last, _state(self._path)
            if last == before != self._tried:
                self._tried = last
                self._load()

    def _load(self) -> None:
        try:
            folder = ModelFolder(self._path)
            folder.require_whole()
            service = Service(folder, self.service.options)
            if service.purpose != self.service.purpose:
                raise ModelError(
                    f"It is now for {service.purpose}, not {self.service.purpose}. To serve that, "
                    "start the server again."
                )
            service.warm_up()
        except Exception as error:  # whatever is wrong with it, the old model goes on
            logger.error(f"{self._path} has changed, and the old model is still served: {error}")
            self._on_reload("failed")
            return
        if _state(self._path) == self._tried:
            self.service = service
            self._on_reload("loaded")


def _state(folder: Path) -> list[tuple[object, ...]] | None:
    try:
        stats = ((path, path.stat()) for name in _FILES for path in sorted(folder.glob(name)))
        return [(path, s.st_ino, s.st_mtime_ns, s.st_size) for path, s in stats]
    except OSError:
        return None
