"""Training embedding models, searching with them and scoring them."""

import json
import random

import numpy as np
import pytest
import pytrec_eval
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import FILLERS, NAMES, close, json_lines, sentence, topic_rows, write_csv
from task_data import WORDS

import bertie
from bertie.inference import nearest
from bertie.tasks.scoring.retrieval import query_scores
from bertie.workflows.finetune import embedding

QUICKLY = {"lr": 5e-3, "max_steps": 60, "dropout": 0}
TEXTS = [row["text"] for row in topic_rows(30)]


def pair_rows(count, seed=0):
    """Each name goes with one word, which only training can teach."""
    generator = random.Random(seed)
    return [
        {"anchor": sentence(generator, name, fillers=3), "positive": f"the {word}"}
        for name, word in generator.choices(list(zip(NAMES, WORDS, strict=False)), k=count)
    ]


def write_beir(folder, count=150):
    (folder / "qrels").mkdir(parents=True)
    rows = pair_rows(count)
    documents = [{"_id": f"d{word}", "title": "the", "text": word} for word in (*WORDS, *FILLERS)]
    queries = [{"_id": str(number), "text": row["anchor"]} for number, row in enumerate(rows)]
    for name, objects in (("corpus", documents), ("queries", queries)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(o) + "\n" for o in objects))
    lines = [f"{number}\td{row['positive'][4:]}\t1\n" for number, row in enumerate(rows)]
    for split, own in (("train", lines[30:]), ("test", lines[:30])):
        (folder / f"qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(own))
    return folder


@pytest.fixture(scope="module")
def dense(pretrained, tmp_path_factory):
    """A model with all that sentence-transformers may add, as it writes it."""
    torch.manual_seed(0)
    parts = [
        modules.Transformer(str(pretrained), max_seq_length=12),
        modules.Pooling(32, "mean", include_prompt=False),
        modules.Dense(32, 20),
        modules.Normalize(),
    ]
    folder = tmp_path_factory.mktemp("dense")
    SentenceTransformer(modules=parts, prompts={"query": "who ", "document": "we saw "}).save(
        str(folder)
    )
    return folder


def test_a_beir_folder_is_learnt_scored_and_set_beside_bm25(embedder, cli, tmp_path):
    beir, out = write_beir(tmp_path / "beir"), tmp_path / "out"
    model = bertie.finetune(beir, out, model=embedder, test=beir, hard_negatives=2, **QUICKLY)
    summary = model.summary
    assert (model.task, summary["test"]["examples"]) == ("embed", 30)
    assert summary["test_before"]["ndcg@10"] < 0.6 < 0.9 < summary["test"]["ndcg@10"]
    assert close(json.loads(cli("evaluate", out, beir, "--json")[1]), summary["test"])
    assert "nDCG@10 of BM25" in cli("evaluate", out, beir / "qrels/train.tsv")[1]


@pytest.mark.parametrize("shape", ["pairs", "triplets", "scores", "classes"])
def test_each_shape_of_file_is_learnt(shape, pretrained, tmp_path):
    rows, settings = pair_rows(150), dict(QUICKLY)
    others = [row["positive"] for row in pair_rows(150, seed=1)]
    if shape == "triplets":
        rows = [row | {"negative": other} for row, other in zip(rows, others, strict=True)]
    elif shape == "scores":
        rows = [
            {"sentence1": row["anchor"], "sentence2": text, "score": 5 * (text == row["positive"])}
            for row, other in zip(rows, others, strict=True)
            for text in (row["positive"], other)
        ]
    elif shape == "classes":
        rows = topic_rows(150)
    if shape in ("scores", "classes"):
        settings["task"] = "embed"
    data = write_csv(tmp_path / "rows.csv", rows)
    summary = bertie.finetune(data, tmp_path / "out", model=pretrained, **settings).summary
    before, after = (summary[key][summary["metric"]] for key in ("valid_before", "valid"))
    assert after > max(before + 0.1, 0.6)


def test_training_that_does_not_help_leaves_the_model_as_it_was(embedder, tmp_path):
    rows = pair_rows(100)
    good = bertie.finetune(rows, tmp_path / "a", model=embedder, **QUICKLY)
    wrong = [
        row | {"positive": other["positive"]} for row, other in zip(rows, rows[::-1], strict=True)
    ]
    kept = bertie.finetune(
        wrong, tmp_path / "b", model=good.path, valid=rows, keep_overlap=True, **QUICKLY
    )
    assert kept.summary["method"] == "none"
    assert close(kept.embed(TEXTS), good.embed(TEXTS), 1e-6)


def test_prompts_dense_modules_and_short_vectors_survive_training(dense, tmp_path):
    trained = bertie.finetune(
        pair_rows(150), tmp_path / "out", model=dense, matryoshka=[4], **QUICKLY
    )
    assert trained.summary["method"] == "full"
    assert trained.evaluate(pair_rows(40, 2), dimensions=4)["ndcg@10"] > 0.85
    bertie.export(trained, tmp_path / "export")
    texts = [*TEXTS, " ".join(TEXTS)]
    for folder, ours in (
        (dense, dense),
        (trained.path, trained.path),
        (trained.path, tmp_path / "export"),
    ):
        theirs = SentenceTransformer(str(folder))
        assert close(bertie.embed(ours, texts), theirs.encode(texts))
        scores = theirs.encode_query(["oslo"]) @ theirs.encode_document(texts).T
        hits = bertie.search(ours, "oslo", corpus=texts, top_k=3, long_text="cut")["hits"]
        assert close([hit["score"] for hit in hits], np.sort(scores[0])[::-1][:3])


def test_a_folder_of_documents_is_adapted_to_searched_and_scored(embedder, cli, write, tmp_path):
    folder, generator = tmp_path / "documents", random.Random(0)
    (folder / "more").mkdir(parents=True)
    for number in range(60):
        word = WORDS[number % len(WORDS)]
        text = " ".join(sentence(generator, word) + "." for _ in range(3 if number else 90))
        (folder / ("more" if number % 2 else "") / f"{number}.md").write_text(text)
    (folder / "logo.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\0")
    model = bertie.finetune(folder, tmp_path / "out", task="embed", model=embedder, max_steps=3)
    assert "pairs that were made from the texts" in model.summary["warnings"][-1]
    ids = {hit["id"] for hit in model.search("van", corpus=folder, top_k=100)["hits"]}
    assert {"0.md#1", "0.md#2", "more/1.md"} <= ids
    text = (folder / "more/1.md").read_text()
    queries = write("queries.csv", f"query,positive\n{text},more/1.md\n")
    scores = json.loads(cli("evaluate", model.path, queries, "--corpus", folder, "--json")[1])
    assert scores["ndcg@10"] == scores["bm25_ndcg@10"] == 1


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".npy", ".jsonl"])
def test_search_gives_the_hits_of_numpy(suffix, embedder, probe, cli, monkeypatch, tmp_path):
    for module in ("retrieval", "stored_vectors"):
        monkeypatch.setattr(f"bertie.inference.{module}.BLOCK_ROWS", 7)
    rows = [{"id": f"00{n}", "text": text, "year": 1990 + n} for n, text in enumerate(TEXTS)]
    corpus = write_csv(tmp_path / "texts.csv", rows)
    if suffix != ".csv":
        bertie.embed(embedder, input=corpus, out=(corpus := corpus.with_suffix(suffix)))
        code, _, said = cli("search", probe.path, "van", "--corpus", corpus)
        assert code == 2
        assert "the vectors of another model" in said
    found = json_lines(
        cli("search", embedder, "van", "refund", "--corpus", corpus, "--top-k", 4)[1]
    )
    for result, scores in zip(
        found,
        bertie.embed(embedder, ["van", "refund"]) @ bertie.embed(embedder, TEXTS).T,
        strict=True,
    ):
        best = np.argsort(-scores)[:4]
        assert [hit["id"] for hit in result["hits"]] == [
            f"{'00' * (suffix != '.npy')}{n}" for n in best
        ]
        assert close([hit["score"] for hit in result["hits"]], scores[best])
    if suffix == ".parquet":
        assert found[1]["hits"][0]["text"] == TEXTS[best[0]]
        assert parquet.read_table(corpus).column_names == [
            "id",
            "text",
            "year",
            "embedding",
            "truncated",
        ]


def test_near_duplicates_are_listed_once(embedder, monkeypatch, tmp_path):
    monkeypatch.setattr("bertie.inference.retrieval.BLOCK_ROWS", 7)
    texts = [*TEXTS, TEXTS[2].upper(), TEXTS[29]]
    out = tmp_path / "twins.csv"
    found = bertie.search(embedder, corpus=texts, duplicates=True, min_score=0.9999, out=out)
    assert [(row["id"], [hit["id"] for hit in row["hits"]]) for row in found] == [
        ("2", ["30"]),
        ("29", ["31"]),
    ]
    assert len(out.read_text().splitlines()) == 3


def test_a_cross_encoder_orders_the_hits(embedder, trained, tmp_path):
    reranker = trained("regress")
    hits = bertie.search(embedder, "help", corpus=TEXTS, rerank=reranker.path, top_k=5)["hits"]
    values = [row["value"] for row in reranker.predict([("help", text) for text in TEXTS])]
    assert close([hit["score"] for hit in hits], sorted(values, reverse=True)[:5])
    beir = write_beir(tmp_path / "beir")
    scores = bertie.evaluate(embedder, beir, rerank=reranker.path)
    assert (
        scores["first_stage_ndcg@10"]
        == bertie.evaluate(embedder, beir)["ndcg@10"]
        != scores["ndcg@10"]
    )
    with pytest.raises(bertie.InputError, match="cross-encoder"):
        bertie.search(embedder, "help", corpus=TEXTS, rerank=embedder)


@given(seed=st.integers(0, 1000), count=st.integers(1, 12))
def test_nearest_in_blocks_is_a_stable_sort(seed, count):
    generator = np.random.default_rng(seed)
    queries, documents = (generator.integers(-2, 3, (n, 3)).astype(np.float32) for n in (4, 150))
    found = nearest.Nearest(queries, count)
    for block in np.split(documents, [3, 80]):
        found.add(block)
    assert (
        found.rows.tolist() == np.argsort(-queries @ documents.T, kind="stable")[:, :count].tolist()
    )


@given(
    st.permutations(range(120)), st.dictionaries(st.integers(0, 130), st.integers(1, 3), min_size=1)
)
def test_the_metrics_are_trec_evals(ranking, grades):
    def theirs(measure, depth):
        judge = pytrec_eval.RelevanceEvaluator(
            {"q": {str(d): g for d, g in grades.items()}}, {measure}
        )
        run = {str(document): -float(rank) for rank, document in enumerate(ranking[:depth])}
        return judge.evaluate({"q": run})["q"][measure]

    expected = theirs("ndcg_cut_10", 120), theirs("recip_rank", 10), theirs("recall_100", 120)
    assert query_scores(ranking, grades) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (pair_rows(20), {"freeze": 1}, "freeze= does not apply to embed"),
        (pair_rows(20), {"matryoshka": [64]}, "widths from 1 to"),
        (topic_rows(20), {"matryoshka": [8]}, "is for embed"),
        (
            [{"premise": "a", "hypothesis": "b", "label": "neutral"}] * 9,
            {"task": "embed"},
            "with words",
        ),
        ([{"text": "help"}] * 9, {"task": "embed"}, "too few texts"),
    ],
)
def test_what_does_not_fit_is_refused(rows, settings, message, embedder, tmp_path):
    with pytest.raises(bertie.InputError, match=message):
        bertie.finetune(rows, tmp_path, model=embedder, **settings)


@pytest.mark.parametrize(
    ("is_made_up", "gains", "is_kept"),
    [
        (False, [0.3, -0.4, -0.2, 0.1, 0, -0.1], True),
        (False, [-0.6, -0.7, -0.5, -0.4, -0.6, -0.5], False),
        (True, [0.3, -0.1, 0.2, 0.1, 0, -0.1], False),
        (True, [0.6, 0.7, 0.5, 0.4, 0.6, 0.5], True),
    ],
)
def test_only_a_difference_beyond_noise_decides_on_an_embedder(
    is_made_up, gains, is_kept, finetune, monkeypatch
):
    scores = iter([np.array(gains), np.zeros(6)])
    monkeypatch.setattr(embedding, "judged_pairs", lambda *_: ({}, next(scores)))
    rows = [{"text": f"{row['text']} {row['text']} {n}"} for n, row in enumerate(topic_rows(40))]
    if not is_made_up:
        rows = [{"query": row["text"], "positive": f"help {n}"} for n, row in enumerate(rows)]
    assert finetune(rows, task="embed", max_steps=1).summary["method"] == (
        "full" if is_kept else "none"
    )
