"""Step for step, the paper's recipe on tiny gives the losses of transformers' model under the
paper's optimiser. That covers the runs that are too long to make.
"""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers
from support import NO_DROPOUT, prose_documents, write_corpus_file
from task_data import ROWS, word_rows

import bertie
from bertie.training import fit
from bertie.training.monitor import Monitor

STEPS, WARMUP_STEPS, TOLERANCE = 30, 3, 1e-4
PAPER = {"recipe": "paper", "dropout": 0, "batch_size": 4, "report": False, "overwrite": True}


@dataclass(frozen=True)
class Case:
    architecture: str
    peak_rate: float


CASES = {
    "classify": Case("BertForSequenceClassification", 2e-5),
    "multilabel": Case("BertForSequenceClassification", 2e-5),
    "regress": Case("BertForSequenceClassification", 2e-5),
    "tag": Case("BertForTokenClassification", 5e-5),
    "tag in documents": Case("BertForTokenClassification", 5e-5),
    "qa": Case("BertForQuestionAnswering", 5e-5),
    "choice": Case("BertForMultipleChoice", 2e-5),
    "pretrain": Case("BertForPreTraining", 2e-5),  # the rate for going on from a checkpoint
}


def trained_by_bertie(name, start, folder, **settings):
    settings = PAPER | {"model": start, "max_steps": STEPS} | settings
    if name == "pretrain":
        text = write_corpus_file(folder / "corpus.txt", prose_documents(20))
        # The recipe's hundredth of 30 steps would be no warm-up at all.
        own = {"max_length": 32, "warmup": 0.1, "max_examples": 1}
        return bertie.pretrain(text, folder / "model", **own | settings)
    if name == "tag in documents":
        rows = [row | {"document": index // 20} for index, row in enumerate(word_rows(60))]
        own = {"document_context": True, "batch_size": 20}
        return bertie.finetune(rows, folder / "model", **settings | own)
    return bertie.finetune(ROWS[name](40), folder / "model", baseline=False, **settings)


def our_run(name, start, folder, **settings):
    """Each step's examples, and its loss."""
    batches, losses, train = [], [], fit.train

    def watched(network, stream, *others):
        batches.extend(stream.examples(step, step / STEPS) for step in range(STEPS))
        return train(network, stream, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "train", watched)
        patch.setattr(Monitor, "step", lambda self, loss, *_, **__: losses.append(loss))
        trained_by_bertie(name, start, folder, **settings)
    return batches, losses


def padded(rows, value=0):
    tensors = [torch.as_tensor(row, dtype=torch.long) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)


def inputs_of(examples):
    sequences = [sequence for example in examples for sequence in example.sequences]
    return {
        "input_ids": padded(s.ids for s in sequences),
        "token_type_ids": padded(np.arange(len(s)) >= s.second_start for s in sequences),
        "attention_mask": padded(np.ones(len(s)) for s in sequences),
    }


def token_labels(examples, output):
    labels = [np.full(example.tokens, -100) for example in examples]
    for row, example in zip(labels, examples, strict=True):
        row[example.sequences[0].rows[output]] = example.targets[output]
    return padded(labels, -100)


def targets_of(examples, output):
    return torch.as_tensor(np.concatenate([example.targets[output] for example in examples]))


def their_loss(name, model, examples):
    if name in ("qa", "choice") and len(examples) > 1:
        # One at a time, since transformers' softmax over spans would take in the padding.
        return sum(their_loss(name, model, [example]) for example in examples) / len(examples)
    inputs = inputs_of(examples)
    if name == "pretrain":
        words, is_next = token_labels(examples, "words"), targets_of(examples, "is_next")
        return model(**inputs, labels=words, next_sentence_label=is_next).loss
    (output,) = examples[0].targets
    if name.startswith("tag"):
        return model(**inputs, labels=token_labels(examples, output)).loss
    targets = targets_of(examples, output)
    if name == "qa":
        return model(**inputs, start_positions=targets[:, 0], end_positions=targets[:, 1]).loss
    if name == "choice":
        return model(**{key: x[None] for key, x in inputs.items()}, labels=targets[0]).loss
    return model(**inputs, labels=targets).loss


def their_losses(name, start, batches):
    """Adam without bias correction, with decoupled decay, clipping, a warm-up and a linear fall."""
    case, losses = CASES[name], []
    model = getattr(transformers, case.architecture).from_pretrained(start, **NO_DROPOUT)
    weights = dict(model.named_parameters())
    means = {key: torch.zeros_like(weight) for key, weight in weights.items()}
    squares = {key: torch.zeros_like(weight) for key, weight in weights.items()}
    for step, examples in enumerate(batches):
        loss = their_loss(name, model, examples)
        losses.append(loss.item())
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        share = step / WARMUP_STEPS if step < WARMUP_STEPS else 1 - step / STEPS
        with torch.no_grad():
            for key, weight in weights.items():
                means[key].mul_(0.9).add_(weight.grad, alpha=0.1)
                squares[key].mul_(0.999).add_(weight.grad**2, alpha=0.001)
                update = means[key] / (squares[key].sqrt() + 1e-6)
                if "LayerNorm" not in key and "bias" not in key:
                    update += 0.01 * weight
                weight -= case.peak_rate * share * update
    return losses


@pytest.fixture(scope="module")
def start_of(tmp_path_factory):
    """Tiny with the task's head, from one step that is too small to move a weight."""

    @functools.cache
    def start(name):
        folder = tmp_path_factory.mktemp("start")
        return trained_by_bertie(name, "tiny", folder, max_steps=1, lr=1e-30).path

    return start


@pytest.fixture(scope="module")
def reference(start_of, tmp_path_factory):
    """Our losses, and transformers' on the same batches."""

    @functools.cache
    def losses(name):
        batches, ours = our_run(name, start_of(name), tmp_path_factory.mktemp("ours"))
        return ours, their_losses(name, start_of(name), batches)

    return losses


@pytest.mark.parametrize("name", CASES)
def test_losses_follow_those_of_transformers(name, reference):
    ours, theirs = reference(name)
    assert len(ours) == STEPS
    np.testing.assert_allclose(ours, theirs, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("change", [{"bias_correction": True}, {"warmup": 0.2}], ids=str)
@pytest.mark.parametrize("name", ["classify", "pretrain"])
def test_another_optimiser_would_show(name, change, start_of, reference, tmp_path):
    _, changed = our_run(name, start_of(name), tmp_path, **change)
    assert np.abs(np.subtract(changed, reference(name)[1])).max() > 10 * TOLERANCE
