"""One idea of a word, and each of its uses."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bertie
from bertie.datasets.baselines import counted_answers
from bertie.formats.tables.records import Record
from bertie.tasks.classify import Classify
from bertie.tasks.span_heads import KnownNames
from bertie.words import normalised, words
from bertie.workflows.finetune.base_models import BaseModel, _is_english


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cafe\u0301, it\u2019s 5", ["café", "it", "s", "5"]),
        ("यह किताब अच्छी है", ["यह", "किताब", "अच्छी", "है"]),
        ("荷物がまだカード", ["荷物", "がまだ", "カード"]),
    ],
)
def test_words(text, expected):
    assert words(text) == expected


@given(st.text("aé ñÅ'-", max_size=12))
def test_a_text_is_the_same_however_it_is_composed_or_set(text):
    typeset = unicodedata.normalize("NFD", text).replace("'", "\u2019").replace("-", "\u2011")
    assert normalised(typeset.upper()) == normalised(text)


@pytest.mark.parametrize("written", ["Mulloy\u2019s", "Cafe\u0301", "Vek\u2011Tor"])
def test_a_name_matches_its_listed_spelling(written):
    known = KnownNames({"shop": ["Mulloy's", "Café", "Vek-Tor"]}, ["shop"])
    assert [match.run for match in known.matches(written, [(0, len(written))], 1)] == [(0, 1)]


def test_counting_words_tells_hindi_words_that_differ_in_a_vowel_sign():
    rows = [Record(f"यह {word} है {n}", label=word) for n in range(8) for word in ("दिन", "दान")]
    answers = counted_answers(Classify(labels=("दिन", "दान")), [(rows[:8], rows[8:])])
    assert [answer["label"] for answer in answers] == [row.label for row in rows[8:]]


@pytest.mark.parametrize(
    ("texts", "allowed"),
    [
        (["मेरा पार्सल", "डिलीवरी देरी"], {"मेरा", "पार्सल", "डिलीवरी", "देरी"}),
        (["荷物がまだ届きません", "請求書がちがいます"], {"荷物", "請求書"}),
    ],
)
def test_keywords_are_whole_words(texts, allowed, embedder):
    rows = [
        {"text": f"{text} {w} {n}"}
        for n in range(6)
        for text, w in zip(texts, ("van", "crash"), strict=True)
    ]
    found = bertie.review(rows, model=embedder, groups=2)
    keywords = {k for row in found if row["group"] for k in row["suggested"].split(", ")}
    assert keywords - {"van", "crash"} == allowed


def test_links_and_codes_do_not_make_a_text_foreign(pretrained):
    english = [BaseModel(str(pretrained), "texts", 0)]
    linked = [
        Record(f"my parcel was today https://example.org/t/7eb9d{n} XK-{n}B") for n in range(9)
    ]
    assert _is_english(linked, english, True)
    assert not _is_english([Record("mein Paket kam heute nicht")], english, True)
