import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import VOCABULARY, RuleRunner, is_word, json_lines, read_labelled
from task_data import qa_rows

import bertie
from bertie.formats.squad import Answer
from bertie.formats.tables.records import Record
from bertie.inference.predictor import Predictor, decode_all
from bertie.settings import ReadSettings
from bertie.tasks.qa import QuestionAnswering


def acme_ltd(batch):
    return np.column_stack(
        [is_word(batch, w) * 9 + is_word(batch, "[CLS]") * 3 for w in ("acme", "ltd")]
    )


def answerer(tokenizer, rule=acme_ltd, **settings):
    task = QuestionAnswering(**({"max_length": 32, "always_answer": False} | settings))
    return Predictor(task, tokenizer, RuleRunner(rule))


def ask(predictor, context):
    return next(predictor.predict([Record("who", context)]))


def answers(source):
    kind, dataset = read_labelled(source, ReadSettings())
    assert kind is QuestionAnswering
    return [record.label for record in dataset.records]


def squad_file(write, rows):
    paragraphs = [
        {"context": row["context"], "qas": [{k: v for k, v in row.items() if k != "context"}]}
        for row in rows
    ]
    return write("squad.json", json.dumps({"data": [{"title": "T", "paragraphs": paragraphs}]}))


@pytest.mark.parametrize(
    "given_as",
    [
        {"answers": [{"text": "Leeds", "answer_start": 11}]},
        {"answers": {"text": ["Leeds"], "answer_start": [11]}},
        {"answers": ["Leeds"]},
        {"answer": "Leeds", "answer_start": "11"},
        {"answers": [{"text": "Leeds", "answer_start": 10}]},
        {"answers": [{"text": " Leeds", "answer_start": 10}]},
    ],
)
def test_forms_of_an_answer(given_as, write, capsys):
    rows = [{"question": "Where?", "context": "Ships from Leeds."} | given_as]
    assert answers(rows) == answers(squad_file(write, rows)) == [[Answer("Leeds", 11)]]
    assert ("repaired the offsets of 1 answer" in capsys.readouterr().err) == (
        "10" in str(given_as)
    )


def test_a_repair_takes_the_nearest_occurrence():
    row = {"question": "?", "context": "Leeds or Leeds", "answer": "Leeds", "answer_start": 8}
    assert answers([row]) == [[Answer("Leeds", 9)]]


def test_an_answer_that_is_not_in_its_passage_is_reported_by_id(pretrained, tmp_path):
    lost = {"id": "x7", "question": "where", "context": "to oslo", "answers": ["Rome"]}
    with pytest.raises(bertie.BadRowsError, match="'x7' is not in its passage"):
        bertie.finetune([*qa_rows(4), lost], tmp_path, model=pretrained)


@pytest.mark.parametrize("stride", [None, 5])
def test_an_answer_is_found_across_every_window_edge(stride, tokenizer):
    predictor = answerer(tokenizer, stride=stride)
    for before in range(80):
        result = ask(predictor, "the " * before + "Acme Ltd" + " the" * (79 - before))
        assert (result["answer"], result["start"]) == ("Acme Ltd", 4 * before)


def test_a_passage_of_20000_tokens_takes_linear_work(tokenizer):
    work = []
    for length in (4000, 20_000):
        predictor = answerer(tokenizer, max_length=384)
        assert ask(predictor, "the van\n" * (length // 2) + "Acme Ltd")["answer"] == "Acme Ltd"
        work.append(predictor.runner.tokens)
    assert work[1] < 5.5 * work[0]


def test_only_windows_with_the_whole_answer_train_on_it(tokenizer):
    context = "the " * 27 + "Acme Ltd" + " the" * 40
    task = answerer(tokenizer, stride=10).task
    (item,) = task.encode([Record("who", context, [Answer("Acme Ltd", 108)])], tokenizer)
    pointed = [
        [VOCABULARY[i] for i in e.sequences[0].ids[e.targets["span"][0]]]
        for e in task.examples(item)
    ]
    assert pointed == [["[CLS]"] * 2, ["acme", "ltd"], ["acme", "ltd"], *[["[CLS]"] * 2] * 3]


def test_no_answer(tokenizer):
    assert ask(answerer(tokenizer), "the van")["answer"] is None
    assert ask(answerer(tokenizer, no_answer_threshold=7), "the van")["answer"] is not None
    assert ask(answerer(tokenizer, always_answer=True), "the van")["answer"] is not None
    empty = ask(answerer(tokenizer, always_answer=True), "")
    assert (empty["answer"], empty["start"], empty["empty"]) == (None, None, True)


@given(st.text(max_size=60))
def test_an_answer_is_a_slice_of_any_unicode_passage(tokenizer, context):
    def noise(batch):
        return np.random.default_rng(len(context)).normal(size=(len(batch.ids), 2))

    predictor = answerer(tokenizer, noise, always_answer=True, top_k=20, max_length=16)
    for found in ask(predictor, context)["answers"]:
        if tokenizer.ids([context])[0]:
            assert context[found["start"] : found["end"]] == found["answer"] != ""
        else:
            assert found["answer"] is None


def test_the_tuned_threshold_is_the_best_one(tokenizer):
    generator = np.random.default_rng(0)
    predictor = answerer(
        tokenizer, lambda b: acme_ltd(b) / 3 + generator.normal(size=(len(b.ids), 2))
    )
    records = read_labelled(qa_rows(60), ReadSettings())[1].records
    items = predictor.task.encode(records, tokenizer)
    results = predictor.run(items)

    def f1(task):
        return task.score(records, list(decode_all(task, items, results)))["f1"]

    tried = [f1(answerer(tokenizer, no_answer_threshold=t).task) for t in np.arange(-9, 5, 0.5)]
    assert f1(predictor.task.with_thresholds(items, results)) >= max(tried) > min(tried)


@pytest.mark.parametrize(
    ("gold", "guess", "exact", "f1"),
    [
        (["The Leeds, U.K."], "leeds  uk", 1, 1),
        (["a red van", "the big red van of Leeds"], "big red van", 0, 0.8),
        (["van van"], "van", 0, 2 / 3),
        (["theatre"], "atre", 0, 0),
        (["Leeds"], "", 0, 0),
        ([], "", 1, 1),
        ([], "Leeds", 0, 0),
        (["Leeds", "."], "", 1, 0),  # the 1.1 scorer's oddity
    ],
)
def test_squads_metrics_on_worked_cases(gold, guess, exact, f1):
    row = {"id": "q", "question": "?", "context": " ".join(gold), "answers": gold}
    scores = bertie.score([row], {"q": guess})
    assert (scores["exact_match"], scores["f1"]) == (exact, pytest.approx(f1))


def test_a_question_without_a_prediction_is_wrong_and_reported(write, capsys):
    scores = bertie.score(squad_file(write, qa_rows(8)), write("guesses.json", '{"q0": ""}'))
    assert scores["f1"] == 1 / 8
    assert "7 questions without a prediction" in capsys.readouterr().err


def test_the_originals_three_files(trained, cli, write, tmp_path):
    rows = qa_rows(4)
    cli(
        "predict", trained("qa").path, "--input", squad_file(write, rows), "--out", tmp_path / "out"
    )
    best, n_best, odds = (
        json.loads((tmp_path / "out" / f"{name}.json").read_text())
        for name in ("predictions", "nbest_predictions", "null_odds")
    )
    assert best == {row["id"]: row["answers"][0]["text"] if row["answers"] else "" for row in rows}
    assert n_best["q1"][0].keys() == {"text", "probability", "start_logit", "end_logit"}
    assert sum(entry["probability"] for entry in n_best["q1"]) == pytest.approx(1, abs=1e-3)
    assert odds["q0"] > odds["q1"]


def test_ways_to_ask(trained, cli):
    model, context = trained("qa"), qa_rows(2)[1]["context"]
    expected = model.predict({"question": "where", "context": context})
    assert model.predict(("where", context)) == model.predict("where", context=context) == expected
    (printed,) = json_lines(cli("predict", model.path, "where", "--context", context)[1])
    assert printed == expected
    with pytest.raises(bertie.InputError, match="context"):
        model.predict("where")
