"""Reloading, the model's hash, readiness, metrics of drift, and several workers."""

import json
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import topic_rows

import bertie
from bertie.folders.folder import ModelFolder

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
SHA = "x-bertie-model-sha"


@contextmanager
def served(folder, *flags):
    command = [sys.executable, "-m", "bertie", "serve", str(folder), "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = process.stderr.readline().split()[-1]
            with httpx.Client(base_url=address, trust_env=False, timeout=30) as client:
                yield client
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 0
        finally:
            process.kill()


def counts(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_across_a_reload_each_request_is_answered_by_one_model(classifier, probe, tmp_path):
    folder, texts = shutil.copytree(classifier.path, tmp_path / "model"), ["my van", "a refund"]
    expected = {
        ModelFolder(model.path).digest: [row["score"] for row in model.predict(texts)]
        for model in (classifier, probe)
    }
    old, new = expected
    with served(folder, "--reload") as client, ThreadPoolExecutor(4) as pool:
        assert client.get("/info").json()["model_sha"] == old

        def ask_until_it_changes(_):
            seen, deadline = [], time.monotonic() + 60
            while new not in seen and time.monotonic() < deadline:
                reply = client.post("/predict", json={"inputs": [[text] for text in texts]})
                seen.append(reply.headers[SHA])
                assert [row[0]["score"] for row in reply.json()] == pytest.approx(
                    expected[seen[-1]], abs=1e-5
                )
            return set(seen)

        asking = pool.map(ask_until_it_changes, range(4))
        # Written over in place, as cp does, and damaged at first.
        (folder / "model.safetensors").write_bytes(b"half")
        wait_until(lambda: ("bertie_reloads_total", "failed") in counts(client))
        shutil.copy(classifier.path / "model.safetensors", folder)
        relabelled = json.loads((classifier.path / "config.json").read_text())
        relabelled["bertie"]["weights_sha"] = "of weights that are still on their way"
        (folder / "config.json").write_text(json.dumps(relabelled))
        wait_until(lambda: counts(client)["bertie_reloads_total", "failed"] > 1)
        shutil.copytree(probe.path, folder, dirs_exist_ok=True)
        assert list(asking) == [{old, new}] * 4
        assert client.get("/info").json()["model_sha"] == new


def test_workers_share_their_counts_of_labels_and_flags(classifier):
    texts = [row["text"] for row in topic_rows(30)]
    scores = sorted(row["score"] for row in classifier.predict(texts))
    threshold = (scores[9] + scores[10]) / 2
    with served(classifier.path, "--workers", "2", "--review-below", str(threshold)) as client:
        for text in texts:
            client.post("/predict", json={"inputs": text}, headers={"connection": "close"})
        found = counts(client)
        assert [client.get(path).status_code for path in ("/live", "/ready")] == [200, 200]
    assert found["bertie_predictions_total",] == 30
    assert found["bertie_predicted_labels_total", "bug"] == 10
    assert found["bertie_flagged_total", "review"] == 10


def test_a_fault_in_a_worker_is_the_commands_own(classifier, cli, tmp_path):
    folder = shutil.copytree(classifier.path, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"half")
    code, _, said = cli("serve", folder, "--port", 0, "--workers", 2)
    assert code == 2
    assert "model.safetensors cannot be read" in said


def test_a_full_queue_is_alive_but_not_ready(classifier, monkeypatch):
    from fastapi.testclient import TestClient

    from bertie.serving.app import create_app
    from bertie.serving.service import Service

    settings = bertie.settings.ServeSettings(api_key="secret")
    with TestClient(create_app(Service(ModelFolder(classifier.path), settings))) as client:
        assert SHA not in client.get("/info").headers
        monkeypatch.setattr("bertie.serving.batcher.Batcher.is_full", True)
        assert [client.get(path).status_code for path in ("/live", "/ready")] == [200, 503]
