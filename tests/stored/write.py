"""Writes a sample of each stored format, as today's code makes it.

    python tests/stored/write.py tests/stored/VERSION

Run it from the project's root, so that no sample holds a path of your machine.
Run it once for a new version, and never over an old one: those stand for what users have.
"""

import json
import pickle
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import bertie
import bertie.sklearn

ROWS = [{"text": text, "label": label} for text, label in [("a van", "x"), ("a bug", "y")] * 4]
TEXTS = ["a van", "the bug"]
FINETUNE = {"max_steps": 6}
PRETRAIN = {"max_steps": 6, "max_length": 16, "batch_size": 2, "max_examples": 2}
WORDS = ["a van", "a bug", "the van", "the bug", "van .", "bug .", "a van .", "a bug ."]
PROBED = [{"text": text, "label": "x" if "van" in text else "y"} for text in WORDS] * 3
LONG_TEXT = "a van . " * 8 + "the bug"
SPAN = {"start": 2, "end": 5, "label": "THING"}
# For each other kind of model: the rows that it learns, and what it is asked.
KINDS = {
    "multilabel": (
        [{"text": "a van", "labels": ["x"]}, {"text": "van bug", "labels": ["x", "y"]}] * 4,
        TEXTS,
    ),
    "regress": ([{"text": "a van", "label": 0.5}, {"text": "a bug", "label": 2.5}] * 4, TEXTS),
    "tag": ([{"text": row["text"], "entities": [SPAN]} for row in ROWS], TEXTS),
    "qa": (
        [{"question": "a", "context": "the van .", "answer": "van"}] * 8,
        [{"question": "a", "context": "the bug ."}],
    ),
    "choice": (
        [{"text": "a", "choices": ["van", "bug"], "label": "van"}] * 8,
        [{"text": "the", "choices": ["bug", "van"]}],
    ),
}
PAIRS = [{"anchor": text, "positive": f"the {text}"} for text in WORDS]
COLUMNS = [row | {"size": "long" if "." in row["text"] else "short"} for row in PROBED]
SEVERAL = {"label": ["label", "size"]}
TAGGED = [
    {"text": text, "entities": [SPAN | {"start": text.index("van"), "end": text.index("van") + 3}]}
    if "van" in text
    else {"text": text, "entities": []}
    for text in WORDS
] * 3
NAMES = [{"name": "van", "type": "THING"}]
DISTILL = {"max_steps": 6, "variations": 0, "max_loss": 1, "valid": ROWS[:2]}
VECTOR_FILES = ("vectors.parquet", "vectors.npy", "vectors.jsonl")
STUDY = """seeds = 1
tokens = 100
corpus = "corpus"
[pretrain]
recipe = "cramming"
size = "tiny"
hidden_size = 8
max_length = 16
batch_size = 2
max_examples = 2
[finetune]
max_steps = 2
valid_share = 0
[[downstream]]
train = "rows.csv"
test = "other-rows.csv"
"""


def write_study(out):
    """Its one pre-trained model is also the sample of a variant."""
    (out / "study.toml").write_text(STUDY)
    (out / "rows.csv").write_text("text,label\n" + "a van,x\na bug,y\n" * 4)
    (out / "other-rows.csv").write_text("text,label\nthe van,x\nthe bug,y\n")
    bertie.study(out / "study.toml", out / "study")


def write_start(folder):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "the", "van", "bug", "."]
    shape = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=len(words),
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.5,
        **shape,
    )
    transformers.set_seed(0)
    transformers.BertForPreTraining(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")


def write_models(out, start):
    """One of each kind. Returns what each answers."""
    settings = {"model": start, "report": False}
    answers = {
        name: bertie.finetune(rows, out / name, **settings, **FINETUNE).predict(inputs)
        for name, (rows, inputs) in KINDS.items()
    }
    probe = bertie.finetune(PROBED, out / "probe", method="probe", **settings)
    student = bertie.distill(probe, PROBED, out / "student", student=start, report=False, **DISTILL)
    embedder = bertie.finetune(PAIRS, out / "embedder", **settings, **FINETUNE)
    stopped_after_three_steps(
        lambda: bertie.distill(probe, PROBED, out / "distilling", student=start, **DISTILL)
    )
    stopped_after_three_steps(
        lambda: bertie.finetune(PAIRS, out / "embedding", model=start, **FINETUNE)
    )
    classifier = bertie.sklearn.Classifier(start, method="probe")
    classifier.fit([row["text"] for row in PROBED], [row["label"] for row in PROBED])
    (out / "classifier.pickle").write_bytes(pickle.dumps(classifier.set_params(model="start")))
    return answers | {
        "probe": probe.predict([*TEXTS, LONG_TEXT]),
        "student": student.predict(TEXTS),
        "embedder": embedder.embed(TEXTS).tolist(),
        "classifier": classifier.predict_proba(TEXTS).tolist(),
    }


def write_later_models(out, start):
    """The kinds that release 0.3.0 added, and a sheet of predictions from each task."""
    settings = {"model": start, "report": False}
    tagger = bertie.finetune(TAGGED, out / "tag-probe", method="probe", names=NAMES, **settings)
    columns = bertie.finetune(COLUMNS, out / "columns", **SEVERAL, **settings, **FINETUNE)
    stopped_after_three_steps(
        lambda: bertie.finetune(COLUMNS, out / "columns-stopped", **SEVERAL, **settings, **FINETUNE)
    )
    for name, (_, inputs) in (KINDS | {"columns": (COLUMNS, TEXTS)}).items():
        bertie.predict(out / name, inputs, out=out / f"predictions-{name}.csv")
    bertie.review(TAGGED, model=start, out=out / "tagged-sheet.csv")
    bertie.search(out / "embedder", TEXTS, corpus=WORDS, top_k=2, out=out / "hits.csv")
    return {"tag-probe": tagger.predict(TEXTS), "columns": columns.predict(TEXTS)}


def write_vectors(out):
    """Returns the hits that each file gives."""
    embedder = bertie.load(out / "embedder")
    for name in VECTOR_FILES:
        embedder.embed(WORDS, out=out / name)
    return {name: embedder.search(TEXTS, corpus=out / name, top_k=2) for name in VECTOR_FILES}


def write_glue(out, start):
    (out / "glue-data/SST-2").mkdir(parents=True)
    for split in ("train", "dev"):
        (out / f"glue-data/SST-2/{split}.tsv").write_text(
            "sentence\tlabel\n" + "a van\t0\na bug\t1\n" * 4
        )
    bertie.glue(out / "glue-data", out / "glue", model=start, report=False, **FINETUNE)


def stopped_after_three_steps(work):
    from bertie.training.optimizer import Adam

    update = Adam.update

    def updating(self, step, *others):
        if step == 2:
            signal.raise_signal(signal.SIGINT)
        return update(self, step, *others)

    with mock.patch.object(Adam, "update", updating), suppress(KeyboardInterrupt):
        work()


def main(out):
    out.mkdir()
    start = out / "start"
    write_start(start)
    bertie.prepare([{"text": "A van. The bug. A bug."}] * 5, out / "corpus", vocab=start)
    model = bertie.finetune(ROWS, out / "model", model=start, report=False, **FINETUNE)
    bertie.export(model, out / "export")
    bertie.export(model, out / "export-int8", int8=True)
    stopped_after_three_steps(
        lambda: bertie.finetune(ROWS, out / "finetuning", model=start, **FINETUNE)
    )
    stopped_after_three_steps(
        lambda: bertie.pretrain(out / "corpus", out / "pretraining", model=start, **PRETRAIN)
    )
    with tempfile.TemporaryDirectory() as whole:
        loss = bertie.pretrain(out / "corpus", whole, model=start, **PRETRAIN).summary["valid"][
            "mlm_loss"
        ]
    write_study(out)
    expected = {"predictions": model.predict(TEXTS), "mlm_loss": loss}
    expected["int8"] = bertie.predict(out / "export-int8", TEXTS)
    expected["answers"] = write_models(out, start) | write_later_models(out, start)
    expected["hits"] = write_vectors(out)
    write_glue(out, start)
    bertie.vocab([{"text": text} for text in WORDS], out / "vocabulary")
    bertie.review(PROBED, model=start, out=out / "sheet.csv")
    model.predict(TEXTS, out=out / "predictions.csv")
    (out / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
