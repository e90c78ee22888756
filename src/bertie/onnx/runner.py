"""The ONNX Runtime runners: a batch in, named arrays out."""

from collections.abc import Sequence
from pathlib import Path

from bertie.batch import Array, Batch
from bertie.folders.config import EncoderConfig
from bertie.folders.folder import ModelFolder
from bertie.folders.names import POOLER, Tensors
from bertie.folders.weights import check_tensors
from bertie.onnx.graph import Graph
from bertie.onnx.int8 import Int8, channel_sizes
from bertie.onnx.kernels import Fused, Standard
from bertie.onnx.network import NetworkWriter
from bertie.onnx.packed import packed_feeds, write_packed
from bertie.onnx.padded import output_names, padded_feeds, read_rows
from bertie.onnx.session import Session
from bertie.onnx.shapes import expected_shapes
from bertie.outputs import Output

# Hidden values in a batch. Beyond this the products gain nothing, and the rest leaves the cache.
_BATCH_VALUES = 2**20


class OnnxRunner:
    """The graph is written anew at each load, so no cached copy can be stale."""

    def __init__(
        self,
        folder: ModelFolder,
        tensors: Tensors,
        outputs: Sequence[Output],
        int8: bool,
        threads: int | None,
    ) -> None:
        writer = network_writer(folder, tensors, outputs, int8)
        write_packed(writer, outputs)
        self._session = Session(writer.graph, threads)
        self._config, self._outputs = folder.config, outputs
        self._names = [output.name for output in outputs]
        self.token_budget = _token_budget(folder.config)

    def __call__(self, batch: Batch) -> dict[str, Array]:
        results = self._session.run(self._names, packed_feeds(batch, self._config, self._outputs))
        return {
            name: x[: len(batch.rows[name])] for name, x in zip(self._names, results, strict=True)
        }


class ExportedRunner:
    """Runs the very file that other programs get."""

    def __init__(
        self, path: Path, config: EncoderConfig, outputs: Sequence[Output], threads: int | None
    ) -> None:
        self._session, self._config, self._outputs = Session(path, threads), config, outputs
        self.token_budget = _token_budget(config)

    def __call__(self, batch: Batch) -> dict[str, Array]:
        feeds = padded_feeds(batch, self._config)
        names = [name for output in self._outputs for name in output_names(output)]
        found = dict(zip(names, self._session.run(names, feeds), strict=True))
        return {
            output.name: read_rows(
                output, [found[name] for name in output_names(output)], batch, feeds
            )
            for output in self._outputs
        }


def network_writer(
    folder: ModelFolder,
    tensors: Tensors,
    outputs: Sequence[Output],
    int8: bool,
    portable: bool = False,
) -> NetworkWriter:
    config = folder.config
    optional = () if any(map(config.uses_pooler, outputs)) else (POOLER,)
    check_tensors(expected_shapes(config, outputs), tensors, optional, folder.name, config)
    if int8:
        return NetworkWriter(
            Int8(Graph(), config, channel_sizes(config, tensors, folder.tokenizer)), tensors
        )
    return NetworkWriter((Standard if portable else Fused)(Graph(), config), tensors)


def _token_budget(config: EncoderConfig) -> int:
    return min(_BATCH_VALUES // config.hidden_size, 4096)
