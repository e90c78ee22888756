import json
import re
import shlex
import subprocess
import sys

import pytest
import typer.main
from support import json_lines, topic_rows, write_csv

from bertie.cli.commands import app
from bertie.model.folder import ModelFolder


@pytest.fixture
def data(tmp_path):
    return write_csv(tmp_path / "train.csv", topic_rows(60))


def test_from_a_file_to_predictions(cli, data, pretrained, tmp_path):
    out = tmp_path / "model"
    code, printed, notes = cli(
        "finetune",
        data,
        "--out",
        out,
        "--model",
        pretrained,
        "--test",
        write_csv(tmp_path / "test.csv", topic_rows(30, seed=1)),
        "--max-steps",
        3,
        "--json",
    )
    summary = json.loads(printed)
    assert (code, summary["steps"]) == (0, 3)
    assert {"seconds", "tokens_per_second", "valid", "test"} <= summary.keys()
    assert "task classify, text 'text', label 'label'" in notes
    tested = {key: value for key, value in summary["test"].items() if "tfidf" not in key}
    assert json.loads(cli("evaluate", out, tmp_path / "test.csv", "--json")[1]) == pytest.approx(
        tested, abs=1e-5
    )
    assert f"{summary['test']['accuracy']:.4f}" in cli("evaluate", out, tmp_path / "test.csv")[1]
    assert len(json_lines(cli("predict", out, "--input", data)[1])) == 60
    assert json_lines(cli("predict", out, "a van", "a crash")[1])[1].keys() == {
        "label",
        "score",
        "in_scope",
        "scores",
    }
    (vector,) = json_lines(cli("embed", out, "van", "--layers=-1,-2")[1])
    assert len(vector["embedding"]) == 64


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lr", "-1"], "--lr must be above 0"),
        (["--lr", "nan"], "--lr takes a number"),
        (["--epochs", "0"], "--epochs must be above 0"),
        (["--recipe", "best"], "default, paper"),
        (["--task", "clasify"], "Did you mean 'classify'"),
        (["--label", "lable"], "Did you mean 'label'"),
        (["--device", "gpu"], "--device must be"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--encoding", "klingon"], "no encoding"),
        (["--max-length", "1024"], "512 positions"),
        (["--freeze", "3"], "2 layers"),
        (["--test", "absent.csv"], "no file absent.csv"),
        (["--task", "regress"], "line 2: the label 'billing' is not a number"),
    ],
)
def test_a_fault_exits_2_before_weights_load(
    flags, message, cli, data, pretrained, tmp_path, monkeypatch
):
    monkeypatch.setattr(ModelFolder, "tensors", lambda _: pytest.fail("loaded the weights"))
    code, printed, errors = cli(
        "finetune", data, "--out", tmp_path / "m", "--model", pretrained, *flags
    )
    assert (code, printed) == (2, "")
    assert message in errors
    assert not (tmp_path / "m").exists()


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "bertie", *map(str, arguments)]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_help_and_bad_rows_need_no_heavy_import(write, tmp_path):
    modules = imported_by("--help")
    assert "typer" in modules
    assert not modules & {"torch", "numpy", "tokenizers", "huggingface_hub"}
    modules = imported_by(
        "finetune", write("a.csv", "text,label\na,b\nc\n"), "--out", tmp_path / "m"
    )
    assert "bertie.formats.delimited" in modules
    assert "torch" not in modules


@pytest.mark.parametrize("command", [[], *([c.callback.__name__] for c in app.registered_commands)])
def test_help_shows_no_type_for_a_switch(command, cli):
    code, printed, _ = cli(*command, "--help")
    assert (code, "<bool>" in printed, "--help" in printed) == (0, False, True)


def test_help_leads_with_the_everyday_and_every_example_parses(cli):
    out, commands = cli("--help")[1], typer.main.get_command(app).commands
    assert out.index(" finetune  ") < out.index(" predict  ") < out.index(" pretrain  ")
    for name, command in commands.items():
        examples = re.findall(rf"Example: bertie {name} (.*)", command.help)
        assert examples
        for example in examples:
            assert command.make_context(name, shlex.split(example)).params
    own = cli("finetune", "--help")[1]
    assert own.index("--max-minutes") < own.index("--valid") < own.index("--encoding")


def test_a_run_ends_on_its_verdict_and_the_next_command(cli, embedder, write, tmp_path):
    rows = write("rows.jsonl", "\n".join(map(json.dumps, topic_rows(60))))
    out = cli("finetune", rows, "--model", embedder, "--method", "probe", "--out", tmp_path / "m")[
        1
    ]
    table, verdict, following = out.split("\n\n")
    assert (len(table.splitlines()), verdict.startswith("The model's accuracy")) == (4, True)
    assert following.startswith(f"Next: bertie predict {tmp_path / 'm'} --input")
