import copy
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import NO_DROPOUT, random_examples, small_network

import bertie
from bertie.batch import Example, TokenSequence
from bertie.outputs import Output
from bertie.settings import FinetuneSettings
from bertie.tasks.classify import Classify
from bertie.training import monitor
from bertie.training.loop import Step, Validation, accumulate, micro_batches, train
from bertie.training.monitor import Monitor
from bertie.training.optimizer import Adam
from bertie.training.plan import Plan
from bertie.training.stream import ShuffledEpochs
from bertie.training.word_rows import narrowed_word_table
from bertie.workflows.finetune.recipes import plan_finetuning

PLAN = Plan(steps=12, warmup_steps=2, lr=1e-2, batch_size=4, seed=0, token_budget=512)


def run(network, plan=PLAN, validate=None, watcher=None):
    stream = ShuffledEpochs(random_examples(10), plan.batch_size, plan.seed)
    return train(network, stream, plan, watcher or Monitor(), validate)


def planned(examples, size="base", labels=2, **settings):
    task = Classify(labels=tuple(map(str, range(labels))))
    config = bertie.EncoderConfig.of_size(size)
    return plan_finetuning(FinetuneSettings(**settings), task, config, examples, 1024)


def test_paper_optimiser_matches_its_formulas_over_50_steps():
    network = small_network()
    plan = planned(1600, recipe="paper", epochs=1, lr=1e-2)
    optimizer = Adam(network, plan)
    weights = {n: p.detach().numpy().astype(np.float64) for n, p in network.named_parameters()}
    m, v = dict.fromkeys(weights, 0.0), dict.fromkeys(weights, 0.0)
    generator = np.random.default_rng(0)
    for step in range(50):
        # Large gradients are clipped, and for small ones epsilon matters.
        size = [1.0, 1e-3, 1e-6][step % 3] if step > 10 else 1e-6
        gradients = {n: generator.normal(0, size, w.shape) for n, w in weights.items()}
        for name, parameter in network.named_parameters():
            parameter.grad = torch.tensor(gradients[name], dtype=torch.float32)
        optimizer.update(step, plan.rate(step))

        rate = 1e-2 * step / 5 if step < 5 else 1e-2 * (1 - step / 50)
        norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
        for name, weight in weights.items():
            gradient = gradients[name] / max(norm, 1.0)
            m[name] = 0.9 * m[name] + 0.1 * gradient
            v[name] = 0.999 * v[name] + 0.001 * gradient**2
            decay = 0.0 if "bias" in name or "norm" in name else 0.01
            weight -= rate * (m[name] / (np.sqrt(v[name]) + 1e-6) + decay * weight)
    for name, parameter in network.named_parameters():
        np.testing.assert_allclose(parameter.detach(), weights[name], atol=2e-6, err_msg=name)


def test_bias_correction_gives_torchs_adamw():
    ours = torch.nn.Linear(4, 4, bias=False)
    theirs = copy.deepcopy(ours)
    optimizer = Adam(ours, replace(PLAN, bias_correction=True, clip_norm=0))
    reference = torch.optim.AdamW(theirs.parameters(), 1e-2, eps=1e-6, weight_decay=0.01)
    for step in range(20):
        ours.weight.grad = torch.randn(4, 4)
        theirs.weight.grad = ours.weight.grad.clone()
        optimizer.update(step, 1e-2)
        reference.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


def test_paper_plan_for_mrpc():
    plan = planned(3668, recipe="paper")
    assert (plan.steps, plan.warmup_steps, plan.batch_size, plan.lr) == (343, 34, 32, 2e-5)
    assert (plan.keep_best, plan.patience, plan.bias_correction) == (False, 0, False)


def test_default_plan_follows_the_model_and_the_data():
    assert planned(5000, "tiny").lr > planned(5000, "small").lr > planned(5000, "large").lr
    assert 2e-5 <= planned(5000, "base").lr <= 5e-5
    small, large = planned(60), planned(100_000)
    assert 100 <= small.steps < large.steps
    assert small.steps / 60 > large.steps / 100_000


def test_batches_are_full_and_cross_epochs():
    examples = random_examples(10)
    stream = ShuffledEpochs(examples, 4, seed=1)
    drawn = [id(example) for step in range(5) for example in stream.examples(step)]
    assert Counter(drawn[:10]) == Counter(drawn[10:]) == Counter(map(id, examples))
    assert drawn[:10] != drawn[10:]


def test_micro_batches_of_1_and_9_targets_give_the_gradient_of_10():
    def example(targets):
        rows = {"logits": np.arange(targets)}
        sequence = TokenSequence(np.arange(5, 17) + targets, 12, rows)
        weights = {"logits": np.ones(targets, dtype=np.float32)}
        return Example([sequence], {"logits": np.arange(targets) % 3}, weights)

    examples, results = [example(1), example(9)], []
    assert len(Step(examples, 12).batches) == 2
    for budget in (12, 100):
        network = small_network([Output(name="logits", size=3, loss="softmax")], **NO_DROPOUT)
        loss = accumulate(network, Step(examples, budget))
        results.append([loss, *(p.grad for p in network.parameters())])
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-5)


def test_one_long_row_does_not_raise_the_size_of_micro_batches():
    examples = [*random_examples(999), *random_examples(1, seed=4, longest=512)]
    parts = [
        [examples[n] for n in part] for part in micro_batches([e.tokens for e in examples], 600)
    ]
    assert max(sum(example.tokens for example in part) for part in parts) <= 600
    assert sorted(id(e) for part in parts for e in part) == sorted(map(id, examples))


def test_training_only_the_used_word_rows_changes_nothing():
    plan = replace(PLAN, weight_decay=0.5)
    whole, narrowed = small_network(), small_network()
    unused_before = whole.encoder.embeddings.words.weight[100].clone()
    run(whole, plan)
    with narrowed_word_table(narrowed.encoder, (e.sequences[0] for e in random_examples(10))):
        run(narrowed, plan)
    torch.testing.assert_close(narrowed.state_dict(), whole.state_dict(), atol=1e-4, rtol=0)
    assert (whole.encoder.embeddings.words.weight[100] - unused_before).abs().max() > 1e-3


def test_the_seed_decides_the_run_and_the_callers_generator_is_untouched():
    first, second, other = small_network(), small_network(), small_network()
    state = torch.get_rng_state()
    run(first), run(second), run(other, replace(PLAN, seed=1))
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    assert not torch.equal(first.encoder.pooler.weight, other.encoder.pooler.weight)


def test_keeps_the_best_weights_and_stops_when_validation_stalls():
    network, merits, seen = small_network(), iter([0.1, 0.9, 0.5, 0.6, 1.0]), []

    def validate():
        seen.append(network.encoder.pooler.weight.detach().clone())
        return Validation(next(merits), {})

    outcome = run(network, replace(PLAN, validate_every=2, keep_best=True, patience=2), validate)
    assert (outcome.steps, outcome.kept_step) == (8, 4)
    assert torch.equal(network.encoder.pooler.weight, seen[1])
    assert not torch.equal(seen[1], seen[3])


def test_a_loss_that_is_not_finite_stops_with_its_cause():
    network = small_network()
    network.encoder.pooler.bias.data[0] = torch.nan
    with pytest.raises(bertie.TrainingError, match=r"diverged at step 1.*lr"):
        run(network)


def test_a_long_run_shows_its_estimate_once(monkeypatch, capsys):
    clock = iter(range(0, 10_000, 12))
    monkeypatch.setattr(monitor.time, "perf_counter", lambda: next(clock))
    run(small_network(), watcher=Monitor(advice="Try tiny."))
    assert capsys.readouterr().err.count("to go. Try tiny.") == 1
