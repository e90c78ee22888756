"""A kill at any step of writing a folder leaves the whole old thing or the whole new one."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import transformers
from support import close, topic_rows

import bertie
from bertie.datasets.corpus.shards import Corpus
from bertie.model.folder import ModelFolder
from bertie.staging import locked, staged_folder

STEPS = ("replace", "rename", "unlink", "symlink", "link", "rmdir", "mkdir")


def contents(folder):
    """What any program finds there, apart from hidden files and a run's checkpoint."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        name.as_posix(): (folder / name).read_bytes()
        for name in names
        if not name.parts[0].startswith((".", "checkpoint", "unfinished"))
    }


@pytest.fixture
def kills(tmp_path, monkeypatch):
    """Copies a folder before each change to the file system: all that a kill could leave."""

    @contextmanager
    def watching(folder, has_links=True):
        copies, is_copying = [], False

        def stopping(name):
            step = getattr(os, name)

            def stopped(*arguments, **options):
                nonlocal is_copying
                if not is_copying:
                    is_copying = True
                    copies.append(shutil.copytree(folder, tmp_path / f"kill{len(copies)}", True))
                    is_copying = False
                    if name in ("symlink", "link") and not has_links:
                        raise OSError("this file system has no links")
                return step(*arguments, **options)

            return stopped

        with monkeypatch.context() as patch:
            for name in STEPS:
                patch.setattr(os, name, stopping(name))
            yield copies

    return watching


def sides(copies, old, new):
    """For each copy, whether it is the new one. It fails on a copy that is neither."""
    found = [[old, new].index(contents(copy)) for copy in copies]
    assert found == sorted(found)
    assert set(found) == {0, 1}
    return found


@pytest.mark.parametrize("has_links", [True, False])
def test_a_model_of_another_kind_is_replaced_whole(has_links, probe, pretrained, kills, tmp_path):
    out = shutil.copytree(probe.path, tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    old = contents(out)
    with kills(out, has_links) as copies:
        model = bertie.finetune(topic_rows(9), out, model=pretrained, max_steps=1, overwrite=True)
    new = contents(out)
    assert {"1_Pooling/config.json", "modules.json", "scope.safetensors"} <= old.keys() - new.keys()
    assert new["notes.txt"] == b"mine"
    assert {path.name for path in out.iterdir()} == new.keys()

    if not has_links:
        assert any("config.json" not in contents(copy) for copy in copies)
    answers = [probe.predict("my van"), model.predict("my van")]
    folders = [ModelFolder(copy) for copy in copies]  # without links, this finishes the swap
    for folder, side in zip(folders, sides(copies, old, new), strict=True):
        folder.require_whole()
        assert close(bertie.predict(folder.path, "my van"), answers[side])
    for copy in [copy for copy in copies if (copy / "config.json").is_symlink()][::5]:
        assert transformers.AutoModelForSequenceClassification.from_pretrained(copy).num_labels == 3
    for copy in copies:
        with locked(copy):
            pass
        assert contents(copy) in (old, new)
        assert not any(path.is_symlink() for path in copy.iterdir())


def test_a_kill_while_finishing_an_earlier_swap_is_safe_too(kills, tmp_path):
    out = tmp_path / "out"
    with staged_folder(out, "a") as staging:
        for name in "ab":
            (staging / name).write_text("old")
    old = contents(out)
    with kills(out) as copies, staged_folder(out, "a", ["a", "b"]) as staging:
        for name in "ac":
            (staging / name).write_text("new")
    stopped = [copy.rename(f"{copy}-first") for copy in copies]
    for folder in stopped:
        with kills(folder) as again, locked(folder):
            pass
        assert all(contents(copy) in (old, contents(out)) for copy in again)
        for copy in again:
            shutil.rmtree(copy)


def test_an_export_is_replaced_whole(probe, classifier, kills, tmp_path):
    bertie.export(probe, out := tmp_path / "out")
    old = contents(out)
    with kills(out) as copies:
        bertie.export(classifier, out, overwrite=True)
    sides(copies, old, contents(out))
    assert not (out / "1_Pooling").exists()


def test_a_corpus_is_replaced_whole(corpus, pretrained, kills, tmp_path):
    out = shutil.copytree(corpus.folder, tmp_path / "out")
    old = contents(out)
    with kills(out) as copies:
        bertie.prepare([{"text": "My van. The parcel."}] * 3, out, vocab=pretrained, overwrite=True)
    documents = [Corpus(copy).manifest["documents"] for copy in copies]
    assert documents == [(60, 3)[side] for side in sides(copies, old, contents(out))]


def test_pre_training_replaces_its_snapshots_with_its_model(corpus, pretrained, kills, tmp_path):
    settings = {"model": pretrained, "max_steps": 2, "batch_size": 2, "max_examples": 2}
    bertie.pretrain(corpus.folder, out := tmp_path / "out", snapshots=[0.5], **settings)
    old = contents(out)
    with kills(out) as copies:
        bertie.pretrain(corpus.folder, out, snapshots=[0.25], overwrite=True, **settings)
    sides(copies, old, contents(out))
    assert [path.name for path in (out / "snapshots").iterdir()] == ["0.25"]


def test_glue_keeps_its_results_until_it_has_new_ones(pretrained, kills, tmp_path):
    data = Path(__file__).parents[1] / "stored/2/glue-data"
    settings = {"model": pretrained, "max_steps": 1, "report": False}
    bertie.glue(data, out := tmp_path / "out", **settings)
    old = contents(out)
    with kills(out) as copies:
        bertie.glue(data, out, seed=1, overwrite=True, **settings)
    sides(copies, old, contents(out))
    assert [path.name for path in (out / "SST-2").iterdir()] == ["lr-default-seed-1"]


def test_a_strangers_plan_reaches_no_file_outside_the_folder(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    (swap := tmp_path / "model/.bertie-swap").mkdir(parents=True)
    plan = {"marker": "config.json", "arriving": [], "leaving": ["../mine.txt"]}
    (swap / "plan.json").write_text(json.dumps(plan))
    with pytest.raises(bertie.ModelError, match=r"no config\.json"):
        bertie.load(tmp_path / "model")
    assert (tmp_path / "mine.txt").exists()
