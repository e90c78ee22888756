import json

import pytest
import torch
import transformers
from support import json_lines, prose_documents, topic_rows, write_corpus_file
from torch.nn.utils.rnn import pad_sequence

import bertie
from bertie.inference.corpus_scoring import FixedExamples
from bertie.model.folder import ModelFolder
from bertie.nn.network import Network
from bertie.nn.runner import TorchRunner
from bertie.tasks.objective import Objective
from bertie.training.loop import Step, accumulate

QUICK = {"max_length": 32, "batch_size": 8, "max_examples": 24}


@pytest.fixture(scope="module")
def from_scratch(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("scratch")
    return bertie.pretrain(
        corpus.folder, out, size="tiny", max_steps=120, sampled_words=60, **QUICK
    )


def as_padded(examples):
    def column(values, padding=0):
        rows = [torch.as_tensor(value).long() for value in values]
        return pad_sequence(rows, batch_first=True, padding_value=padding)

    sequences = [example.sequences[0] for example in examples]
    labels = [torch.full([len(sequence)], -100) for sequence in sequences]
    for row, sequence, example in zip(labels, sequences, examples, strict=True):
        row[sequence.rows["words"]] = torch.from_numpy(example.targets["words"])
    return {
        "input_ids": column(s.ids for s in sequences),
        "token_type_ids": column(torch.arange(len(s)) >= s.second_start for s in sequences),
        "attention_mask": column([1] * len(s) for s in sequences),
        "labels": column(labels, -100),
        "next_sentence_label": column(example.targets["is_next"] for example in examples),
    }


def test_loss_and_gradients_match_transformers(pretrained, corpus):
    folder = ModelFolder(pretrained)
    fixed = FixedExamples(corpus, corpus.training, 40, Objective(), "segment-pairs", 12)
    outputs = fixed.objective.outputs(folder.config)
    network = Network.from_tensors(folder.config, outputs, folder.tensors(), "m").eval()
    theirs = transformers.BertForPreTraining.from_pretrained(pretrained)
    expected = theirs(**as_padded(fixed.examples)).loss
    expected.backward()

    assert float(accumulate(network, Step(fixed.examples, 100))) == pytest.approx(
        expected.item(), 1e-5
    )
    for ours, reference in (
        (network.encoder.embeddings.words.weight, theirs.bert.embeddings.word_embeddings.weight),
        (network.heads["words"].projection.bias, theirs.cls.predictions.bias),
        (network.encoder.pooler.weight, theirs.bert.pooler.dense.weight),
    ):
        torch.testing.assert_close(ours.grad, reference.grad, atol=1e-5, rtol=1e-4)
    scores = fixed.score(TorchRunner(network))
    assert scores["mlm_loss"] + scores["nsp_loss"] == pytest.approx(expected.item(), 1e-5)


def test_a_new_model_learns_context_and_loads_in_transformers(from_scratch):
    valid = from_scratch.summary["valid"]
    assert valid["mask_loss"] < valid["unigram_loss"] - 0.3
    _, report = transformers.BertForPreTraining.from_pretrained(
        from_scratch.path, output_loading_info=True
    )
    assert not any(report.values())
    text = "The parcel [MASK] my van today."
    theirs = transformers.pipeline("fill-mask", str(from_scratch.path))(text)[0]
    ours = from_scratch.predict(text)["masks"][0][0]
    assert (ours["token"], ours["score"]) == (
        theirs["token_str"],
        pytest.approx(theirs["score"], abs=1e-4),
    )


def test_evaluate_repeats_the_runs_own_figures(from_scratch, corpus):
    scores = from_scratch.evaluate(corpus.folder, max_examples=24)
    assert scores == from_scratch.evaluate(corpus.folder, max_examples=24)
    assert scores | {"optimistic": False} == pytest.approx(from_scratch.summary["valid"])


def test_a_pretrained_model_fine_tunes(from_scratch, tmp_path):
    model = bertie.finetune(
        topic_rows(300), tmp_path, model=from_scratch.path, lr=1e-3, valid_share=0
    )
    assert model.evaluate(topic_rows(30, seed=1))["accuracy"] > 0.9


def test_the_command_continues_a_model_on_raw_text(cli, pretrained, corpus_file, tmp_path):
    flags = ["--max-steps", 30, "--lr", 3e-3, "--batch-size", 8, "--max-length", 32, "--json"]
    code, out, _ = cli(
        "pretrain", corpus_file, "--model", pretrained, "--out", tmp_path, "--tensorboard", *flags
    )
    summary = json.loads(out)
    assert (code, summary["steps"]) == (0, 30)
    assert summary["valid"]["mlm_loss"] < summary["valid_before"]["mlm_loss"]
    log = json_lines((tmp_path / "metrics.jsonl").read_text())
    assert [line["step"] for line in log if "valid" in line] == [0, 30]
    assert not (tmp_path / "checkpoint").exists()

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Scalars("valid/mlm_loss")[-1].value == pytest.approx(summary["valid"]["mlm_loss"])


def test_without_a_sentence_loss_the_pooler_is_unchanged(pretrained, corpus, tmp_path):
    model = bertie.pretrain(
        corpus.folder, tmp_path, model=pretrained, sentence_loss="none", max_steps=3, **QUICK
    )
    before, after = ModelFolder(pretrained).tensors(), ModelFolder(tmp_path).tensors()
    assert (before["encoder.pooler.weight"] == after["encoder.pooler.weight"]).all()
    assert (before["encoder.layers.0.key.weight"] != after["encoder.layers.0.key.weight"]).any()
    assert "nsp_loss" not in model.summary["valid"]


@pytest.mark.parametrize("documents", [prose_documents(1, 50), prose_documents(50, 1)])
def test_a_corpus_without_next_sentences_is_refused(documents, pretrained, tmp_path):
    source = write_corpus_file(tmp_path / "a.txt", documents)
    with pytest.raises(bertie.InputError, match="sentence_loss='none'"):
        bertie.pretrain(source, tmp_path / "o", model=pretrained)
    bertie.pretrain(
        source, tmp_path / "o", model=pretrained, sentence_loss="none", max_steps=1, **QUICK
    )


def test_budgets_in_tokens_and_time(pretrained, corpus, tmp_path):
    def run(name, **budget):
        return bertie.pretrain(corpus.folder, tmp_path / name, model=pretrained, **QUICK, **budget)

    assert 3000 <= run("tokens", max_tokens=3000).summary["tokens"] < 3000 + 8 * 32
    assert run("time", max_minutes=0.005, max_steps=10**7).summary["steps"] < 10**7


def test_the_papers_recipe(pretrained, corpus, tmp_path):
    bertie.pretrain(corpus.folder, tmp_path, model=pretrained, recipe="paper", max_steps=1)
    run = json.loads((tmp_path / "run.json").read_text())
    assert run["identity"]["phases"] == [[128, 0.9, 256], [512, 0.1, 256]]
    assert (run["plan"]["lr"], run["plan"]["bias_correction"]) == (2e-5, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": "tiny", "max_length": 1024}, "512 positions"),
        ({"size": "huge"}, "no size"),
        ({"size": "tiny", "model": "base"}, "its own size"),
        ({"mask_mix": [0.8, 0.2, 0.2]}, "sum to 1"),
        ({"lengths": [16, 32], "length_shares": [1.0]}, "length_shares"),
    ],
)
def test_impossible_settings_are_refused(settings, message, corpus, tmp_path):
    with pytest.raises(bertie.InputError, match=message):
        bertie.pretrain(corpus.folder, tmp_path, **settings)


def test_a_corpus_of_another_vocabulary_is_refused(pretrained, corpus_file, tmp_path):
    bertie.vocab(corpus_file, tmp_path / "v", vocab_size=80)
    bertie.prepare(corpus_file, tmp_path / "c", vocab=tmp_path / "v")
    with pytest.raises(bertie.InputError, match="another vocabulary"):
        bertie.pretrain(tmp_path / "c", tmp_path / "o", model=pretrained)


def test_activation_checkpointing_changes_nothing_and_bf16_little(pretrained, corpus, tmp_path):
    def loss(name, **settings):
        model = bertie.pretrain(
            corpus.folder,
            tmp_path / name,
            model=pretrained,
            max_steps=4,
            lr=1e-3,
            **QUICK,
            **settings,
        )
        return model.summary["valid"]["mlm_loss"]

    plain = loss("plain")
    assert loss("checkpointed", checkpoint_activations=True) == plain
    assert 0 < abs(loss("bf16", precision="bf16", checkpoint_activations=True) - plain) < 0.05
