"""The start on the neighbours."""

import pytest
import torch
from safetensors.numpy import load_file

import bertie
from bertie.nn import pack
from bertie.nn.inspection import trace
from bertie.workflows.pretrain.training import new_network


@pytest.mark.parametrize(("causal", "offsets"), [(False, [-1, 1, -2, 2]), (True, [-1, -2, -3, -4])])
def test_each_head_looks_at_its_own_neighbour(causal, offsets):
    config = bertie.EncoderConfig.of_size("mini", vocab_size=500, causal=causal)
    encoder = new_network(config, (), 0, "neighbours").encoder.eval()
    ids = torch.randint(500, (1, 128), generator=torch.Generator().manual_seed(0))
    places = torch.arange(4, 126)
    for layer in trace(encoder, pack(ids)).attention[:2]:
        for head, offset in zip(layer, offsets, strict=True):
            assert (head[places].argmax(1) == places + offset).float().mean() > 0.95


def test_a_model_without_room_for_it_is_refused(corpus, tmp_path):
    with pytest.raises(bertie.InputError, match="Use init='paper'"):
        bertie.pretrain(corpus.folder, tmp_path, size="tiny", hidden_size=16, init="neighbours")


@pytest.mark.parametrize(("init", "knows_them"), [("neighbours", True), ("paper", False)])
def test_it_brings_the_word_frequencies_to_any_recipe(init, knows_them, corpus, tmp_path):
    short = {"size": "tiny", "max_steps": 1, "batch_size": 2, "max_length": 32}
    model = bertie.pretrain(corpus.folder, tmp_path, recipe="paper", init=init, **short)
    before = model.summary["valid_before"]
    bias = load_file(tmp_path / "model.safetensors")["cls.predictions.bias"]
    assert (bias.std() > 0.1) == knows_them
    assert (abs(before["mask_loss"] - before["unigram_loss"]) < 0.2) == knows_them
