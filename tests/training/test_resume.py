import errno
import os
import signal
import subprocess
import sys

import pytest
from support import json_lines, topic_rows

import bertie
from bertie.training import state
from bertie.training.optimizer import Adam

SETTINGS = {"max_steps": 10, "batch_size": 8, "lr": 1e-3, "validate_every": 3}
# The command line, which dies in the middle of writing its third checkpoint.
KILLED_WHILE_SAVING = """
import os, sys
from bertie.cli import main
from bertie.training import state
saves, save_file = [], state.save_file
def save_half(tensors, path, facts):
    save_file(tensors, path, facts)
    saves.append(path)
    if len(saves) == 3:
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), int(sys.argv[1]))
state.save_file = save_half
main(sys.argv[2:])
"""


@pytest.fixture(params=["finetune", "pretrain"])
def run(request, pretrained, corpus, tmp_path):
    def start(name, **changes):
        settings = SETTINGS | {"model": pretrained} | changes
        if request.param == "finetune":
            bertie.finetune(topic_rows(32), tmp_path / name, valid=topic_rows(9, 1), **settings)
        else:
            phases = {"lengths": [16, 32], "max_examples": 8}
            bertie.pretrain(corpus.folder, tmp_path / name, **phases, **settings)
        return (tmp_path / name / "model.safetensors").read_bytes()

    return start


@pytest.fixture
def interrupt_after(monkeypatch):
    def arm(steps):
        update = Adam.update

        def updating(self, step, *others):
            if step + 1 == steps:
                monkeypatch.setattr(Adam, "update", update)
                signal.raise_signal(signal.SIGINT)
            return update(self, step, *others)

        monkeypatch.setattr(Adam, "update", updating)

    # A test run in the background starts with Ctrl-C ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield arm
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("steps", [4, 7, 10])  # an epoch's edge, within one, and the very end
def test_resumed_equals_unbroken(run, interrupt_after, steps, tmp_path):
    unbroken = run("whole")
    interrupt_after(steps)
    with pytest.raises(KeyboardInterrupt):
        run("broken")
    assert run("broken", resume=True) == unbroken
    logs = [
        json_lines((tmp_path / name / "metrics.jsonl").read_text()) for name in ("whole", "broken")
    ]
    assert [line.get("valid") for line in logs[0]] == [line.get("valid") for line in logs[1]]


def test_a_stopped_run_is_neither_lost_nor_resumed_as_another(run, interrupt_after):
    interrupt_after(4)
    with pytest.raises(KeyboardInterrupt):
        run("out")
    with pytest.raises(bertie.InputError, match="resume"):
        run("out")
    with pytest.raises(bertie.InputError, match="changed since: 'lr'"):
        run("out", resume=True, lr=2e-3)
    ended = run("out", resume=True)
    assert run("out", resume=True) == ended


def test_a_resume_on_changed_data_is_refused(pretrained, interrupt_after, tmp_path):
    rows = topic_rows(32)
    interrupt_after(4)
    with pytest.raises(KeyboardInterrupt):
        bertie.finetune(rows, tmp_path, model=pretrained, valid_share=0, **SETTINGS)
    rows[0]["label"] = "bug"
    with pytest.raises(bertie.InputError, match="changed since: 'labels'"):
        bertie.finetune(rows, tmp_path, model=pretrained, valid_share=0, resume=True, **SETTINGS)


def test_a_full_disk_leaves_the_last_checkpoint_whole(run, monkeypatch, tmp_path, capsys):
    saves, save_file = [], state.save_file

    def filling(tensors, path, facts):
        saves.append(path)
        if len(saves) == 2:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save_file(tensors, path, facts)

    monkeypatch.setattr(state, "save_file", filling)
    with pytest.raises(bertie.TrainingError, match="No space left"):
        run("out", save_every=3)
    assert [path.name for path in (tmp_path / "out/checkpoint").iterdir()] == ["state.safetensors"]
    assert run("out", resume=True) == run("whole")
    assert "Resuming after step 3." in capsys.readouterr().err


def test_a_diverged_run_keeps_its_last_good_checkpoint(run, monkeypatch, tmp_path):
    update = Adam.update

    def poisoned(self, step, *others):
        if step == 5:
            next(iter(self.parameters.values())).grad.fill_(float("nan"))
        return update(self, step, *others)

    with monkeypatch.context() as patch:
        patch.setattr(Adam, "update", poisoned)
        with pytest.raises(bertie.TrainingError, match="diverged at step 6"):
            run("out", save_every=1)
    assert run("out", resume=True) == run("whole")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "step"), [("SIGKILL", 4), ("SIGTERM", 6)])
def test_a_process_killed_while_saving_resumes_bit_for_bit(
    name, step, cli, pretrained, corpus, tmp_path
):
    number = getattr(signal, name)
    command = [
        "pretrain",
        corpus.folder,
        "--model",
        pretrained,
        "--max-steps",
        10,
        "--batch-size",
        4,
    ]
    broken = [*command, "--save-every", 2, "--out", tmp_path / "broken"]
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_SAVING, str(int(number)), *map(str, broken)],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
    )
    assert killed.returncode == (128 + number if number == signal.SIGTERM else -number)
    assert f"Resuming after step {step}." in cli(*broken, "--resume")[2]
    cli(*command, "--out", tmp_path / "whole")
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "broken")]
    assert weights[0] == weights[1]


def test_an_ended_run_never_answers_for_another_test_file_or_model(
    pretrained, classifier, tmp_path
):
    settings = {"model": pretrained, "max_steps": 1, "resume": True}
    bertie.finetune(topic_rows(9), tmp_path, test=topic_rows(3, 1), **settings)
    with pytest.raises(bertie.InputError, match="changed since: 'test'"):
        bertie.finetune(topic_rows(9), tmp_path, test=topic_rows(6, 1), **settings)
    bertie.export(classifier, tmp_path, overwrite=True)
    assert not {"run.json", "report.html", "README.md"} & {path.name for path in tmp_path.iterdir()}
