"""What must hold for each entry in the table of tasks."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from support import edit_json, read_labelled
from task_data import EVERY_TASK, flags_for

import bertie
from bertie.batch import Batch
from bertie.inference.model_tasks import trained_task
from bertie.model.folder import ModelFolder
from bertie.nn.network import Network
from bertie.settings import ReadSettings
from bertie.tasks import TASKS
from bertie.training.loop import Step, accumulate

pytestmark = pytest.mark.parametrize("name", EVERY_TASK)


def test_is_inferred_and_overfits(name, trained):
    assert trained(name).task == name
    assert trained(name).summary["valid"][TASKS[name]().metric] > 0.95


def test_a_reloaded_model_scores_as_it_did_in_training(name, trained):
    valid = trained(name).summary["valid"]
    expected = {k: v for k, v in valid.items() if not k.startswith(("optimistic", "tfidf"))}
    assert bertie.evaluate(trained(name).path, EVERY_TASK[name](64)) == pytest.approx(
        expected, abs=1e-5
    )


def test_transformers_gives_the_same_logits_and_loss(name, trained):
    folder = ModelFolder(trained(name).path)
    if name == "multitarget":  # it would take one softmax over all the columns
        with pytest.raises(ValueError, match="model type `bertie`"):
            transformers.AutoModelForSequenceClassification.from_pretrained(folder.path)
        return
    task = trained_task(folder)
    reference, loading = getattr(transformers, task.architecture).from_pretrained(
        folder.path, output_loading_info=True
    )
    assert not loading["missing_keys"]
    (output,) = task.outputs(folder.config)
    network = Network.from_tensors(folder.config, [output], folder.tensors(), name).eval()
    _, dataset = read_labelled(EVERY_TASK[name](6), ReadSettings())
    for item in task.encode(dataset.records, folder.tokenizer):
        (example,) = task.examples(item)
        batch = Batch.of_examples([example])
        inputs = {
            key: torch.nn.utils.rnn.pad_sequence(
                torch.tensor(values).split(np.diff(batch.offsets).tolist()), batch_first=True
            )
            for key, values in [
                ("input_ids", batch.ids),
                ("token_type_ids", batch.segments),
                ("attention_mask", np.ones_like(batch.ids)),
            ]
        }
        targets, rows = torch.tensor(batch.targets[output.name]), batch.rows[output.name]
        if name == "qa":
            result = reference(**inputs, start_positions=targets[:, 0], end_positions=targets[:, 1])
            logits = torch.stack([result.start_logits[0], result.end_logits[0]], 1)
        elif name == "tag":
            labels = torch.full_like(inputs["input_ids"], -100)
            labels[0, rows] = targets
            result = reference(**inputs, labels=labels)
            logits = result.logits[0, rows]
        elif name == "choice":
            result = reference(**{k: v[None] for k, v in inputs.items()}, labels=targets[0])
            logits = result.logits.T
        else:
            result = reference(**inputs, labels=targets)
            logits = result.logits
        torch.testing.assert_close(network(batch)[output.name], logits, atol=1e-4, rtol=0)
        loss = float(accumulate(network, Step([example], 512))) * output.scale**2
        assert loss == pytest.approx(result.loss.item(), rel=1e-3, abs=1e-6)


def test_the_task_of_someone_elses_model_is_inferred(name, trained, tmp_path):
    if name == "multitarget":
        pytest.skip("No other program writes such a model.")
    folder = shutil.copytree(trained(name).path, tmp_path / "theirs")
    unstated = [] if name == "multilabel" else ["problem_type"]
    edit_json(folder / "config.json", drop=["bertie", *unstated])
    model = bertie.load(folder)
    assert model.task == name
    assert model.evaluate(EVERY_TASK[name](64))[TASKS[name]().metric] > 0.9


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".xlsx", ".parquet"])
def test_scoring_written_predictions_equals_evaluating(name, suffix, trained, cli, write, tmp_path):
    rows, field = EVERY_TASK[name](30), list(EVERY_TASK[name](1)[0])[-1]
    if name in ("classify", "multilabel", "regress"):
        rows[0][field] = rows[1][field]  # so that not every score is 1
    gold = write("gold.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    out, model = tmp_path / f"predictions{suffix}", trained(name).path
    assert cli("predict", model, "--input", gold, "--out", out)[0] == 0
    scored, evaluated = cli("score", gold, out, "--json"), cli("evaluate", model, gold, "--json")
    expected = {k: v for k, v in json.loads(evaluated[1]).items() if k != "calibration_error"}
    assert json.loads(scored[1]) == pytest.approx(expected)


def test_training_further_keeps_the_head(name, trained, tmp_path):
    rows = EVERY_TASK[name](64)
    again = bertie.finetune(
        rows,
        tmp_path,
        model=trained(name).path,
        max_steps=1,
        lr=1e-9,
        valid=rows,
        keep_overlap=True,
        **flags_for(name),
    )
    assert again.summary["valid"] == pytest.approx(trained(name).summary["valid"], abs=1e-3)
