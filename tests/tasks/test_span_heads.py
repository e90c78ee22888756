"""The probe's heads, against a count of every path and against torch's own gradients."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bertie.formats.tables.tags import chunks_of
from bertie.tasks.span_heads import KnownNames, SpanScores
from bertie.training.probes import spans
from bertie.training.probes.spans import TaggedWords, fit_span_heads


def valid_paths(words):
    paths = itertools.product(range(3), repeat=words)
    return [path for path in paths if (0, 2) not in itertools.pairwise((0, *path))]


def runs_of(path):
    return [chunk[:2] for chunk in chunks_of(["OBI"[role] for role in path])]


@given(st.integers(1, 6), st.integers(0, 999), st.sampled_from([1, 8]))
def test_runs_and_their_chances_are_those_of_counting_every_valid_path(words, seed, size):
    outputs = size * np.random.default_rng(seed).normal(size=(words, 3, 5))
    roles = outputs[:, 0, :3].copy()
    roles[1:] += outputs[:-1, 1, :3]
    roles[:-1] += outputs[1:, 2, :3]
    paths = valid_paths(words)
    totals = np.array([roles[range(words), path].sum() for path in paths])
    chances = np.exp(totals - np.logaddexp.reduce(totals))

    heads = SpanScores(outputs.reshape(words, -1), [], are_single=False)
    assert heads.runs == runs_of(paths[chances.argmax()])
    for run in itertools.combinations(range(words + 1), 2):
        expected = chances[[run in runs_of(path) for path in paths]].sum()
        assert heads.chance(run) == pytest.approx(expected, abs=1e-5)
    outside = [chances[[path[word] == 0 for path in paths]].sum() for word in range(words)]
    assert heads.tag_chances()[:, 0] == pytest.approx(outside, abs=1e-5)
    assert heads.tag_chances().sum(1) == pytest.approx(1)


def test_the_fitted_field_is_the_one_that_torch_finds_from_every_path():
    generator, paths = np.random.default_rng(0), valid_paths(4)
    x = generator.normal(size=(16, 4, 3)).astype(np.float32)
    x = (x - x.mean((0, 1))) / x.std((0, 1)) / np.float32(3**0.5)
    gold = generator.integers(len(paths), size=len(x))
    texts = [
        TaggedWords(words, np.array([(*run, 0) for run in runs_of(paths[n])], int).reshape(-1, 3))
        for words, n in zip(x, gold, strict=True)
    ]
    head = fit_span_heads(texts, 1, are_single=False)

    padded = torch.nn.functional.pad(torch.tensor(x, dtype=torch.float64), (0, 0, 1, 1))
    parts = [padded[:, 1:-1], 0.6 * padded[:, :-2], 0.6 * padded[:, 2:]]
    features = torch.cat([*parts, torch.full((16, 4, 1), 0.3)], 2)
    weight = torch.zeros(10, 3, dtype=torch.float64, requires_grad=True)

    def path_logits():
        return (features @ weight)[:, torch.arange(4), torch.tensor(paths)].sum(2)

    def loss():
        weight.grad = None
        total = torch.nn.functional.cross_entropy(
            path_logits(), torch.tensor(gold), reduction="sum"
        )
        total = total + spans._ROLE_PENALTY * weight.square().sum() / 2
        total.backward()
        return total

    torch.optim.LBFGS([weight], max_iter=500, line_search_fn="strong_wolfe").step(loss)
    for words, chances in zip(x, path_logits().softmax(1).detach().numpy(), strict=True):
        heads = SpanScores(head(words), [], are_single=False)
        for run in itertools.combinations(range(5), 2):
            expected = chances[[run in runs_of(path) for path in paths]].sum()
            assert heads.chance(run) == pytest.approx(expected, abs=0.02)


def test_the_longest_known_name_is_found_whatever_its_case_and_spacing():
    names = KnownNames({"A": ["New York", "Will"], "B": ["New York Times", "O'Neil"]}, "AB")
    words = "NEW YORK TIMES will see O ' Neil in New York"
    offsets = [(m, m + len(w)) for w, m in zip(words.split(), starts(words), strict=True)]
    assert list(names.matches(words, offsets, 8)) == [
        ((0, 3), [1], 8),
        ((3, 4), [0], 2),  # in lower case, it may be a plain word
        ((5, 8), [1], 8),
        ((9, 11), [0], 8),
    ]


def starts(text):
    return [0, *(place + 1 for place, character in enumerate(text) if character == " ")]
