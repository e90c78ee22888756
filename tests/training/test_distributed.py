"""One launch of two processes does every job, since starting them is the slow part."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import topic_rows

import bertie
from bertie.model.folder import ModelFolder

NEW = {"model": None, "size": "tiny", "sampled_words": 30, "batch_size": 5, "max_length": 32}
WORKER = """
import json, sys, bertie, torch.distributed
torch.distributed.init_process_group("gloo")
for verb, data, out, settings in json.loads(open(sys.argv[1]).read()):
    getattr(bertie, verb)(*data, out, **settings)
torch.distributed.destroy_process_group()
"""


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def jobs(pretrained, embedder, classifier, corpus_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("group")
    shared = {
        "model": str(pretrained),
        "dropout": 0,
        "max_steps": 6,
        "lr": 1e-3,
        "token_budget": 40,
    }
    rows, one = topic_rows(21), topic_rows(1, seed=2)
    table = {
        "seven rows": (
            "finetune",
            rows,
            shared | {"batch_size": 7, "valid": topic_rows(7, 1), "test": one},
        ),
        "one row": ("finetune", rows, shared | {"batch_size": 1, "valid": one}),
        "probe": ("finetune", topic_rows(30), {"model": str(embedder), "dropout": 0}),
        "pairs": ("finetune", topic_rows(12), shared | {"task": "embed", "batch_size": 7}),
        "student": ("distill", rows, shared | {"model": None, "layers": 1, "variations": 5}),
        "corpus": ("pretrain", str(corpus_file), shared | {"batch_size": 5, "max_length": 32}),
        "new model": ("pretrain", str(corpus_file), shared | NEW | {"vocab": str(pretrained)}),
    }
    table = {
        name: (verb, [str(classifier.path), data] if verb == "distill" else [data], settings)
        for name, (verb, data, settings) in table.items()
    }
    listed = [
        (verb, data, str(folder / name), settings) for name, (verb, data, settings) in table.items()
    ]
    (folder / "jobs.json").write_text(json.dumps(listed))
    (folder / "worker.py").write_text(WORKER)
    torchrun("--standalone", folder / "worker.py", folder / "jobs.json")
    return folder, table


@pytest.mark.parametrize(
    "name", ["seven rows", "one row", "probe", "pairs", "student", "corpus", "new model"]
)
def test_two_processes_match_one(jobs, name, tmp_path):
    folder, table = jobs
    verb, data, settings = table[name]
    alone = getattr(bertie, verb)(*data, tmp_path, **settings).summary
    together = json.loads((folder / name / "run.json").read_text())["summary"]
    assert together["tokens"] == alone["tokens"]
    for part in {"valid", "test"} & alone.keys():
        assert together[part] == pytest.approx(alone[part], abs=1e-4)
    theirs = ModelFolder(folder / name).tensors()
    for key, weight in ModelFolder(tmp_path).tensors().items():
        np.testing.assert_allclose(theirs[key], weight, atol=1e-5, err_msg=key)


@pytest.mark.slow
def test_the_command_reports_once(pretrained, corpus, tmp_path):
    flags = [
        "--model",
        pretrained,
        "--out",
        tmp_path,
        "--max-steps",
        2,
        "--batch-size",
        4,
        "--json",
    ]
    done = torchrun("--standalone", "-m", "bertie", "pretrain", corpus.folder, *flags)
    assert json.loads(done.stdout)["steps"] == 2
    assert done.stderr.count("Saved the model") == 1


ENDING = """
import glob, sys, bertie
bertie.pretrain(*sys.argv[1:3], model=sys.argv[3], max_steps=1, batch_size=2, report=False)
threads = [open(path).read() for path in glob.glob("/proc/self/task/*/comm")]
assert threads and not any("gloo" in name for name in threads), threads
"""


@pytest.mark.skipif(sys.platform != "linux", reason="lists its threads in /proc")
@pytest.mark.slow
def test_no_thread_outlives_the_group(corpus, pretrained, tmp_path):
    """One that does aborts the process now and then, as Python shuts down."""
    (script := tmp_path / "ending.py").write_text(ENDING)
    said = torchrun("--standalone", script, corpus.folder, tmp_path / "out", pretrained).stderr
    assert said.count("Saved the model") == 1
