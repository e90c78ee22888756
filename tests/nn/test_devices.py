"""The logic for devices and platforms that are not here, tried with stand-ins."""

import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from support import close, random_examples, small_network, topic_rows

import bertie
from bertie.batch import Batch, Example
from bertie.nn import device as devices
from bertie.nn import runner
from bertie.nn.network import Network
from bertie.outputs import Output
from bertie.training import contrastive, loop


@pytest.fixture
def broken_card(monkeypatch):
    """This build of torch sees a card, and fails on using it."""
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a card")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    devices._works.cache_clear()
    yield
    devices._works.cache_clear()


def test_auto_passes_over_a_card_that_torch_cannot_use(broken_card, capsys):
    assert devices.pick_device("auto").type == "cpu"
    assert "cannot use the cuda device" in capsys.readouterr().err


def test_prediction_on_a_card_starts_with_the_self_check(classifier, monkeypatch):
    def failing(wanted, device):
        raise bertie.TrainingError(f"{device} failed its self-check")

    monkeypatch.setattr(runner, "pick_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(runner, "pick_precision", failing)
    with pytest.raises(bertie.TrainingError, match="cuda failed its self-check"):
        bertie.predict(classifier.path, "my van", device="cuda")


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory (9 GB)")]
)
def test_prediction_and_training_go_on_in_smaller_batches(
    error, classifier, pretrained, tmp_path, monkeypatch, capsys
):
    rows, forward = topic_rows(40), Network.forward
    expected = classifier.predict(rows)

    def within_memory(network, batch):
        if len(batch.ids) > 60:
            raise type(error)(*error.args)
        return forward(network, batch)

    monkeypatch.setattr(Network, "forward", within_memory)
    assert close(bertie.predict(classifier.path, rows, runtime="torch"), expected)
    assert bertie.finetune(rows, tmp_path, model=pretrained, max_steps=2).summary["steps"] == 2
    assert capsys.readouterr().err.count("Out of memory") >= 2
    with pytest.raises(bertie.TrainingError, match="max_length"):
        bertie.predict(classifier.path, "my van " * 50, runtime="torch")


@pytest.mark.parametrize(("half", "centre"), [(torch.bfloat16, 2000.0), (torch.float16, 250_000.0)])
def test_numbers_are_rescaled_in_full_precision(half, centre):
    output = Output(name="logits", size=1, mixer="pooler", loss="squared", scale=5.0, shift=centre)
    network, batch = small_network([output]).eval(), Batch.of_examples(random_examples(8))
    with torch.autocast("cpu", half):
        found = network(batch)["logits"]
    torch.testing.assert_close(found, network(batch)["logits"], atol=0.3, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_is_replaced_or_removed_while_it_is_mapped(
    corpus_file, pretrained, embedder, tmp_path, monkeypatch
):
    """Windows refuses that. Here the process's own list of mappings stands in for it."""
    mapped = []

    def watched(method):
        def run(path, *targets, **options):
            maps = Path("/proc/self/maps").read_text()
            mapped.extend(p for p in (path, *targets) if isinstance(p, Path) and f"{p}\n" in maps)
            return method(path, *targets, **options)

        return run

    monkeypatch.setattr("bertie.model.weights._CAN_REPLACE_MAPPED", False)
    monkeypatch.setattr(Path, "replace", watched(Path.replace))
    monkeypatch.setattr(Path, "unlink", watched(Path.unlink))
    model = tmp_path / "model"
    for start in (pretrained, model):
        bertie.prepare(corpus_file, tmp_path / "corpus", vocab=pretrained, overwrite=True)
        bertie.pretrain(corpus_file, model, model=start, max_steps=2, save_every=1, overwrite=True)
    bertie.finetune(topic_rows(30), model, model=model, overwrite=True, folds=2)
    bertie.export(model, tmp_path / "export", check=topic_rows(6))
    assert mapped == []


def test_prediction_on_a_mac_stays_on_the_cpu(classifier, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_works", lambda kind: True)
    assert devices.pick_device().type == "mps"
    for runtime in ("auto", "torch"):
        assert bertie.predict(classifier.path, "my van", runtime=runtime)["label"] == "delivery"


def test_a_job_that_fails_its_first_step_goes_on_on_the_cpu(
    pretrained, corpus, tmp_path, monkeypatch, capsys
):
    def weights(name):
        settings = {"model": pretrained, "max_steps": 3, "batch_size": 4}
        models = (
            bertie.finetune(topic_rows(12), tmp_path / name / "a", **settings),
            bertie.pretrain(corpus.folder, tmp_path / name / "b", max_examples=2, **settings),
        )
        return [(model.path / "model.safetensors").read_bytes() for model in models]

    plain, forward, to, moved = weights("plain"), Network.forward, Network.to, set()
    monkeypatch.setattr(loop, "needs_trial", lambda device: True)
    assert weights("passing") == plain
    assert "failed" not in capsys.readouterr().err

    def until_moved(network, batch):
        if network.training and network not in moved:
            raise NotImplementedError("this device lacks an operator")
        return forward(network, batch)

    def moving(network, device):
        moved.update([network] * isinstance(device, str))
        return to(network, device)

    monkeypatch.setattr(Network, "forward", until_moved)
    monkeypatch.setattr(Network, "to", moving)
    assert weights("failing") == plain
    assert capsys.readouterr().err.count("lacks an operator). Using the CPU") == 2


class AsOnMps(torch.overrides.TorchFunctionMode):
    """Refuses float64, as MPS does."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        assert getattr(result, "dtype", None) != torch.float64
        return result


def test_compared_losses_do_only_what_mps_can(monkeypatch):
    network = small_network([Output(name="logits", mixer="pooler", loss="cosent")]).train()
    singles = random_examples(8)
    pairs = [
        Example([*a.sequences, *b.sequences], {"logits": np.array([n / 3])}, a.weights)
        for n, (a, b) in enumerate(zip(singles[:4], singles[4:], strict=True))
    ]
    step, forward, with_gradients = loop.Step(pairs, 30), Network.forward, []
    with AsOnMps():
        assert loop.accumulate(network, step) > 0

    def watched(network, batch):
        with_gradients.append(torch.is_grad_enabled())
        with monkeypatch.context() as patch:
            patch.setattr(Network, "device", torch.device("cpu"))
            return forward(network, batch)

    monkeypatch.setattr(Network, "device", torch.device("mps"))
    monkeypatch.setattr(Network, "forward", watched)
    monkeypatch.setattr(contrastive, "seeded", lambda *_: nullcontext())
    loop.accumulate(network, step)
    assert with_gradients == [True] * 2 * len(step.batches)
