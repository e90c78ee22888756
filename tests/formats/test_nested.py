"""Nested JSON, and the other layouts in which public data comes, read back as they were written."""

import json
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_labelled

import bertie
from bertie.settings import ReadSettings

WORDS = st.sampled_from(["van", "parcel", "late", "Zoë", "my", "naïve", "x1", "again"])
TEXTS = st.lists(WORDS, min_size=2, max_size=6).map(" ".join)
LABELS = ("hours", "price", "other")


@st.composite
def examples(draw):
    """Texts with their labels, sorted by label, and at least two of each."""
    texts = draw(st.lists(TEXTS, min_size=6, max_size=15, unique=True))
    return sorted(((text, LABELS[n % 3]) for n, text in enumerate(texts)), key=lambda row: row[1])


def by_label(rows):
    return {label: [text for text, _ in own] for label, own in groupby(rows, lambda row: row[1])}


def flat(rows):
    return [{"text": text, "label": label} for text, label in rows]


LAYOUTS = {
    "intents": lambda rows: {
        "intents": [
            {"tag": k, "patterns": v, "responses": ["See the sign."]}
            for k, v in by_label(rows).items()
        ]
    },
    "lists of texts": lambda rows: [{"intent": k, "text": v} for k, v in by_label(rows).items()],
    "argilla": lambda rows: [
        {
            "id": n,
            "fields": {"text": t},
            "responses": {"label": [{"value": c, "user_id": "u"}]},
            "status": "done",
        }
        for n, (t, c) in enumerate(rows)
    ],
    "a label's name": lambda rows: [{"body": t, "labels": [{"id": 7, "name": c}]} for t, c in rows],
    "wrapped twice": lambda rows: {
        "description": "my own set",
        "result": {"count": 3, "items": flat(rows)},
    },
    "beside a list of labels": lambda rows: {
        "labels": [{"name": n} for n in LABELS],
        "rows": flat(rows),
    },
    "beside the labels' descriptions": lambda rows: {
        "labels": [f"about the {name}" for name in LABELS],
        "data": flat(rows),
    },
    "beside a tweet's entities": lambda rows: [
        row | {"entities": {"hashtags": ["van"]}} for row in flat(rows)
    ],
    "splits": lambda rows: {"test": [["not this one", "x"]], "train": rows},
    "a header and lists": lambda rows: [["text", "label"], *rows],
    "by class": by_label,
    "by id": lambda rows: {f"m{n}": row for n, row in enumerate(flat(rows))},
    "columns": lambda rows: {"text": [t for t, _ in rows], "label": [c for _, c in rows]},
    "pandas' columns": lambda rows: {
        k: {n: row[k] for n, row in enumerate(flat(rows))} for k in ("text", "label")
    },
    "pandas' split": lambda rows: {
        "columns": ["text", "label"],
        "index": list(range(len(rows))),
        "data": rows,
    },
    "groups of examples": lambda rows: [
        {"topic": k, "examples": [{"id": 1, "text": t} for t in v]}
        for k, v in by_label(rows).items()
    ],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("nested")


def records(path, content, **settings):
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return read_labelled(path, ReadSettings(**settings))[1].records


def read(path, content, **settings):
    return [(record.text, record.label) for record in records(path, content, **settings)]


@pytest.mark.parametrize("layout", LAYOUTS)
@given(rows=examples())
def test_classes_read_back(layout, folder, rows):
    document = LAYOUTS[layout](rows)
    assert read(folder / "a.json", document) == rows
    if isinstance(document, list) and isinstance(document[0], dict):
        assert read(folder / "a.jsonl", "\n".join(map(json.dumps, document))) == rows


TABLES = {
    "a.label": lambda rows: [f"{label} {text}" for text, label in rows],
    "survey.csv": lambda rows: [
        "Respondent,What would you ask?,Which topic?,,",
        f",Open-Ended Response,{','.join(LABELS)}",
        *(f"{n},{t},{','.join(c * (c == own) for own in LABELS)}" for n, (t, c) in enumerate(rows)),
    ],
    "survey with a last comma.csv": lambda rows: [f"{row}," for row in TABLES["survey.csv"](rows)],
    "qualtrics.csv": lambda rows: [
        "text,label",
        "What would you ask?,Which topic?",
        ",".join(['"{""ImportId"":""QID1""}"'] * 2),
        *map(",".join, rows),
    ],
    "one-hot.csv": lambda rows: [
        f"text,{','.join(LABELS)}",
        *(f"{t},{','.join(str(int(c == own)) for own in LABELS)}" for t, c in rows),
    ],
}


@pytest.mark.parametrize("name", TABLES)
@given(rows=examples())
def test_tables_read_back(name, folder, rows):
    settings = {"task": "classify"} if name == "one-hot.csv" else {}
    assert read(folder / name, "\n".join(TABLES[name](rows)), **settings) == rows


@given(rows=examples())
def test_columns_of_one_name_are_a_set_of_labels(folder, rows):
    sets = [(text, (label, "urgent")[: n % 3]) for n, (text, label) in enumerate(rows)]
    lines = [f"{text},AB-{n},{','.join((*own, '', '')[:2])}" for n, (text, own) in enumerate(sets)]
    assert read(folder / "a.csv", "\n".join(["Summary,Issue key,Labels,Labels", *lines])) == sets


def test_canned_texts_beat_names_and_times(folder):
    texts = ["My refund has not reached me yet.", "The device stops after each update."]
    lines = [
        f"{n},Ann Ash{n},{'ab'[n % 2]},{texts[n % 2]},01-06-2023 07:{n}" for n in range(10, 30)
    ]
    content = "\n".join(
        ["Ticket ID,Customer,Ticket Type,Ticket Description,First Response", *lines]
    )
    assert read(folder / "a.csv", content)[:2] == [(texts[0], "a"), (texts[1], "b")]


def test_a_split_is_chosen_by_its_role_or_by_name(pretrained, folder, tmp_path):
    parts = {
        name: [[f"{name} van {n}", "ab"[n % 2]] for n in range(size)]
        for name, size in (("train", 8), ("val", 6), ("test", 4))
    }
    path = folder / "a.json"
    assert len(read(path, parts, split="val")) == 6
    summary = bertie.finetune(
        path, tmp_path, valid=path, test=path, model=pretrained, max_steps=1
    ).summary
    assert (summary["valid"]["examples"], summary["test"]["examples"]) == (6, 4)
    assert bertie.evaluate(tmp_path, path, keep_overlap=True)["examples"] == 4
    with pytest.raises(bertie.InputError, match="no split 'dev'"):
        read(path, parts, split="dev")
    with pytest.raises(bertie.InputError, match="has no splits"):
        read(path, parts["train"], split="train")


def test_an_unsure_guess_lists_the_paths_and_a_model_remembers_the_answer(
    pretrained, folder, tmp_path
):
    rows = [
        {
            "ticket": {"body": f"my van {n}", "team": "ab"[n % 2]},
            "reply": {"body": f"we saw {n}", "mood": "xy"[n // 4]},
        }
        for n in range(8)
    ]
    with pytest.raises(
        bertie.InputError,
        match=r"(?s)rows\.ticket\.body: 'my van 0'.*rows\.reply\.body: 'we saw 0'.*text=",
    ):
        read(path := folder / "a.json", {"rows": rows})
    with pytest.raises(bertie.InputError, match=r"(?s)label could be in.*ticket\.team: 'a'"):
        read(path, {"rows": rows}, text="rows.ticket.body")
    named = {"text": "rows.ticket.body", "label": "rows.reply.mood"}
    assert read(path, {"rows": rows}, **named)[0] == ("my van 0", "x")
    model = bertie.finetune(path, tmp_path, model=pretrained, max_steps=1, **named)
    assert model.evaluate(path, keep_overlap=True)["support/y"] == 4
    assert model.predict(input=path) == model.predict([f"my van {n}" for n in range(8)])


def test_the_turns_of_a_conversation_are_not_taken_for_examples(folder):
    rows = [
        {"label": "ab"[n % 2], "messages": [{"content": f"hi there {n}"}, {"content": "my van"}]}
        for n in range(4)
    ]
    with pytest.raises(bertie.InputError, match=r"messages\.content"):
        read(folder / "a.json", rows)


def test_a_header_of_unknown_names_is_no_row(folder):
    rows = [(f"my van is late {n}", LABELS[n % 3]) for n in range(9)]
    assert read(folder / "a.json", {"range": "A1", "values": [["Ticket", "Queue"], *rows]}) == rows
    assert read(folder / "a.json", [("late van", "hours"), *rows])[1:] == rows


def test_a_class_called_response_is_no_surveys_header(folder):
    lines = [",my van,Response", "a,the parcel,Response", "b,late again,price"]
    assert len(read(folder / "a.csv", "\n".join(["note,text,label", *lines]))) == 3


def test_one_annotators_answers_are_a_set(folder):
    rows = [
        {"text": "my van", "topics": [{"label": name, "user_id": 1} for name in own]}
        for own in ("ab", "b")
    ]
    assert [label for _, label in read(folder / "a.json", rows)] == [("a", "b"), ("b",)]


def test_annotators_vote_and_other_lists_are_sets(folder):
    votes = [
        [{"value": value, "user_id": n} for n, value in enumerate(own)] for own in ("aab", "b")
    ]
    rows = [
        {"fields": {"text": f"my van {n}"}, "responses": {"label": own}}
        for n, own in enumerate(votes)
    ]
    assert [label for _, label in read(folder / "a.json", rows)] == ["a", "b"]
    rows = [
        {"body": "my van", "labels": [{"name": name} for name in own]} for own in ("ab", "b", "")
    ]
    assert [label for _, label in read(folder / "a.json", rows)] == [("a", "b"), ("b",), ()]


@pytest.mark.parametrize("depth", [65, 900, 100_000])
def test_json_that_is_too_deep_is_refused(depth, folder):
    deep = '{"a":' * depth + '"my van"' + "}" * depth
    for name, content in (
        ("a.json", deep),
        ("a.json", f"[{deep}]"),
        ("a.jsonl", f"{deep}\n{deep}"),
    ):
        with pytest.raises(bertie.InputError, match="nested more than 64 deep"):
            read(folder / name, content)


JSON = st.recursive(
    st.none() | st.integers(0, 3) | TEXTS | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                ["text", "label", "data", "train", "patterns", "entities", "entity", "a"]
            ),
            inner,
            max_size=3,
        )
    ),
    max_leaves=15,
)


@given(document=st.lists(JSON, min_size=1, max_size=4) | JSON)
def test_any_json_is_read_or_refused(folder, document):
    try:
        found = records(folder / "a.json", json.dumps(document))
    except bertie.InputError:
        return
    assert all(isinstance(record.text, str) for record in found)


@st.composite
def tagged(draw):
    """Sentences as lists of parts: some words, and their type or None. No word comes twice."""
    sentences = []
    for number in range(draw(st.integers(2, 4))):
        kinds = draw(st.lists(st.sampled_from([None, "PER", "LOC"]), max_size=4))
        first = draw(st.sampled_from(["So", "🙂🙂"]))
        parts = [([first], None), ([f"Ada{number}"], "PER")]
        for place, kind in enumerate(kinds):
            parts.append(
                (
                    [
                        f"{w}{place}{n}"
                        for n, w in enumerate(draw(st.lists(WORDS, min_size=1, max_size=2)))
                    ],
                    kind,
                )
            )
        sentences.append(parts)
    return sentences


def placed(parts):
    """The words, the text, and each entity's words, characters and type."""
    words, entities = [], []
    for own, kind in parts:
        start = len(" ".join([*words, ""]))
        if kind:
            entities.append(
                (len(words), len(words) + len(own), start, start + len(" ".join(own)), kind)
            )
        words += own
    return words, " ".join(words), entities


def as_webanno(sentences):
    lines = [
        "#FORMAT=WebAnno TSV 3.3",
        "#T_SP=x.POS|coarse",
        "#T_SP=x.NamedEntity|identifier|value",
    ]
    place = 0
    for number, (words, text, entities) in enumerate(sentences, 1):
        lines += ["", f"#Text={text}"]
        for n, word in enumerate(words):
            tags = [
                kind + f"[{a + 1}]" * (b - a > 1) for a, b, _, _, kind in entities if a <= n < b
            ]
            end = place + len(word.encode("utf-16-le")) // 2
            lines.append(f"{number}-{n + 1}\t{place}-{end}\t{word}\tX\t*\t{''.join(tags) or '_'}\t")
            place = end + 1
    return "\n".join(lines)


def as_pubtator(sentences):
    lines = []
    for n, (words, text, entities) in enumerate(sentences):
        lines += [f"{n}|t|{words[0]}", f"{n}|a|{' '.join(words[1:])}"]
        lines += [f"{n}\t{a}\t{b}\t{text[a:b]}\t{kind}\tD1" for _, _, a, b, kind in entities]
        lines += [f"{n}\tCID\tD1\tD2", ""]
    return "\n".join(lines)


def as_snips(text, entities):
    parts, place = [], 0
    for _, _, a, b, kind in entities:
        parts += [{"text": text[place:a]}, {"text": text[a:b], "entity": kind}]
        place = b
    return {"data": [*parts, {"text": text[place:]}]}


TAGGED = {
    "gliner.json": lambda own: [
        {"tokenized_text": w, "ner": [[a, b - 1, k] for a, b, _, _, k in e]} for w, _, e in own
    ],
    "spert.json": lambda own: [
        {"tokens": w, "entities": [{"start": a, "end": b, "type": k} for a, b, _, _, k in e]}
        for w, _, e in own
    ],
    "gliner2.json": lambda own: [
        {
            "input": t,
            "output": {
                "entities": {
                    kind: [t[a:b] for _, _, a, b, k in e if k == kind] for kind in ("PER", "LOC")
                }
            },
        }
        for _, t, e in own
    ],
    "span-pairs.json": lambda own: [
        {
            "text": t,
            "entities": [{"name": t[a:b], "span": [a, b], "type": k} for _, _, a, b, k in e],
        }
        for _, t, e in own
    ],
    "snips.json": lambda own: {"Book": [as_snips(t, e) for _, t, e in own]},
    "snips-intents.json": lambda own: {
        "intents": {f"Book{n}": {"utterances": [as_snips(t, e)]} for n, (_, t, e) in enumerate(own)}
    },
    "webanno.tsv": as_webanno,
    "pubtator.txt": as_pubtator,
    "pubtator-spaces.txt": lambda own: as_pubtator(own).replace("\n", "  \n"),
}


@pytest.mark.parametrize("name", TAGGED)
@given(sentences=tagged())
def test_entities_read_back(name, folder, sentences):
    own = list(map(placed, sentences))
    expected = [(text, [entity[2:] for entity in entities]) for _, text, entities in own]
    assert read(folder / name, TAGGED[name](own)) == expected


@pytest.mark.parametrize("unit", ["utf-16-le", "utf-32-le"])
@given(sentences=tagged())
def test_offsets_are_read_in_their_own_unit(unit, folder, sentences):
    own = list(map(placed, sentences))

    def offset(text, place):
        return len(text[:place].encode(unit)) // len("a".encode(unit))

    rows = [
        {"text": t, "label": [[offset(t, a), offset(t, b), k] for _, _, a, b, k in e]}
        for _, t, e in own
    ]
    assert read(folder / "a.json", rows) == [(t, [entity[2:] for entity in e]) for _, t, e in own]


def test_offsets_that_fit_either_unit_are_asked_about(folder):
    rows = [{"text": "🎉🎉🎉🎉🎉 Tomo left Lima", "label": [[11, 15, "PER"]]}]
    with pytest.raises(bertie.InputError, match=r"'left' if .* 'Tomo' if they count UTF-16"):
        read(folder / "a.json", rows)
    assert read(folder / "a.json", rows, offsets="utf-16")[0][1] == [(6, 10, "PER")]
    assert read(folder / "a.json", rows, offsets="characters")[0][1] == [(11, 15, "PER")]


def test_of_nested_spans_the_outermost_is_learnt(folder, capsys):
    spans = [[8, 12, "LOC"], [0, 12, "ORG"], [0, 12, "PER"], [19, 23, "PER"]]
    rows = [{"text": "Bank of Riga hired Mira", "entities": spans}]
    assert read(folder / "a.json", rows)[0][1] == [(0, 12, "ORG"), (19, 23, "PER")]
    assert "2 spans nested" in capsys.readouterr().err


def test_spans_in_html_are_refused_by_name(folder):
    value = {"start": "/p[1]/text()[1]", "end": "/p[1]/text()[1]", "startOffset": 0, "endOffset": 3}
    result = {"from_name": "ner", "type": "hypertextlabels", "value": value}
    task = {"id": 1, "data": {"html": "<p>Ada left</p>"}, "annotations": [{"result": [result]}]}
    with pytest.raises(bertie.InputError, match="spans in HTML"):
        read(folder / "a.json", [task])
