"""Each shortcut against its plain form, and all of the GPU path that a CPU can show."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import NO_DROPOUT, random_examples, small_network, topic_rows
from task_data import tag_rows
from torch.nn import functional

import bertie
from bertie.batch import offsets_of
from bertie.model.folder import ModelFolder
from bertie.nn import compiled, pack, precision
from bertie.nn.encoder import Layer
from bertie.nn.kernels import dispatch as attention
from bertie.nn.kernels import linear as products
from bertie.nn.kernels.attention import flash_attention, portable_attention
from bertie.nn.kernels.grid import Grid, gpu_blocks
from bertie.nn.kernels.selfcheck import with_gradients
from bertie.training import optimizer
from bertie.training.loop import Step, Stepper, accumulate, train
from bertie.training.losses import VocabularyLoss
from bertie.training.monitor import Monitor
from bertie.training.optimizer import Adam
from bertie.training.plan import Plan
from bertie.training.state import Counters
from bertie.training.stream import ShuffledEpochs

CPU = torch.device("cpu")
PLAN = Plan(steps=4, lr=1e-3, batch_size=32, seed=0, token_budget=2048)


def trained(network, plan=PLAN):
    train(network, ShuffledEpochs(random_examples(64), plan.batch_size, 0), plan, Monitor())
    return network.state_dict()


def gradient(network, examples=None, **settings):
    accumulate(network.train(), Step(examples or random_examples(40), 2048), **settings)
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters()])


def with_memory_for(network, tokens):
    """It fails in the backward pass, when part of the gradient has already been added."""

    def watch(module, inputs, output):
        def refuse(_):
            raise torch.OutOfMemoryError

        if len(output) > tokens:
            output.register_hook(refuse)

    network.encoder.layers[0].register_forward_hook(watch)
    return network


needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.fixture
def always_onednn(monkeypatch):
    """Whatever the CPU, and however small the product."""
    monkeypatch.setattr(products, "_is_amd_with_avx512", lambda: True)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(products, "_FEWEST_MULTIPLICATIONS", 1)
    products.prefers_onednn.cache_clear()
    yield
    products.prefers_onednn.cache_clear()


@needs_onednn
@given(st.tuples(*[st.integers(1, 70)] * 3), st.sets(st.integers(0, 2), min_size=1), st.booleans())
def test_onednn_products_and_their_gradients_are_the_plain_ones(sizes, trainable, has_bias):
    rows, inputs, outputs = sizes
    drawn = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    tensors = [drawn(inputs, rows).T, drawn(outputs, inputs), drawn(outputs) if has_bias else None]
    wanted = [tensors[i if has_bias else i % 2].requires_grad_() for i in trainable]
    fast, plain = products.OneDnnLinear.apply(*tensors), functional.linear(*tensors)
    torch.testing.assert_close(
        with_gradients(fast, wanted), with_gradients(plain, wanted), rtol=1e-4, atol=1e-4
    )


@needs_onednn
def test_a_network_has_the_same_gradient_with_onednn(always_onednn, monkeypatch):
    assert "OneDnn" in products.Dense(4, 4)(torch.ones(2, 4)).grad_fn.name()
    fast = gradient(small_network(**NO_DROPOUT))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert "OneDnn" not in products.Dense(4, 4)(torch.ones(2, 4)).grad_fn.name()
    torch.testing.assert_close(fast, gradient(small_network(**NO_DROPOUT)))


def test_a_wrong_onednn_product_gives_way_to_torchs(always_onednn, monkeypatch, caplog):
    monkeypatch.setattr(products, "_product", lambda x, weight, bias=None: x @ weight.T)
    x, layer = torch.ones(2, 4), products.Dense(4, 4)
    assert torch.equal(layer(x), functional.linear(x, layer.weight, layer.bias))
    assert "oneDNN failed its self-check" in caplog.text


def test_the_vocabulary_loss_is_cross_entropy():
    logits = torch.randn(6, 500, generator=torch.Generator().manual_seed(0)) * 3
    logits[0, 0] = -200  # its probability underflows
    targets, weights = torch.tensor([0, 7, 7, 499, 3, 1]), torch.arange(1.0, 7)
    logits.requires_grad_()
    losses = [
        VocabularyLoss.apply(logits, targets),
        functional.cross_entropy(logits, targets, reduction="none"),
    ]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss @ weights, logits) for loss in losses))


def test_running_out_of_memory_halves_the_budget_and_changes_nothing(capsys):
    roomy = trained(small_network(**NO_DROPOUT))
    cramped = trained(with_memory_for(small_network(**NO_DROPOUT), 100))
    torch.testing.assert_close(cramped, roomy, atol=1e-4, rtol=0)
    said = capsys.readouterr().err
    assert "at most 256 tokens" in said
    assert 0 < said.count("Out of memory") <= 3  # the budget is remembered


def test_one_example_that_does_not_fit_is_an_error_with_a_remedy():
    with pytest.raises(bertie.TrainingError, match=r"one example.*checkpoint_activations"):
        trained(with_memory_for(small_network(), 10))


@given(st.integers(1, 2**16))
def test_a_bucket_holds_its_rows_and_wastes_little(rows):
    size = compiled.bucket(rows)
    assert rows <= size <= max(1.25 * rows, compiled.SMALLEST_BUCKET)
    assert compiled.bucket(size) == size


def test_buckets_are_few():
    assert len({compiled.bucket(rows) for rows in range(1, 2**16 + 1)}) == 33


def test_compiled_layers_see_only_buckets_and_give_the_same_gradient():
    rows_seen = []

    def backend(graph, inputs):
        rows_seen.append(max(len(x) for x in inputs if isinstance(x, torch.Tensor)))
        return graph

    torch.compiler.reset()
    batches = [random_examples(40, seed) for seed in range(6)]
    plain, fast = (small_network(num_hidden_layers=3, **NO_DROPOUT) for _ in range(2))
    with compiled.compiled_layers(fast.encoder, backend=backend) as is_sound:
        rows_seen.clear()
        for batch in batches:
            torch.testing.assert_close(gradient(fast, batch), gradient(plain, batch))
    lengths = {sum(example.tokens for example in batch) for batch in batches}
    assert is_sound
    assert sorted(rows_seen) == sorted(set(map(compiled.bucket, lengths)))
    assert len(rows_seen) < len(lengths)
    assert "after_attention" not in vars(fast.encoder.layers[0])


def test_a_compiler_that_is_wrong_is_not_used(capsys):
    def backend(graph, inputs):
        return lambda *tensors: [1.1 * result for result in graph(*tensors)]

    torch.compiler.reset()
    plain, fast = small_network(**NO_DROPOUT), small_network(**NO_DROPOUT)
    with compiled.compiled_layers(fast.encoder, backend=backend) as is_sound:
        assert torch.equal(gradient(fast), gradient(plain))
    assert not is_sound
    assert "torch.compile failed its self-check" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "dtype", "scale"), [("bf16", torch.bfloat16, 1), ("fp16", torch.float16, 1024)]
)
def test_autocast_lowers_the_products_and_keeps_the_gradient(name, dtype, scale):
    network, seen = small_network(**NO_DROPOUT), set()
    network.encoder.layers[0].expand.register_forward_hook(lambda _, x, y: seen.add(y.dtype))
    found = gradient(network, precision=name, loss_scale=scale) / scale
    expected = gradient(small_network(**NO_DROPOUT))
    assert (seen, found.dtype) == ({dtype}, torch.float32)
    assert 0 < (found - expected).norm() < 0.05 * expected.norm()


def test_an_fp16_overflow_skips_the_step_and_lowers_the_scale():
    network, plan, counters = (
        small_network(),
        replace(PLAN, precision="fp16"),
        Counters(loss_scale=2.0**24),
    )
    stepper, changed = Stepper(network, Adam(network, plan), plan, counters), []
    for _ in range(12):
        before = network.encoder.pooler.weight.clone()
        started = stepper.start(stepper.pack(random_examples(8)), plan.lr)
        counters.step += 1
        stepper.finish(started)
        changed.append(not torch.equal(before, network.encoder.pooler.weight))
    assert (changed[0], changed[-1]) == (False, True)
    assert counters.loss_scale == 2.0 ** (24 - changed.count(False))


@pytest.mark.parametrize(
    ("capability", "expected"), [((9, 0), "bf16"), ((7, 5), "fp16"), ((6, 1), "fp32")]
)
def test_the_precision_suits_the_card(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(precision, "checked_precision", lambda wanted, device: wanted)
    assert precision.pick_precision("auto", torch.device("cuda")) == expected
    assert precision.pick_precision("auto", CPU) == "fp32"


def test_a_precision_that_is_wrong_falls_back_to_fp32(monkeypatch, capsys):
    check = precision.checked_precision.__wrapped__
    assert [check(name, CPU) for name in ("bf16", "fp16", "fp32")] == ["bf16", "fp16", "fp32"]
    linear = functional.linear
    monkeypatch.setattr(
        functional, "linear", lambda *x: linear(*x) * (1 + torch.is_autocast_enabled("cpu"))
    )
    assert check("bf16", CPU) == "fp32"
    assert "bf16 failed its self-check" in capsys.readouterr().err


def test_the_fused_optimiser_passes_its_check_and_the_unfused_one_trains_alike(monkeypatch):
    optimizer.check_fused(CPU)
    fused = trained(small_network())
    monkeypatch.setattr(optimizer, "_can_fuse", lambda device: False)
    torch.testing.assert_close(trained(small_network()), fused, atol=1e-4, rtol=0)


def without_dropout(query, key, value, grid, queries, rate):
    return portable_attention(query, key, value, grid, queries, 0.0)


def with_other_dropout_backward(*inputs):
    first, second = portable_attention(*inputs), portable_attention(*inputs)
    return second + (first - second).detach()


def never_causal(query, key, value, grid, queries, rate):
    plain = Grid(grid.keys.offsets, grid.heads, query.shape[1], CPU)
    return portable_attention(
        query, key, value, *((plain, plain.keys) if grid.causal else (grid, queries)), rate
    )


@pytest.mark.parametrize(
    "kernel", [flash_attention, without_dropout, with_other_dropout_backward, never_causal]
)
def test_an_attention_kernel_that_fails_its_self_check_gives_way(kernel, monkeypatch, capsys):
    network, batch = small_network().eval(), pack(torch.arange(5, 45).view(2, 20))
    expected, state = network.encoder(batch), torch.get_rng_state()
    monkeypatch.setattr(attention, "_device_kernel", lambda *key: attention.trusted(kernel, *key))
    assert torch.equal(network.encoder(batch), expected)
    assert "attention failed its self-check" in capsys.readouterr().err
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_kernel_is_trusted_even_in_inference(dtype):
    with torch.inference_mode():
        assert attention.trusted(portable_attention, CPU, dtype, 64) is portable_attention


def test_a_gpus_blocks_bound_the_padding_and_fit_one_launch():
    lengths = np.array([10] * 7000 + [512, 300, 40, 1])
    blocks = gpu_blocks(lengths, heads=12)
    assert sorted(np.concatenate(blocks)) == list(range(len(lengths)))
    assert all(
        len(own) * 12 < 2**16 and lengths[own].max() < 2 * lengths[own].min() for own in blocks
    )
    assert len(blocks) == 5


def test_the_flash_call_fits_torchs_signature():
    grid = Grid(offsets_of([5, 3]), 2, 16, torch.device("meta"))
    query, key = (torch.empty(rows, 16, device="meta", dtype=torch.bfloat16) for rows in (2, 8))
    queries = grid.queries(grid.keys.offsets[:-1])
    assert flash_attention(query, key, key, grid, queries, 0.1).shape == (2, 16)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (topic_rows(40), {"freeze": 1}),
        (topic_rows(40), {"freeze": 2}),
        (tag_rows(40), {"head": "bilstm", "layers": [0, -1], "combine": "weighted"}),
        (tag_rows(40), {"freeze": 1, "layers": [0, 2]}),
    ],
)
def test_frozen_layers_run_once_and_the_result_is_the_same(
    rows, settings, pretrained, tmp_path, monkeypatch
):
    forward, frozen_tokens = Layer.forward, []

    def counted(layer, x, *others):
        frozen_tokens.append(len(x) * (not layer.query.weight.requires_grad))
        return forward(layer, x, *others)

    def run(name):
        frozen_tokens.clear()
        plan = {
            "epochs": 10,
            "batch_size": 8,
            "lr": 1e-3,
            "recipe": "paper",
            "bias_correction": True,
        }
        bertie.finetune(rows, tmp_path / name, model=pretrained, **plan, **settings)
        return ModelFolder(tmp_path / name).tensors(), sum(frozen_tokens)

    monkeypatch.setattr(Layer, "forward", counted)
    reused, once = run("reused")
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Full", (), {"free": 0}))
    recomputed, every_epoch = run("recomputed")
    torch.testing.assert_close(reused, recomputed, atol=2e-4, rtol=0)
    assert 0 < once < every_epoch / 4
    assert json.loads((tmp_path / "reused/run.json").read_text())["summary"]["steps"] == 50
