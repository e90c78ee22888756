"""The names that columns usually have."""

from collections.abc import Collection, Sequence

from bertie.formats.tables.table import column_key
from bertie.settings import ColumnName, ReadSettings

PAIR_NAMES = (
    ("text", "text_pair"),
    ("text", "pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("query", "passage"),
    ("query", "document"),
    ("#1 String", "#2 String"),
)
# In each of these, a name in an earlier group beats one in a later group.
TEXT_NAMES = (
    ("text", "sentence"),
    ("message", "body", "content", "review", "comment", "tweet", "utterance", "description"),
    ("question", "query"),
)
LABEL_NAMES = (
    ("label", "labels", "gold_label"),
    ("category", "class", "target", "intent", "sentiment", "topic", "is_duplicate", "quality"),
    ("score", "rating", "tags", "categories"),
)
ALL_TEXT_NAMES = tuple(name for names in TEXT_NAMES for name in names)
ALL_LABEL_NAMES = tuple(name for names in LABEL_NAMES for name in names)
ID_NAMES = ("id", "idx", "index", "guid", "uid")
WORD_NAMES = ("words", "tokens", "tokenized_text")
TAG_NAMES = ("tags", "ner_tags", "labels", "label", "ner", "tag", "pos_tags", "upos")
SPAN_NAMES = ("entities", "spans", "ents", "annotations", "labels", "label", "ner")
ANSWER_NAMES = ("answers", "answer", "answer_text")
_TAGGED_NAMES = ("word", "words", "token", "tokens", "tag", "ner_tags", "sentence_id", "Sentence #")
_OTHER_NAMES = ("context", "choices", "suggested", "anchor")
# These mark a row as the header.
KNOWN_NAMES = {
    column_key(name)
    for group in (*PAIR_NAMES, *TEXT_NAMES, *LABEL_NAMES, ID_NAMES, _TAGGED_NAMES, _OTHER_NAMES)
    for name in group
}


def as_list(columns: ColumnName | Sequence[ColumnName] | None) -> list[ColumnName]:
    return [] if columns is None else [columns] if isinstance(columns, str | int) else [*columns]


def given_columns(settings: ReadSettings) -> list[str]:
    """The names or numbers that the user gave for the text, the second text and the label."""
    roles = (settings.text, settings.text_pair, settings.label)
    return [str(column) for columns in roles for column in as_list(columns)]


def names_a_pair(keys: Collection[str]) -> bool:
    return any(all(column_key(name) in keys for name in pair) for pair in PAIR_NAMES)
