"""Each relative of BERT against transformers, in torch and in ONNX."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from families import FAMILIES, write_small_model
from packaging.version import Version

from bertie.batch import FIRST_ROW, Batch
from bertie.model.folder import ModelFolder
from bertie.model.names import POOLER, Names
from bertie.nn import pack
from bertie.nn.network import Network
from bertie.outputs import Output
from bertie.runtimes.onnx.runner import OnnxRunner
from bertie.settings import InferenceSettings

PAIRS = [
    ("my invoice was refused, again!", "who saw the van"),
    ("oslo", "help"),
    ("the parcel from acme ltd is today in leeds. " * 14, "please help"),
]
HEADS = {
    "ForSequenceClassification": Output(name="logits", size=2, mixer="pooler"),
    "ForMultipleChoice": Output(name="logits", size=1, mixer="pooler"),
    "ForTokenClassification": Output(name="logits", size=2),
    "ForQuestionAnswering": Output(name="span", size=2),
    "ForMaskedLM": Output(name="words", mixer="transform"),
}
PUBLISHED = {
    "FacebookAI/roberta-base": "ForMaskedLM",
    "distilbert/distilroberta-base": "ForMaskedLM",
    "FacebookAI/xlm-roberta-base": "ForMaskedLM",
    "distilbert/distilbert-base-uncased": "ForMaskedLM",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "ForSequenceClassification",
    "distilbert/distilbert-base-cased-distilled-squad": "ForQuestionAnswering",
    "albert/albert-base-v2": "ForMaskedLM",
    "answerdotai/ModernBERT-base": "ForMaskedLM",
    "sentence-transformers/all-mpnet-base-v2": "ForTokenClassification",
}


def require_close(ours, theirs, share):
    """To within `share`, or that share of the largest value where values are large."""
    ours, theirs = torch.as_tensor(ours), torch.as_tensor(theirs)
    tolerance = share * max(float(theirs.detach().abs().max()), 1)
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def compare(name, head, checkpointing=False, share=1e-4):
    close = partial(require_close, share=share)
    folder, output = ModelFolder(name), HEADS[head]
    config, tokenizer, tensors = folder.config, folder.tokenizer, folder.tensors()
    if head == "ForMaskedLM":
        output = Output(name="words", size=config.vocab_size, mixer="transform")
    reference = getattr(transformers, config.family.classes + head).from_pretrained(name).eval()
    names = Names(config, "Bert" + head)
    if head == "ForTokenClassification":  # which the published MPNet lacks
        own = reference.classifier.state_dict().items()
        tensors |= {f"heads.logits.projection.{key}": value.numpy() for key, value in own}
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        *map(list, zip(*PAIRS, strict=True)),
        padding=True,
        return_tensors="pt",
        return_token_type_ids=config.type_vocab_size > 1,
    )
    real = inputs.attention_mask.bool()
    given = {k: v[None] if head == "ForMultipleChoice" else v for k, v in inputs.items()}
    result = reference(**given, output_hidden_states=True)
    if head == "ForQuestionAnswering":
        expected = torch.stack([result.start_logits, result.end_logits], -1)[real]
    else:
        expected = result.logits.view(3, -1) if output.mixer == "pooler" else result.logits[real]

    sequences = [tokenizer.sequence(*tokenizer.ids(pair), {}) for pair in PAIRS]
    pruned = [np.arange(len(sequence))[::3] for sequence in sequences]
    for sequence, rows in zip(sequences, pruned, strict=True):
        sequence.rows = {output.name: FIRST_ROW if output.mixer == "pooler" else rows}
    batch = Batch.of_sequences(sequences)
    assert batch.ids.tolist() == inputs.input_ids[real].tolist()
    expected = expected if output.mixer == "pooler" else expected[batch.rows[output.name]]

    runner = OnnxRunner(folder, tensors, [output], InferenceSettings(threads=1))
    close(runner(batch)[output.name], expected)
    network = Network.from_tensors(config, [output], tensors, "test").eval()
    network.encoder.checkpoint_activations = checkpointing
    with torch.no_grad():
        depths = range(config.num_hidden_layers + 1)
        states = network.encoder.hidden_states(pack(**inputs), depths)
        for ours, theirs in zip(states, result.hidden_states, strict=True):
            close(ours, theirs[real])
        alone = [Batch.of_sequences([sequence]) for sequence in sequences]
        close(torch.cat([network(one)[output.name] for one in alone]), expected)
        close(np.concatenate([runner(one)[output.name] for one in alone]), expected)

    logits = network(batch)[output.name]
    close(logits, expected)
    upstream = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    for values in (logits, expected):
        values.backward(upstream / upstream.norm())
    parameters = reference.named_parameters(remove_duplicate=False)
    gradients = {name: p.grad.numpy() for name, p in parameters if p.grad is not None}
    gradients = names.from_stored(gradients)
    unused = () if network.uses_pooler else (POOLER,)
    if folder.stored.get("decoder_bias") is False:
        unused += ("heads.words.projection.bias",)
    for key, parameter in network.named_parameters():
        if not key.startswith(unused):
            close(parameter.grad, gradients[key])


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", FAMILIES)
def test_states_logits_and_gradients_match_transformers(family, head, tmp_path):
    is_older = Version(transformers.__version__) < Version("5.27")
    if is_older and family in ("xlm-roberta", "camembert") and head == "ForMultipleChoice":
        pytest.skip("this class fails in the transformers that make test-lowest installs")
    compare(write_small_model(family, head, tmp_path), head)


@pytest.mark.parametrize(
    ("family", "head", "changes"),
    [
        ("electra", "ForMaskedLM", {"embedding_size": 36}),
        ("roberta", "ForMaskedLM", {"tie_word_embeddings": False}),
        ("mpnet", "ForSequenceClassification", {}),
        ("modernbert", "ForMaskedLM", {"decoder_bias": False, "max_position_embeddings": 900}),
        (
            "modernbert",
            "ForSequenceClassification",
            {"classifier_pooling": "cls", "norm_bias": True, "attention_bias": True}
            | {"classifier_bias": True, "num_hidden_layers": 4, "local_rope_theta": 50.0},
        ),
    ],
)
def test_other_settings_and_activation_checkpointing(family, head, changes, tmp_path):
    compare(write_small_model(family, head, tmp_path, **changes), head, checkpointing=True)


@pytest.mark.large
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_checkpoints_match_transformers(name):
    # ModernBERT magnifies rounding: transformers' own two kernels differ by 1e-4 on these texts.
    compare(name, PUBLISHED[name], share=5e-4 if "ModernBERT" in name else 1e-4)


def test_local_attention_grows_with_the_length_and_not_its_square():
    from bertie.nn.kernels.grid import Grid

    def scores(length):
        grid, _, homes = Grid(np.array([0, length]), 1, 8, torch.device("cpu")).stretches(64)
        return sum(bias.numel() for bias in grid.queries(homes).biases)

    assert scores(8192) < 4.1 * scores(2048)
