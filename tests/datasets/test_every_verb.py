"""Every verb that takes labelled rows finds the same rows and labels in the same file."""

import json

import pytest
from support import topic_rows, write_csv
from task_data import ROWS

import bertie
from bertie.tasks import TASKS
from bertie.tasks.base import TrainableTask

ROWS_OF = ROWS | {
    "multitarget": lambda count: [
        row | {"size": ["short", "long"][n // 2 % 2]} for n, row in enumerate(topic_rows(count))
    ]
}
LABELS = ("label", "labels", "score", "entities", "answers", "size")
SEEN = range(0, 24, 2)  # the rows that a person has labelled, in each kind of file


def as_cells(row):
    return {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def with_title(rows, model, folder):
    path = write_csv(folder / "a.csv", [as_cells(rows[n]) for n in SEEN])
    path.write_text("Export of May\n\n" + path.read_text(), encoding="utf-16")
    return path


def wrapped(rows, model, folder):
    (folder / "a.json").write_text(json.dumps({"count": 12, "data": [rows[n] for n in SEEN]}))
    return folder / "a.json"


def predicted(rows, model, folder):
    """Half of the input has labels of its own, and the other half gets only guesses."""
    partly = [
        row if n in SEEN else {k: None if k in LABELS else v for k, v in row.items()}
        for n, row in enumerate(rows)
    ]
    model.predict(input=write_lines(folder / "in.jsonl", partly), out=folder / "a.csv")
    return folder / "a.csv"


def verbs(task, model, file, others, folder, pretrained):
    flags = {"label": ["label", "size"]} if task == "multitarget" else {}
    quick = {"max_steps": 1, "report": False, **flags}
    train = {"model": pretrained, "baseline": False, **quick}
    found = {
        "check": lambda: bertie.check(file, model=pretrained, **flags),
        "finetune": lambda: bertie.finetune(file, folder / "1", **train),
        "valid": lambda: bertie.finetune(others, folder / "2", valid=file, **train),
        "test": lambda: bertie.finetune(others, folder / "3", test=file, **train),
        "evaluate": lambda: model.evaluate(file),
        "export": lambda: bertie.export(model, folder / "4", check=file, max_loss=1),
    }
    if task not in ("qa", "choice"):
        found["review"] = lambda: bertie.review(file, model=pretrained, **flags)
    if task != "choice":
        student = {"student": pretrained, "max_loss": 1, "variations": 0, **quick}
        found["distill"] = lambda: bertie.distill(model, file, folder / "5", **student)
    return found


@pytest.mark.parametrize("kind", [with_title, wrapped, predicted])
@pytest.mark.parametrize("task", ROWS_OF)
def test_every_verb_finds_the_same_rows_and_labels(task, kind, pretrained, tmp_path, monkeypatch):
    rows, others = ROWS_OF[task](24), ROWS_OF[task](44)[24:]
    flags = {"label": ["label", "size"]} if task == "multitarget" else {}
    model = bertie.finetune(others, tmp_path / "m", model=pretrained, max_steps=1, **flags)
    file = kind(rows, model, tmp_path)

    # Whatever a verb does with a row, it first has its task encode it.
    found, owner = set(), next(c for c in TASKS[task].__mro__ if "encode" in vars(c))
    encode = owner.encode

    def recording(self: TrainableTask, records, tokenizer):
        found.update((r.text, r.pair, repr(r.label)) for r in records if r.label is not None)
        return encode(self, records, tokenizer)

    def labelled_rows(work):
        found.clear()
        work()
        return set(found)

    monkeypatch.setattr(owner, "encode", recording)
    expected = labelled_rows(lambda: model.evaluate([rows[n] for n in SEEN]))
    besides = labelled_rows(lambda: model.evaluate(others, keep_overlap=True))
    assert len(expected) == len(SEEN)
    for name, work in verbs(task, model, file, others, tmp_path, pretrained).items():
        assert labelled_rows(work) - besides == expected - besides, name
