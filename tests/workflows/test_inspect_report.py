import json

import numpy as np
import pytest
import torch
import transformers
from matplotlib.image import imread
from support import small_network

import bertie
from bertie.nn import pack
from bertie.nn.inspection import trace

TEXTS = [
    "The parcel was from Oslo, and we saw the van again today.",
    "Please help, my invoice is an error.",
]


def numpy_residuals(name, text, without):
    """From transformers' own modules, whose output layers add whatever skip they are handed."""
    model = transformers.BertModel.from_pretrained(name, attn_implementation="eager").eval()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    skip = "skips" not in without
    with torch.no_grad():
        states = [model.embeddings(ids)]
        for layer in model.encoder.layer:
            x = layer.attention.output(layer.attention.self(states[-1])[0], skip * states[-1])
            states.append(
                x if "feed-forward" in without else layer.output(layer.intermediate(x), skip * x)
            )

    def norm(matrix):
        return np.sqrt(np.abs(matrix).sum(0).max() * np.abs(matrix).sum(1).max())

    return [norm(x - x.mean(0)) / norm(x) for x in (state[0].numpy() for state in states)]


@pytest.mark.parametrize("without", [["skips"], ["feed-forward"], ["skips", "feed-forward"]])
def test_the_measure_matches_numpy(pretrained, without):
    found = bertie.inspect(pretrained, TEXTS, without=without)
    for key, parts in (("residual", []), ("residual_without", without)):
        expected = np.mean([numpy_residuals(pretrained, text, parts) for text in TEXTS], 0)
        assert found[key] == pytest.approx(expected, abs=1e-5)


@pytest.mark.large
def test_base_cased_collapses_without_its_skip_connections():
    found = bertie.inspect("base-cased", TEXTS[:1], without="skips")
    assert found["residual_without"][-1] < found["residual"][-1] / 10
    expected = numpy_residuals("google-bert/bert-base-cased", TEXTS[0], [])
    assert found["residual"] == pytest.approx(expected, abs=1e-4)
    assert (found["cased"], found["parameters"]) == (True, 108_310_272)


@pytest.mark.parametrize("variant", [{}, {"pre_norm": True, "causal": True, "shared_layers": True}])
def test_a_trace_with_nothing_off_is_the_encoder(variant):
    encoder, sequence = small_network(**variant).encoder.eval(), pack(torch.arange(5, 25)[None])
    found = trace(encoder, sequence)
    torch.testing.assert_close(found.states, encoder.hidden_states(sequence, [0, 1, 2]))


def test_attention_maps_are_transformers(pretrained):
    ids = torch.arange(5, 25)[None]
    reference = transformers.BertModel.from_pretrained(pretrained, attn_implementation="eager")
    expected = [layer[0] for layer in reference(ids, output_attentions=True).attentions]
    torch.testing.assert_close(
        trace(bertie.load(pretrained).encoder(), pack(ids)).attention, expected
    )


def test_the_command_gives_facts_a_table_and_plots(pretrained, classifier, cli, write, tmp_path):
    facts = json.loads(cli("inspect", pretrained, "--json")[1])
    count = transformers.BertModel.from_pretrained(pretrained).num_parameters()
    assert (facts["parameters"], facts["cased"], facts["max_positions"]) == (count, False, 512)
    assert facts["heads"] == ["fill-mask", "next-sentence"]

    texts = write("texts.txt", "\n".join([*TEXTS, "$5 and $6"]))
    flags = ["--input", texts, "--without", "skips,feed-forward", "--out", tmp_path]
    code, out, _ = cli("inspect", classifier.path, *flags)
    assert code == 0
    assert "classify (3 labels)" in out
    assert "without skips, feed-forward" in out
    assert all(imread(tmp_path / name).std() > 0 for name in ("rank-collapse.png", "attention.png"))

    assert "skips, feed-forward" in cli("inspect", pretrained, "text", "--without", "skip")[2]
    assert "Add --input" in cli("inspect", pretrained, "--without", "skips")[2]
