"""A small, learnable data set for each task."""

import random

from support import FILLERS, TOPICS, sentence, topic_rows

ENTITIES = {"acme ltd": "ORG", "oslo": "LOC", "leeds": "LOC", "ada": "PER"}
WORDS = [word for words in TOPICS.values() for word in words]


def multilabel_rows(count):
    generator, rows = random.Random(0), []
    for _ in range(count):
        labels = generator.sample(list(TOPICS), generator.randint(1, 2))
        text = sentence(generator, *(TOPICS[label][0] for label in labels))
        rows.append({"text": text, "labels": labels})
    return rows


def multitarget_rows(count):
    teams = {"billing": "office", "bug": "office", "delivery": "yard"}
    return [
        {"text": row["text"], "topic": row["label"], "team": teams[row["label"]]}
        for row in topic_rows(count)
    ]


def regress_rows(count):
    values = {"billing": 0.5, "bug": 2.25, "delivery": 4.0}
    return [
        {"sentence1": "help", "sentence2": row["text"], "score": values[row["label"]]}
        for row in topic_rows(count)
    ]


def tag_rows(count):
    generator, rows = random.Random(0), []
    for name in generator.choices(list(ENTITIES), k=count):
        text = sentence(generator, name)
        start = text.index(name)
        span = {"start": start, "end": start + len(name), "label": ENTITIES[name]}
        rows.append({"text": text, "entities": [span]})
    return rows


def word_rows(count):
    """The same entities, as lists of words and tags."""
    rows = []
    for row in tag_rows(count):
        text, (span,) = row["text"], row["entities"]
        before, inside = (
            len(text[: span["start"]].split()),
            len(text[span["start"] : span["end"]].split()),
        )
        tags = ["O"] * len(text.split())
        tags[before : before + inside] = [f"{role}-{span['label']}" for role in "BI"[:inside]]
        rows.append({"words": text.split(), "tags": tags})
    return rows


def qa_rows(count):
    generator, rows = random.Random(0), []
    for index in range(count):
        names = [generator.choice(["oslo", "acme ltd"])] if index % 4 else []
        context = sentence(generator, *names, fillers=6)
        answers = [{"text": name, "answer_start": context.index(name)} for name in names]
        rows.append(
            {"id": f"q{index}", "question": "where", "context": context, "answers": answers}
        )
    return rows


def choice_rows(count):
    generator, rows = random.Random(0), []
    for _ in range(count):
        choices = generator.sample(FILLERS, generator.randint(1, 3))
        label = generator.randint(0, len(choices))
        choices.insert(label, generator.choice(WORDS[:2]))
        rows.append({"text": sentence(generator), "choices": choices, "label": label})
    return rows


ROWS = {
    "classify": topic_rows,
    "multilabel": multilabel_rows,
    "regress": regress_rows,
    "tag": tag_rows,
    "qa": qa_rows,
    "choice": choice_rows,
}
# Several columns need a flag, so most tests leave them to a file of their own.
EVERY_TASK = ROWS | {"multitarget": multitarget_rows}


def flags_for(task):
    return {"label": ["topic", "team"]} if task == "multitarget" else {}
