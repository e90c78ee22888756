"""Examples written in each format and read back are the same examples."""

import json

import pytest
import writers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import read_labelled
from writers import CLASSES, LABEL_SETS, TAGGED, write_as

import bertie
from bertie.settings import ReadSettings

WORD = st.sampled_from(
    ["Mira", "café", "van", "O'Neil", "3", ",", ".", "🚚", "#tag", "a,b", "O", "in", "late"]
)
TEXT = st.lists(WORD, max_size=5).map(lambda words: " ".join(["we saw", *words]))
NAMES = ["billing", "bug", "C#"]
CHUNK = st.tuples(st.lists(WORD, min_size=1, max_size=2), st.sampled_from(["", "", "PER", "ORG"]))
FOUR = [
    ("Mira Tolvane works at Quillex .", "B-PER I-PER O O B-ORG O"),
    ("The shop was shut all week .", "O O O O O O O"),
    ("Rowing Club won in Port Averly", "B-ORG I-ORG O O B-LOC I-LOC"),
    ("Odo left Dunmarrow today .", "B-PER O B-LOC O O"),
]
FOUR = [(words.split(), tags.split()) for words, tags in FOUR]
few = settings(max_examples=15)


def read(source, **options):
    kind, dataset = read_labelled(source, ReadSettings(**options), partly=True)
    return kind.name, sorted((record.text, record.label) for record in dataset.records)


def tagged(chunks):
    words = [word for own, _ in chunks for word in own]
    tags = [
        f"{'I' if n else 'B'}-{kind}" if kind else "O"
        for own, kind in chunks
        for n in range(len(own))
    ]
    return words, tags


def expected_spans(examples):
    return "tag", sorted((text, list(map(tuple, own))) for text, own in writers.spans(examples))


@pytest.mark.parametrize("name", CLASSES)
@few
@given(texts=st.lists(TEXT, min_size=3, max_size=8, unique=True))
def test_classes_read_back(name, texts, tmp_path_factory):
    examples = [(text, [NAMES[number % 3]]) for number, text in enumerate(texts)]
    path = write_as(tmp_path_factory.mktemp("a"), name, CLASSES[name](examples))
    assert read(path) == ("classify", sorted((text, own[0]) for text, own in examples))


@pytest.mark.parametrize("name", LABEL_SETS)
@few
@given(drawn=st.dictionaries(TEXT, st.sets(st.sampled_from(NAMES), min_size=1), max_size=6))
def test_sets_of_labels_read_back(name, drawn, tmp_path_factory):
    examples = [("it froze", ["billing", "bug"]), *((t, sorted(own)) for t, own in drawn.items())]
    path = write_as(tmp_path_factory.mktemp("a"), name, LABEL_SETS[name](examples))
    assert read(path) == ("multilabel", sorted((text, tuple(own)) for text, own in examples))


@pytest.mark.parametrize("name", TAGGED)
@few
@given(drawn=st.lists(st.lists(CHUNK, min_size=1, max_size=4).map(tagged), max_size=4))
def test_entities_read_back(name, drawn, tmp_path_factory):
    examples = [*FOUR, *drawn]
    path = write_as(tmp_path_factory.mktemp("a"), name, TAGGED[name](examples))
    assert read(path) == expected_spans(examples)


@pytest.mark.parametrize("name", TAGGED)
def test_a_tagger_is_scored_on_each_format(name, trained, tmp_path):
    examples = [(["we", "saw", "acme", "ltd", "today"], ["O", "O", "B-ORG", "I-ORG", "O"]), *FOUR]
    path = write_as(tmp_path, name, TAGGED[name](examples))
    assert trained("tag").evaluate(path)["entities"] == 7


@pytest.mark.parametrize(
    ("writer", "name"), [*((CLASSES, n) for n in CLASSES), *((TAGGED, n) for n in TAGGED)]
)
@few
@given(at=st.floats(0, 1), lost=st.integers(0, 30), added=st.text('"{}[],:\t\n -#0', max_size=3))
def test_damage_gives_rows_or_our_own_error(writer, name, at, lost, added, tmp_path_factory):
    def damaged(text):
        return text[: int(at * len(text))] + added + text[int(at * len(text)) + lost :]

    content = writer[name](
        FOUR if writer is TAGGED else [(f"we saw {n}", [NAMES[n % 3]]) for n in range(6)]
    )
    content = (
        {k: damaged(v) for k, v in content.items()}
        if isinstance(content, dict)
        else damaged(content)
    )
    try:
        result = read(write_as(tmp_path_factory.mktemp("a"), name, content))[0]
    except bertie.InputError as error:
        result = name in str(error)
    assert result


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.txt", "__label__a one\n__label__b two\nthree\n__label__a four\n", 3),
        ("a.yml", "nlu:\n- intent: a\n  examples: |\n    - one\n    two\n", 5),
        ("a.yml", "nlu:\n- intent: a\n  examples: [one\n- intent: b\n", 4),
        ("a.jsonl", '{"text": "a b", "cats": {"a": 1}}\n{"text": "c", "cats": {"a": "yes"}}\n', 2),
        ("brat", {"a.txt": "Mira left", "a.ann": "T1\tPER 0 4\tMira\nT2\tPER 4 7\tleft\n"}, 2),
        (
            "a.csv",
            "sentence_id,words,labels\n0,Mira,B-PER\n0,left,O\n1,Odo,B-PER\n1,too,\n1,a,O\n1,b,O\n",
            4,
        ),
    ],
)
def test_damage_exits_2_with_its_line(name, content, line, cli, pretrained, tmp_path):
    code, _, err = cli("check", write_as(tmp_path, name, content), "--model", pretrained)
    assert (code, f"line {line}" in err) == (2, True)


def test_label_studio_takes_the_ground_truth_or_the_latest_and_counts_the_rest(write, capsys):
    def task(number, *annotations):
        own = [
            writers.studio_task(number, f"text {number}", [{"choices": [x]}], "choices", **more)
            for x, more in annotations
        ]
        return own[0] | {"annotations": [each["annotations"][0] for each in own]}

    tasks = [
        task(1, ("a", {"updated_at": "2024-02"}), ("b", {"updated_at": "2024-01"})),
        task(2, ("b", {"ground_truth": True}), ("a", {"updated_at": "2024-03"})),
        task(3, ("a", {"was_cancelled": True})),
        task(4, ("a", {})) | {"annotations": []},
    ]
    assert read(write("a.json", json.dumps(tasks))) == (
        "classify",
        [("text 1", "a"), ("text 2", "b")],
    )
    said = capsys.readouterr().err
    assert all(words in said for words in ("1 cancelled", "2 tasks with several", "1 task with no"))


def test_prodigy_trains_only_on_what_was_accepted(write, capsys):
    answers = [("a", "accept"), ("b", "accept"), ("a", "reject"), ("b", "ignore")]
    rows = [
        writers.prodigy(n, f"text {n}", label=x, answer=said) for n, (x, said) in enumerate(answers)
    ]
    assert read(write("a.jsonl", writers.lines(rows)))[1] == [("text 0", "a"), ("text 1", "b")]
    assert "1 marked reject and 1 marked ignore" in capsys.readouterr().err
    assert read(write("a.jsonl", writers.lines(rows[::2])))[1] == [
        ("text 0", "a"),
        ("text 2", "not a"),
    ]


def test_rasa_gives_intents_without_markup_or_entities(write):
    path = write(
        "nlu.yml",
        writers.rasa((writers.marked_up(*e), f"intent_{n % 2}") for n, e in enumerate(FOUR)),
    )
    assert [text for text, _ in read(path)[1]] == sorted(" ".join(words) for words, _ in FOUR)
    assert read(path, task="tag") == expected_spans(FOUR)


def test_brat_counts_windows_line_ends_and_a_browser_an_emoji_twice(tmp_path):
    folder = write_as(
        tmp_path, "brat", {"a.txt": "Hello\r\nMira", "a.ann": "T1\tPER 7 11\tMira\r\n"}
    )
    assert read(folder)[1] == [("Hello\r\nMira", [(7, 11, "PER")])]
    span = {"start": 3, "end": 7, "text": "Mira", "labels": ["PER"]}
    assert read([{"text": "🚚 Mira", "label": [span]}])[1] == [("🚚 Mira", [(2, 6, "PER")])]


def test_conllu_has_no_comment_range_or_empty_node_among_its_words(write):
    words = [
        ("1", "Vamos", "VERB"),
        ("2-3", "al", "_"),
        ("2", "a", "ADP"),
        ("3", "el", "DET"),
        ("3.1", "ir", "VERB"),
        ("4", "mar", "NOUN"),
    ]
    rows = "".join("\t".join([n, word, "_", tag, *"______"]) + "\n" for n, word, tag in words)
    ((text, spans),) = read(
        write("a.conllu", "# text = one two three four five six seven\n" + rows)
    )[1]
    assert (text, [span.label for span in spans]) == (
        "Vamos a el mar",
        ["VERB", "ADP", "DET", "NOUN"],
    )


def test_check_shows_the_format_and_the_first_examples(cli, pretrained, tmp_path):
    path = write_as(
        tmp_path, "a.json", TAGGED["studio.json"]([(["we", "saw", "oslo"], ["O", "O", "B-LOC"])])
    )
    code, out, _ = cli("check", path, "--model", pretrained)
    assert (code, "a Label Studio export" in out) == (0, True)
    assert "line 1: [CLS] we saw oslo [SEP]\n    learns: oslo (LOC)" in out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", '"word"\t"tag"\n"Mira"\t"B-PER"\n"left"\t"O"\n\n'),
        ("a.jsonl", '{"text": "Mira left", "label": [[0.0, 4.0, "PER"]]}'),
        ("a.jsonl", '{"text": "Mira left", "spans": [{"start": "0", "end": "4", "label": "PER"}]}'),
        (
            "a.jsonl",
            '{"text": "Mira left", "spans": [[0, 4, "PER"]], "answer": "Accept", "_task_hash": 1}',
        ),
    ],
)
def test_an_export_that_went_through_another_program_reads_the_same(name, content, tmp_path):
    assert read(write_as(tmp_path, name, content)) == ("tag", [("Mira left", [(0, 4, "PER")])])


def test_a_file_for_doccano_has_no_gap_and_no_column_of_its_own(trained, tmp_path):
    rows = [{"text": "ada saw oslo", "filename": "a.txt", "stars": stars} for stars in (None, 2.5)]
    trained("tag").predict(rows, out=tmp_path / "out.jsonl", format="doccano")
    first = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert (first["input_filename"], first["stars"], "filename" in first) == ("a.txt", "", False)
