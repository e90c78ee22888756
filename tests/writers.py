"""Writes examples as each labelling tool, and each kind of corpus, would.

A classified example is a text and its labels. A tagged one is its words and their IOB2 tags.
"""

import csv
import io
import json

import numpy as np


def entities(words, tags):
    """The text, and its entities as start, end and type."""
    found, place = [], 0
    for word, tag in zip(words, tags, strict=True):
        if tag.startswith("B-"):
            found.append([place, place + len(word), tag[2:]])
        elif tag.startswith("I-"):
            found[-1][1] = place + len(word)
        place += len(word) + 1
    return " ".join(words), found


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def objects_table(rows):
    names = sorted({name for row in rows for name in row})
    cells = [[row.get(name, "") for name in names] for row in rows]
    return table(
        [
            names,
            *([json.dumps(c) if isinstance(c, list | dict) else c for c in row] for row in cells),
        ]
    )


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def studio_task(number, text, values, kind, **changes):
    result = [{"value": v, "from_name": "answer", "to_name": "text", "type": kind} for v in values]
    annotation = {
        "id": 100 + number,
        "result": result,
        "was_cancelled": False,
        "ground_truth": False,
    }
    return {
        "id": number,
        "data": {"text": text},
        "annotations": [annotation | changes],
        "predictions": [],
    }


def studio_row(number, text, answer):
    own = {
        "annotation_id": 100 + number,
        "annotator": 1,
        "lead_time": 2.5,
        "updated_at": "2024-03-04",
    }
    return {"id": number, "text": text, **({"answer": answer} if answer else {}), **own}


def studio_choices(examples):
    return [
        studio_row(n, t, own[0] if len(own) == 1 else {"choices": own})
        for n, (t, own) in enumerate(examples)
    ]


def studio_spans(examples):
    return [
        (
            text,
            [{"start": a, "end": b, "text": text[a:b], "labels": [kind]} for a, b, kind in found],
        )
        for text, found in (entities(*example) for example in examples)
    ]


def prodigy(number, text, **fields):
    return {"text": text, "_input_hash": number, "_task_hash": -number, "answer": "accept"} | fields


def rasa(examples):
    blocks = (f"- intent: {intent}\n  examples: |\n    - {text}\n" for text, intent in examples)
    return (
        'version: "3.1"\nnlu:\n' + "".join(blocks) + "- synonym: van\n  examples: |\n    - lorry\n"
    )


def marked_up(words, tags):
    text, found = entities(words, tags)
    for number, (a, b, kind) in enumerate(reversed(found)):
        mark = f"({kind})" if number % 2 else json.dumps({"entity": kind})
        text = f"{text[:a]}[{text[a:b]}]{mark}{text[b:]}"
    return text


def brat(examples):
    files = {}
    for number, (text, found) in enumerate(entities(*example) for example in examples):
        marks = "".join(
            f"T{n}\t{kind} {a} {b}\t{text[a:b]}\n" for n, (a, b, kind) in enumerate(found)
        )
        files |= {
            f"{number:03}.txt": text,
            f"{number:03}.ann": marks + "#1\tAnnotatorNotes T1\tsure\n",
        }
    return files


def columns(examples, line, comment=""):
    sentences = (
        "".join(line(n, *pair) + "\n" for n, pair in enumerate(zip(*e, strict=True), 1))
        for e in examples
    )
    return "\n".join(comment + sentence for sentence in sentences)


def word_rows(examples, row):
    return [
        row(s, n, *pair)
        for s, e in enumerate(examples)
        for n, pair in enumerate(zip(*e, strict=True))
    ]


def spans(examples):
    return [entities(*example) for example in examples]


def with_names(found):
    return [{"start": a, "end": b, "label": kind} for a, b, kind in found]


def labels_of(examples):
    return sorted({name for _, own in examples for name in own})


# Each is a file's name, and a function from the examples to its text, or to a folder's files.
LABEL_SETS = {
    "studio.json": lambda e: json.dumps(
        [studio_task(n, t, [{"choices": own}], "choices") for n, (t, own) in enumerate(e)]
    ),
    "studio-min.json": lambda e: json.dumps(studio_choices(e)),
    "studio.csv": lambda e: objects_table(studio_choices(e)),
    "doccano.csv": lambda e: table(
        [
            ["id", "text", "label", "Comments"],
            *([n, t, "#".join(own), ""] for n, (t, own) in enumerate(e)),
        ]
    ),
    "doccano.jsonl": lambda e: lines(
        {"id": n, "text": t, "label": own, "Comments": []} for n, (t, own) in enumerate(e)
    ),
    "prodigy-choice.jsonl": lambda e: lines(
        prodigy(n, t, options=[{"id": x} for x in labels_of(e)], accept=own)
        for n, (t, own) in enumerate(e)
    ),
    "prodigy-binary.jsonl": lambda e: lines(
        prodigy(n, t, label=x, answer="accept" if x in own else "reject")
        for n, (t, own) in enumerate(e)
        for x in labels_of(e)
    ),
    "spacy.jsonl": lambda e: lines(
        {"text": t, "cats": {x: float(x in own) for x in labels_of(e)}} for t, own in e
    ),
    "spacy.json": lambda e: json.dumps(
        [[t, {"cats": {x: x in own for x in labels_of(e)}}] for t, own in e]
    ),
    "fasttext.txt": lambda e: "".join(
        " ".join([*(f"__label__{x}" for x in own), t]) + "\n" for t, own in e
    ),
    "fasttext.train": lambda e: "".join(
        " ".join(f"__label__{x}" for x in own) + f"\t{t}\n" for t, own in e
    ),
}
CLASSES = LABEL_SETS | {
    "nlu.yml": lambda e: rasa((text, own[0]) for text, own in e),
    "folders": lambda e: {f"{own[0]}/{n:03}.txt": text + "\n" for n, (text, own) in enumerate(e)},
}
TAGGED = {
    "studio.json": lambda e: json.dumps(
        [studio_task(n, t, own, "labels") for n, (t, own) in enumerate(studio_spans(e))]
    ),
    "studio-min.json": lambda e: json.dumps(
        [studio_row(n, *row) for n, row in enumerate(studio_spans(e))]
    ),
    "studio.csv": lambda e: objects_table(
        [studio_row(n, *row) for n, row in enumerate(studio_spans(e))]
    ),
    "doccano.jsonl": lambda e: lines(
        {"id": n, "text": t, "label": own, "Comments": []} for n, (t, own) in enumerate(spans(e))
    ),
    "doccano-relations.jsonl": lambda e: lines(
        {
            "id": n,
            "text": t,
            "relations": [],
            "entities": [{"label": k, "start_offset": a, "end_offset": b} for a, b, k in own],
        }
        for n, (t, own) in enumerate(spans(e))
    ),
    "prodigy.jsonl": lambda e: lines(
        prodigy(n, t, tokens=[{"text": "x"}], **({"spans": with_names(own)} if own else {}))
        for n, (t, own) in enumerate(spans(e))
    ),
    "spacy.json": lambda e: json.dumps([[text, {"entities": own}] for text, own in spans(e)]),
    "spacy.jsonl": lambda e: lines([text, {"entities": own}] for text, own in spans(e)),
    "spacy-docs.jsonl": lambda e: lines(
        {"text": t, "ents": with_names(own), "cats": {}} for t, own in spans(e)
    ),
    "brat": brat,
    "plain.conll": lambda e: columns(e, lambda n, word, tag: f"{word} {tag}"),
    "germeval.tsv": lambda e: columns(
        e,
        lambda n, word, tag: f"{n}\t{word}\t{tag}\t{'B-LOC' if tag == 'I-ORG' else 'O'}",
        "#\thttp://example.org/1\t[2010-03-01]\n",
    ),
    "universal.iob2": lambda e: columns(
        e,
        lambda n, word, tag: f"{n}\t{word}\t{tag}\t-\t{'-' if tag == 'O' else 'first'}",
        "# text = A b c\n",
    ),
    "suffixes.txt": lambda e: columns(
        e, lambda n, word, tag: f"{word} {'-'.join(tag.split('-')[::-1])}"
    ),
    "zeros.txt": lambda e: columns(e, lambda n, word, tag: f"{word} {'0' if tag == 'O' else tag}"),
    "blank-words.conll": lambda e: columns(
        e, lambda n, word, tag: f"{word}\t{tag}" + ("\n \tO" if tag == "O" else "")
    ),
    "with-header.tsv": lambda e: (
        "word\ttag\n" + columns(e, lambda n, word, tag: table([[word, tag]], "\t").rstrip("\n"))
    ),
    "sentences.tsv": lambda e: table(
        [["text", "labels"], *([" ".join(w), " ".join(t)] for w, t in e)], "\t"
    ),
    "json-lists.csv": lambda e: objects_table(
        [{"tokens": words, "tags": tags} for words, tags in e]
    ),
    "python-lists.csv": lambda e: table(
        [["id", "tokens", "ner_tags"], *([n, *row] for n, row in enumerate(e))]
    ),
    "numpy-lists.csv": lambda e: table(
        [["tokens", "ner_tags"], *(map(np.array, row) for row in e)]
    ),
    "kaggle.csv": lambda e: table(
        [
            ["Sentence #", "Word", "POS", "Tag"],
            *word_rows(e, lambda s, n, word, tag: ["" if n else f"Sentence: {s}", word, "NN", tag]),
        ]
    ),
    "word-rows.csv": lambda e: table(
        [["sentence_id", "words", "labels"], *word_rows(e, lambda s, n, word, tag: [s, word, tag])]
    ),
}


def write_as(folder, name, content):
    files = (
        {f"{name}/{k}": v for k, v in content.items()}
        if isinstance(content, dict)
        else {name: content}
    )
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text.encode())
    return folder / name
