"""Whole models on the native runtime, against torch."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from families import FAMILIES, write_small_model
from support import close, edit_json, topic_rows
from task_data import ROWS

import bertie
from bertie.batch import Batch
from bertie.inference.runners import Runners
from bertie.model.folder import ModelFolder
from bertie.outputs import Output
from bertie.runtimes.native import runner
from bertie.runtimes.native.library import installed_library, runnable_here
from bertie.settings import InferenceSettings

pytestmark = pytest.mark.skipif(not runnable_here(), reason="no kernel suits this CPU")
TEXTS = ["my van", "", "the courier was from oslo today, again and again", "we saw " * 200]
BOTH = ("native", "torch")


def error_of(rough, exact):
    return np.linalg.norm(rough - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("task", ROWS)
def test_every_task_matches_torch_and_nearly_does_in_int8(task, trained):
    model, rows = trained(task), ROWS[task](20)
    assert close(*(model.predict(rows, runtime=name) for name in BOTH))
    exact, rough = (model.evaluate(rows, runtime="native", int8=int8) for int8 in (False, True))
    assert close(rough, exact, 0.06)


def test_a_probe_matches_torch(probe):
    assert close(*(probe.predict(TEXTS, runtime=name) for name in BOTH))
    assert close(*(probe.embed(TEXTS, runtime=name, pooling="none") for name in BOTH))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"layers": [0]},
        {"layers": [1, -1, 0], "pooling": "words"},
        {"layers": [1, 2], "combine": "sum"},
    ],
)
def test_embeddings_match_torch(settings, pretrained):
    assert close(*(bertie.embed(pretrained, TEXTS, runtime=n, **settings) for n in BOTH))


def test_weighted_layers_match_torch(pretrained, tmp_path):
    settings = {"max_steps": 3, "lr": 0.1, "layers": [0, 2], "combine": "weighted"}
    model = bertie.finetune(ROWS["tag"](9), tmp_path, model=pretrained, **settings)
    assert close(*(model.predict(TEXTS, runtime=name) for name in BOTH))


@pytest.mark.parametrize("activation", ["gelu_new", "relu"])
def test_other_activations_match_torch(activation, copy_of_pretrained):
    edit_json(copy_of_pretrained / "config.json", hidden_act=activation)
    assert close(*(bertie.embed(copy_of_pretrained, TEXTS, runtime=n) for n in BOTH))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_torch_or_stays_on_onnx_runtime(family, tmp_path):
    model = bertie.load(write_small_model(family, "ForSequenceClassification", tmp_path))
    if family not in ("albert", "mpnet", "modernbert"):
        assert close(*(model.predict(TEXTS, runtime=name) for name in BOTH))
        assert bertie.inspect(model)["int8_kernel"] == runnable_here()[0]
        return
    with pytest.raises(bertie.InputError, match="lacks this model's arithmetic"):
        model.predict(TEXTS, runtime="native")
    assert model.predict(TEXTS, int8=True) == model.predict(TEXTS, int8=True, runtime="onnx")
    assert bertie.inspect(model)["int8_kernel"] is None


@pytest.mark.parametrize("ids", [[10**6], [-1], [5] * 511])
def test_a_token_outside_the_tables_is_never_looked_up(ids, pretrained, tokenizer):
    rows, options = {"states": np.array([0])}, InferenceSettings(runtime="native")
    native = Runners(ModelFolder(pretrained)).get((Output(name="states"),), options)
    with pytest.raises(IndexError, match="outside its table"):
        native(Batch.of_sequences([tokenizer.sequence(ids, None, rows)]))


def test_int8_runs_here_and_errs_no_more_than_on_onnx_runtime(pretrained):
    texts = [row["text"] for row in topic_rows(60)]
    exact, ours = bertie.embed(pretrained, texts), bertie.embed(pretrained, texts, int8=True)
    assert np.array_equal(ours, bertie.embed(pretrained, texts, int8=True, runtime="native"))
    theirs = bertie.embed(pretrained, texts, int8=True, runtime="onnx")
    assert 1e-4 < error_of(ours, exact) < 1.1 * error_of(theirs, exact)


def test_a_row_has_the_same_bits_with_any_neighbours_and_threads(pretrained, monkeypatch):
    monkeypatch.setattr(runner, "_PRODUCTS_A_THREAD", 1)
    texts, model = (
        [*TEXTS, *(row["text"] for row in topic_rows(40))],
        bertie.load(pretrained, int8=True),
    )
    alone = np.stack([model.embed(text, threads=1) for text in texts])
    ways = [{"threads": n, "token_budget": b} for n in (1, 2, 5) for b in (40, 20_000)] * 3
    with ThreadPoolExecutor(3) as pool:
        for together in pool.map(lambda way: model.embed(texts, **way), ways):
            assert np.array_equal(together, alone)


SHARING_EVERY_BATCH = """
import os, sys, threading, bertie
from bertie.runtimes.native import runner
runner._PRODUCTS_A_THREAD = 1
model = bertie.load(sys.argv[1], int8=True, threads=2)
first = model.embed("my van")
"""


def printed_by(script, model):
    command = [sys.executable, "-c", SHARING_EVERY_BATCH + script, model]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def test_a_thread_that_outlives_the_main_one_still_predicts(pretrained):
    script = """
def late():
    threading.main_thread().join()
    print((model.embed("my van") == first).all())
threading.Thread(target=late).start()
"""
    assert printed_by(script, pretrained) == "True\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_process_has_helpers_of_its_own(pretrained):
    script = """
model.embed(["my van"] * 50)
if not os.fork():
    is_same = (model.embed("my van") == first).all()
    print(is_same, any("bertie-kernels" in each.name for each in threading.enumerate()), flush=True)
    os._exit(0)
os.wait()
"""
    assert printed_by(script, pretrained) == "True True\n"


def test_a_weight_that_is_not_finite_is_reported(copy_of_pretrained):
    path = copy_of_pretrained / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors["bert.encoder.layer.0.intermediate.dense.weight"][5, 7] = np.nan
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(bertie.BertieError, match="not finite"):
        bertie.embed(copy_of_pretrained, "van", int8=True)


def test_without_kernels_int8_runs_on_onnx_runtime(pretrained, monkeypatch):
    assert installed_library().name == runnable_here()[0]
    monkeypatch.setattr(runner, "installed_library", lambda: None)
    ours, theirs = (bertie.embed(pretrained, TEXTS, int8=True, runtime=n) for n in ("auto", "onnx"))
    assert np.array_equal(ours, theirs)
    with pytest.raises(bertie.InputError, match="installed without kernels"):
        bertie.embed(pretrained, TEXTS, runtime="native")
