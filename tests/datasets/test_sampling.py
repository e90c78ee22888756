"""The sampled softmax, against the whole one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bertie.batch import Batch, Rivals
from bertie.datasets.corpus.sampling import RivalSampler
from bertie.inference.corpus_scoring import FixedExamples
from bertie.model.folder import ModelFolder
from bertie.nn.network import Network
from bertie.tasks.objective import Objective
from bertie.training.loop import Step, accumulate


@pytest.fixture
def network(pretrained):
    folder = ModelFolder(pretrained)
    outputs = Objective().outputs(folder.config)
    return Network.from_tensors(folder.config, outputs, folder.tensors(), "m").eval()


@pytest.fixture
def examples(corpus):
    return FixedExamples(corpus, corpus.training, 40, Objective(), "segment-pairs", 6).examples


def among(rivals, examples):
    return [replace(example, rivals={"words": rivals}) for example in examples]


@given(st.lists(st.integers(1, 10**6), min_size=2, max_size=50), st.data())
def test_a_sample_has_as_many_distinct_words_as_asked(counts, data):
    count = data.draw(st.integers(1, len(counts) - 1))
    sampler = RivalSampler(np.log(np.array(counts) / sum(counts)), count, seed=0)
    for step in range(5):
        assert len(set(sampler.draw(step).classes)) == count


def test_with_every_word_a_rival_it_is_the_whole_softmax(network, examples, corpus):
    def loss_and_gradients(own):
        network.zero_grad()
        loss = accumulate(network, Step(own, 100))
        return [loss, *(parameter.grad for parameter in network.parameters())]

    size = corpus.tokenizer.size
    everyone = Rivals(np.arange(size), np.zeros(size, np.float32))
    sampled = loss_and_gradients(among(everyone, examples))
    torch.testing.assert_close(sampled, loss_and_gradients(examples))


@torch.no_grad()
def test_its_denominator_is_right_on_average(network, examples, corpus):
    batch = Batch.of_examples(examples)
    targets, whole = batch.targets["words"], network(batch)["words"]
    rows, sampler, totals = np.arange(len(targets)), RivalSampler(corpus.unigram, 20, 0), []
    for step in range(200):
        rivals = sampler.draw(step)
        scores = network(Batch.of_examples(among(rivals, examples)))["words"]
        torch.testing.assert_close(scores[rows, rivals.columns(targets)], whole[rows, targets])
        totals.append(scores.exp().sum(1))
    torch.testing.assert_close(torch.stack(totals).mean(0), whole.exp().sum(1), rtol=0.03, atol=0)
