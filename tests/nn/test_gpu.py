"""`make gpu` runs these on a CUDA card. Those that can also run on the CPU do so too."""

import copy
from dataclasses import replace

import pytest
import torch
from families import FAMILIES, write_small_model
from support import NO_DROPOUT, close, random_examples, small_network, topic_rows
from task_data import ROWS

import bertie
from bertie.nn.compiled import compiled_layers
from bertie.nn.kernels.attention import flash_attention
from bertie.nn.kernels.dispatch import trusted
from bertie.nn.precision import checked_precision, pick_precision
from bertie.tasks import TASKS
from bertie.training.log import read_log
from bertie.training.loop import Step, Stepper, accumulate
from bertie.training.optimizer import Adam, check_fused
from bertie.training.plan import Plan
from bertie.training.state import Counters

NO_CARD = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda:0", marks=[pytest.mark.gpu, NO_CARD])], indirect=True
)

CUDA = torch.device("cuda:0")
PLAN = Plan(steps=9, lr=1e-3, batch_size=1, seed=0, token_budget=4096)


@pytest.fixture
def device(request):
    return torch.device(request.param)


def on_a_card(test):
    return pytest.mark.gpu(NO_CARD(test))


def gradient(network, precision="fp32"):
    scale = 1024 if precision == "fp16" else 1
    step = Step(random_examples(32, longest=100), 4096)
    accumulate(network.train(), step, precision=precision, loss_scale=scale)
    return torch.cat([p.grad.flatten().cpu() for p in network.parameters()]) / scale


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_size", [32, 64])
@on_a_card
def test_flash_attention_passes_its_self_check(dtype, head_size):
    if torch.cuda.get_device_capability(CUDA) < (8, 0):
        pytest.skip("FlashAttention needs an Ampere card or later")
    assert trusted(flash_attention, CUDA, dtype, head_size) is flash_attention


@on_each_device
def test_the_other_self_checks_pass(device):
    check_fused(device)
    assert checked_precision("fp16", device) == "fp16"


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("wanted", "tolerance"), [("fp32", 1e-3), ("fp16", 0.02), ("auto", 0.08)])
@on_each_device
def test_gradients_are_the_cpus(causal, wanted, tolerance, device):
    network = small_network(causal=causal, **NO_DROPOUT)
    found = gradient(copy.deepcopy(network).to(device), pick_precision(wanted, device))
    expected = gradient(network)
    assert (found - expected).norm() < tolerance * expected.norm()


@on_each_device
@pytest.mark.slow
def test_compiled_layers_give_the_same_gradients(device):
    plain, fast = (small_network(**NO_DROPOUT).to(device) for _ in range(2))
    backend = "inductor" if device.type == "cuda" else "aot_eager"  # which needs no C++ compiler
    with compiled_layers(fast.encoder, backend=backend) as is_sound:
        torch.testing.assert_close(gradient(fast), gradient(plain), atol=1e-4, rtol=1e-3)
    assert is_sound


@on_a_card
def test_a_step_never_waits_for_the_card():
    network, plan = small_network().to(CUDA), replace(PLAN, precision=pick_precision("auto", CUDA))
    counters = Counters(loss_scale=1024)
    stepper = Stepper(network, Adam(network, plan), plan, counters)
    step = stepper.pack(random_examples(32))
    stepper.start(step, plan.lr)  # the self-checks do wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        started = stepper.start(step, plan.lr)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stepper.finish(started)[0] > 0


@on_a_card
def test_a_card_that_is_really_full_halves_the_budget():
    network = small_network(hidden_size=256, intermediate_size=1024).to(CUDA)
    plan = replace(PLAN, token_budget=2**17)
    stepper = Stepper(network, Adam(network, plan), plan, Counters())
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved(CUDA) + 2**29
    torch.cuda.set_per_process_memory_fraction(
        room / torch.cuda.get_device_properties(CUDA).total_memory
    )
    try:
        loss, _ = stepper.finish(
            stepper.start(stepper.pack(random_examples(1000, longest=200)), 1e-3)
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert loss > 0
    assert stepper.token_budget < plan.token_budget


@pytest.mark.parametrize("task", ROWS)
@on_each_device
@pytest.mark.slow
def test_every_task_learns_on_the_device_and_scores_the_same_on_the_cpu(
    task, device, pretrained, tmp_path
):
    rows, metric = ROWS[task](64), TASKS[task]().metric
    settings = {"lr": 5e-3, "max_steps": 150, "batch_size": 16, "device": str(device)}
    model = bertie.finetune(
        rows, tmp_path, model=pretrained, valid=rows, keep_overlap=True, patience=0, **settings
    )
    on_cpu = bertie.evaluate(tmp_path, rows, device="cpu")[metric]
    assert on_cpu == pytest.approx(model.summary["valid"][metric], abs=0.02)
    assert on_cpu > 0.85


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@on_each_device
@pytest.mark.slow
def test_pre_training_learns_on_the_device(precision, device, corpus, tmp_path):
    if (device.type, precision) == ("cpu", "fp16"):
        pytest.skip("a CPU takes minutes over fp16")
    settings = {"size": "tiny", "max_length": 24, "max_steps": 300, "batch_size": 16}
    model = bertie.pretrain(
        corpus.folder, tmp_path, device=str(device), precision=precision, **settings
    )
    assert model.summary["valid"]["mlm_loss"] < 1


@pytest.mark.parametrize("family", FAMILIES)
@on_each_device
def test_every_family_learns_on_the_device(family, device, tmp_path, capsys):
    write_small_model(family, "Model", tmp_path / "start")
    settings = {"max_steps": 5, "lr": 1e-3, "device": str(device)}
    model = bertie.finetune(topic_rows(12), tmp_path / "out", model=tmp_path / "start", **settings)
    assert "failed its self-check" not in capsys.readouterr().err
    on_cpu = bertie.predict(model.path, "my van", device="cpu")
    assert close(model.predict("my van", runtime="torch")["scores"], on_cpu["scores"], 1e-2)


@pytest.mark.parametrize(
    "rows", [topic_rows(40), ROWS["regress"](40)], ids=["contrastive", "cosent"]
)
@on_each_device
def test_embedding_models_learn_on_the_device(rows, device, embedder, tmp_path, capsys):
    settings = {"max_steps": 20, "lr": 2e-3, "token_budget": 200, "device": str(device)}
    bertie.finetune(rows, tmp_path, model=embedder, task="embed", **settings)
    assert "failed its self-check" not in capsys.readouterr().err
    losses = [line["loss"] for line in read_log(tmp_path) if "loss" in line]
    assert losses[-1] < losses[0]


@on_each_device
def test_a_student_learns_on_the_device(device, classifier, tmp_path, capsys):
    settings = {
        "max_steps": 60,
        "lr": 3e-3,
        "variations": 0,
        "max_loss": 0.2,
        "device": str(device),
    }
    assert (
        bertie.distill(classifier, topic_rows(150, 1), tmp_path, layers=1, **settings).summary[
            "agreement"
        ]
        > 0.7
    )
    assert "failed its self-check" not in capsys.readouterr().err
