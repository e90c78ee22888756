"""Search finds what the documents say, however they are stored."""

import json
import shutil

import pytest
from sentence_transformers import SentenceTransformer
from support import close, edit_json, topic_rows, write_csv

import bertie
from bertie.datasets.pair_files import read_pairs
from bertie.formats.tables.labels import affirmative
from bertie.settings import ReadSettings

FILLER = "the my was is today again please help we saw from to "
TEXTS = ["my parcel", "the invoice is again", "crash today"]


@pytest.fixture
def short(embedder, tmp_path):
    """An embedding model that reads 16 tokens."""
    folder = shutil.copytree(embedder, tmp_path / "short")
    edit_json(folder / "sentence_bert_config.json", max_seq_length=16)
    return folder


def with_prompts(folder, default=None, **prompts):
    usage = {"prompts": prompts, "default_prompt_name": default}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(usage))
    return folder


def scores(model, corpus, **settings):
    hits = bertie.search(model, "my van was late", corpus=corpus, **settings)["hits"]
    return [hit["score"] for hit in sorted(hits, key=lambda hit: hit["id"])]


def test_a_long_row_is_read_whole(short):
    rows = [
        {"id": "long", "text": FILLER * 30 + "parcel courier van " * 4},
        {"id": "short", "text": "my van was again today"},
    ]
    query = "parcel courier van"
    assert bertie.search(short, query, corpus=rows)["hits"][0]["id"] == "long"
    assert bertie.search(short, query, corpus=rows, long_text="cut")["hits"][0]["id"] == "short"
    assert (
        bertie.evaluate(short, [{"query": query, "positive": "long"}], corpus=rows)["ndcg@10"] == 1
    )
    text = rows[0]["text"]
    assert close(bertie.embed(short, text), SentenceTransformer(str(short)).encode(text))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_long_row_is_read_whole_from_stored_vectors_too(suffix, short, tmp_path):
    texts = ["my van", "", FILLER * 3 + "van was late", "crash"]
    bertie.embed(short, texts, out=(out := tmp_path / f"a.{suffix}"))
    assert close(scores(short, out), scores(short, texts))
    assert close(scores(short, out, long_text="cut"), scores(short, texts, long_text="cut"))
    assert not close(scores(short, out, long_text="cut"), scores(short, texts))


def test_every_window_has_the_prompt(short):
    text = FILLER * 2 + "parcel"
    windows = [" ".join(text.split()[start : start + 12]) for start in (0, 6, 12, 18)]
    with_prompts(short, document="help we ")
    assert scores(short, [text]) == pytest.approx([max(scores(short, windows))], abs=1e-5)


def test_passages_are_sized_in_the_models_tokens(short, tokenizer, tmp_path, capsys):
    (folder := tmp_path / "pages").mkdir()
    (folder / "a.txt").write_text(text := f"{FILLER * 3}zzzzzzzzzzzz. My van. The parcel is today.")
    hits = bertie.search(short, "van", corpus=folder, top_k=99, long_text="cut")["hits"]
    passages = [hit["text"] for hit in sorted(hits, key=lambda hit: int(hit["id"][6:]))]
    assert " ".join(passages) == text
    assert max(map(len, tokenizer.ids(passages))) <= 14
    assert "Cut" not in capsys.readouterr().err


def test_a_web_page_is_its_visible_text(embedder, tmp_path):
    (tmp_path / "a.html").write_text(
        "<html><head><style>p { color: red }</style><script>let a = 1;</script></head>"
        "<body><h1>My van</h1><p>The par<b>cel</b> &amp; the courier.</p><!-- hidden "
        '--><p hidden>oslo</p><p style="display: none">lima</p></body></html>'
    )
    (tmp_path / "site.css").write_text("p { color: red }")
    hits = bertie.search(embedder, "van", corpus=tmp_path)["hits"]
    assert [hit["text"] for hit in hits] == ["My van The parcel & the courier."]


def test_a_ragged_table_in_a_folder_is_an_error_with_its_line(embedder, tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,my van\n2,the parcel,again\n3,crash\n")
    (tmp_path / "numbers.csv").write_text("year,count\n2020,4\n2021,5\n")
    with pytest.raises(bertie.BadRowsError, match=r"a\.csv has 1 bad row:\n  line 3"):
        bertie.search(embedder, "van", corpus=tmp_path)
    assert len(bertie.search(embedder, "van", corpus=tmp_path, skip_bad_rows=True)["hits"]) == 2


def test_a_file_of_settings_in_a_folder_is_no_bad_table(embedder, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("my van")
    (tmp_path / "b.json").write_text('// the parcel\n{"again": true,}')
    (tmp_path / "c.json").write_text('{"name": "a", "scripts": {"b": "my van", "c": "my van x"}}')
    hits = bertie.search(embedder, "van", corpus=tmp_path)["hits"]
    assert {hit["id"] for hit in hits} == {"a.txt", "b.json", "c.json"}
    assert "the texts are at" not in capsys.readouterr().err


@pytest.mark.parametrize("side", ["query", "document"])
def test_embed_applies_a_given_prompt(side, embedder):
    vectors = bertie.embed(embedder, TEXTS, **{f"{side}_prompt": "oslo "})
    assert close(vectors, bertie.embed(embedder, [f"oslo {text}" for text in TEXTS]))
    with pytest.raises(bertie.InputError, match="prompt_name='query'"):
        bertie.embed(embedder, TEXTS, query_prompt="a ", document_prompt="b ")


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "npy"])
def test_stored_vectors_give_the_hits_of_their_texts_or_a_refusal(suffix, short, tmp_path):
    model, out = with_prompts(short, query="ada ", document="oslo "), tmp_path / f"a.{suffix}"
    bertie.embed(model, TEXTS, out=out)
    if suffix == "npy":
        with pytest.raises(bertie.InputError, match="document_prompt='oslo '"):
            scores(model, out)
    else:
        assert close(scores(model, out), scores(model, TEXTS))
    bertie.embed(model, TEXTS, out=out, document_prompt="oslo ")
    assert close(scores(model, out), scores(model, TEXTS))


@pytest.mark.parametrize("prompts", [{"query": "ada ", "document": ""}, {"query": "ada "}])
def test_each_side_has_its_own_prompt_and_length(prompts, short):
    edit_json(short / "sentence_bert_config.json", query_length=5, document_length=4)
    theirs = SentenceTransformer(str(with_prompts(short, "query", **prompts)))
    expected = theirs.encode_query("my van was late") @ theirs.encode_document(TEXTS).T
    assert close(scores(short, TEXTS, long_text="cut"), expected)


def test_a_known_model_gets_its_prompts(embedder, tmp_path):
    known = shutil.copytree(embedder, tmp_path / "e5-small-v2")
    expected = scores(embedder, TEXTS, query_prompt="query: ", document_prompt="passage: ")
    assert not close(expected, scores(embedder, TEXTS))
    assert close(scores(known, TEXTS), expected)
    bertie.export(known, tmp_path / "export")
    assert close(scores(tmp_path / "export", TEXTS), expected)
    assert close(bertie.embed(known, TEXTS), bertie.embed(embedder, TEXTS, query_prompt="query: "))
    assert close(bertie.embed(known, TEXTS, query_prompt=""), bertie.embed(embedder, TEXTS))


def test_every_exact_copy_has_a_score_of_1(embedder):
    texts = [f"{row['text']} {n}" for n, row in enumerate(topic_rows(100))]
    found = bertie.search(embedder, corpus=texts * 2, duplicates=True, min_score=1)
    assert [[hit["id"] for hit in row["hits"]] for row in found] == [
        [str(n)] for n in range(100, 200)
    ]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "npy"])
def test_empty_rows_are_no_hits(suffix, short, tmp_path):
    data = write_csv(
        tmp_path / "a.csv", [{"n": "x", "text": text} for text in ("my van", "", "crash", " ")]
    )
    model, out = with_prompts(short, document="oslo "), tmp_path / f"a.{suffix}"
    bertie.embed(model, input=data, out=out, prompt_name="document")
    assert {hit["id"] for hit in bertie.search(model, "van", corpus=out)["hits"]} == {"0", "2"}


@pytest.mark.parametrize(
    ("labels", "label"),
    [
        (["match", "no_match"], "match"),
        (["irrelevant", "relevant"], "relevant"),
        (["duplicate", "NotDuplicate"], "duplicate"),
        (["0", "1"], "1"),
        (["LABEL_0", "LABEL_1"], "LABEL_1"),
        (["true", "false"], "true"),
        (["keep", "skip"], None),
        (["match", "relevant"], None),
    ],
)
def test_the_label_that_means_a_match(labels, label):
    assert affirmative(labels) == label


def test_a_reranker_ranks_by_the_label_that_means_a_match(embedder, tmp_path):
    def reranker(names):
        rows = [
            {"query": "help", "passage": row["text"], "label": names[row["label"] != "delivery"]}
            for row in topic_rows(90)
        ]
        return bertie.finetune(rows, tmp_path / names[0], model=embedder, method="probe").path

    def best(model, **settings):
        return bertie.search(embedder, "help", corpus=TEXTS, rerank=model, **settings)["hits"][0][
            "text"
        ]

    assert best(reranker(["match", "no_match"])) == "my parcel"
    with pytest.raises(bertie.InputError, match="relevant_label="):
        best(unclear := reranker(["keep", "skip"]))
    assert best(unclear, relevant_label="keep") == "my parcel"


def sides(source, **settings):
    """Each query's right documents and negatives."""
    pairs = read_pairs(source, ReadSettings(**settings), "test")
    return [
        [[pairs.documents[n] for n in own] for own in (q.relevant, q.negatives)]
        for q in pairs.queries
    ]


TRIPLES = [[f"where is {n}", f"it is at {n}", f"no idea {n}"] for n in "abcd"]
EXPECTED = [[[right], [wrong]] for _, right, wrong in TRIPLES]


@pytest.mark.parametrize(
    ("name", "yes", "no"),
    [
        ("is_relevant", True, False),
        ("label", "yes", "no"),
        ("Match", "Y", "N"),
        ("accepted", "accept", "reject"),
    ],
)
def test_pairs_that_are_marked_false_are_negatives(name, yes, no):
    rows = [
        {"query": query, "passage": text, name: verdict}
        for query, *texts in TRIPLES
        for text, verdict in zip(texts, (yes, no), strict=True)
    ]
    assert sides(rows) == EXPECTED
    unnamed = [{"query": row["query"], "passage": row["passage"], "ok": row[name]} for row in rows]
    with pytest.raises(bertie.InputError, match="judge its pairs in 'ok'"):
        sides(unnamed)
    assert sides(unnamed, label="ok") == EXPECTED


def test_a_column_may_mark_the_negatives():
    rows = [
        {"query": query, "passage": text, "is_negative": flag}
        for query, *texts in TRIPLES
        for flag, text in enumerate(texts)
    ]
    assert sides(rows) == EXPECTED


@pytest.mark.parametrize("grades", [("Exact", "Irrelevant"), ("thumbs_up", "thumbs_down")])
def test_rejected_pairs_are_never_learnt_as_matches(grades):
    rows = [
        {"query": query, "document": text, "grade": grades[n % 2]}
        for n, (query, text, _) in enumerate(TRIPLES)
    ]
    with pytest.raises(bertie.InputError, match="judge its pairs in 'grade'"):
        sides(rows)


@pytest.mark.parametrize("header", ["", "query\tpositive_passage\tnegative_passage\n"])
def test_triples_keep_their_negatives(header, write):
    path = write("a.tsv", header + "".join("\t".join(row) + "\n" for row in TRIPLES))
    assert sides(path) == sides(path, text=1, text_pair=2) == EXPECTED
    found = bertie.check(path, task="embed")
    assert (found["queries"], found["documents"]) == (4, 8)


def test_a_column_that_is_not_used_is_named(capsys):
    sides([dict(zip(("question", "answer", "other"), row, strict=True)) for row in TRIPLES])
    assert "not using 'other'" in capsys.readouterr().err


def test_questions_and_answers_are_pairs(cli, write):
    path = write(
        "faq.csv",
        "Question_ID,Questions,Answers\n"
        + "".join(f"{n},{q},{a}\n" for n, (q, a, _) in enumerate(TRIPLES)),
    )
    code, printed, _ = cli("check", path)
    assert code == 0
    assert "where is a\n    match: it is at a" in printed


def test_a_query_with_no_right_document_is_counted(tmp_path, capsys):
    for name in ("corpus", "queries"):
        lines = [json.dumps({"_id": str(n), "text": f"{name} {n}"}) for n in range(3)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/test.tsv").write_text("0\t0\t1\n1\t1\t0\n2\t2\t2\n")
    assert len(sides(tmp_path)) == 2
    assert "left out 1 query with no right document" in capsys.readouterr().err


def test_queries_keep_their_id_and_their_other_columns(embedder, tmp_path):
    queries = [{"id": "q7", "text": "van", "score": 3, "shop": "north"}]
    bertie.search(embedder, input=queries, corpus=["my van"], out=tmp_path / "hits.csv")
    header, row = (tmp_path / "hits.csv").read_text(encoding="utf-8-sig").splitlines()
    assert header.endswith("score,query_score,shop")
    assert row.startswith("q7,van,1,")
    assert row.endswith(",3,north")


def test_like_files_both_have_a_header_or_neither_has(embedder, write):
    with_numbers = write("a.csv", "code,name\n1,my van is late\n2,a crash is here\n")
    with_codes = write("b.csv", "code,name\nx1,a crash again\nx2,the van again\n")
    found = bertie.search(embedder, input=with_numbers, corpus=with_codes, top_k=9)
    assert [sorted(hit["id"] for hit in row["hits"]) for row in found] == [["0", "1"]] * 2
    other = write("c.csv", "ref,item\nx1,a crash again\nx2,the van again\n")
    with pytest.raises(bertie.InputError, match=r"seems to start with a header.*header=True"):
        bertie.search(embedder, input=with_numbers, corpus=other)
