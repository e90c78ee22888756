"""`review` on texts that have no labels."""

import csv

import numpy as np
import openpyxl
import pytest
import sklearn
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_mutual_info_score, homogeneity_score
from support import TOPICS, json_lines, topic_rows, write_csv

import bertie
from bertie.training.probes import clustering


@pytest.mark.parametrize("most_clustered", [5000, 400])
def test_themes_are_counted_and_found_as_well_as_by_k_means_with_their_number(
    most_clustered, monkeypatch
):
    monkeypatch.setattr(clustering, "_MOST_NEIGHBOURS", most_clustered)
    monkeypatch.setattr(clustering, "_MOST_LINKED", most_clustered // 2)
    generator = np.random.default_rng(0)
    truth = generator.choice(9, 900, p=np.arange(3, 12) / 63)
    x = generator.normal(size=(9, 40))[truth] + 0.7 * generator.normal(size=(900, 40))
    x = np.vstack([x, 3 * generator.normal(size=(5, 40))]).astype(np.float32)
    found = clustering.clustered(x, None, 0)
    theirs = KMeans(9, random_state=0).fit_predict(x[:900])
    given = clustering.clustered(x, 9, 0).groups[:900]
    assert adjusted_mutual_info_score(truth, given) >= adjusted_mutual_info_score(truth, theirs)
    assert 9 <= found.groups.max() + 1 <= 15
    assert homogeneity_score(truth, found.groups[:900]) > 0.97
    assert list(np.bincount(found.groups)) == sorted(np.bincount(found.groups), reverse=True)
    assert found.are_stray[900:].all()
    assert found.are_stray[:900].mean() < 0.04


@pytest.mark.parametrize("name", ["a.csv", "empty-labels.csv", "a.txt"])
def test_a_few_labels_at_the_top_of_the_sheet_make_a_model(name, embedder, tmp_path, cli):
    truth = {row["text"]: row["label"] for row in topic_rows(150)}
    file, sheet = tmp_path / name, tmp_path / "sheet.csv"
    if name == "a.txt":
        file.write_text("\n".join(truth))
    else:
        write_csv(
            file,
            [
                {"id": n, "text": t} | ({"label": ""} if "empty" in name else {})
                for n, t in enumerate(truth)
            ],
        )
    code, printed, _ = cli(
        "review", file, "--model", embedder, "--groups", 3, "--out", sheet, "--json"
    )
    found = json_lines(printed)
    assert (code, len(found)) == (0, len(truth))
    found = [row for row in found if row["group"]]
    assert (
        adjusted_mutual_info_score([truth[r["text"]] for r in found], [r["group"] for r in found])
        > 0.8
    )
    assert [(row["group"], row["reason"]) for row in found[:3]] == [
        (n, "label-next") for n in (1, 2, 3)
    ]
    for row in found[:3]:
        assert set(row["suggested"].split(", ")[:3]) == set(TOPICS[truth[row["text"]]])
        assert row["group_size"] == sum(other["group"] == row["group"] for other in found)

    with sheet.open(encoding="utf-8-sig", newline="") as opened:
        rows = list(csv.DictReader(opened))
    for row in rows[:12]:
        row["label"] = truth[row["text"]]
    model = bertie.finetune(
        write_csv(sheet, rows), tmp_path / "out", model=embedder, method="probe"
    )
    assert model.evaluate(topic_rows(60, 1))["accuracy"] > 0.9


@pytest.mark.parametrize("content", ["text\n{}", "text,label\n{}", "{}"])
def test_a_file_without_labels_needs_no_flag(content, embedder, write):
    lines = "".join(row["text"] + "," * ("label" in content) + "\n" for row in topic_rows(90))
    file = write("a.txt" if content == "{}" else "a.csv", content.format(lines))
    found = bertie.review(file, model=embedder)
    first_line = min(row["line"] for row in found)
    assert len(found) == 90
    found = [row for row in found if row["group"]]
    truth, groups = topic_rows(90), [row["group"] for row in found]
    assert [row["reason"] for row in bertie.review(file, model=embedder, top_k=1)][:2] == [
        "label-next",
        "in-group",
    ]
    assert max(groups) < 9
    assert (
        homogeneity_score([truth[row["line"] - first_line]["label"] for row in found], groups)
        > 0.85
    )


def test_ids_and_dates_are_not_taken_for_labels(embedder):
    rows = [{"date": f"day {n}", "text": row["text"]} for n, row in enumerate(topic_rows(30))]
    assert all("group" in row for row in bertie.review(rows, model=embedder))


def test_text_stays_text_and_a_sheet_is_not_replaced(embedder, tmp_path, cli):
    rows, sheet = [{"text": "=1+1 " + row["text"]} for row in topic_rows(30)], tmp_path / "s.xlsx"
    command = ["review", write_csv(tmp_path / "a.csv", rows), "--model", embedder, "--out", sheet]
    code, printed, _ = cli(*command)
    assert (code, " texts)" in printed) == (0, True)
    assert {cell.data_type for cell in openpyxl.load_workbook(sheet).active["A"]} == {"s"}
    assert cli(*command)[0] == 2


def test_too_few_texts_are_refused(embedder):
    with pytest.raises(bertie.InputError, match="too few to make 5 groups"):
        bertie.review(
            [{"text": row["text"]} for row in topic_rows(3)] * 9, model=embedder, groups=5
        )


def test_keywords_do_not_depend_on_the_kind_of_sparse_matrix(embedder):
    rows = [{"text": row["text"]} for row in topic_rows(30)]
    with sklearn.config_context(
        **{"sparse_interface": "sparray"} if "sparse_interface" in sklearn.get_config() else {}
    ):
        found = bertie.review(rows, model=embedder, groups=3)
    assert found == bertie.review(rows, model=embedder, groups=3)
