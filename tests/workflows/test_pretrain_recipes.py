import shutil
from dataclasses import replace
from typing import get_args

import pytest
from support import slow_except, topic_rows

import bertie
from bertie.model.folder import ModelFolder
from bertie.settings import PretrainSettings
from bertie.settings.pretraining import Recipe
from bertie.training.loop import Stepper
from bertie.training.plan import Plan
from bertie.workflows.pretrain.plan import plan_pretraining
from bertie.workflows.pretrain.workflow import resolve_recipe

SMALL = {"size": "tiny", "hidden_size": 32, "max_length": 24, "max_examples": 64, "batch_size": 16}
SMALL["initializer_range"] = 0.1  # to suit so narrow a model


def planned(corpus, **settings):
    options, config = resolve_recipe(PretrainSettings(**settings))
    return options, config, plan_pretraining(options, config, corpus, "cpu", 512)[1]


@pytest.mark.parametrize("recipe", slow_except(get_args(Recipe), "default"))
def test_every_recipe_overfits_and_then_fine_tunes(recipe, corpus, tmp_path):
    # Cramming's batch is still growing for most of its steps, and masking 40% starts slowly.
    budget = {"max_steps": 900 if recipe in ("cramming", "wettig") else 400}
    budget["lr"] = 1e-3 if recipe == "paper" else 5e-3
    model = bertie.pretrain(corpus.folder, tmp_path / "pre", recipe=recipe, **SMALL, **budget)
    assert model.summary["valid"]["mlm_loss"] < 1 < model.summary["valid_before"]["mlm_loss"]
    rows = topic_rows(180)
    tuned = bertie.finetune(
        rows,
        tmp_path / "fine",
        model=model.path,
        test=topic_rows(30, 1),
        lr=3e-3,
        max_steps=200,
        valid_share=0,
    )
    assert tuned.summary["test"]["accuracy"] > 0.9


def test_the_recipes_come_to_their_published_settings(corpus):
    options, config, plan = planned(corpus, recipe="paper")
    assert (plan.steps, plan.warmup_steps, plan.batch_size, plan.lr) == (10**6, 10**4, 256, 1e-4)
    assert (options.masks, config, plan.bias_correction) == (
        "static",
        bertie.EncoderConfig(),
        False,
    )

    options, config, plan = planned(corpus, recipe="wettig", size="large")
    assert (plan.steps, plan.warmup_steps, plan.clip_norm, plan.beta2) == (23_000, 1380, 0, 0.98)
    assert (options.mask_rate, options.mask_mix) == (0.4, [1, 0, 0])
    assert (config.variations, config.num_hidden_layers) == ({"pre_norm": True}, 24)

    options, config, plan = planned(corpus, recipe="cramming")
    assert (plan.steps, plan.max_seconds, config.num_hidden_layers) == (None, 86_400, 16)
    rates = [plan.rate(9, share) for share in (0, 0.375, 0.75, 0.875, 1)]
    assert rates == pytest.approx([0.25e-3, 0.625e-3, 1e-3, 0.5e-3, 0])


def test_architecture_and_training_are_swapped_apart(corpus):
    _, crammed, crammed_plan = planned(corpus, recipe="cramming", size="tiny")
    _, plain, paper_plan = planned(corpus, recipe="paper", size="tiny")
    swapped = planned(corpus, recipe="paper", architecture="cramming", size="tiny")
    assert swapped[1:] == (crammed, paper_plan)
    _, config, plan = planned(corpus, recipe="cramming", architecture="paper", size="tiny")
    assert (config, plan) == (plain, crammed_plan)
    _, config, _ = planned(corpus, recipe="albert", size="tiny", embedding_size=0)
    assert config == replace(plain, shared_layers=True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"recipe": "roberta"}, ("none", "full-sentences")),
        ({"recipe": "roberta", "sentence_loss": "nsp"}, ("nsp", "segment-pairs")),
        ({"recipe": "roberta", "input_format": "segment-pairs"}, ("none", "segment-pairs")),
        ({"recipe": "paper", "input_format": "full-sentences"}, ("none", "full-sentences")),
        ({"recipe": "albert", "input_format": "sentence-pairs"}, ("sop", "sentence-pairs")),
        ({"sentence_loss": "none"}, ("none", "document-sentences")),
    ],
)
def test_a_recipes_loss_and_format_yield_to_the_users(settings, expected):
    options, _ = resolve_recipe(PretrainSettings(**settings))
    assert (options.sentence_loss, options.input_format) == expected


def test_a_published_batch_on_a_small_budget_is_warned_of(corpus, capsys):
    planned(corpus, recipe="wettig", max_tokens=10**6)
    assert "only about 2 steps. Give a lower batch_size=" in capsys.readouterr().err


def test_a_trained_model_keeps_its_architecture(pretrained):
    config = ModelFolder(pretrained).config
    options, kept = resolve_recipe(PretrainSettings(model=pretrained, recipe="cramming"), config)
    assert (kept, options.lr) == (config, 2e-4)
    with pytest.raises(bertie.InputError, match="its own architecture"):
        resolve_recipe(PretrainSettings(model=pretrained, pre_norm=True), config)


def test_the_cosine_schedule():
    plan = Plan(steps=100, lr=2, schedule="cosine", batch_size=1, seed=0, token_budget=1)
    assert [plan.rate(step) for step in (0, 25, 50)] == pytest.approx([2, 1 + 0.5**0.5, 1])


def test_a_ramped_run_and_its_snapshots_resume_exactly(corpus, tmp_path, monkeypatch):
    settings = SMALL | {
        "recipe": "cramming",
        "max_tokens": 2000,
        "save_every": 3,
        "snapshots": [0.5],
    }
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    bertie.pretrain(corpus.folder, whole, **settings)
    start, steps = Stepper.start, iter(range(8))
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "start", lambda *arguments: (next(steps), start(*arguments))[1])
        with pytest.raises((StopIteration, RuntimeError)):
            bertie.pretrain(corpus.folder, broken, **settings)
    shutil.rmtree(broken / "snapshots", ignore_errors=True)
    bertie.pretrain(corpus.folder, broken, resume=True, **settings)
    names = ("model.safetensors", "snapshots/0.5/model.safetensors")
    last, half = ((whole / name).read_bytes() for name in names)
    assert [(broken / name).read_bytes() for name in names] == [last, half]
    assert last != half

    bertie.pretrain(corpus.folder, whole, overwrite=True, max_steps=1, **SMALL)
    assert not list(whole.glob("snapshots/*"))


def test_a_sentence_order_head_is_never_passed_off_as_next_sentence(corpus, tmp_path, capsys):
    bertie.pretrain(corpus.folder, tmp_path / "sop", sentence_loss="sop", max_steps=1, **SMALL)
    settings = {"sentence_loss": "none", "max_steps": 1, "max_examples": 4}
    model = bertie.pretrain(corpus.folder, tmp_path / "more", model=tmp_path / "sop", **settings)
    assert bertie.inspect(model)["heads"] == ["fill-mask", "sentence-order"]
    model.predict(("the van", "my parcel"))
    assert "learnt sentence order" in capsys.readouterr().err
