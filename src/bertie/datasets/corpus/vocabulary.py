"""Learning a WordPiece vocabulary. The same text always gives the same pieces."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from tokenizers.trainers import WordPieceTrainer

from bertie.batch import within_budget
from bertie.errors import InputError
from bertie.model.tokenizer import Tokenizer, encodable
from bertie.model.tokenizer_files import SPECIAL_TOKENS, wordpiece

_COVERAGE = 0.9995  # of the text's characters
_ENTRIES_A_CHARACTER = 30
_BATCH_CHARACTERS, _FEWEST_USES = 2**20, 3
# Runs of Chinese or Japanese characters are sentences rather than words.
_WORD = re.compile(r"\b[^\W\u2e80-\u9fff]+\b")


def learn_pieces(texts: Iterable[str], size: int, options: Mapping[str, Any]) -> list[str]:
    """A vocabulary of at most `size` pieces, specials first. `options` are `wordpiece`'s."""
    specials = list(SPECIAL_TOKENS.values())
    learner = wordpiece({special: index for index, special in enumerate(specials)}, options)
    normalise, split = learner.normalizer.normalize_str, learner.pre_tokenizer.pre_tokenize_str
    counts: Counter[str] = Counter()
    # The text is needed twice, and may come from a pipe.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n") as spool:
        for text in texts:
            line = normalise(encodable(text))
            counts.update(line)
            spool.write(line + "\n")
        alphabet = _alphabet(counts, size, (size - len(specials)) // 2)
        if not alphabet:
            raise InputError("The corpus has no text. Check the files, and for a table --text.")
        # Left to itself the trainer numbers these in hash order, and breaks ties by number.
        inner = ["##" + letter for letter in alphabet if len(split(normalise("a" + letter))) == 1]
        trainer = WordPieceTrainer(
            vocab_size=size,
            min_frequency=2,
            initial_alphabet=alphabet,
            limit_alphabet=len(alphabet),
            special_tokens=[*specials, *inner],
            show_progress=False,
        )
        spool.seek(0)
        learner.train_from_iterator(spool, trainer)
    pieces = learner.get_vocab().keys() - specials
    return [*specials, *sorted(pieces, key=lambda piece: (len(piece), piece))]


def _alphabet(counts: Counter[str], size: int, most: int) -> list[str]:
    """The commonest characters: as many as this size can spare, or as the text needs."""
    ranked = sorted((c for c in counts if not c.isspace()), key=lambda c: (-counts[c], c))
    covered = np.cumsum([0, *(counts[character] for character in ranked)])
    needed = int(np.searchsorted(covered, _COVERAGE * covered[-1]))
    return ranked[: min(max(needed, size // _ENTRIES_A_CHARACTER), most)]


def most_useful_words(
    texts: Iterable[str], tokenizer: Tokenizer, count: int
) -> tuple[list[str], int, int]:
    """The words that would save most tokens as one each, the text's tokens, and those saved."""
    counts: Counter[str] = Counter()
    tokens = 0
    for batch in within_budget(texts, len, _BATCH_CHARACTERS):
        tokens += sum(map(len, tokenizer.ids(batch)))
        for text in batch:
            counts.update(_WORD.findall(tokenizer.normalised(text)))
    repeated = (word for word, times in counts.items() if times >= _FEWEST_USES)
    words = sorted(filter(str.isalpha, repeated))
    savings = {
        word: counts[word] * (len(pieces) - 1)
        for word, pieces in zip(words, tokenizer.ids_after_space(words), strict=True)
        if len(pieces) > 1 and not tokenizer.has_piece(word)
    }
    chosen = sorted(savings, key=lambda word: -savings[word])[:count]
    return chosen, tokens, sum(savings[word] for word in chosen)
