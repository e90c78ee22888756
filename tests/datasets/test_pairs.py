"""Reading pairs and documents as people have them."""

import pandas
import pytest

import bertie
from bertie.datasets.documents import read_documents
from bertie.datasets.pair_files import read_pairs
from bertie.datasets.pairs import Retrieval, ScoredPairs
from bertie.settings import ReadSettings

SETTINGS = ReadSettings()
ROWS = [(f"where is van {n}", f"the van {n} is late", n % 2) for n in range(6)]


def table(*names):
    return [dict(zip(names, row, strict=False)) for row in ROWS]


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (table("sentence1", "sentence2", "similarity"), ScoredPairs),
        (table("query", "passage", "relevance"), ScoredPairs),
        (ROWS, ScoredPairs),
        ([row[:2] for row in ROWS], Retrieval),
        (table("question", "answer", "category"), Retrieval),
        (table("query", "passage", "query_id"), Retrieval),
        ([row | {"negative": "no"} for row in table("query", "positive", "score")], Retrieval),
    ],
)
def test_scores_are_told_from_other_columns(source, kind):
    assert type(read_pairs(source, SETTINGS, "train")) is kind


def test_numbers_that_may_be_scores_are_asked_about():
    with pytest.raises(bertie.InputError, match=r"'overlap'.*label"):
        read_pairs(table("sentence1", "sentence2", "overlap"), SETTINGS, "train")


@pytest.mark.parametrize("name", ["id", "doc_id", "articleId", "pid"])
def test_positives_name_documents_by_any_kind_of_id(name):
    corpus = [{name: 101 + n, "title": "vans", "abstract": row[1]} for n, row in enumerate(ROWS)]
    documents = list(read_documents(corpus, SETTINGS))
    rows = [{"query": "a", "positive": "102.0"}, {"query": "b", "positive": [101, 103]}]
    found = read_pairs(rows, SETTINGS, "test", corpus=documents)
    assert [list(query.relevant) for query in found.queries] == [[1], [0, 2]]
    assert found.documents[1] == "vans the van 1 is late"
    with pytest.raises(bertie.InputError, match="with corpus"):
        read_pairs(rows, SETTINGS, "test")
    with pytest.raises(bertie.InputError, match="no document '901'"):
        read_pairs([rows[0] | {"negative": "901"}], SETTINGS, "test", corpus=documents)


def test_qrels_are_read_by_their_header(write, tmp_path):
    write("corpus.jsonl", '{"_id": "7", "text": "a van"}\n{"_id": "8", "text": "a bug"}\n')
    write("queries.jsonl", '{"_id": "1", "text": "crash"}\n')
    (tmp_path / "qrels").mkdir()
    write("qrels/test.tsv", "score\tcorpus-id\tquery-id\t\r\n2\t8\t1\t\r\n")
    assert read_pairs(tmp_path, SETTINGS, "test").queries[0].relevant == {1: 2}


def test_a_folder_may_hold_other_files(write, tmp_path):
    write("page.md", "A van.")
    write("figures.json", '[{"name": 1, "version": 2}]')
    write("empty.csv", "")
    assert [document.id for document in read_documents(tmp_path, SETTINGS)] == ["page.md"]


@pytest.mark.parametrize("suffix", [None, ".parquet", ".jsonl"])
def test_empty_texts_are_never_hits(suffix, embedder, tmp_path):
    corpus = pandas.Series(["my van", None, " ", "a refund"])
    if suffix:
        bertie.embed(embedder, corpus, out=(corpus := tmp_path / f"vectors{suffix}"))
    assert {hit["id"] for hit in bertie.search(embedder, "van", corpus=corpus)["hits"]} == {
        "0",
        "3",
    }
