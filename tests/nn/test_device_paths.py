"""What a GPU would do in prediction, shown with stand-ins on the CPU."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import close, random_examples, small_network, topic_rows

import bertie
from bertie.batch import Batch
from bertie.formats.tables.records import Record
from bertie.inference import predictor, runners
from bertie.nn import heads
from bertie.nn.kernels.selfcheck import with_gradients
from bertie.nn.runner import TorchRunner
from bertie.runtimes.base import Runner
from bertie.settings import PretrainSettings
from bertie.tasks.classify import Classify
from bertie.workflows.pretrain.budget import sized_to_budget, with_card_speed
from bertie.workflows.pretrain.migrations import migrated_settings

GPU_SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu.py"
TEXTS = [row["text"] for row in topic_rows(30, seed=1)]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_nearly_the_same_answers(precision, classifier):
    full, half = classifier.predict(TEXTS), classifier.predict(TEXTS, precision=precision)
    assert [row["label"] for row in half] == [row["label"] for row in full]
    assert 0 < max(abs(a["score"] - b["score"]) for a, b in zip(full, half, strict=True)) < 0.02
    with pytest.raises(bertie.InputError, match="runs on torch"):
        classifier.predict(TEXTS, precision=precision, int8=True)


def test_a_batch_that_overflows_runs_again_in_fp32():
    network, batch = small_network().eval(), Batch.of_examples(random_examples(4))
    with torch.no_grad():
        network.encoder.layers[0].expand.bias += 1e6
        with torch.autocast("cpu", torch.float16):
            assert not network(batch)["logits"].isfinite().all()
    half, full = (TorchRunner(network, precision=name)(batch) for name in ("fp16", "fp32"))
    assert np.array_equal(half["logits"], full["logits"])


def test_the_host_encodes_the_next_chunk_while_the_device_works(tokenizer, monkeypatch):
    encoded, encode = threading.Semaphore(0), Classify.encode

    def noted(self, records, tokenizer):
        encoded.release()
        return encode(self, records, tokenizer)

    class Device(Runner):
        """Its first batch ends only once a second chunk has been encoded."""

        token_budget, is_apart, calls = 10_000, True, 0

        def __call__(self, batch):
            self.calls += 1
            assert self.calls > 1 or all(encoded.acquire(timeout=20) for _ in range(2))
            return {"logits": batch.lengths[:, None] % 2 * np.array([1.0, -1]) - [0.5, 0]}

    monkeypatch.setattr(Classify, "encode", noted)
    monkeypatch.setattr(predictor, "_CHUNK_CHARACTERS", 300)
    model = predictor.Predictor(Classify(labels=("odd", "even")), tokenizer, Device())
    found = [row["label"] for row in model.predict(list(map(Record, TEXTS)))]
    assert found == [("even", "odd")[len(ids) % 2] for ids in tokenizer.ids(TEXTS)]


def test_a_device_averages_the_states_itself(embedder, monkeypatch):
    expected, start = bertie.embed(embedder, TEXTS), TorchRunner.__init__

    def apart(self, *arguments, **more):
        start(self, *arguments, **more)
        self.is_apart = True

    monkeypatch.setattr(TorchRunner, "__init__", apart)
    assert close(bertie.embed(embedder, TEXTS, runtime="torch"), expected)


def test_an_aligned_projection_is_the_plain_one(monkeypatch):
    projection, table = heads.TiedProjection(70), torch.randn(70, 8, requires_grad=True)
    x, widths, linear = torch.randn(5, 8), [], heads.linear
    plain = with_gradients(projection(x, table), [table, projection.bias])
    monkeypatch.setattr(heads, "needs_alignment", lambda device: True)
    monkeypatch.setattr(
        heads, "linear", lambda *given: widths.append(len(given[1])) or linear(*given)
    )
    torch.testing.assert_close(
        with_gradients(projection(x, table), [table, projection.bias]), plain
    )
    assert widths == [128]


def test_a_few_texts_do_not_look_for_a_card(classifier, monkeypatch):
    asked = []
    monkeypatch.setattr(runners, "is_cpu", lambda device: asked.append(device) or True)
    for texts in (TEXTS[:2], TEXTS):
        bertie.predict(classifier.path, texts)
    assert asked == ["cpu", "auto"]


def test_minutes_are_planned_by_the_cards_speed_which_a_resumed_run_keeps(monkeypatch):
    card, given = SimpleNamespace(type="cuda"), PretrainSettings(max_minutes=20)
    group, sizes = SimpleNamespace(on_main=lambda work: work()), []
    for peak in (1e13, 8e14):
        monkeypatch.setattr("bertie.nn.device.product_speed", lambda *_, peak=peak: peak)
        run = SimpleNamespace(device=card, precision="bf16", group=group, earlier_identity={})
        sizes.append(sized_to_budget(with_card_speed(given, run), "cuda", 10**11).size)
    assert sizes[0] != sizes[1]
    run.earlier_identity = {"operations_a_second": 3e12, "sampled_words": 0}
    resumed = with_card_speed(migrated_settings(given, run.earlier_identity), run)
    assert resumed.operations_a_second == 3e12


def test_without_a_gpu_the_gpu_command_says_so():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, GPU_SCRIPT], env=hidden, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "No CUDA GPU" in done.stderr


def test_the_gpu_command_rehearses_every_part():
    done = subprocess.run(
        [sys.executable, GPU_SCRIPT, "--rehearse"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for part in ("every verb", "fine-tuning", "pre-training", "embedding", "one text"):
        assert f"| {part}" in done.stdout
