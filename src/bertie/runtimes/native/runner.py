"""The native runner: a batch in, named arrays out."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial

import numpy as np

from bertie.batch import Array, Batch
from bertie.cpu import core_count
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
from bertie.runtimes.native.kernels import Kernels
from bertie.runtimes.native.library import Library, installed_library
from bertie.runtimes.native.network import NetworkWriter, covers
from bertie.runtimes.native.program import Program
from bertie.runtimes.quantising import sample_batch
from bertie.runtimes.shapes import check_shapes
from bertie.settings import InferenceSettings

_PART_TOKENS = 360  # from 128 to 512, the speed is much the same
_QUICKER_IN_FP32 = ("avx512-vnni",)  # than ONNX Runtime; the others have not been compared
_PRODUCTS_A_THREAD = 2**26  # multiply-adds that are worth waking a thread for


def refusal(
    config: EncoderConfig, outputs: Sequence[Output], options: InferenceSettings
) -> str | None:
    if not covers(config, outputs):
        return "The native runtime lacks this model's arithmetic. Leave out --runtime."
    if (library := installed_library()) is None:
        return (
            "bertie was installed without kernels for this CPU. Leave out --runtime, or install "
            "it again where there is GCC or Clang."
        )
    if options.int8 or options.runtime == "native":
        return None
    is_quicker = library.name in _QUICKER_IN_FP32 and copies_weights(config, options)
    return None if is_quicker and options.device == "cpu" else "Another runtime suits fp32 better."


def kernel_for(config: EncoderConfig) -> str | None:
    """The instruction set on which this model runs in int8, if the kernels run it."""
    library = installed_library()
    return library.name if library and covers(config, ()) else None


@cache
def _helpers(process: int, cores: int) -> ThreadPoolExecutor:
    """The threads that share a batch. A forked process needs its own, as it inherits none."""
    return ThreadPoolExecutor(cores, "bertie-kernels")


class NativeRunner(Runner):
    """It keeps copies of the weights, and so needs the tensors only while it is built."""

    pads = False

    def __init__(
        self,
        model: Described,
        tensors: Tensors,
        outputs: Sequence[Output],
        options: InferenceSettings,
        library: Library,
    ) -> None:
        check_shapes(model, tensors, outputs)
        config, self._names = model.config, [output.name for output in outputs]
        self._program = Program(library, _PART_TOKENS, config.max_position_embeddings)
        kernels = Kernels(self._program, sample_batch(config, model.tokenizer))
        NetworkWriter(kernels, config, tensors, options.int8).write(outputs)
        self.token_budget, self.streams = cpu_token_budget(config), stream_count(options.threads)
        self._cores, self._products = core_count(options.threads), config.dense_weights

    def __call__(self, batch: Batch) -> dict[str, Array]:
        worthwhile = len(batch.ids) * self._products // _PRODUCTS_A_THREAD
        return self._run(batch, min(self._cores, worthwhile))

    def on_one_core(self, batch: Batch) -> Work:
        return partial(self._run, batch, 1)

    def _run(self, batch: Batch, threads: int) -> dict[str, Array]:
        def share(work: Callable[[], None]) -> None:
            # Once the main thread has ended, no pool takes work, and the caller does it all.
            with suppress(RuntimeError):
                for _ in range(threads - 1):
                    _helpers(os.getpid(), self._cores).submit(work)

        read = [batch.rows[name] for name in self._names]
        rows = np.unique(np.concatenate(read))
        outputs = self._program.run(batch, rows, share)
        return {
            name: values if np.array_equal(wanted, rows) else values[np.searchsorted(rows, wanted)]
            for name, wanted, values in zip(self._names, read, outputs, strict=True)
        }


def build(
    model: Described,
    tensors: Tensors,
    outputs: Sequence[Output],
    options: InferenceSettings,
    is_intact: Callable[[], bool],
) -> Runner:
    library = installed_library()
    assert library is not None
    return NativeRunner(model, tensors, outputs, options, library)
