import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import NO_DROPOUT, edit_json, small_network

import bertie
from bertie.batch import FIRST_ROW, UNIT_WEIGHT, Batch, Example, offsets_of
from bertie.model.config import ACTIVATIONS, EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.model.hub import SHORT_NAMES
from bertie.model.names import Names
from bertie.nn import Encoder, pack
from bertie.nn.kernels.attention import portable_attention
from bertie.nn.kernels.dispatch import attention
from bertie.nn.kernels.dropout import add_dropped, dropout
from bertie.nn.kernels.grid import Grid
from bertie.nn.network import Network
from bertie.outputs import Output
from bertie.training.loop import Step, accumulate

PAIRS = [
    ("My card has not arrived.", "Where is it?"),
    ("Zoë's café in İzmir shut at 9 p.m., so we went to 東京 Sushi. " * 3, "No."),
    ("Hi", "An unaffordable, counterrevolutionary surcharge appeared on the invoice."),
]
PUBLISHED = ["tiny", "minilm", "base", "base-cased"]


@pytest.mark.parametrize(
    "name",
    [
        "local",
        *(
            pytest.param(n, marks=pytest.mark.large if "base" in n else pytest.mark.hub)
            for n in PUBLISHED
        ),
    ],
)
def test_states_logits_and_gradients_match_transformers(name, pretrained):
    name = SHORT_NAMES.get(name, pretrained)
    folder = ModelFolder(name)
    tensors = folder.tensors()
    torch.manual_seed(0)
    reference = transformers.BertForSequenceClassification.from_pretrained(
        name, num_labels=3
    ).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        *map(list, zip(*PAIRS, strict=True)), padding=True, return_tensors="pt"
    )
    labels = torch.tensor([2, 0, 1])
    expected = reference(**inputs, labels=labels, output_hidden_states=True)
    expected.loss.backward()

    for key, tensor in reference.classifier.state_dict().items():
        tensors[f"heads.logits.projection.{key}"] = tensor.numpy()
    output = Output(name="logits", size=3, mixer="pooler", loss="softmax")
    network = Network.from_tensors(folder.config, [output], tensors, "test").eval()
    examples = [
        Example(
            [folder.tokenizer.sequence(*folder.tokenizer.ids(pair), {"logits": FIRST_ROW})],
            {"logits": label.numpy()[None]},
            {"logits": UNIT_WEIGHT},
        )
        for pair, label in zip(PAIRS, labels, strict=True)
    ]
    batch, real = Batch.of_examples(examples), inputs.attention_mask.bool()
    assert batch.ids.tolist() == inputs.input_ids[real].tolist()
    assert batch.segments.tolist() == inputs.token_type_ids[real].tolist()

    def close(ours, theirs):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)

    with torch.no_grad():
        layers = range(len(expected.hidden_states))
        states = network.encoder.hidden_states(pack(**inputs), layers)
        close(states, [state[real] for state in expected.hidden_states])
        close(network(batch)["logits"], expected.logits)
    assert float(accumulate(network, Step(examples, 512))) == pytest.approx(
        expected.loss.item(), abs=1e-4
    )
    close(
        {key: parameter.grad for key, parameter in network.named_parameters()},
        {
            Names(EncoderConfig()).ours(key): parameter.grad
            for key, parameter in reference.named_parameters()
        },
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_obeys_the_activation_and_epsilon(activation, copy_of_pretrained):
    edit_json(copy_of_pretrained / "config.json", hidden_act=activation, layer_norm_eps=1e-3)
    ids = torch.arange(5, 45).view(2, 20)
    expected = transformers.BertModel.from_pretrained(copy_of_pretrained)(ids).last_hidden_state
    ours = bertie.load(copy_of_pretrained).encoder()(pack(ids))
    torch.testing.assert_close(ours, expected.flatten(0, 1), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("size", "count"), [("base", 109_482_240), ("large", 335_141_888)])
def test_parameter_counts(size, count):
    with torch.device("meta"):
        encoder = Encoder(bertie.EncoderConfig.of_size(size))
    assert sum(parameter.numel() for parameter in encoder.parameters()) == count


def test_initial_weights_are_a_truncated_normal():
    encoder = Encoder(bertie.EncoderConfig.of_size("tiny", vocab_size=2000))
    for weight in (encoder.embeddings.words.weight, encoder.layers[1].expand.weight):
        assert 0.039 < weight.abs().max() <= 0.04
        assert weight.std().item() == pytest.approx(0.02 * 0.8796, rel=0.02)
    assert not encoder.layers[0].query.bias.any()


@given(st.lists(st.integers(1, 120), min_size=1, max_size=12), st.randoms(use_true_random=False))
def test_packed_and_pruned_equals_each_sequence_alone(lengths, generator):
    encoder = small_network(**NO_DROPOUT).encoder
    ids = torch.randint(5, 100, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    alone = torch.cat([encoder(pack(row[None, :n])) for row, n in zip(ids, lengths, strict=True)])
    rows = sorted(generator.sample(range(len(alone)), generator.randint(0, len(alone))))
    pruned = encoder(pack(ids, mask), np.array(rows))
    torch.testing.assert_close(pruned, alone[rows], atol=2e-5, rtol=0)


def test_last_layer_runs_on_the_rows_that_are_read():
    encoder, rows_seen = small_network().encoder, []
    for layer in encoder.layers:
        layer.expand.register_forward_hook(lambda _, x, y: rows_seen.append(len(y)))
    batch = pack(torch.ones(3, 10, dtype=torch.long))
    encoder(batch, batch.first_rows)
    assert rows_seen == [30, 3]
    with pytest.raises(bertie.InputError, match="ascending"):
        encoder(batch, np.array([10, 0]))


@pytest.mark.parametrize("rows", [None, np.array([0, 3, 4, 310, 311])])
@pytest.mark.parametrize("causal", [False, True])
def test_fast_attention_equals_the_portable_kernel(rows, causal):
    offsets = offsets_of([200, 3, 100, 7, 5, 4, 6, 2, 3])
    grid = Grid(offsets, 2, 256, torch.device("cpu"), causal)
    assert len(grid.keys.biases) > 1
    queries = grid.queries(rows)
    counts = (330 if rows is None else len(rows), 330, 330)
    inputs = [torch.randn(count, 8, requires_grad=True) for count in counts]
    upstream = torch.randn(counts[0], 8)
    results = [kernel(*inputs, grid, queries, 0.0) for kernel in (attention, portable_attention)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(r, inputs, upstream) for r in results))


def test_attention_dropout_has_the_right_gradient_and_mean():
    grid = Grid(offsets_of([4, 2]), 2, 4, torch.device("cpu"))
    inputs = [torch.randn(6, 4, dtype=torch.float64, requires_grad=True) for _ in range(3)]

    def attend(*tensors, seed=0, rate=0.3):
        torch.manual_seed(seed)
        return attention(*tensors, grid, grid.keys, rate)

    assert torch.autograd.gradcheck(attend, inputs)
    draws = torch.stack([attend(*inputs, seed=seed) for seed in range(1500)])
    assert draws.std(0).min() > 0
    torch.testing.assert_close(draws.mean(0), attend(*inputs, rate=0), atol=0.15, rtol=0)


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    ones = torch.ones(1001, 333)
    for dropped in (dropout(ones, 0.1), add_dropped(ones, ones, 0.1) - 1):
        assert (dropped == 0).float().mean().item() == pytest.approx(0.1, abs=0.002)
        assert dropped.max().item() == pytest.approx(1 / 0.9, abs=1e-4)
    assert not torch.equal(dropout(ones, 0.1), dropout(ones, 0.1))
