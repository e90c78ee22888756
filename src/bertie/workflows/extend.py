"""Giving a model a corpus's own words."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bertie.datasets.corpus.vocabulary import most_useful_words
from bertie.errors import InputError, counted, listed
from bertie.model.config import OWN_MODEL_TYPE
from bertie.model.folder import ModelFolder
from bertie.model.hub import DENSE_FILES, POOLING_FILES, SENTENCE_FILES
from bertie.model.saving import write_folder
from bertie.notes import note

DEFAULT_WORDS = 1000
# The tensors that have a row for each token.
_BY_TOKEN = (
    "encoder.embeddings.words.weight",
    "heads.words.projection.weight",
    "heads.words.projection.bias",
)
_TASK_KEYS = ("id2label", "label2id", "problem_type")


def extend_vocabulary(
    folder: ModelFolder, texts: Iterable[str], count: int, out: Path
) -> dict[str, Any]:
    """Writes the model with its new words, each of which starts as the mean of its old pieces."""
    old, tensors = folder.tokenizer, folder.tensors()
    words, tokens, saved = most_useful_words(texts, old, count)
    if not words:
        raise InputError(f"The corpus repeats no word that {folder.name} splits. Give more text.")
    if len(words) < count:
        note(f"The corpus has only {counted(len(words), 'repeated word')} that the model splits.")
    new, pieces = old.with_words(words), old.ids_after_space(words)
    for name in tensors.keys() & set(_BY_TOKEN):
        table = tensors[name]  # any rows past the tokeniser's last are only padding
        means = np.stack([table[ids].mean(0) for ids in pieces])
        tensors[name] = np.concatenate([table[: old.size], means])
    config = replace(folder.config, vocab_size=new.size)

    stored = {key: folder.stored[key] for key in _TASK_KEYS if key in folder.stored}
    is_named = folder.architecture.startswith("BertFor")
    stored["architectures"] = [folder.architecture if is_named else "BertModel"]
    stored["bertie"] = folder.own
    if folder.stored.get("model_type") == OWN_MODEL_TYPE:
        stored["model_type"] = OWN_MODEL_TYPE
    files = folder.files(*SENTENCE_FILES, POOLING_FILES, DENSE_FILES)
    write_folder(out, config, stored, new, tensors, files)
    note(
        f"Added {counted(len(words), 'word')}, such as {listed(words, 5)}. They save {saved:,} of "
        f"the corpus's {tokens:,} tokens, or {saved / tokens:.1%}. To teach the model what they "
        f"mean: bertie pretrain CORPUS --model {out} --out DIR"
    )
    return {
        "vocab_size": new.size,
        "cased": new.is_cased,
        "added": len(words),
        "tokens_before": tokens,
        "tokens_after": tokens - saved,
        "tokens_saved": saved,
    }
