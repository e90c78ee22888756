"""The README's commands, as they are typed, on small files and with a small model for the big."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support import topic_rows, write_csv

from bertie.folders import hub

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def commands(program):
    lines = "".join(blocks("sh")).replace("\\\n", " ").splitlines()
    return [
        words[1:] for line in lines if (words := shlex.split(line, comments=True))[0] == program
    ]


def test_its_bertie_commands_run(pretrained, corpus_file, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for name in hub.SHORT_NAMES:
        shutil.copytree(pretrained, name)  # a folder beats a short name
    tickets = [{"subject": "help", "body": r["text"], "team": r["label"]} for r in topic_rows(90)]
    write_csv(tmp_path / "tickets.csv", tickets)
    write_csv(tmp_path / "new-tickets.csv", [{"subject": "help", "body": "my parcel"}])
    (tmp_path / "texts").mkdir()
    shutil.copy(corpus_file, "texts")
    served = []
    monkeypatch.setattr("uvicorn.Server.run", lambda server, *_: served.append(server))

    assert len(commands("bertie")) >= 9
    for words in commands("bertie"):
        code, _, said = cli(*words, *["--port", "0"] * (words[0] == "serve"))
        assert code == 0, said
    assert served
    for made in (
        "tickets-model/report.html",
        "routed.xlsx",
        "domain-bert/config.json",
        "small/model.onnx",
    ):
        assert (tmp_path / made).exists()


@pytest.mark.skipif(shutil.which("make") is None, reason="needs make")
def test_its_make_targets_exist_and_the_demo_runs(pretrained, tmp_path, monkeypatch, cli):
    def lines_of(target):
        made = subprocess.run(
            ["make", "--dry-run", target], cwd=ROOT, capture_output=True, text=True, check=True
        )
        return made.stdout.replace("\\\n", " ").splitlines()

    assert commands("make") == [["demo"], ["test"]]
    assert any(line.startswith(".venv/bin/pytest") for line in lines_of("test"))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pretrained, "minilm")
    shutil.copytree(ROOT / "examples", "examples")
    demo = [
        shlex.split(line)[1:] for line in lines_of("demo") if line.startswith(".venv/bin/bertie")
    ]
    assert [cli(*words)[0] for words in demo] == [0, 0]


@pytest.mark.large
def test_its_python_runs():
    *setup, last = blocks("python")[0].strip().splitlines()
    names = {}
    exec("\n".join(setup), names)
    assert [entity["text"] for entity in eval(last, names)["entities"]] == [
        "Ada Lovelace",
        "London",
    ]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_every_link_in_the_manual_leads_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
