"""The default recipe for a new model: its size, and going on after a stop."""

import json

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import bertie
from bertie.settings import PretrainSettings
from bertie.training.loop import Stepper
from bertie.workflows.pretrain.budget import leaves_size_open, sized_to_budget
from bertie.workflows.pretrain.migrations import migrated_settings, stored_size
from bertie.workflows.pretrain.workflow import resolve_recipe

SHORT = {"size": "tiny", "max_steps": 8, "batch_size": 4, "max_examples": 4, "save_every": 3}
SHORT["lengths"] = [16, 32]
FIRST_RECIPE = {"init": "paper", "sampled_words": 0, "mask_rate": 0.15, "schedule": "linear"}
FIRST_RECIPE |= {"warmup": 0.06, "lr": 2e-4 * 216**0.45}  # base has 216 times tiny's dense weights


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture
def killed(corpus, tmp_path, monkeypatch):
    def run(after=5, **settings):
        start, steps = Stepper.start, iter(range(after))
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
    chosen = sized_to_budget(PretrainSettings(**budget), device, corpus_tokens=10**10)
    assert (chosen.size, chosen.lengths) == (size, lengths)


@pytest.mark.parametrize(("tokens", "size"), [(3e6, "tiny"), (1e7, "mini"), (3e8, "base")])
def test_a_small_corpus_gets_a_small_model_whatever_the_budget(tokens, size):
    assert sized_to_budget(PretrainSettings(max_minutes=1440), "cuda", int(tokens)).size == size


def test_a_resumed_run_keeps_its_size_and_its_dropout():
    stored = {"sampled_words": None, "num_hidden_layers": 12, "hidden_size": 768}
    given = migrated_settings(PretrainSettings(max_minutes=9), stored | {"hidden_dropout_prob": 0})
    resumed = sized_to_budget(given, "cuda", 1000, stored_size(stored))
    assert (resumed.size, resumed.dropout) == ("base", 0)


@pytest.mark.parametrize(("passes", "dropout"), [(2, 0), (14, 0.1)])
def test_a_new_model_drops_out_only_if_it_reads_its_corpus_many_times(
    passes, dropout, corpus, tmp_path
):
    settings = {"size": "tiny", "hidden_size": 32, "max_length": 32, "max_examples": 4}
    bertie.pretrain(corpus.folder, tmp_path, epochs=passes, batch_size=256, **settings)
    identity = json.loads((tmp_path / "run.json").read_text())["identity"]
    assert identity["hidden_dropout_prob"] == dropout


@pytest.mark.parametrize("said", [{"size": "base"}, {"hidden_size": 96}, {"recipe": "paper"}])
def test_a_size_that_is_given_or_implied_stands(said):
    assert leaves_size_open(PretrainSettings(max_tokens=100))
    assert not leaves_size_open(PretrainSettings(max_tokens=100, **said))


def test_a_budget_is_enough_to_ask_for(cli, corpus, tmp_path):
    code, _, said = cli("pretrain", corpus.folder, "--max-tokens", 3000, "--out", tmp_path)
    assert code == 0
    assert "Chose the size tiny" in said
    assert json.loads((tmp_path / "config.json").read_text())["hidden_size"] == 128


@pytest.mark.parametrize("others", [{"recipe": "paper"}, {"size": "base"}])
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


@pytest.mark.parametrize(
    "recorded",
    [{}, {"edition": 1, "init": "paper", "sampled_words": None}],
    ids=["0.1.0", "0.2.0 with the first edition"],
)
def test_an_old_run_resumes_as_it_began_after_every_stop(
    recorded, killed, corpus, tmp_path, capsys
):
    bertie.pretrain(corpus.folder, tmp_path / "whole", **FIRST_RECIPE, **SHORT)
    out = killed(**FIRST_RECIPE)
    path = out / "checkpoint/state.safetensors"
    with safe_open(path, "np") as file:
        facts = json.loads(file.metadata()["bertie"])
    del facts["identity"]["init"], facts["identity"]["sampled_words"]
    facts["identity"] |= recorded
    tensors = {name: tensor.copy() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"bertie": json.dumps(facts)})

    killed(after=4, resume=True)
    with pytest.raises(bertie.InputError, match="changed since: 'sampled_words'"):
        bertie.pretrain(corpus.folder, out, resume=True, sampled_words=30, **SHORT)
    bertie.pretrain(corpus.folder, out, resume=True, **SHORT)
    assert "after step 6" in capsys.readouterr().err
    assert weights(out) == weights(tmp_path / "whole")
    bertie.pretrain(corpus.folder, out, resume=True, **SHORT)
    assert "already ended" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stored", "size"),
    [({"seed": 0}, "base"), ({"sampled_words": 2047, "edition": 2}, None), ({}, None)],
)
def test_an_old_run_is_not_sized_to_its_budget(stored, size):
    assert migrated_settings(PretrainSettings(max_tokens=100), stored).size == size
