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
from support import edit_json, topic_rows

import bertie
from bertie.model.folder import ModelFolder
from bertie.serving.service import Service
from bertie.serving.watcher import Watcher
from bertie.settings import ServeSettings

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


@pytest.mark.parametrize(
    "fault", ["old scope", "no scope", "old tokeniser", "another task", "release 0.2.0, no scope"]
)
def test_a_half_copied_folder_is_not_served(fault, probe, trained, tmp_path):
    folder, outcomes = shutil.copytree(probe.path, tmp_path / "model"), []
    old = Service(ModelFolder(folder), ServeSettings(reload=True))
    watcher = Watcher(old, outcomes.append)
    new = bertie.finetune(
        topic_rows(30, 1), tmp_path / "new", model=probe.path, method="probe"
    ).path
    half = shutil.copytree(new, tmp_path / "half")
    if fault == "old scope":
        shutil.copy(probe.path / "scope.safetensors", half)
    elif fault == "old tokeniser":
        (half / "tokenizer.json").write_text(
            (new / "tokenizer.json").read_text().replace('"van"', '"car"')
        )
    elif fault == "another task":
        half = trained("tag").path
    else:
        (half / "scope.safetensors").unlink()
        (folder / "scope.safetensors").unlink()
        if "release" in fault:
            own = json.loads((half / "config.json").read_text())["bertie"]
            edit_json(half / "config.json", bertie=own | {"files": {}})
    try:
        shutil.copytree(half, folder, dirs_exist_ok=True)
        wait_until(lambda: outcomes)
        assert (set(outcomes), watcher.service) == ({"failed"}, old)
        shutil.copytree(new, folder, dirs_exist_ok=True)
        wait_until(lambda: "loaded" in outcomes)
    finally:
        watcher.close()
    assert watcher.service.digest == ModelFolder(new).digest


def test_a_public_address_needs_a_key_or_a_flag(classifier, cli, monkeypatch):
    def no_socket(address, **_):
        raise OSError(f"it would listen on {address[0]}")

    monkeypatch.setattr("socket.create_server", no_socket)
    monkeypatch.delenv("BERTIE_API_KEY", raising=False)
    words = ["serve", classifier.path, "--host", "0.0.0.0"]
    code, _, said = cli(*words)
    assert code == 2
    assert "--api-key or BERTIE_API_KEY, or allow that with --no-api-key" in said
    for flags in (["--no-api-key"], ["--api-key", "secret"]):
        assert "would listen on 0.0.0.0" in cli(*words, *flags)[2]
