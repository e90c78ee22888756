"""Saving and loading away from a local disk and a quiet process."""

import errno
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import pytest
from support import edit_json, topic_rows

import bertie
from bertie import staging
from bertie.inference import runners
from bertie.runtimes.native import library


def test_a_model_is_saved_where_permissions_cannot_be_set(embedder, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    for call in ("chmod", "link", "symlink", "utime"):
        monkeypatch.setattr(os, call, refuse)
    for overwrite in (False, True):
        settings = {"model": embedder, "method": "probe", "overwrite": overwrite}
        model = bertie.finetune(topic_rows(30), tmp_path / "m", **settings)
        model.predict(["my van"], out=tmp_path / "out.csv", overwrite=overwrite)
    assert "delivery" in (tmp_path / "out.csv").read_text()


def test_a_place_that_cannot_be_written_is_refused_first_with_its_cause(
    classifier, write, monkeypatch
):
    monkeypatch.setattr(runners, "build_runner", None)
    out = write("plain", "") / "out.csv"
    with pytest.raises(bertie.InputError, match=r"Cannot write .*out.csv: .*\. Choose another"):
        bertie.predict(classifier.path, ["my van"], out=out)


def test_a_second_writer_of_one_file_is_refused_at_once(classifier, tmp_path):
    with (
        staging.locked_file(tmp_path / "out.csv"),
        pytest.raises(bertie.InputError, match="Another run"),
    ):
        classifier.predict(["my van"], out=tmp_path / "out.csv")
    classifier.predict(["my van"], out=tmp_path / "out.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]


def test_a_reader_mends_a_swap_that_was_cut_short(classifier, probe, tmp_path, monkeypatch):
    out, switch = classifier.save(tmp_path / "m"), staging._switch_links

    def killed(*arguments):
        switch(*arguments)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(staging, "_switch_links", killed)
        probe.save(out, overwrite=True)
    assert (out / "config.json").is_symlink()
    assert bertie.predict(out, "my van") == probe.predict("my van")
    assert not any(path.is_symlink() or path.name.startswith(".") for path in out.iterdir())


def test_a_folder_that_has_lost_its_scope_is_refused(probe, tmp_path):
    (probe.save(tmp_path / "m") / "scope.safetensors").unlink()
    with pytest.raises(bertie.ModelError, match="has lost its scope"):
        bertie.predict(tmp_path / "m", "my van")


def test_sigterm_leaves_no_scratch_of_a_sheet(classifier, write, tmp_path):
    source, scratch = write("in.csv", "text\n" + "my van is late\n" * 200_000), tmp_path / "scratch"
    scratch.mkdir()
    command = ["predict", classifier.path, "--input", source, "--out", tmp_path / "out.xlsx"]
    process = subprocess.Popen(
        [sys.executable, "-m", "bertie", *command], env=os.environ | {"TMPDIR": str(scratch)}
    )
    while process.poll() is None and not any(scratch.glob("bertie-*/*")):
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 128 + signal.SIGTERM
    assert not list(scratch.glob("bertie-*"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "scratch"]


def test_odd_configs_get_a_clear_error(copy_of_pretrained):
    edit_json(copy_of_pretrained / "config.json", layer_norm_eps=0)
    with pytest.raises(bertie.ModelError, match="layer_norm_eps"):
        bertie.embed(copy_of_pretrained, "my van")


def test_a_pair_on_one_segment_type_gets_a_clear_error(copy_of_pretrained):
    import safetensors.numpy

    file, name = (
        copy_of_pretrained / "model.safetensors",
        "bert.embeddings.token_type_embeddings.weight",
    )
    tensors = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file(tensors | {name: tensors[name][:1]}, file)
    edit_json(copy_of_pretrained / "config.json", type_vocab_size=1)
    assert bertie.embed(copy_of_pretrained, "my van").ndim == 1
    with pytest.raises(bertie.ModelError, match="cannot read pairs"):
        bertie.embed(copy_of_pretrained, "my van", pair="a crash")


def test_kernels_that_do_not_load_are_passed_over(write, monkeypatch, capsys):
    monkeypatch.setattr(library, "runnable_here", lambda: ["avx2"])
    monkeypatch.setattr(library, "library_in", lambda *_: write("kernels-avx2.so", "no library"))
    assert library.installed_library.__wrapped__() is None
    assert "does not load" in capsys.readouterr().err


@pytest.mark.skipif(library.installed_library() is None, reason="needs the kernels")
def test_the_wheels_own_test_runs_the_kernels(request):
    subprocess.run(
        [sys.executable, request.config.rootpath / "scripts/check_kernels.py"], check=True
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_loads_gets_a_model_that_answers(classifier, monkeypatch):
    model, loading, build = bertie.load(classifier.path), threading.Event(), runners.build_runner

    def slowly(*arguments):
        loading.set()
        time.sleep(0.3)
        return build(*arguments)

    monkeypatch.setattr(runners, "build_runner", slowly)
    (thread := threading.Thread(target=model.predict, args=["my van"])).start()
    loading.wait()
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(model.predict("my van")["label"] != "delivery")
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_notebooks_cell_needs_no_folder_and_can_be_run_twice(embedder, classifier, tmp_path):
    for _ in range(2):
        model = bertie.finetune(topic_rows(30), model=embedder, method="probe", report=False)
        scratch, expected = model.path, model.predict("my van")
        with pytest.raises(bertie.InputError, match="save"):
            pickle.dumps(model)
        assert model.save(tmp_path / "m") == model.path
    assert pickle.loads(pickle.dumps(model)).predict("my van") == expected
    assert json.loads((tmp_path / "m/run.json").read_text())["summary"]["method"] == "probe"
    assert (tmp_path / "m-learnt.safetensors").exists()
    with pytest.raises(bertie.InputError, match="overwrite"):
        classifier.save(tmp_path / "m")
    del model
    assert not scratch.exists()


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOTSUP])
def test_a_drive_without_locks_can_be_written_to(number, classifier, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", refuse)
    classifier.save(tmp_path / "m")
    assert bertie.predict(tmp_path / "m", "my van") == classifier.predict("my van")
