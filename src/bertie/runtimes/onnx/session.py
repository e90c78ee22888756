"""Starting ONNX Runtime on a graph."""

import os
from pathlib import Path
from typing import Any

from bertie.batch import Array
from bertie.cpu import thread_count
from bertie.errors import ModelError
from bertie.runtimes.onnx.graph import Graph

# Without this, the import itself stores a device id and queues an event in the home folder.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

onnxruntime.disable_telemetry_events()


class Session:
    def __init__(self, source: Graph | Path, threads: int | None, prepack: bool = True) -> None:
        """With `prepack`, weights are copied into a quicker layout. Without, none is copied."""
        self._fed: dict[str, Array] = {}
        self._next_options: Any = None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count(threads) or 0
        options.log_severity_level = 4  # failures are raised, and need no second copy
        # Shapes change with every batch, so a plan of memory for each would never be used again.
        options.enable_mem_pattern = False
        # Between batches the cores are needed for tokenising and for HTTP.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if isinstance(source, Graph):
            model, arrays = source.model(whole=False, fed=not prepack)
            if not prepack:
                self._fed = arrays
            elif arrays:
                weights = [onnxruntime.OrtValue.ortvalue_from_numpy(a) for a in arrays.values()]
                options.add_external_initializers(list(arrays), weights)
            self._session = _start(model.SerializeToString(), options)
            return
        try:
            self._session = _start(str(source), options)
        except Exception as error:  # the library's errors share no base class
            raise ModelError(
                f"{source} cannot be loaded ({error}). Export the model again."
            ) from error

    def run(self, names: list[str], feeds: dict[str, Array]) -> list[Array]:
        options, self._next_options = self._next_options, None
        return self._session.run(names, feeds | self._fed, options)

    def shrink(self) -> None:
        """The runtime gives its arena back only at the end of a run."""
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._next_options = options


def _start(model: str | bytes, options: Any) -> Any:
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
