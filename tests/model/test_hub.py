"""Hub models, against a stand-in for the Hub that fills a real cache folder."""

import fnmatch
import hashlib
import json
import shutil
import socket

import httpx
import huggingface_hub
import numpy as np
import pytest
import transformers
from huggingface_hub.errors import GatedRepoError
from support import as_sentence_model, close, edit_json, topic_rows

import bertie
from bertie.model.hub import PINNED, SHORT_NAMES, Published
from bertie.workflows.finetune.base_models import BASE_MODELS

NAME = "owner/model"


class StandInHub:
    def __init__(self, cache, folder):
        self.root, self.revisions, self.online = (
            cache / "models--owner--model",
            {"main": folder},
            True,
        )

    def model_info(self, name, timeout):
        if not self.online:
            raise OSError("no route")

    def commit_of(self, revision):
        """Each folder that a branch has pointed to is a commit."""
        folder = self.revisions[revision or "main"]
        self.revisions[commit := hashlib.sha1(bytes(folder)).hexdigest()] = folder
        return commit

    def list_repo_files(self, name, revision=None):
        self.model_info(name, None)
        folder = self.revisions[revision or "main"]
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def snapshot_download(self, name, allow_patterns, revision=None):
        snapshot = self.root / "snapshots" / self.commit_of(revision)
        for file in self.list_repo_files(name, revision):
            if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns):
                (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
                if not (snapshot / file).exists():
                    shutil.copy(self.revisions[revision or "main"] / file, snapshot / file)
        (self.root / "refs").mkdir(exist_ok=True)
        (self.root / "refs" / (revision or "main")).write_text(snapshot.name)
        return str(snapshot)


@pytest.fixture
def hub(copy_of_pretrained, tmp_path, monkeypatch):
    hub = StandInHub(tmp_path / "cache", copy_of_pretrained)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    for name in ("model_info", "list_repo_files", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


def test_a_cache_that_transformers_filled_is_completed_or_said_to_be_incomplete(hub, capsys):
    as_sentence_model(hub.revisions["main"])
    hub.snapshot_download(NAME, ["config.json", "vocab.txt", "tokenizer*", "model.safetensors"])
    hub.online = False
    bertie.embed(NAME, "my van")
    assert "may be incomplete" in capsys.readouterr().err
    hub.online = True
    assert np.linalg.norm(bertie.embed(NAME, "my van")) == pytest.approx(1)


def test_a_complete_model_loads_offline_without_a_word(hub, classifier, capsys):
    hub.revisions["main"] = shutil.copytree(classifier.path, hub.root.parent / "theirs")
    edit_json(hub.revisions["main"] / "config.json", id2label={0: "export", 1: "b", 2: "c"})
    online = bertie.predict(NAME, "my van")
    hub.online = False
    capsys.readouterr()
    assert (bertie.predict(NAME, "my van"), capsys.readouterr().err) == (online, "")


def test_an_interrupted_download_of_shards_is_completed(hub, pretrained):
    folder = hub.revisions["main"]
    (folder / "model.safetensors").unlink()
    transformers.BertForPreTraining.from_pretrained(pretrained).save_pretrained(
        folder, max_shard_size="50KB"
    )
    hub.snapshot_download(NAME, ["*.json", "vocab.txt", "model-00001*"])
    assert close(bertie.embed(NAME, "my van"), bertie.embed(pretrained, "my van"))


def test_a_revision_and_a_subfolder(hub, classifier, cli, tmp_path):
    shutil.copytree(classifier.path, tmp_path / "v2/inner")
    hub.revisions["v2"], expected = tmp_path / "v2", classifier.predict("my van")
    assert bertie.load(NAME).task is None
    assert bertie.predict(NAME, "my van", revision="v2", subfolder="inner") == expected
    assert (
        json.loads(cli("predict", NAME, "my van", "--revision", "v2", "--subfolder", "inner")[1])
        == expected
    )
    hub.online = False
    assert bertie.predict(f"{NAME}/inner@v2", "my van") == expected


def test_a_gated_model_says_how_to_log_in(hub, monkeypatch):
    def gated(*_, **__):
        response = httpx.Response(401, request=httpx.Request("GET", "https://huggingface.co"))
        raise GatedRepoError("restricted", response=response)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", gated)
    with pytest.raises(bertie.ModelError, match=r"is gated.*hf auth login"):
        bertie.load(NAME)


def test_a_named_branch_is_refreshed_and_all_files_are_of_one_commit(hub, classifier, probe):
    hub.revisions["main"] = classifier.path
    opened = bertie.load(f"{NAME}@main")
    hub.revisions["main"] = probe.path
    assert opened.predict("my van") == classifier.predict("my van")
    assert bertie.predict(f"{NAME}@main", ["my van"] * 9) == probe.predict(["my van"] * 9)
    assert not list(hub.root.glob(".no_exist"))


def test_a_base_model_is_pinned_and_its_commit_and_licence_recorded(
    hub, embedder, classifier, monkeypatch
):
    hub.revisions["main"] = embedder
    monkeypatch.setitem(PINNED, NAME, Published(commit := hub.commit_of("main"), "cc-by-4.0"))
    hub.revisions["main"] = classifier.path
    model = bertie.finetune(topic_rows(30), model=NAME, method="probe", report=False)
    assert model.summary["commit"] == commit
    assert all(fact in (model.path / "README.md").read_text() for fact in (commit, "cc-by-4.0"))


def test_every_base_model_is_pinned_and_in_the_manual(request):
    manual = (request.config.rootpath / "docs/auto.md").read_text()
    for name in (base.model for base in BASE_MODELS):
        licence = PINNED[SHORT_NAMES.get(name, name)].licence
        assert any(f"`{name}`" in line and licence in line.lower() for line in manual.splitlines())


def test_a_silent_hub_is_asked_once_and_then_the_cache_is_used(hub, monkeypatch, capsys):
    expected = bertie.embed(f"{NAME}@main", "my van")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = huggingface_hub.HfApi(f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(huggingface_hub, "model_info", client.model_info)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
        monkeypatch.setattr("bertie.model.hub._PATIENCE_SECONDS", 0.2)
        assert close(bertie.embed(f"{NAME}@main", "my van"), expected)
    assert "the cached copy is used" in capsys.readouterr().err


def test_e5_gets_the_prompt_that_its_card_asks_for(embedder, tmp_path):
    e5 = shutil.copytree(embedder, tmp_path / "e5-small-v2")
    assert close(bertie.embed(e5, "my van"), bertie.embed(embedder, "query: my van"))
    assert close(bertie.embed(e5, "my van", query_prompt=""), bertie.embed(embedder, "my van"))
