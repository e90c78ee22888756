import itertools
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import transformers
from families import write_small_model
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from seqeval import metrics as seqeval
from support import (
    VOCABULARY,
    RuleRunner,
    entities_in,
    is_word,
    json_lines,
    read_labelled,
)
from task_data import tag_rows

import bertie
from bertie.formats.tables.records import Record
from bertie.formats.tables.tagged import words_record
from bertie.inference.model_tasks import trained_task
from bertie.inference.predictor import Predictor
from bertie.model.folder import ModelFolder
from bertie.nn.frozen import FrozenStates
from bertie.nn.network import Network
from bertie.nn.runner import TorchRunner
from bertie.settings import ReadSettings
from bertie.tasks.sequences.words import split_words
from bertie.tasks.tag import Tag
from bertie.training.frozen import shared_states
from bertie.training.loop import Stepper

LABELS = ("O", "B-ORG", "I-ORG", "B-LOC", "I-LOC")
SENTENCE = ["Acme", "Ltd", "left", "Oslo", "Leeds", "."]
SCHEMES = {
    "iob1": "I-ORG I-ORG O I-LOC B-LOC O",
    "iob2": "B-ORG I-ORG O B-LOC B-LOC O",
    "bioes": "B-ORG E-ORG O S-LOC S-LOC O",
    "bilou": "B-ORG L-ORG O U-LOC U-LOC O",
}


def by_word(batch):
    words = [is_word(batch, word) for word in ("acme", "ltd", "oslo")]
    return np.column_stack([np.full(len(batch.ids), 0.5), *words, np.zeros(len(batch.ids))]) * 9


def tagger(tokenizer, rule=by_word, **settings):
    task = Tag(**({"labels": LABELS, "strict": True, "max_length": 32} | settings))
    return Predictor(task, tokenizer, RuleRunner(rule))


def found(predictor, text):
    (prediction,) = predictor.predict([Record(text)])
    assert all(text[e["start"] : e["end"]] == e["text"] for e in prediction["entities"])
    return [(entity["text"], entity["label"]) for entity in prediction["entities"]]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("separator", "gap"), [(" ", "\n"), ("\t", " \t\r\n"), (" NN ", "\n\n")])
def test_every_scheme_gives_the_same_spans(scheme, separator, gap, write):
    lines = "".join(
        f"{w}{separator}{t}\n" for w, t in zip(SENTENCE, SCHEMES[scheme].split(), strict=True)
    )
    path = write("a.txt", f"-DOCSTART- -X- O\n\n{lines}{gap}{lines}")
    assert entities_in(path) == [[("Acme Ltd", "ORG"), ("Oslo", "LOC"), ("Leeds", "LOC")]] * 2


def test_json_forms_give_the_same_spans():
    text, expected = "To Acme Ltd now", [[("Acme Ltd", "ORG")]]
    assert (
        entities_in([{"tokens": text.split(), "ner_tags": ["O", "B-ORG", "I-ORG", "O"]}])
        == expected
    )
    assert (
        entities_in([{"text": text, "spans": [{"start": 2, "end": 11, "type": "ORG"}]}]) == expected
    )
    assert entities_in([{"text": text, "label": [[3, 11, "ORG"]]}]) == expected


def test_plain_tags_label_each_word(write):
    path = write("a.txt", "big ADJ\nred ADJ\nvan NOUN\n\n# SYM\nvan NOUN\n")
    assert entities_in(path) == [
        [("big", "ADJ"), ("red", "ADJ"), ("van", "NOUN")],
        [("#", "SYM"), ("van", "NOUN")],
    ]
    rest = "\t_" * 6
    universal = f"# text = du vin\n1-2\tdu\t_\t_{rest}\n1\tde\t_\tADP{rest}\n2\tle\t_\tDET{rest}\n"
    assert entities_in(write("a.conllu", universal)) == [[("de", "ADP"), ("le", "DET")]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "to Oslo", "entities": [[3, 9, "LOC"]]}, "runs beyond"),
        ({"text": "to Oslo", "entities": [[0, 5, "A"], [3, 7, "B"]]}, "overlap"),
        (
            {"text": "to Oslo", "entities": [{"start": 2, "end": 6, "label": "A", "text": "Oslo"}]},
            "not 'Oslo'",
        ),
        ({"tokens": ["to", "Oslo"], "tags": ["O"]}, "2 tags"),
        ({"tokens": list("abcd"), "tags": ["B-A", "I-A", "B-A", "X"]}, "'X' is not of the kind"),
    ],
)
def test_bad_annotations_are_refused(row, message):
    with pytest.raises(bertie.BadRowsError, match=message):
        entities_in([row])


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
@pytest.mark.parametrize("seed", range(8))
def test_f1_equals_seqevals_on_random_tags(prefixes, seed, write):
    generator = random.Random(seed)
    tags = ["O", "O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("A", "B-C"))]
    gold = [generator.choices(tags, k=generator.randint(1, 12)) for _ in range(30)]
    guessed = [[t if generator.random() < 0.7 else generator.choice(tags) for t in s] for s in gold]
    sentences = (
        "".join(f"w {a} {b}\n" for a, b in zip(*pair, strict=True))
        for pair in zip(gold, guessed, strict=True)
    )
    path = write("both.txt", "\n".join(sentences))
    scores = bertie.score(path)
    report = seqeval.classification_report(gold, guessed, output_dict=True)
    assert scores["f1"] == pytest.approx(seqeval.f1_score(gold, guessed))
    assert scores["precision"] == pytest.approx(seqeval.precision_score(gold, guessed))
    assert scores["recall/B-C"] == pytest.approx(report["B-C"]["recall"])
    assert bertie.score(path, path) == scores


def test_scoring_two_conll_files_checks_their_words(write):
    gold = write("gold.txt", "to O\nOslo B-LOC\nAda B-PER\n")
    assert bertie.score(gold, write("a.txt", "to O\nOslo B-LOC\nAda O\n"))["recall"] == 0.5
    with pytest.raises(bertie.InputError, match="words are not those"):
        bertie.score(gold, write("b.txt", "to O\nRome B-LOC\nAda O\n"))


@pytest.mark.parametrize("stride", [None, 7, 30])
def test_a_name_is_found_once_across_every_window_edge(stride, tokenizer):
    predictor = tagger(tokenizer, stride=stride)
    for before in [*range(95), 700]:
        text = "the " * before + "Acme Ltd" + " the" * max(94 - before, 0)
        assert found(predictor, text) == [("Acme Ltd", "ORG")]


def test_training_sees_every_word_of_a_long_text_once(tokenizer):
    text = "the xyz " * 350 + "Acme Ltd"
    _, dataset = read_labelled([{"text": text, "entities": [[2800, 2808, "ORG"]]}], ReadSettings())
    task = tagger(tokenizer).task
    examples = task.examples(task.encode(dataset.records, tokenizer)[0])
    assert np.concatenate([e.targets["logits"] for e in examples]).tolist() == [0] * 700 + [1, 2]
    read = [VOCABULARY[i] for e in examples for s in e.sequences for i in s.ids[s.rows["logits"]]]
    assert read == ["the", "x"] * 350 + ["acme", "ltd"]


def test_a_document_of_20000_tokens_takes_linear_work(tokenizer):
    work = []
    for length in (2000, 20_000):
        predictor = tagger(tokenizer, max_length=128)
        assert found(predictor, "the van\n" * (length // 2) + "to Oslo") == [("Oslo", "LOC")]
        work.append(predictor.runner.tokens)
    assert work[1] < 10.5 * work[0]


def test_invisible_words_keep_their_tags(tokenizer, write):
    path = write("a.conll", "see O\n\u200b O\n\u00ad O\nOslo B-LOC\n")
    _, dataset = read_labelled(path, ReadSettings())
    (prediction,) = tagger(tokenizer).predict(dataset.records)
    assert prediction["tags"] == ["O", "O", "O", "B-LOC"]


def every_word(batch):
    return np.eye(5)[np.ones(len(batch.ids), dtype=int)]


def test_offsets_cover_emoji_accents_and_dotted_capitals(tokenizer):
    assert found(tagger(tokenizer), "🚚 to Oslo") == [("Oslo", "LOC")]
    words = ["Cafe\u0301", "İzmir", "Zorblatt-Quux", "GmbH", "U.S.", "3.5", "東", "京"]
    assert found(tagger(tokenizer, every_word), " ".join(words)) == [(w, "ORG") for w in words]


@given(
    st.text(st.characters() | st.sampled_from(" -.a\u0301\u200b\ud83dİß"), max_size=80),
    st.booleans(),
)
def test_spans_are_whole_words_of_any_unicode_text(tokenizer, text, compounds):
    predictor = tagger(tokenizer, every_word, compounds=compounds, max_length=12)
    entities = next(predictor.predict([Record(text)]))["entities"]
    assert all(text[e["start"] : e["end"]] == e["text"] != "" for e in entities)
    assert all(a["end"] <= b["start"] for a, b in itertools.pairwise(entities))
    # The spans, tokenised alone, give back the pieces of the whole text: none is off by one.
    pieces = tokenizer.ids([entity["text"] for entity in entities])
    assert [piece for word in pieces for piece in word] == tokenizer.ids([text])[0]


@pytest.mark.parametrize("seed", range(10))
def test_decoding_gives_the_best_valid_sequence(seed, tokenizer):
    logits = np.random.default_rng(seed).normal(size=(6, 5))

    def valid(path):
        return all(
            tag not in (2, 4) or last in (tag - 1, tag)
            for last, tag in itertools.pairwise((0, *path))
        )

    paths = filter(valid, itertools.product(range(5), repeat=4))
    best = max(paths, key=lambda path: logits[np.arange(1, 5), path].sum())
    (prediction,) = tagger(tokenizer, lambda batch: logits).predict([words_record(list("abcd"))])
    assert prediction["tags"] == [LABELS[index] for index in best]


def test_document_context_comes_from_the_same_document_only(tokenizer):
    records = [words_record(list(letters)) for letters in ("abcde", "fg", "hijkl", "mn")]
    for record, document in zip(records, "1112", strict=True):
        record.document = document
    task = tagger(tokenizer, document_context=True, max_length=10).task
    sequences = [item.sequences[0] for item in task.encode(records, tokenizer)]
    seen = ["".join(VOCABULARY[i] for i in s.ids[1:-1]) for s in sequences]
    assert seen == ["abcdefgh", "cdefghij", "efghijkl", "mn"]
    assert sequences[1].rows["logits"].tolist() == [4, 5]


def test_each_sentence_of_a_document_ends_as_it_does_alone(tokenizer):
    task = tagger(tokenizer, document_context=True, marks_sentences=True).task
    items = task.encode(in_documents([[2, 1, 3]]), tokenizer)
    (last,) = items[2].sequences
    assert " ".join(VOCABULARY[i] for i in last.ids) == "[CLS] a b [SEP] c [SEP] d e f [SEP]"
    assert last.rows["logits"].tolist() == [6, 7, 8]


def in_documents(documents):
    records = []
    for number, lengths in enumerate(documents):
        letters = itertools.cycle("abcdefghijk")
        for length in lengths:
            records.append(words_record(list(itertools.islice(letters, length))))
            records[-1].document = str(number)
    return records


DOCUMENTS = st.lists(st.lists(st.integers(1, 20), min_size=1, max_size=12), min_size=1, max_size=3)


@given(DOCUMENTS, st.booleans(), st.booleans())
def test_a_shared_window_gives_each_sentence_what_it_would_alone(trained, documents, shared, marks):
    folder = ModelFolder(trained("tag").path)
    task = replace(
        trained_task(folder),
        document_context=True,
        shared_windows=shared,
        marks_sentences=marks,
        max_length=18,
    )
    network = Network.from_tensors(folder.config, task.outputs(folder.config), folder.tensors(), "")
    predictor = Predictor(task, folder.tokenizer, TorchRunner(network))
    items = task.encode(in_documents(documents), folder.tokenizer)
    for item, together in zip(items, predictor.run(items), strict=True):
        read = np.concatenate([own.ids[own.rows["logits"]] for own in item.sequences])
        assert [VOCABULARY[piece] for piece in read] == item.record.text.split()
        assert max(map(len, item.sequences)) <= 18
        for ours, alone in zip(together, predictor.run([item])[0], strict=True):
            np.testing.assert_allclose(ours["logits"], alone["logits"], atol=1e-4)


def document_rows():
    rows = []
    for number, row in enumerate(tag_rows(64)):
        words = row["text"].lower().split()
        tags = ["B-LOC" if word == "oslo" else "O" for word in words]
        rows.append({"words": words, "tags": tags, "document": number // 8})
    return rows


def test_training_begins_with_sentences_alone_and_is_validated_only_after_that(
    pretrained, tmp_path, monkeypatch
):
    longest, start = [], Stepper.start

    def watched(self, step, *others):
        longest.append(max(example.tokens for example in step.examples))
        return start(self, step, *others)

    monkeypatch.setattr(Stepper, "start", watched)
    settings = {"model": pretrained, "max_steps": 12, "validate_every": 1, "patience": 0}
    bertie.finetune(document_rows(), tmp_path, document_context=True, **settings)
    assert [length > 20 for length in longest] == [False] * 4 + [True] * 8
    logged = json_lines((tmp_path / "metrics.jsonl").read_text())
    assert min(line["step"] for line in logged if "valid" in line) == 4


def test_training_reads_a_document_once_for_all_of_its_sentences(pretrained, tmp_path):
    rows = document_rows()
    settings = {"model": pretrained, "valid_share": 0, "batch_size": 16, "epochs": 40, "lr": 5e-3}
    alone = bertie.finetune(rows, tmp_path / "alone", **settings).summary
    model = bertie.finetune(rows, tmp_path / "shared", document_context=True, **settings)
    assert model.summary["steps"] == alone["steps"]
    assert 0.7 * alone["tokens"] < model.summary["tokens"] < alone["tokens"]
    assert model.evaluate(rows, keep_overlap=True)["f1"] > 0.9


def test_words_given_by_a_file_are_not_split_further(tokenizer):
    (words,) = split_words([words_record(["a.b", "c"])], tokenizer)
    assert (words.firsts.tolist(), words.offsets) == ([0, 3], [(0, 3), (4, 5)])


@pytest.mark.parametrize(
    ("layers", "combine"),
    [
        ([0], None),
        ([-1], None),
        ([-2], None),
        ([-1, -2], "join"),
        ([-1, -2], "sum"),
        ([1, 2], "weighted"),
    ],
)
def test_a_bilstm_learns_on_frozen_layers(layers, combine, pretrained, tmp_path):
    rows = tag_rows(32)
    settings = {
        "head": "bilstm",
        "layers": layers,
        "combine": combine,
        "lr": 3e-2,
        "max_steps": 120,
    }
    model = bertie.finetune(
        rows, tmp_path, model=pretrained, valid=rows, keep_overlap=True, **settings
    )
    assert model.evaluate(rows)["f1"] == model.summary["valid"]["f1"] > 0.9
    assert model.predict([row["text"] for row in rows[:2]])[1]["entities"][0] == pytest.approx(
        model.predict(rows[1]["text"])["entities"][0], abs=1e-5
    )
    before, after = (load_file(path / "model.safetensors") for path in (pretrained, tmp_path))
    assert all(np.array_equal(before[name], after[name]) for name in before if name[:5] == "bert.")
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "bertie"
    with pytest.raises(ValueError, match="bertie"):
        transformers.AutoModelForTokenClassification.from_pretrained(tmp_path)


def test_runs_on_one_frozen_encoder_share_its_features(
    pretrained, classifier, tmp_path, monkeypatch
):
    def head(model, layers):
        settings = {"head": "bilstm", "max_steps": 8, "valid_share": 0, "overwrite": True}
        bertie.finetune(tag_rows(32), tmp_path, model=model, layers=layers, **settings)
        return load_file(tmp_path / "model.safetensors")

    jobs = [(pretrained, [0]), (pretrained, [-1, -2]), (classifier.path, [-1])]
    apart = [head(*job) for job in jobs]
    built, build = [], FrozenStates.__init__
    monkeypatch.setattr(FrozenStates, "__init__", lambda *given: built.append(build(*given)))
    with shared_states():
        for job, expected in zip(jobs, apart, strict=True):
            np.testing.assert_equal(head(*job), expected)
    assert len(built) == 2


def test_settings_that_would_lose_words_are_refused(trained):
    with pytest.raises(bertie.InputError, match="would skip tokens"):
        trained("tag").predict("oslo", stride=127)
    with pytest.raises(bertie.InputError, match="takes windows"):
        trained("tag").predict("oslo", long_text="cut")
    assert trained("tag").predict("") == {"entities": [], "empty": True}


@pytest.mark.large
def test_a_published_tagger_gives_whole_entities():
    text = "🚚 Zorblatt-Quux GmbH hired Ada Lovelace in İzmir."
    entities = bertie.predict("dslim/bert-base-NER", text)["entities"]
    # What the model makes of the emoji is its own affair. It is here to shift the offsets.
    assert [(text[e["start"] : e["end"]], e["label"]) for e in entities if e["start"]] == [
        ("Zorblatt-Quux GmbH", "ORG"),
        ("Ada Lovelace", "PER"),
        ("İzmir", "LOC"),
    ]


def test_a_span_that_ends_inside_a_piece_is_still_learnt(tmp_path, capsys):
    write_small_model("roberta", "ForMaskedLM", start := tmp_path / "start")
    stored = json.loads((start / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary[".,"] = vocabulary.pop("~")
    stored["model"]["merges"].insert(0, [".", ","])
    (start / "tokenizer.json").write_text(json.dumps(stored))
    rows = [{"text": "from acme ltd., today", "entities": [[5, 14, "ORG"]]}] * 8
    model = bertie.finetune(rows, tmp_path / "out", model=start, max_steps=30, lr=5e-3)
    assert "'acme ltd.' starts or ends inside" in capsys.readouterr().err
    assert model.predict(rows[0]["text"])["entities"][0]["text"] == "acme ltd."
