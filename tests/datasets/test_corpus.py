import bz2
import gzip
import json
import tracemalloc
from itertools import pairwise

import numpy as np
import pandas
import pytest
from support import prose_documents, write_corpus_file

import bertie
from bertie.datasets.corpus import writing
from bertie.datasets.corpus.shards import Corpus
from bertie.model.folder import load_tokenizer

DOCUMENTS = [
    ["We saw the van.", "The courier was from Oslo.", "My parcel is in Leeds."],
    ["The invoice is wrong.", "Please help, again.", "We saw the charge today."],
]
PARAGRAPHS = [" ".join(sentences) for sentences in DOCUMENTS]
BY_SENTENCE = "\n\n".join("\n".join(sentences) for sentences in DOCUMENTS) + "\n"
SPELLINGS = {
    "sentences.txt": BY_SENTENCE,
    "windows.txt": BY_SENTENCE.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.txt": BY_SENTENCE.encode("utf-16"),
    "spaced.txt": BY_SENTENCE.replace("\n\n", "\n \t\n\n"),
    "sentences.txt.gz": gzip.compress(BY_SENTENCE.encode()),
    "sentences.txt.bz2": bz2.compress(BY_SENTENCE.encode()),
    "prose.txt": "\n".join(PARAGRAPHS),
    "rows.jsonl": "".join(json.dumps({"id": 7, "text": text}) + "\n" for text in PARAGRAPHS),
    "rows.csv": "id;body\n" + "".join(f'7;"{text}"\n' for text in PARAGRAPHS),
    "wiki_00": "".join(
        f'<doc id="1" url="u" title="A &amp; B">\nA &amp; B\n\n{text}\n</doc>\n'
        for text in (PARAGRAPHS[0], "", PARAGRAPHS[1])
    ),
    "wiki.raw": "".join(
        f" \n = Title = \n \n {first} \n \n = = Part = = \n \n {' '.join(rest)} \n"
        for first, *rest in DOCUMENTS
    ),
}


def documents_of(folder):
    corpus = Corpus(folder)
    sentences = [corpus.tokens(*edges).tolist() for edges in pairwise(corpus.sentence_starts)]
    return [sentences[start:end] for start, end in pairwise(corpus.document_starts)]


@pytest.fixture
def prepare(pretrained, tmp_path):
    def run(source, **settings):
        out = tmp_path / "prepared"
        bertie.prepare(source, out, vocab=pretrained, overwrite=True, **settings)
        return documents_of(out)

    return run


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_documents(name, write, prepare, tokenizer):
    assert prepare(write(name, SPELLINGS[name])) == list(map(tokenizer.ids, DOCUMENTS))


def test_folders_patterns_parquet_and_frames(tmp_path, prepare, tokenizer):
    (tmp_path / "texts/deep").mkdir(parents=True)
    (tmp_path / "texts/a.txt").write_text(PARAGRAPHS[0])
    (tmp_path / "texts/deep/b.txt").write_text(PARAGRAPHS[1])
    frame = pandas.DataFrame({"text": PARAGRAPHS})
    frame.to_parquet(tmp_path / "rows.parquet")
    for source in (tmp_path / "texts", f"{tmp_path}/**/*.txt", tmp_path / "rows.parquet", frame):
        assert prepare(source) == list(map(tokenizer.ids, DOCUMENTS))


def test_reports_what_it_found_and_skipped(write, cli, pretrained, tmp_path):
    files = (
        write("wiki_00", SPELLINGS["wiki_00"]),
        write("logo.png", b"\x89PNG" + bytes(range(9)) * 9),
    )
    code, out, err = cli(
        "prepare", *files, "--out", tmp_path / "o", "--vocab", pretrained, "--json"
    )
    assert code == 0
    assert json.loads(out)["skipped"] == {"files that are not text": 1, "empty documents": 1}
    assert "Found 2 documents, 6 sentences" in err


def test_shards_join_seamlessly(write, prepare, monkeypatch):
    whole = prepare(write("a.txt", BY_SENTENCE))
    monkeypatch.setattr(writing, "SHARD_TOKENS", 5)
    assert prepare(write("a.txt", BY_SENTENCE)) == whole


def test_holds_out_whole_documents_and_counts_words_without_them(pretrained, tmp_path):
    source = write_corpus_file(tmp_path / "a.txt", prose_documents(50))
    bertie.prepare(source, tmp_path / "o", vocab=pretrained, valid_share=0.2)
    corpus, documents = Corpus(tmp_path / "o"), documents_of(tmp_path / "o")
    assert len(corpus.held_out) == 10
    assert sorted([*corpus.held_out, *corpus.training]) == list(range(50))
    seen = [token for index in corpus.training for ids in documents[index] for token in ids]
    counts = np.bincount(seen, minlength=corpus.tokenizer.size) + 1
    np.testing.assert_allclose(np.exp(corpus.unigram), counts / counts.sum())


def test_one_enormous_line_loses_nothing_in_flat_memory(write, pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_BATCH_CHARACTERS", 2**14)
    peaks = []
    for words in (60_000, 240_000):
        source = write("line.txt", "parcel " * words)
        tracemalloc.start()
        manifest = bertie.prepare(source, tmp_path / str(words), vocab=pretrained)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert manifest["tokens"] == words
    assert peaks[1] < peaks[0] + 2**20


def test_a_damaged_or_newer_corpus_is_refused(write, prepare, tmp_path):
    prepare(write("a.txt", BY_SENTENCE))
    folder = tmp_path / "prepared"
    (folder / "tokens-0.bin").write_bytes(b"12")
    with pytest.raises(bertie.InputError, match="cut short"):
        Corpus(folder)
    (folder / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(bertie.InputError, match="Upgrade"):
        Corpus(folder)


def test_missing_empty_and_undecodable_text(write, prepare, tmp_path):
    with pytest.raises(bertie.InputError, match="Found no file"):
        prepare(f"{tmp_path}/*.nothing")
    with pytest.raises(bertie.InputError, match="no text"):
        prepare(write("empty.txt", "\n\n"))
    with pytest.raises(bertie.InputError, match="line 301: this is not utf-8"):
        prepare(write("bad.txt", "Café é é.\n".encode() * 300 + b"Oslo \xff.\n"))


@pytest.mark.parametrize("cased", [False, True])
def test_vocab_covers_its_corpus_and_loads_in_transformers(cased, write, tmp_path):
    import transformers

    bertie.vocab(write("a.txt", BY_SENTENCE * 3), tmp_path / "v", vocab_size=200, cased=cased)
    ours = load_tokenizer(tmp_path / "v")
    (ids,) = ours.ids([PARAGRAPHS[0]])
    assert ("Oslo" if cased else "oslo") in map(ours.token, ids)
    assert ours.unknown_id not in ids
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "v")
    assert theirs(PARAGRAPHS[0], add_special_tokens=False).input_ids == ids
    with pytest.raises(bertie.InputError, match="overwrite"):
        bertie.vocab(tmp_path / "a.txt", tmp_path / "v")


def test_the_text_is_neither_written_over_nor_mixed_with_our_output(pretrained, prepare, tmp_path):
    texts = tmp_path / "project/corpus"
    texts.mkdir(parents=True)
    (texts / "a.txt").write_text(BY_SENTENCE)
    alone = prepare(texts)
    bertie.vocab(texts, texts / "vocab", vocab_size=80)
    assert prepare(texts) == alone
    with pytest.raises(bertie.InputError, match="holds the text itself"):
        bertie.prepare(texts, texts, vocab=pretrained)
    (texts / "b.txt.gz").write_bytes(gzip.compress(BY_SENTENCE.encode() * 999)[:-20])
    with pytest.raises(bertie.InputError, match=r"b\.txt\.gz cannot be read"):
        prepare(texts)


def test_copies_of_a_document_are_counted_and_stay_on_one_side(pretrained, tmp_path, capsys):
    articles = [{"text": f"The van was {n}. We saw {n} again."} for n in range(20)]
    bertie.prepare(articles * 2, tmp_path, vocab=pretrained, valid_share=0.2)
    held = Corpus(tmp_path).held_out.tolist()
    assert (len(held), [number + 20 for number in held[:4]]) == (8, held[4:])
    assert "Copies of an earlier document: 20" in capsys.readouterr().err
