"""Between tags on words and labelled runs of words."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLUM])(?:[-_](.+))?", re.DOTALL)
_SUFFIXED = re.compile(r"^(.{2,})[-_]([BIESLU])$")
_OUTSIDE_SPELLINGS = (OUTSIDE, "0", "o")
# BILOU's and BMES's letters for the same roles.
_ROLES = {"L": "E", "U": "S", "M": "I"}

Chunk = tuple[int, int, str]  # the first word, one past the last, and the label


def split_tag(tag: str) -> tuple[str, str]:
    """A tag's role (B, I, E, S or O) and its type. A bare type continues its run."""
    if tag == OUTSIDE:
        return OUTSIDE, ""
    if found := _PREFIXED.fullmatch(tag):
        return _ROLES.get(found[1], found[1]), found[2] or "ENTITY"
    return "I", tag


def has_prefix(tag: str) -> bool:
    return len(tag) > 2 and bool(_PREFIXED.fullmatch(tag))


def is_entity_tag(tag: str) -> bool:
    """Such as O, B-PER or PER-B."""
    return tag in _OUTSIDE_SPELLINGS or has_prefix(tag) or bool(_SUFFIXED.fullmatch(tag))


def are_entity_tags(tags: Sequence[str]) -> bool:
    """Whether nearly all are such tags, and some of them mark an entity."""
    counts = Counter(tags)
    found = {tag: count for tag, count in counts.items() if is_entity_tag(tag)}
    return sum(found.values()) >= 0.8 * len(tags) and bool(found.keys() - set(_OUTSIDE_SPELLINGS))


def mark_entities(tags: Sequence[str]) -> bool:
    """As `are_entity_tags`, with words outside them too. Ids such as `S-001` have none."""
    return are_entity_tags(tags) and not set(tags).isdisjoint(_OUTSIDE_SPELLINGS)


def standard_spellings(tags: Iterable[str]) -> dict[str, str]:
    """For each tag that has a usual spelling, that one: B-PER for PER-B, and O for a zero."""
    kinds = set(tags)
    marking = kinds - set(_OUTSIDE_SPELLINGS)
    spellings = {}
    if sum(bool(_SUFFIXED.fullmatch(tag)) for tag in marking) > sum(map(has_prefix, marking)):
        spellings = {tag: _SUFFIXED.sub(r"\2-\1", tag) for tag in marking}
    prefixed = sum(has_prefix(spellings.get(tag, tag)) for tag in marking)
    if prefixed > len(marking) / 2:
        spellings |= dict.fromkeys(_OUTSIDE_SPELLINGS, OUTSIDE)
    return spellings


def are_plain(tags: Iterable[str]) -> bool:
    """True for tags such as parts of speech, which label every word on its own."""
    counts = Counter(tags)
    if not counts or counts.keys() <= {"B", "I", OUTSIDE}:
        return False
    prefixed = sum(count for tag, count in counts.items() if has_prefix(tag))
    return counts[OUTSIDE] < max(counts.values()) and prefixed < counts.total() / 2


def chunks_of(tags: Sequence[str], plain: bool = False) -> list[Chunk]:
    """Reads IOB1, IOB2 and BIOES alike, as the CoNLL scorer does."""
    if plain:
        return [(index, index + 1, tag) for index, tag in enumerate(tags)]
    chunks: list[Chunk] = []
    open_type = None
    for index, (role, kind) in enumerate(map(split_tag, tags)):
        if role in "IE" and kind == open_type:
            chunks[-1] = (chunks[-1][0], index + 1, kind)
        elif role != OUTSIDE:
            chunks.append((index, index + 1, kind))
        open_type = kind if role in "BI" else None
    return chunks


def tags_of(chunks: Iterable[Chunk], words: int, plain: bool = False) -> list[str]:
    """IOB2, or the bare labels."""
    tags = [OUTSIDE] * words
    for first, end, label in chunks:
        for index in range(first, end):
            tags[index] = label if plain else ("B-" if index == first else "I-") + label
    return tags
