"""The manual's commands, as they are typed, with a small model in place of each big one."""

import json
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest
from starlette.testclient import TestClient

import bertie
from bertie.model import hub

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")


TUTORIAL = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


def blocks(language, page=README):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def commands(program, page=README):
    lines = "".join(blocks("sh", page)).replace("\\\n", " ").splitlines()
    return [
        words[1:] for line in lines if (words := shlex.split(line, comments=True))[0] == program
    ]


@pytest.fixture
def clone(pretrained, embedder, tmp_path, monkeypatch):
    """A working folder with the examples, and with folders that stand in for the short names."""
    monkeypatch.chdir(tmp_path)
    for name in hub.SHORT_NAMES:
        shutil.copytree(embedder if "minilm" in name or "e5" in name else pretrained, name)
    shutil.copytree(ROOT / "examples", "examples")
    return tmp_path


def run_page(page, cli, monkeypatch, on_serving):
    monkeypatch.setattr("uvicorn.Server.run", lambda server, *_: on_serving(server.config.app))
    for words in commands("bertie", page):
        more = ["--port", "0"] if words[0] == "serve" else []
        code, _, said = cli(*words, *more)
        assert code == 0, said


def answer_to_curl(page, app):
    ((address, *_, body),) = commands("curl", page)
    with TestClient(app, base_url="http://localhost:8080") as client:
        return client.post(f"http://{address}", json=json.loads(body)).json()


def write_sheet_with_a_rare_class(path):
    """The example's messages, of which only 16 cancellations stay beside the 200 others."""
    rows = pd.read_csv("examples/support-train.csv")
    rows = rows.drop(rows.index[rows.label == "cancellation"][16:])
    outcomes = ["left" if label == "cancellation" else "stayed" for label in rows.label]
    pd.DataFrame({"Message": rows.text, "Outcome": outcomes}).to_excel(path, index=False)


def test_the_readmes_commands_run(clone, corpus_file, monkeypatch, cli):
    (clone / "texts").mkdir()
    shutil.copy(corpus_file, "texts")
    write_sheet_with_a_rare_class("tickets.xlsx")
    served = []
    run_page(README, cli, monkeypatch, lambda app: served.extend(answer_to_curl(README, app)))
    assert sorted(each["label"] for each in served) == bertie.load("router").labels
    assert bertie.load("sorter").summary["zero_shot"]
    assert "rare label 'left'" in bertie.load("alarm").summary["verdict"]
    for made in ("router/report.html", "domain-bert/config.json", "small/model.onnx"):
        assert (clone / made).exists()


def test_the_readme_shows_the_top_of_its_input_file():
    example = (ROOT / "examples/support-train.csv").read_text(encoding="utf-8")
    assert example.startswith(blocks("csv")[0])


def test_the_tutorial_goes_from_class_names_to_a_server_that_switches(clone, monkeypatch, cli):
    ((address, *_, body),), served = commands("curl", TUTORIAL), []
    *before, switch = commands("bertie", TUTORIAL)
    assert before[0][:3] == ["finetune", "examples/support-raw.csv", "--classes"]
    monkeypatch.setattr("bertie.serving.watcher._SECONDS_BETWEEN_LOOKS", 0.05)

    def ask_and_switch(server, *_):
        with TestClient(server.config.app, base_url="http://localhost:8080") as client:
            first = client.get("/info").json()["model_sha"]
            served.append(client.post(f"http://{address}", json=json.loads(body)).json())
            assert cli(*switch)[0] == 0
            deadline = time.monotonic() + 30
            while client.get("/info").json()["model_sha"] == first and time.monotonic() < deadline:
                time.sleep(0.05)
            served.append(client.post(f"http://{address}", json=json.loads(body)).json())

    monkeypatch.setattr("uvicorn.Server.run", ask_and_switch)
    for words in before:
        more = ["--port", "0"] if words[0] == "serve" else []
        if "--against" in words:  # the stand-ins know no English, so either may be the better
            more = ["--max-loss", "1"]
        code, _, said = cli(*words, *more)
        assert code == 0, said
    assert bertie.load("sorter").summary["zero_shot"]
    for answer, model in zip(served, ("router", "router-new"), strict=True):
        expected = bertie.predict(model, json.loads(body)["inputs"])["scores"]
        assert {each["label"]: each["score"] for each in answer} == pytest.approx(
            expected, abs=1e-3
        )
    assert all((clone / name).exists() for name in ("to-label.csv", "routed.csv", "changed.xlsx"))


@pytest.mark.slow
def test_the_page_on_tagging_ends_in_a_served_tagger(clone, monkeypatch, cli):
    page = (ROOT / "docs/tagging.md").read_text(encoding="utf-8")
    shutil.copytree("base", "dslim/bert-base-NER")
    ((address, *_, body),), served = commands("curl", page), []

    def ask(app):
        with TestClient(app, base_url="http://localhost:8080") as client:
            served.append(client.post(f"http://{address}", json=json.loads(body)).json())

    run_page(page, cli, monkeypatch, ask)
    entities = bertie.predict("tagger", json.loads(body)["inputs"])["entities"]
    assert [[entity["word"] for entity in answer] for answer in served] == [
        [e["text"] for e in entities]
    ]
    assert entities
    assert (clone / "inbox.conll").exists()


def test_the_page_on_search_ends_in_a_vector_store(clone, monkeypatch, cli):
    page = (ROOT / "docs/search.md").read_text(encoding="utf-8")
    run_page(page, cli, monkeypatch, None)
    names = {}
    exec(blocks("python", page)[0], names)
    names["store"].close()
    hits = bertie.search("finder", "a parcel is missing", corpus="inbox.parquet", top_k=3)["hits"]
    assert [point.score for point in names["best"]] == pytest.approx(
        [h["score"] for h in hits], abs=1e-4
    )


@pytest.mark.skipif(shutil.which("make") is None, reason="needs make")
def test_its_make_targets_exist_and_the_demo_runs(clone, cli):
    def lines_of(target):
        made = subprocess.run(
            ["make", "--dry-run", target], cwd=ROOT, capture_output=True, text=True, check=True
        )
        return made.stdout.replace("\\\n", " ").splitlines()

    assert commands("make") == [["demo"], ["test"]]
    assert any(line.startswith(".venv/bin/pytest") for line in lines_of("test"))
    demo = [
        shlex.split(line)[1:] for line in lines_of("demo") if line.startswith(".venv/bin/bertie")
    ]
    assert [cli(*words)[0] for words in demo] == [0, 0, 0]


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
