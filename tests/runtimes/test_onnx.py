import os

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from support import SHAPE, close, edit_json, topic_rows
from task_data import ROWS

import bertie
from bertie.batch import Batch
from bertie.cpu import cpu_quota
from bertie.inference.runners import Runners
from bertie.model.folder import ModelFolder
from bertie.outputs import Output
from bertie.runtimes.native.library import runnable_here
from bertie.runtimes.onnx.graph import Graph
from bertie.runtimes.onnx.int8 import LARGEST_WEIGHT, Int8
from bertie.runtimes.onnx.session import Session
from bertie.settings import InferenceSettings
from bertie.tasks.objective import Objective

TEXTS = ["my van", "", "the courier was from oslo today, again and again", "we saw " * 200]


@pytest.mark.parametrize("task", ROWS)
def test_every_task_matches_torch(task, trained):
    rows = ROWS[task](20)
    assert close(*(trained(task).predict(rows, runtime=name) for name in ("onnx", "torch")))


@pytest.mark.parametrize("inputs", [["my [MASK] was [MASK]", "[MASK]"], [("we saw", "the van")]])
def test_the_pretrained_heads_match_torch(inputs, pretrained):
    assert close(*(bertie.predict(pretrained, inputs, runtime=name) for name in ("onnx", "torch")))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pooling": "cls"},
        {"layers": [0]},
        {"layers": [1, -1, 0], "pooling": "words"},
        {"layers": [1, 2], "combine": "sum"},
    ],
)
def test_embeddings_match_torch(settings, pretrained):
    assert close(
        *(bertie.embed(pretrained, TEXTS, runtime=n, **settings) for n in ("onnx", "torch"))
    )


@pytest.mark.parametrize("activation", ["gelu_new", "relu", "silu"])
def test_other_activations_match_torch(activation, copy_of_pretrained):
    edit_json(copy_of_pretrained / "config.json", hidden_act=activation)
    assert close(*(bertie.embed(copy_of_pretrained, TEXTS, runtime=n) for n in ("onnx", "torch")))


@pytest.fixture(scope="module", params=["onnx", *["native"] * bool(runnable_here())])
def runners(request, pretrained):
    folder = ModelFolder(pretrained)
    outputs = (*Objective().outputs(folder.config), Output(name="states", layers=(1,)))
    return [
        Runners(folder).get(outputs, InferenceSettings(runtime=n)) for n in (request.param, "torch")
    ]


@given(st.lists(st.lists(st.booleans(), max_size=12), min_size=1, max_size=5))
def test_any_choice_of_rows_matches_torch(runners, tokenizer, choices):
    sequences = []
    for chosen in choices:
        rows = {"words": np.flatnonzero(chosen), "is_next": np.array([0]), "states": np.array([1])}
        sequences.append(tokenizer.sequence(range(10, 10 + len(chosen)), [7], rows))
    ours, theirs = (runner(Batch.of_sequences(sequences)) for runner in runners)
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, atol=1e-4)


def test_a_missing_tensor_is_refused_alike(copy_of_pretrained):
    path = copy_of_pretrained / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    del tensors["bert.encoder.layer.1.output.dense.bias"]
    safetensors.numpy.save_file(tensors, path)
    for runtime in ("onnx", "torch"):
        with pytest.raises(bertie.ModelError, match=r"lacks 1 tensor.*layer\.1\.output"):
            bertie.embed(copy_of_pretrained, "van", runtime=runtime)


def test_weighted_layers_run_on_onnx_and_a_bilstm_falls_back(pretrained, tmp_path):
    settings = {"model": pretrained, "max_steps": 3, "lr": 0.1, "layers": [0, 2], "overwrite": True}
    model = bertie.finetune(ROWS["tag"](9), tmp_path, combine="weighted", **settings)
    assert close(*(model.predict(TEXTS, runtime=name) for name in ("onnx", "torch")))
    model = bertie.finetune(ROWS["tag"](9), tmp_path, head="bilstm", **settings)
    assert model.predict(TEXTS) == model.predict(TEXTS, runtime="torch")
    with pytest.raises(bertie.InputError, match="only on torch"):
        model.predict(TEXTS, int8=True)


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-5), (True, 1e-3)])
def test_an_answer_does_not_depend_on_its_neighbours(int8, tolerance, classifier):
    texts = [row["text"] for row in topic_rows(20)]
    model = bertie.load(classifier.path, int8=int8, runtime="onnx")
    alone = [model.predict(text) for text in texts]
    together = model.predict([*texts, "the " * 500], token_budget=20_000)
    assert close(alone, together[:-1], tolerance)


def test_int8_is_close_to_fp32_and_not_equal(pretrained):
    exact, rough = (
        bertie.embed(pretrained, TEXTS, int8=int8, runtime="onnx") for int8 in (False, True)
    )
    assert 1e-4 < np.linalg.norm(rough - exact) / np.linalg.norm(exact) < 0.03


SITE = "encoder.layers.0.input"


def int8_product(x, weight):
    graph = Graph()
    kernels = Int8(graph, bertie.EncoderConfig(**SHAPE), {SITE: np.abs(x).max(0)})
    (product,) = kernels.project(
        SITE, graph.input("x", np.float32, "rows", x.shape[1]), [(weight, None)]
    )
    graph.output("y", product, "rows", len(weight))
    return Session(graph, 1).run(["y"], {"x": x})[0]


def test_int8_cannot_saturate():
    x, weight = np.ones((4, 256), np.float32), np.ones((16, 256), np.float32)
    assert 2 * 255 * LARGEST_WEIGHT < 2**15
    for sign in (1, -1):
        np.testing.assert_allclose(int8_product(x, sign * weight), sign * 256, rtol=1e-5)


def test_int8_is_not_spoilt_by_huge_channels_or_rows():
    generator = np.random.default_rng(0)
    x, weight = (generator.normal(size=(rows, 256)).astype(np.float32) for rows in (8, 32))
    x[:, [3, 77]] *= 1000
    x[0] *= 100
    x[1] = 0
    weight[:, [3, 77]] /= 1000
    errors = np.linalg.norm(int8_product(x, weight) - x @ weight.T, axis=1)
    assert (errors <= 0.03 * np.linalg.norm(x @ weight.T, axis=1) + 1e-6).all()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, None),
        ({"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "150000 100000"}, 2),
        (
            {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        (
            {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            None,
        ),
    ],
)
def test_threads_follow_a_containers_quota_on_a_large_host(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert cpu_quota(tmp_path) == expected
