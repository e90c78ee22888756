import json
import zipfile

import pytest

import bertie

BINARY, ENTAILMENT = ["0", "1"], ["entailment", "not_entailment"]
# Each task's header, with T for a text's column and L for the label's, and its labels.
LAYOUTS = {
    "CoLA": ("source L:label mark T:sentence", BINARY),
    "SST-2": ("T:sentence L:label", BINARY),
    "MRPC": ("L:Quality #1~ID #2~ID T:#1~String T:#2~String", BINARY),
    "STS-B": ("index genre T:sentence1 T:sentence2 L:score", ["0.5", "4.8"]),
    "QQP": ("id qid1 qid2 T:question1 T:question2 L:is_duplicate", BINARY),
    "MNLI": (
        "index T:sentence1 T:sentence2 label1 L:gold_label",
        ["neutral", "entailment", "contradiction"],
    ),
    "QNLI": ("index T:question T:sentence L:label", ENTAILMENT),
    "RTE": ("index T:sentence1 T:sentence2 L:label", ENTAILMENT),
    "WNLI": ("index T:sentence1 T:sentence2 L:label", BINARY),
}


def write_part(path, task, labelled):
    columns, labels = LAYOUTS[task]
    columns = [column for column in columns.split() if labelled or column[:2] != "L:"]
    lines = [[column.split(":")[-1].replace("~", " ") for column in columns]]
    for n in range(6):
        cells = {"T:": f'"van {n}', "L:": labels[n % len(labels)]}
        lines.append([cells.get(column[:2], "x") for column in columns])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "".join("\t".join(line) + "\n" for line in lines[task == "CoLA" and labelled :])
    )


@pytest.fixture
def data(tmp_path):
    for task in LAYOUTS:
        write_part(tmp_path / "glue" / task / "train.tsv", task, True)
        for ending in ["_matched", "_mismatched"] if task == "MNLI" else [""]:
            write_part(tmp_path / "glue" / task / f"dev{ending}.tsv", task, True)
            write_part(tmp_path / "glue" / task / f"test{ending}.tsv", task, False)
    write_part(tmp_path / "glue/diagnostic/diagnostic.tsv", "RTE", False)
    return tmp_path / "glue"


def test_all_nine_tasks_and_their_submission(data, pretrained, cli, tmp_path):
    code, table, _ = cli(
        "glue", data, "--out", tmp_path / "out", "--model", pretrained, "--max-steps", 1
    )
    results = json.loads((tmp_path / "out/results.json").read_text())
    parts = {*LAYOUTS, "MNLI-m", "MNLI-mm"} - {"MNLI"}
    assert (code, results["tasks"].keys()) == (0, parts)
    assert all(part in table for part in parts)
    assert {run["examples"] for run in results["runs"]} == {6}
    assert list(results["tasks"]["CoLA"]["metrics"]) == ["matthews"]
    assert list(results["tasks"]["STS-B"]["metrics"]) == ["pearson", "spearman"]
    with zipfile.ZipFile(tmp_path / "out/submission.zip") as archive:
        assert set(archive.namelist()) == {f"{part}.tsv" for part in (*parts, "AX")}
        header, *rows = (line.split("\t") for line in archive.read("RTE.tsv").decode().splitlines())
    assert (header, [row[0] for row in rows]) == (["index", "prediction"], list("012345"))
    assert {row[1] for row in rows} <= set(ENTAILMENT)


def test_the_rate_with_the_best_mean_over_seeds_is_kept(data, pretrained, tmp_path):
    settings = {"model": pretrained, "tasks": ["stsb"], "max_steps": 30}
    results = bertie.glue(data, tmp_path / "out", lrs=[1e-9, 5e-3], seeds=2, **settings)
    scores = [run["score"] for run in results["runs"] if run["lr"] == 5e-3]
    summary = results["tasks"]["STS-B"]
    assert (len(results["runs"]), summary["lr"], summary["optimistic"]) == (4, 5e-3, True)
    assert summary["score"] == pytest.approx(sum(scores) / 2)
    assert [path.parent for path in tmp_path.glob("out/*/*/model.safetensors")] == [
        tmp_path / "out" / summary["model"]
    ]
    with pytest.raises(bertie.InputError, match="overwrite"):
        bertie.glue(data, tmp_path / "out", **settings)


def test_faults_are_found_before_any_training(data, pretrained, tmp_path):
    with pytest.raises(bertie.InputError, match="Did you mean 'mrpc'"):
        bertie.glue(data, tmp_path / "out", tasks="mprc")
    with (data / "WNLI/dev.tsv").open("a") as file:
        file.write("short\n")
    with pytest.raises(bertie.BadRowsError, match="line 8"):
        bertie.glue(data, tmp_path / "out", model=pretrained)
    assert not (tmp_path / "out").exists()
