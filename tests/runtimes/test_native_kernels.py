"""Each vector kernel that this CPU can run, against the plain C one, and that one against NumPy.

It needs no conftest.py, so that it can run under the sanitizers and under emulation.
"""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertie.batch import Batch, TokenSequence
from bertie.runtimes.native import program
from bertie.runtimes.native.compiling import compile_kernels
from bertie.runtimes.native.kernels import Kernels
from bertie.runtimes.native.library import ACTIVATION_CODES, Library, runnable_here

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1"]
IS_SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=80)
SEEDS, WIDTHS = st.integers(0, 2**32 - 1), st.integers(1, 150)
LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=4)
SIZES = st.sampled_from([1e-20, 1e-3, 1.0, 30.0, 1e12])


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    flags = ["-Werror", *(SANITIZERS if IS_SANITIZED else [])]
    folder = tmp_path_factory.mktemp("kernels")
    with pytest.MonkeyPatch.context() as patch:
        # Without the room for aligning, the sanitizer sees the first byte past an array.
        patch.setattr(program, "_aligned", np.zeros)
        yield lambda name: Library(compile_kernels(name, folder, flags))


@pytest.fixture(scope="module")
def plain(compiled):
    return compiled("plain")


@pytest.fixture(scope="module", params=runnable_here())
def both(request, compiled, plain):
    """A vector library, and the plain one with the same range of weights."""
    vector = compiled(request.param)
    plain.largest_weight = vector.largest_weight
    return vector, plain


def normal(seed, *shape):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def result(library, x, lengths, write, read=None):
    """What the steps that `write` adds make of the rows `x`, in sequences of those lengths."""
    parts = np.split(np.arange(len(x)), np.cumsum(lengths)[:-1])
    batch = Batch.of_sequences([TokenSequence(ids, len(ids), {}) for ids in parts])
    steps = program.Program(library, len(x), max(lengths))
    kernels = Kernels(steps, batch)
    out = write(kernels, kernels.embed(x, np.zeros_like(x), np.zeros_like(x)))
    steps.emit(out if out.pruned else kernels.take(out, steps.rows("read", out.width, True)))
    return steps.run(batch, np.arange(len(x)) if read is None else read)[0]


def assert_agree(both, *arguments, tolerance=2e-5, floor=0):
    ours, expected = (result(library, *arguments) for library in both)
    assert np.isfinite(expected).all()
    size = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance * size + floor)


@seeded
@given(SEEDS, LENGTHS, st.integers(2, 150), SIZES, st.sampled_from([0, 5]))
def test_norm(both, seed, lengths, width, size, offset):
    x, (gain, bias) = (normal(seed, sum(lengths), width) + offset) * size, normal(seed, 2, width)
    x[0] = 0
    assert_agree(both, x, lengths, lambda k, x: k.norm(x, gain, bias, 1e-12), tolerance=2e-4)


@seeded
@given(
    SEEDS,
    LENGTHS,
    WIDTHS,
    WIDTHS,
    SIZES,
    st.booleans(),
    st.sampled_from([*ACTIVATION_CODES, "skip"]),
)
def test_linear(both, seed, lengths, inputs, outputs, size, int8, ending):
    outputs = inputs if ending == "skip" else outputs
    x, weight = normal(seed, sum(lengths), inputs) * size, normal(seed + 1, outputs, inputs)
    x[-1], weight[0], x[:, 0] = 0, 0, x[:, 0] * 100
    if ending == "tanh":  # which would magnify a large sum's rounding
        weight /= 100 * max(size, 1)

    def write(kernels, x):
        last = {"skip": x} if ending == "skip" else {"activation": ending}
        return kernels.linear(
            "y", x, weight, normal(seed, outputs) * min(size, 1), int8=int8, **last
        )

    floor = 0 if ending in ("skip", "linear") else 2e-6 + 2e-5 * size * (ending != "tanh")
    assert_agree(both, x, lengths, write, floor=floor)


@seeded
@given(SEEDS, LENGTHS, WIDTHS, SIZES)
def test_linear_after_gelu(both, seed, lengths, inputs, size):
    x, weight = (normal(seed, sum(lengths), inputs) * size).clip(min=-0.17), normal(seed, 9, inputs)
    bias = np.zeros(9, np.float32)
    assert_agree(
        both, x, lengths, lambda k, x: k.linear("y", x, weight, bias, int8=True, one_sided=True)
    )


@pytest.mark.parametrize("one_sided", [False, True])
def test_the_largest_bytes_and_weights_do_not_saturate(both, one_sided):
    x, weight = (
        np.full((7, 4096), 2, np.float32),
        np.ones((2, 4096), np.float32) * np.float32([[1], [-1]]),
    )
    more = {"int8": True, "one_sided": one_sided}
    y = result(both[0], x, [7], lambda k, x: k.linear("y", x, weight, weight[:, 0] * 0, **more))
    np.testing.assert_allclose(y, [[8192, -8192]] * 7, rtol=1e-5)


def attention(heads, pruned=False):
    def write(kernels, x):
        width = x.width // 3
        queries = x.columns(0, width)
        if pruned:
            queries = kernels.take(queries, kernels.program.rows("queries", width, True))
        return kernels.attend(queries, x.columns(width, 2 * width), heads)

    return write


@seeded
@given(
    SEEDS,
    LENGTHS,
    st.integers(1, 3),
    st.integers(1, 70),
    st.sampled_from([1e-20, 1, 4]),
    st.booleans(),
)
def test_attention(both, seed, lengths, heads, size, spread, pruned):
    x = normal(seed, sum(lengths), 3 * heads * size) * spread
    read = np.flatnonzero(normal(seed, len(x)) > 0.5)
    assert_agree(both, x, lengths, attention(heads, pruned), read, tolerance=1e-4)


@seeded
@given(SEEDS, LENGTHS, st.integers(1, 70))
def test_a_sequence_has_the_same_bits_alone_and_among_others(both, seed, lengths, width):
    x, weight = normal(seed, sum(lengths), width), normal(seed, 3 * width, width)

    def write(kernels, x):
        x = kernels.linear("y", x, weight, weight[:, 0], int8=True, activation="gelu")
        return attention(1)(kernels, kernels.norm(x, weight[:, 0], weight[:, 0], 1e-12))

    def run(x, lengths):
        with pytest.MonkeyPatch.context() as patch:  # both runs need the same exact channels
            patch.setattr(Kernels, "_channel_sizes", lambda *_: np.arange(width))
            return result(both[0], x, lengths, write)

    assert np.array_equal(run(x[-lengths[-1] :], lengths[-1:]), run(x, lengths)[-lengths[-1] :])


def test_attention_with_huge_scores_picks_one_key(both):
    assert_agree(both, normal(0, 33, 48) * 1e12, [33], attention(2))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("activation", ["linear", "gelu"])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(both, bad, activation):
    x, weight = normal(0, 8, 100), normal(1, 20, 100)
    x[:, :8] *= 100
    x[3, 8:20] = bad  # more than the exact channels can take
    more = {"int8": True, "activation": activation}
    y = result(both[0], x, [8], lambda k, x: k.linear("y", x, weight, weight[:, 0], **more))
    assert np.isfinite(y).all(1).tolist() == [row != 3 for row in range(8)]


def test_the_plain_kernels_do_what_numpy_does(plain):
    x, weight, (gain, bias) = normal(0, 9, 96), normal(1, 96, 96), normal(2, 2, 96)
    standard = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    normed = result(plain, x, [9], lambda k, x: k.norm(x, gain, bias, 0))
    np.testing.assert_allclose(normed, standard * gain + bias, atol=1e-5)

    expected = x @ weight.T + bias
    rough = result(plain, x, [9], lambda k, x: k.linear("y", x, weight, bias, int8=True))
    assert 1e-4 < np.linalg.norm(rough - expected) / np.linalg.norm(expected) < 0.02

    queries, keys, values = np.hsplit(x, 3)
    shares = np.exp(queries @ keys.T / np.sqrt(32))
    expected = shares / shares.sum(1, keepdims=True) @ values
    np.testing.assert_allclose(result(plain, x, [9], attention(1)), expected, atol=1e-5)


@pytest.mark.skipif(
    IS_SANITIZED or sys.platform != "linux" or not shutil.which("gcc"), reason="needs GCC on Linux"
)
def test_all_of_these_pass_under_the_sanitizers():
    library = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    environment = os.environ | {
        "CC": "gcc",
        "LD_PRELOAD": library,
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--noconftest",
        "-sq",
        "-p",
        "no:cacheprovider",
        __file__,
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
