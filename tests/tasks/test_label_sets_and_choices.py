import numpy as np
import pytest
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer
from support import json_lines, read_labelled

import bertie
from bertie.formats.tables.records import Record
from bertie.inference.predictor import decode_all
from bertie.settings import ReadSettings
from bertie.tasks.choice import Choice
from bertie.tasks.columns import Encoded
from bertie.tasks.multilabel import Multilabel


def read(source, expected):
    kind, dataset = read_labelled(source, ReadSettings(empty_labels="none-apply"))
    assert kind is expected
    return dataset.records


@pytest.mark.parametrize(
    "cell",
    [
        "bug,billing",
        "bug|billing",
        "bug; Billing",
        "['bug', 'billing']",
        '["bug","billing"]',
        ["bug", "billing"],
    ],
)
def test_spellings_of_a_label_set(cell):
    rows = [{"text": "a b", "labels": labels} for labels in ("billing", cell, "bug", "")]
    assert [r.label for r in read(rows, Multilabel)] == [
        ("billing",),
        ("billing", "bug"),
        ("bug",),
        (),
    ]


def test_one_column_a_label(write):
    path = write("a.csv", "id,text,bug,billing\n1,a b,0,1\n2,c d,1,1\n3,e f,1,0\n4,g h,0,0\n")
    assert [r.label for r in read(path, Multilabel)] == [
        ("billing",),
        ("billing", "bug"),
        ("bug",),
        (),
    ]


def test_label_ids_are_not_decimal_commas(write):
    path = write(
        "a.tsv",
        "so very sad\t27\tab1\nwhat a day\t4,27\tab2\nwho knew\t2,3,14\tab3\nnot me\t27\tab4\n",
    )
    assert [r.label for r in read(path, Multilabel)][:3] == [("27",), ("4", "27"), ("2", "3", "14")]


def test_tuned_thresholds_are_the_best_and_scores_equal_scikit_learns():
    generator, task = np.random.default_rng(0), Multilabel(labels=("a", "b", "c"))
    gold = generator.random((200, 3)) < [0.5, 0.2, 0.03]
    logits = gold * 2 + generator.normal(size=gold.shape) - 3
    records = [Record("", label=tuple(np.array(task.labels)[row])) for row in gold]
    items, results = [Encoded(r, []) for r in records], [[{"logits": row[None]}] for row in logits]
    tuned = task.with_thresholds(items, results)
    predictions = list(decode_all(tuned, items, results))
    scores = tuned.score(records, predictions)

    precision, recall, _ = metrics.precision_recall_curve(gold[:, 1], logits[:, 1])
    assert scores["f1/b"] == pytest.approx(
        np.max(2 * precision * recall / (precision + recall + 1e-12))
    )
    guessed = MultiLabelBinarizer(classes=task.labels).fit_transform(
        p["labels"] for p in predictions
    )
    assert scores["f1"] == pytest.approx(metrics.f1_score(gold, guessed, average="micro"))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(gold, guessed, average="macro"))
    assert scores["exact_match"] == pytest.approx(metrics.accuracy_score(gold, guessed))


def test_swags_columns(write, tokenizer):
    header = ",video-id,startphrase,sent1,sent2,gold-source,ending0,ending1,ending2,ending3,label"
    path = write("a.csv", f"{header}\n0,v,We saw. The van,We saw.,The van,gold,a,b,c,d,2\n")
    (record,) = read(path, Choice)
    assert (record.choices, record.label) == (tuple("abcd"), 2)
    third = Choice().encode([record], tokenizer)[0].sequences[2]
    expected = tokenizer.sequence(*tokenizer.ids(["We saw.", "The van c"]), {})
    assert (third.ids.tolist(), third.second_start) == (
        expected.ids.tolist(),
        expected.second_start,
    )


@pytest.mark.parametrize("labels", [(0, 2), (1, 3), ("A", "c"), ("yes", "maybe")])
def test_ways_to_name_the_right_choice(labels):
    rows = [{"question": "Is it?", "choices": ["yes", "no", "maybe"], "answer": a} for a in labels]
    assert [record.label for record in read(rows, Choice)] == [0, 2]


def test_choice_columns_may_end_early_but_labels_must_fit(write):
    header = "text,option_a,option_b,option_c,label\n"
    assert read(write("a.csv", header + "q,x,y,,0\n"), Choice)[0].choices == ("x", "y")
    with pytest.raises(bertie.BadRowsError, match="none of the 2 choices"):
        read(write("b.csv", header + "q,x,y,,2\nq,x,y,z,0\n"), Choice)


def test_choices_on_the_command_line(trained, cli):
    model = trained("choice")
    (result,) = json_lines(
        cli("predict", model.path, "we saw", "--choice", "my", "--choice", "invoice")[1]
    )
    assert result == model.predict({"text": "we saw", "choices": ["my", "invoice"]})
    assert (result["choice"], sum(result["scores"])) == (1, pytest.approx(1))
    assert cli("predict", model.path, "we saw")[0] == 2
