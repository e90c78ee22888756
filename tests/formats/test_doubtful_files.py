"""Valid files are read by the standard, and a doubtful or unknown one is refused by its cause."""

import json

import pytest
from support import read_labelled, topic_rows, write_csv

import bertie
from bertie.settings import ReadSettings

PLAIN = "".join(f"My parcel {n} is late again,{'ab'[n % 2]}\n" for n in range(8))


def read(source, **settings):
    return read_labelled(source, ReadSettings(**settings), partly=True)[1].records


@pytest.mark.parametrize("good", ["La théière est fêlée", "It\u2019s late, and it is broken"])
@pytest.mark.parametrize("rows", [1, 30, 300])
def test_one_bad_byte_does_not_change_the_encoding(good, rows, write):
    content = ("text,label\n" + f'"{good}",a\n' * rows).encode() + b"Tasse cass\xe9e,b\n"
    with pytest.raises(bertie.InputError, match=rf"line {rows + 2}: .*Tasse cass.*encoding="):
        read(write("a.csv", content))


@pytest.mark.parametrize("word", ["José", "naïve", "£48", "déjà vu", "Müller", "crème", "Zoë", "€"])
def test_one_accent_is_read_rightly_or_shown(word, write):
    path = write("a.csv", f"text,label\n{PLAIN}{word} called,a\n", "cp1252")
    try:
        outcome = read(path)[-1].text == f"{word} called"
    except bertie.InputError as error:
        outcome = "line 10" in str(error) and "encoding='cp1252'" in str(error)
    assert outcome


@pytest.mark.parametrize(
    "cell",
    ["Tags: urgent,a\nmy box never came", "Hello,\nmy van,\nAda", "Sizes: 1,2\nor 3,4\nor 5"],
)
def test_a_valid_cell_of_several_lines_is_one_text(cell, write, capsys):
    records = read(write("a.csv", f'text,label\n{PLAIN}Not sorted,\n"{cell}",b\n'))
    assert (len(records), records[-1].text) == (9, cell)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("between", ["", "3,Charged twice\n"])
def test_stray_quotes_that_swallow_rows_stop_at_their_line(between, classifier, write):
    path = write("a.csv", f'id,text\n1,my van\n2,"Broken lamp\n{between}4,It is 15"\n5,a crash\n')
    with pytest.raises(bertie.BadRowsError, match=r"line 3: .*rows of their own.*quote="):
        classifier.predict(input=path)
    assert len(classifier.predict(input=path, quote='"')) == 3


def test_apostrophes_quote_once_they_are_named(write):
    path = write("a.csv", "a;it's a fee\nb;'it broke; don''t call'\n" + "a;my van\nb;a crash\n")
    with pytest.raises(bertie.BadRowsError, match='quote="\'"'):
        read(path)
    texts = [record.text for record in read(path, quote="'")]
    assert texts == ["it's a fee", "it broke; don't call", "my van", "a crash"]


def test_nan_is_neither_a_class_nor_a_reason_to_read_another_column():
    rows = [
        {"App": "Daily Step Counter and Walk Log"}
        | {"Words": "nan" if n % 2 else f"It works well on day {n}"}
        | {"Sentiment": "nan" if n % 2 else "ab"[n % 4 // 2]}
        for n in range(12)
    ]
    with pytest.raises(bertie.InputError, match=r"'App', 'Words'.*text="):
        read(rows)
    with pytest.raises(bertie.InputError, match="missing_label='nan'"):
        read(rows, text="Words")
    assert len(read(rows, text="Words", missing_label="nan")) == 6


@pytest.mark.parametrize("header", ["text,label", "tweet,polarity"])
@pytest.mark.parametrize("above", [3, 40])
def test_a_header_among_the_rows_is_named_by_its_line(header, above, write):
    lines = (PLAIN * 6).splitlines()
    path = write("a.csv", "\n".join([*lines[:above], header, *lines[above:]]))
    with pytest.raises(bertie.BadRowsError, match=f"line {above + 1}: looks like the header"):
        read(path)
    assert len(read(path, skip_bad_rows=True)) == 48


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_repeated_key_is_named(name, write):
    with pytest.raises(bertie.InputError, match="the key 'text' twice"):
        read(write(name, '{"text": "my van", "label": "a", "text": "a crash"}'))


def test_an_object_with_an_empty_list_still_gets_a_prediction(classifier, write):
    tickets = [{"id": 1, "messages": [{"text": "my van"}]}, {"id": 2, "messages": []}]
    path = write("a.json", json.dumps({"tickets": tickets}))
    found = classifier.predict(input=path, text="tickets.messages.text")
    assert [row.get("empty", False) for row in found] == [False, True]


@pytest.mark.parametrize(("name", "is_asked"), [("grade", True), ("language", False)])
def test_a_few_values_beside_pairs_may_be_their_grades(name, is_asked, pretrained):
    rows = [{"query": f"van {n}", "document": f"the van {n}", name: "EI"[n % 2]} for n in range(8)]
    if is_asked:
        with pytest.raises(bertie.InputError, match="may judge its pairs in 'grade'"):
            bertie.check(rows, task="embed", model=pretrained)
    else:
        assert bertie.check(rows, task="embed", model=pretrained)["unused_columns"] == [name]


def test_a_column_of_splits_works_as_keys_do(pretrained, tmp_path):
    parts = ["train"] * 12 + ["Dev"] * 6 + ["test"] * 3
    rows = [row | {"part": part} for row, part in zip(topic_rows(21), parts, strict=True)]
    path = write_csv(tmp_path / "a.csv", rows)
    assert (len(read(path)), len(read(path, split="Dev"))) == (12, 6)
    model = bertie.finetune(path, tmp_path, valid=path, test=path, model=pretrained, max_steps=1)
    assert [model.summary[part]["examples"] for part in ("valid", "test")] == [6, 3]
    assert [len(model.predict(input=path, split=split)) for split in (None, "test")] == [21, 3]


def test_numbered_entity_tags_need_their_names():
    with pytest.raises(bertie.InputError, match="not their names"):
        read([{"tokens": ["Ada", "left"], "ner_tags": [1, 0]}], task="tag")


def test_a_span_inside_a_word_is_a_bad_row():
    rows = [{"text": "Mira ran 2x200m", "entities": [span]} for span in ([0, 4, "A"], [9, 11, "B"])]
    with pytest.raises(bertie.BadRowsError, match=r"line 2: the span '2x'.*only whole words"):
        read(rows)


def test_conll_without_empty_lines_is_split_at_sentence_ends(write):
    sentence = "We O\nsaw O\nOslo B-LOC\n. O\n"
    path = write("a.conll", sentence * 3 + "In O\nEly B-LOC. O\n" + sentence * 2)
    assert [record.text for record in read(path, skip_bad_rows=True)] == ["We saw Oslo ."] * 5


def test_cells_of_html_give_their_visible_text_to_training_and_prediction(pretrained, tmp_path):
    page = '<p class="a"><span style="color: red">{}</span></p><br>'.format
    rows = topic_rows(9)
    marked = [row | {"text": page(row["text"])} for row in rows]
    assert [record.text for record in read(marked)] == [row["text"] for row in rows]
    model = bertie.finetune(marked, tmp_path, model=pretrained, max_steps=1)
    assert model.predict(page("my van")) == model.predict("my van")


@pytest.mark.parametrize(
    "text", ["Why is <b>this</b> bold?", "Use <br> if 1 < 2", "<ada@a.org> is"]
)
def test_a_text_that_speaks_of_a_tag_stays_as_it_is(text):
    assert read([{"text": text, "label": "a"}])[0].text == text


def test_check_lists_the_columns_that_it_leaves_out(cli, pretrained, tmp_path):
    rows = [{"id": n, **row, "age": n} for n, row in enumerate(topic_rows(9))]
    code, printed, _ = cli("check", write_csv(tmp_path / "a.csv", rows), "--model", pretrained)
    assert (code, "id, age" in printed) == (0, True)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.mbox", "From a@example.org Mon Jan  5 10:00:00 2026\nSubject: Hi\n\nmy van\n", "mbox"),
        ("a.xml", '<?xml version="1.0"?>\n<a>my van</a>\n', "XML"),
        ("a.arff", "% notes\n@relation a\n@data\njunk,'a prize'\nreal,'my van'\n", "ARFF"),
        ("a.srt", "1\n00:01 --> 00:02\nmy van\n", "'.srt'"),
    ],
)
def test_an_unknown_format_is_refused_by_name(name, content, named, classifier, write):
    with pytest.raises(bertie.InputError, match=f"{named}.*not read"):
        classifier.predict(input=write(name, content))


def test_a_table_may_have_any_suffix(write):
    assert len(read(write("a.data", PLAIN))) == len(read(write("a.txt", PLAIN))) == 8


def test_a_sentence_with_its_tags_on_one_line_is_no_conll(write):
    with pytest.raises(bertie.InputError, match="one word and its tag"):
        read(write("a.iob", "BOS to Oslo EOS\tO O B-to book\n" * 3))


def test_a_file_of_only_bad_rows_gets_one_message_with_an_example():
    rows = [{"text": "Ada left", "entities": [{"start_position": 0, "entity_type": "A"}]}] * 30
    with pytest.raises(bertie.InputError, match=r"(?s)'start_position'.*a row is like") as refusal:
        read(rows)
    assert str(refusal.value).count("each entity needs") == 1


def test_likely_labels_come_first_among_many_paths():
    rows = [
        {"user": {f"link{k}": f"a{n}" for k in range(30)}, "body": f"my van {n}"}
        | {"state": "ab"[n % 2], "labels": [{"name": "xy"[n // 4]}]}
        for n in range(8)
    ]
    with pytest.raises(bertie.InputError, match=r"paths are:\n  labels\.name"):
        read(rows)
