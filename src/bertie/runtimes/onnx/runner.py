"""The ONNX Runtime runners: a batch in, named arrays out."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from bertie.batch import Array, Batch
from bertie.cpu import LOADING
from bertie.model.config import EncoderConfig
from bertie.model.names import Tensors
from bertie.outputs import Output
from bertie.runtimes.base import (
    Described,
    Runner,
    Work,
    copies_weights,
    cpu_token_budget,
    stream_count,
)
from bertie.runtimes.onnx.graph import Graph
from bertie.runtimes.onnx.int8 import Int8, channel_sizes
from bertie.runtimes.onnx.kernels import Fused, Standard
from bertie.runtimes.onnx.network import NetworkWriter, covers
from bertie.runtimes.onnx.packed import packed_feeds, write_packed
from bertie.runtimes.onnx.padded import output_names, padded_feeds, read_rows
from bertie.runtimes.onnx.session import Session
from bertie.runtimes.shapes import check_shapes
from bertie.settings import InferenceSettings


def refusal(
    config: EncoderConfig, outputs: Sequence[Output], options: InferenceSettings
) -> str | None:
    if not covers(outputs):
        return "A BiLSTM head runs only on torch. Leave out --runtime and --int8."
    return None if options.device == "cpu" else "ONNX Runtime runs on the CPU. Leave out --device."


class _Sessions:
    """One session whose threads share each batch, and one for running a batch on each core.

    The second is quicker on many batches, since no thread waits for another. Each is started when
    it is first needed.
    """

    def __init__(
        self,
        source: Graph | Path,
        threads: int | None,
        prepack: bool,
        is_intact: Callable[[], bool] = lambda: True,
    ) -> None:
        """`is_intact` says whether the graph's arrays still hold what they did."""
        self._source, self._threads, self._prepack = source, threads, prepack
        self._is_intact = is_intact
        self._started: dict[bool, Session] = {}

    def keep_only_shared(self) -> None:
        self.get(on_one_core=False)
        del self._source

    def get(self, on_one_core: bool) -> Session:
        with nullcontext() if on_one_core in self._started else LOADING:
            if on_one_core not in self._started and self._started and not self._is_intact():
                return self._started[not on_one_core]
            if on_one_core not in self._started:
                threads = 1 if on_one_core else self._threads
                self._started[on_one_core] = Session(
                    self._source, threads, self._prepack or on_one_core
                )
            return self._started[on_one_core]


class _RuntimeRunner(Runner):
    def __init__(
        self,
        sessions: _Sessions,
        config: EncoderConfig,
        outputs: Sequence[Output],
        threads: int | None,
    ) -> None:
        self._sessions, self._config, self._outputs = sessions, config, outputs
        self.token_budget, self.streams = cpu_token_budget(config), stream_count(threads)
        self._is_settled = False

    def __call__(self, batch: Batch) -> dict[str, Array]:
        return self._prepared(batch, self._sessions.get(on_one_core=False))()

    def on_one_core(self, batch: Batch) -> Work:
        return self._prepared(batch, self._sessions.get(on_one_core=True))

    def settle(self) -> None:
        if not self._is_settled:
            self._is_settled, self.streams = True, 1
            self._sessions.keep_only_shared()

    def shrink(self) -> None:
        self._sessions.get(on_one_core=False).shrink()

    @abstractmethod
    def _prepared(self, batch: Batch, session: Session) -> Work: ...


class OnnxRunner(_RuntimeRunner):
    """Runs a graph that is written anew at each load, so that no cached copy can be stale."""

    def __init__(
        self,
        model: Described,
        tensors: Tensors,
        outputs: Sequence[Output],
        options: InferenceSettings,
        is_intact: Callable[[], bool] = lambda: True,
    ) -> None:
        writer = network_writer(model, tensors, outputs, options.int8)
        write_packed(writer, outputs)
        prepack = copies_weights(model.config, options)
        sessions = _Sessions(writer.graph, options.threads, prepack, is_intact)
        super().__init__(sessions, model.config, outputs, options.threads)

    def _prepared(self, batch: Batch, session: Session) -> Work:
        feeds = packed_feeds(batch, self._config, self._outputs)
        names = [output.name for output in self._outputs]

        def work() -> dict[str, Array]:
            results = zip(names, session.run(names, feeds), strict=True)
            return {name: x[: len(batch.rows[name])] for name, x in results}

        return work


class ExportedRunner(_RuntimeRunner):
    """Runs the very file that other programs get."""

    def __init__(
        self, path: Path, config: EncoderConfig, outputs: Sequence[Output], threads: int | None
    ) -> None:
        super().__init__(_Sessions(path, threads, prepack=True), config, outputs, threads)
        self.settle()  # since the file may be replaced

    def _prepared(self, batch: Batch, session: Session) -> Work:
        feeds = padded_feeds(batch, self._config)
        names = [name for output in self._outputs for name in output_names(output)]

        def work() -> dict[str, Array]:
            found = dict(zip(names, session.run(names, feeds), strict=True))
            return {
                output.name: read_rows(
                    output, [found[name] for name in output_names(output)], batch, feeds
                )
                for output in self._outputs
            }

        return work


build = OnnxRunner


def network_writer(
    model: Described,
    tensors: Tensors,
    outputs: Sequence[Output],
    int8: bool,
    portable: bool = False,
) -> NetworkWriter:
    config = model.config
    check_shapes(model, tensors, outputs)
    if int8:
        sizes = channel_sizes(config, tensors, model.tokenizer)
        return NetworkWriter(Int8(Graph(), config, sizes), tensors)
    return NetworkWriter((Standard if portable else Fused)(Graph(), config), tensors)
