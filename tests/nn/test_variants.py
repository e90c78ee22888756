"""Variants of the architecture, against the transformers models that compute the same."""

import re

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import NO_DROPOUT, SHAPE, close, edit_json, slow_except, small_network, topic_rows
from task_data import ROWS

import bertie
from bertie.batch import FIRST_ROW, Batch
from bertie.model.config import EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.model.names import Names
from bertie.nn import Encoder, pack
from bertie.nn.network import Network
from bertie.tasks.objective import Objective
from bertie.workflows.pretrain.training import new_network

SMALL = {"size": "tiny", "hidden_size": 32, "max_length": 32, "max_examples": 8, "batch_size": 8}
SMALL["initializer_range"] = 0.1  # to suit so narrow a model
VARIANTS = [
    {"pre_norm": True},
    {"gated_feed_forward": True},
    {"linear_biases": False},
    {"sinusoidal_positions": True},
    {"shared_layers": True},
    {"embedding_size": 16},
    {"mlm_transform": False},
    {"objective": "left-to-right"},
]
IDS = torch.arange(5, 45).view(2, 20)


def adopted(reference, renames, **variations):
    """Our masked LM, with the weights of a transformers one."""
    tensors = {}
    for name, parameter in reference.eval().named_parameters():
        parameter.data.add_(torch.randn_like(parameter) * 0.05)
        for theirs, berts in renames.items():
            name = re.sub(theirs, berts, name)
        tensors[Names(EncoderConfig()).ours(name)] = parameter.detach().numpy()
    config = bertie.EncoderConfig(**SHAPE, **variations)
    return Network.from_tensors(config, Objective("none").outputs(config), tensors, "test").eval()


def assert_same_logits(network, expected):
    states = network.encoder(pack(IDS))
    logits = network.heads["words"]([states], np.array([0, 20, 40]), network.encoder)
    torch.testing.assert_close(logits, expected.logits.flatten(0, 1), atol=1e-4, rtol=0)


def test_shared_layers_and_factorised_embeddings_are_albert():
    config = transformers.AlbertConfig(**SHAPE, embedding_size=16, hidden_act="gelu")
    reference = transformers.AlbertForMaskedLM(config)
    renames = {
        r"^albert": "bert",
        r"encoder.embedding_hidden_mapping_in": "embeddings.projection",
        r"albert_layer_groups.0.albert_layers": "layer",
        r"attention.(query|key|value)": r"attention.self.\1",
        r"attention.(dense|LayerNorm)": r"attention.output.\1",
        r"ffn_output": "output.dense",
        r"ffn": "intermediate.dense",
        r"full_layer_layer_norm": "output.LayerNorm",
        r"^predictions.(dense|LayerNorm)": r"predictions.transform.\1",
        r"^predictions": "cls.predictions",
    }
    network = adopted(reference, renames, shared_layers=True, embedding_size=16)
    assert_same_logits(network, reference(IDS))


def test_pre_norm_is_fairseqs():
    config = transformers.RobertaPreLayerNormConfig(**SHAPE)
    reference = transformers.RobertaPreLayerNormForMaskedLM(config)
    renames = {
        r"^roberta_prelayernorm.LayerNorm": "bert.encoder.final_LayerNorm",
        r"^roberta_prelayernorm": "bert",
        r"attention.LayerNorm": "attention.output.LayerNorm",
        r"intermediate.LayerNorm": "output.LayerNorm",
        r"^lm_head.dense": "cls.predictions.transform.dense",
        r"^lm_head.layer_norm": "cls.predictions.transform.LayerNorm",
        r"^lm_head": "cls.predictions",
    }
    network = adopted(reference, renames, pre_norm=True)
    assert_same_logits(network, reference(IDS, position_ids=torch.arange(20).expand(2, 20)))


def test_causal_is_bert_as_a_decoder():
    reference = transformers.BertLMHeadModel(transformers.BertConfig(**SHAPE, is_decoder=True))
    assert_same_logits(adopted(reference, {}, causal=True), reference(IDS))


def test_gate_biases_and_sinusoids_follow_their_formulas():
    variations = {"gated_feed_forward": True, "linear_biases": False, "sinusoidal_positions": True}
    encoder = small_network(**variations).encoder
    layer, x = encoder.layers[0], torch.randn(3, 32)
    values, gates = (x @ half.T for half in layer.expand.weight.split(32))
    expected = (values * gates * (1 + torch.erf(gates / 2**0.5)) / 2) @ layer.contract.weight.T
    torch.testing.assert_close(layer.feed_forward(x), expected)
    assert [n for n, _ in layer.named_parameters() if "bias" in n and "norm" not in n] == []

    positions = encoder.embeddings.positions
    assert [parameter.tolist() for parameter in positions.parameters()] == [
        [pytest.approx(32**-0.5)]
    ]
    angles = 7 / 10_000 ** (np.arange(16) / 16)
    waves = positions(torch.tensor([7]))[0].detach().numpy() * 32**0.5
    np.testing.assert_allclose(
        [waves[0::2], waves[1::2]], [np.sin(angles), np.cos(angles)], atol=1e-5
    )


def test_shared_layers_hold_one_layers_parameters():
    def count(**changes):
        with torch.device("meta"):
            encoder = Encoder(bertie.EncoderConfig.of_size("base", **changes))
        return sum(parameter.numel() for parameter in encoder.parameters())

    assert count(shared_layers=True) == count(num_hidden_layers=1) < count()


@given(st.lists(st.integers(2, 60), min_size=1, max_size=6), st.integers(1, 59), st.booleans())
def test_a_causal_models_tokens_ignore_later_ones(lengths, cut, with_gradient):
    encoder = small_network(causal=True, **NO_DROPOUT).encoder
    ids = torch.randint(5, 60, (len(lengths), max(lengths)))
    columns = torch.arange(max(lengths)).expand_as(ids)
    mask = columns < torch.tensor(lengths)[:, None]
    earlier = (columns < cut)[mask]
    with torch.set_grad_enabled(with_gradient):
        before, after = (encoder(pack(x, mask)) for x in (ids, ids + (columns >= cut)))
        pruned = encoder(pack(ids, mask), earlier)
    torch.testing.assert_close([after[earlier], pruned], [before[earlier]] * 2, atol=2e-5, rtol=0)
    assert ((after - before)[~earlier].abs().amax(1) > 1e-3).all()


def test_a_causal_classifier_pools_the_last_separator(tokenizer):
    network = small_network(causal=True).eval()
    pairs = [([50, 51], [52]), ([50, 51], [53, 54])]
    batch = Batch.of_sequences([tokenizer.sequence(*p, {"logits": FIRST_ROW}) for p in pairs])
    states = network.encoder(bertie.nn.Packed.of_batch(batch))
    expected = network.heads["logits"].projection(network.encoder.pool(states[[5, 12]]))
    torch.testing.assert_close(network(batch)["logits"], expected)


def test_variants_start_from_the_same_weights_wherever_they_can():
    def weights(seed=0, **changes):
        config = bertie.EncoderConfig(**(SHAPE | changes))
        return new_network(config, Objective().outputs(config), seed).state_dict()

    plain = weights()
    varied = weights(num_hidden_layers=3, linear_biases=False, sinusoidal_positions=True)
    assert all(torch.equal(plain[name], varied[name]) for name in plain.keys() & varied.keys())
    assert not torch.equal(plain["encoder.pooler.weight"], weights(1)["encoder.pooler.weight"])


@pytest.mark.parametrize(
    "variant",
    slow_except(VARIANTS, {"shared_layers": True}),
    ids=lambda variant: next(iter(variant)),
)
def test_a_variant_saves_reloads_fine_tunes_and_predicts(variant, corpus, tmp_path):
    model = bertie.pretrain(corpus.folder, tmp_path / "pre", max_steps=5, **SMALL, **variant)
    rescored = bertie.evaluate(tmp_path / "pre", corpus.folder, max_examples=8)
    assert close(rescored | {"optimistic": False}, model.summary["valid"])

    rows = topic_rows(60)
    tuned = bertie.finetune(
        rows,
        tmp_path / "fine",
        model=model.path,
        test=rows,
        keep_overlap=True,
        lr=3e-3,
        max_steps=150,
    )
    assert (
        ModelFolder(tuned.path).config.variations == ModelFolder(model.path).config.variations != {}
    )
    assert bertie.evaluate(tuned.path, rows)["accuracy"] == tuned.summary["test"]["accuracy"] > 0.9
    with pytest.raises(ValueError, match="bertie"):
        transformers.AutoModel.from_pretrained(tuned.path)
    bertie.export(tuned, tmp_path / "export")
    expected = tuned.predict(rows, runtime="torch")
    assert close(tuned.predict(rows, runtime="onnx"), expected)
    assert close(bertie.predict(tmp_path / "export", rows), expected)
    assert tuned.evaluate(rows, int8=True)["accuracy"] > 0.9


@pytest.fixture(scope="module")
def causal(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("causal")
    return bertie.pretrain(
        corpus.folder, out, objective="left-to-right", max_steps=100, lr=1e-2, **SMALL
    )


def test_a_causal_model_learns_the_next_token_and_refuses_what_it_cannot_do(causal, tmp_path):
    scores = causal.summary["valid"]
    assert scores["lm_loss"] < scores["unigram_loss"] - 0.5
    assert "mlm_loss" not in scores
    with pytest.raises(bertie.InputError, match="left-to-right"):
        causal.predict("the [MASK] was")
    with pytest.raises(bertie.InputError, match="pooling='mean'"):
        causal.embed("the van", pooling="cls")
    with pytest.raises(bertie.InputError, match="stays one"):
        bertie.pretrain("x.txt", tmp_path, model=causal.path, objective="masked")


@pytest.mark.parametrize(
    "task", slow_except(["classify", "regress", "tag", "qa", "choice"], "classify")
)
def test_a_bilstm_goes_on_top_of_a_causal_model_for_any_task(corpus, task, tmp_path):
    # One step only: longer training would merge all the words that the corpus lacks.
    start = {"objective": "left-to-right", "max_steps": 1}
    causal = bertie.pretrain(corpus.folder, tmp_path / "pre", **start, **SMALL)
    rows = ROWS[task](32)
    settings = {"head": "bilstm", "freeze": 0, "lr": 1e-2, "max_steps": 120, "batch_size": 8}
    if task == "tag":  # so narrow an LSTM is slow to leave the commonest tag
        settings |= {"freeze": 2, "lr": 3e-2, "batch_size": 32}
    model = bertie.finetune(
        rows,
        tmp_path / "fine",
        model=causal.path,
        valid=rows,
        keep_overlap=True,
        patience=0,
        **settings,
    )
    metric = {"regress": "pearson", "tag": "f1", "qa": "f1"}.get(task, "accuracy")
    assert model.evaluate(rows)[metric] == pytest.approx(model.summary["valid"][metric], abs=1e-4)
    assert model.summary["valid"][metric] > 0.85


def test_others_configs_cannot_switch_a_variant_on(copy_of_pretrained):
    edit_json(copy_of_pretrained / "config.json", embedding_size=16, pre_norm=True)
    assert ModelFolder(copy_of_pretrained).config.variations == {}
    edit_json(copy_of_pretrained / "config.json", bertie={"variations": {"rotary": True}})
    with pytest.raises(bertie.ModelError, match=r"rotary.*Upgrade"):
        ModelFolder(copy_of_pretrained)


def test_shared_layers_cannot_be_frozen_in_part(corpus, tmp_path):
    model = bertie.pretrain(
        corpus.folder, tmp_path / "pre", max_steps=1, shared_layers=True, **SMALL
    )
    with pytest.raises(bertie.InputError, match="freeze=0 or 2"):
        bertie.finetune(topic_rows(30), tmp_path / "fine", model=model.path, freeze=1)
