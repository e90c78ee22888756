"""Small invented data, and helpers that several test files use."""

import csv
import json
import random
import string

import numpy as np
import pytest
import torch
import transformers

from bertie.batch import FIRST_ROW, UNIT_WEIGHT, Example, TokenSequence
from bertie.datasets.reading import accept, read, require_labels, task_named
from bertie.model.config import EncoderConfig
from bertie.nn import Encoder
from bertie.nn.network import Network
from bertie.outputs import Output
from bertie.runtimes.base import Runner
from bertie.settings import ReadSettings

TOPICS = {
    "billing": ["invoice", "charge", "refund"],
    "bug": ["crash", "error", "freeze"],
    "delivery": ["parcel", "courier", "van"],
}
FILLERS = ["the", "my", "was", "is", "today", "again", "please", "help", "we", "saw", "from", "to"]
NAMES = ["acme", "ltd", "oslo", "leeds", "ada", "claim", "approved", "refused", "where", "who"]
_CHARACTERS = [*string.ascii_lowercase, *string.digits]
VOCABULARY = [
    *["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
    *_CHARACTERS,
    *string.punctuation,
    *("##" + character for character in _CHARACTERS),
    *FILLERS,
    *NAMES,
    *(word for words in TOPICS.values() for word in words),
]
SHAPE = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
THREE_CLASSES = Output(name="logits", size=3, mixer="pooler", dropout=True, loss="softmax")


def slow_except(cases, *quick):
    """A test's cases, of which `make test` runs only the quick ones."""
    assert all(case in cases for case in quick)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def reference_config(**changes):
    return transformers.BertConfig(**(SHAPE | changes))


def small_network(outputs=(THREE_CLASSES,), **changes):
    torch.manual_seed(0)
    return Network(Encoder(EncoderConfig(**(SHAPE | changes))), outputs)


def random_examples(count, seed=0, longest=20):
    generator = np.random.default_rng(seed)
    examples = []
    for length in generator.integers(3, longest, count):
        sequence = TokenSequence(
            generator.integers(5, 60, length), length // 2, {"logits": FIRST_ROW}
        )
        targets = {"logits": generator.integers(0, 3, 1)}
        examples.append(Example([sequence], targets, {"logits": UNIT_WEIGHT}))
    return examples


def sentence(generator, *words, fillers=4):
    mixed = [*generator.choices(FILLERS, k=fillers), *words]
    generator.shuffle(mixed)
    return " ".join(mixed)


def topic_rows(count, seed=0):
    generator = random.Random(seed)
    labels = [list(TOPICS)[index % len(TOPICS)] for index in range(count)]
    return [
        {"text": sentence(generator, generator.choice(TOPICS[label])), "label": label}
        for label in labels
    ]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0].keys())
        writer.writeheader()
        writer.writerows(rows)
    return path


def edit_json(path, drop=(), **changes):
    stored = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in stored.items() if key not in drop}))


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


class RuleRunner(Runner):
    """Stands in for a network, so that a test of windows does not depend on what one has learnt.

    `rule(batch)` gives a row of outputs for each token.
    """

    token_budget = 600

    def __init__(self, rule):
        self.rule, self.tokens = rule, 0

    def __call__(self, batch):
        self.tokens += len(batch.ids)
        values = np.asarray(self.rule(batch), dtype=np.float32)
        return {name: values[rows] for name, rows in batch.rows.items()}


def read_labelled(source, settings, partly=False):
    """The task and the rows, as a verb that needs labels takes them."""
    dataset = read(source, settings)
    require_labels(dataset)
    return task_named(dataset.reading.task), accept(dataset, settings, partly)


def entities_in(source):
    """For each labelled row of a tagged file, its entities' texts and types."""
    kind, dataset = read_labelled(source, ReadSettings(), partly=True)
    assert kind.name == "tag"
    return [[(r.text[s.start : s.end], s.label) for s in r.label] for r in dataset.records]


def is_word(batch, word):
    return batch.ids == VOCABULARY.index(word)


def prose_documents(count, sentences=8, seed=0):
    """Each document keeps to one topic, in sentences of one pattern."""
    generator = random.Random(seed)
    topics = generator.choices(list(TOPICS.values()), k=count)
    pattern = "The {} was my {} today."
    return [
        [pattern.format(*generator.sample(words, 2)) for _ in range(sentences)] for words in topics
    ]


def write_corpus_file(path, documents):
    path.write_text("\n\n".join("\n".join(sentences) for sentences in documents))
    return path


def flattened(value, path=""):
    """Nested results as one flat dict, which `pytest.approx` can compare."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, dict | list):
        return {path: value}
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in entries for k, v in flattened(item, f"{path}/{key}").items()}


def close(first, second, tolerance=1e-4):
    return flattened(first) == pytest.approx(flattened(second), abs=tolerance)


def as_sentence_model(folder):
    """Mean pooling, normalisation and a 16-token limit, as sentence-transformers stores them."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"name": k, "path": p, "type": f"sentence_transformers.models.{k}"}
        for p, k in kinds.items()
    ]
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(
        '{"word_embedding_dimension": 32, "pooling_mode_mean_tokens": true}'
    )
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 16}')
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder
