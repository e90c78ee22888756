"""The default recipe for a new model: its size, its editions, and going on after a stop."""

import json

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import bertie
from bertie.settings import PretrainSettings
from bertie.training.loop import Stepper
from bertie.workflows.pretrain.budget import leaves_size_open, sized_to_budget
from bertie.workflows.pretrain.workflow import resolve_recipe

SHORT = {"size": "tiny", "max_steps": 8, "batch_size": 4, "max_examples": 4, "save_every": 3}
SHORT["lengths"] = [16, 32]


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture
def killed(corpus, tmp_path, monkeypatch):
    def run(**settings):
        start, steps = Stepper.start, iter(range(5))
        with monkeypatch.context() as patch:
            patch.setattr(Stepper, "start", lambda *given: (next(steps), start(*given))[1])
            with pytest.raises((StopIteration, RuntimeError)):
                bertie.pretrain(corpus.folder, tmp_path / "killed", **SHORT, **settings)
        return tmp_path / "killed"

    return run


@pytest.mark.parametrize(
    ("budget", "device", "size", "lengths"),
    [
        ({"max_minutes": 7}, "cpu", "tiny", None),
        ({"max_minutes": 300}, "cpu", "mini", None),
        ({"max_minutes": 1440}, "cuda", "base", [128, 512]),
        ({"max_tokens": 3 * 10**8}, "cpu", "small", [128, 512]),
        ({"max_tokens": 10**11, "max_minutes": 7}, "cpu", "tiny", None),
        ({"max_tokens": 10**11, "max_length": 64}, "cpu", "large", None),
    ],
)
def test_a_larger_budget_gets_a_larger_model(budget, device, size, lengths):
    chosen = sized_to_budget(PretrainSettings(**budget), device)
    assert (chosen.size, chosen.lengths) == (size, lengths)


@pytest.mark.parametrize(
    "said", [{"size": "base"}, {"hidden_size": 96}, {"recipe": "paper"}, {"edition": 1}]
)
def test_a_size_that_is_given_or_implied_stands(said):
    assert leaves_size_open(PretrainSettings(max_tokens=100))
    assert not leaves_size_open(PretrainSettings(max_tokens=100, **said))


def test_a_budget_is_enough_to_ask_for(cli, corpus, tmp_path):
    code, _, said = cli("pretrain", corpus.folder, "--max-tokens", 3000, "--out", tmp_path)
    assert code == 0
    assert "Chose the size tiny" in said
    assert json.loads((tmp_path / "config.json").read_text())["hidden_size"] == 128


@pytest.mark.parametrize("others", [{"recipe": "paper"}, {"edition": 1}, {"size": "base"}])
def test_only_small_models_of_todays_default_sample_their_words(others):
    options, _ = resolve_recipe(PretrainSettings(**{"size": "tiny"} | others))
    assert (options.sampled_words, options.mask_rate, options.schedule) == (None, 0.15, None)
    assert (options.init == "neighbours") == ("size" in others)


def test_a_killed_run_resumes_bit_for_bit(killed, corpus, tmp_path):
    bertie.pretrain(corpus.folder, tmp_path / "whole", sampled_words=30, **SHORT)
    bertie.pretrain(corpus.folder, tmp_path / "unsampled", sampled_words=0, **SHORT)
    out = killed(sampled_words=30)
    bertie.pretrain(corpus.folder, out, resume=True, sampled_words=30, **SHORT)
    assert weights(out) == weights(tmp_path / "whole") != weights(tmp_path / "unsampled")


def test_a_run_from_before_the_editions_resumes_as_it_began(killed, corpus, tmp_path):
    bertie.pretrain(corpus.folder, tmp_path / "whole", edition=1, **SHORT)
    out = killed(edition=1)
    path = out / "checkpoint/state.safetensors"
    with safe_open(path, "np") as file:
        facts = json.loads(file.metadata()["bertie"])
    for name in ("edition", "init", "sampled_words"):
        del facts["identity"][name]
    tensors = {name: tensor.copy() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"bertie": json.dumps(facts)})
    bertie.pretrain(corpus.folder, out, resume=True, **SHORT)
    assert weights(out) == weights(tmp_path / "whole")
