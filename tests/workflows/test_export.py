import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
from onnx.reference import ReferenceEvaluator
from support import as_sentence_model, close, topic_rows, write_csv
from task_data import ROWS

import bertie
from bertie.tasks import TASKS

TEXTS = ["my van", "the courier was from oslo today, again and again", "we saw " * 20]


def encoded(folder, *texts, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return dict(
        tokenizer(*texts, padding=True, return_token_type_ids=True, return_tensors="np", **options)
    )


@pytest.mark.parametrize("task", ROWS)
def test_an_export_predicts_as_its_model_does_without_it(task, trained, tmp_path):
    source, rows = shutil.copytree(trained(task).path, tmp_path / "source"), ROWS[task](20)
    report = bertie.export(source, tmp_path / "out", check=rows)
    shutil.rmtree(source)
    assert (report["agreement"], report["loss"]) == pytest.approx((1, 0), abs=1e-4)
    assert close(
        bertie.predict(tmp_path / "out", rows), trained(task).predict(rows, runtime="torch")
    )


@pytest.mark.parametrize("task", ["classify", "tag", "qa"])
def test_the_file_is_standard_onnx_with_transformers_inputs_and_outputs(task, trained, tmp_path):
    bertie.export(trained(task), tmp_path)
    model, inputs = (
        onnx.load(tmp_path / "model.onnx"),
        encoded(tmp_path, TEXTS, TEXTS[::-1][:1] * 2 + ["van"]),
    )
    onnx.checker.check_model(model, full_check=True)
    assert [version.domain for version in model.opset_import] == [""]
    reference = getattr(transformers, TASKS[task].architecture).from_pretrained(trained(task).path)
    expected = reference(**{name: torch.tensor(values) for name, values in inputs.items()})
    results = ReferenceEvaluator(model).run(None, inputs)
    real = slice(None) if task == "classify" else inputs["attention_mask"] == 1
    for output, values in zip(model.graph.output, results, strict=True):
        np.testing.assert_allclose(
            values[real], expected[output.name].detach().numpy()[real], atol=1e-4
        )


def test_a_sentence_model_gives_one_vector_everywhere(copy_of_pretrained, tmp_path):
    source, out = as_sentence_model(copy_of_pretrained), tmp_path / "out"
    assert bertie.export(source, out, check=topic_rows(3))["agreement"] == pytest.approx(1)
    inputs = encoded(out, TEXTS, truncation=True, max_length=16)
    (raw,) = onnxruntime.InferenceSession(out / "model.onnx").run(["sentence_embedding"], inputs)
    assert close(bertie.embed(out, TEXTS), bertie.embed(source, TEXTS))
    assert close(raw, bertie.embed(source, TEXTS))


def test_fill_mask_can_be_exported(pretrained, tmp_path):
    bertie.export(pretrained, tmp_path, task="fill-mask")
    assert close(
        *(bertie.predict(folder, ["my [MASK]", "a b [MASK]"]) for folder in (tmp_path, pretrained))
    )


def test_int8_is_measured_and_equals_the_runners(cli, classifier, tmp_path):
    data = write_csv(tmp_path / "a.csv", topic_rows(60, seed=3))
    code, out, _ = cli(
        "export", classifier.path, "--out", tmp_path / "o", "--int8", "--check", data, "--json"
    )
    report = json.loads(out)
    assert (code, report["examples"], report["agreement"]) == (0, 60, 1)
    assert {"bytes", "rows_per_second", "fp32_rows_per_second", "accuracy"} <= report.keys()
    # Our own kernels round in another order, so only this runtime gives the very same numbers.
    expected = classifier.predict(TEXTS, int8=True, runtime="onnx")
    assert close(bertie.predict(tmp_path / "o", TEXTS), expected, 1e-5)


def test_an_export_that_loses_too_much_fails_and_writes_nothing(cli, pretrained, write, tmp_path):
    flags = ["--int8", "--check", write("texts.txt", "\n".join(TEXTS)), "--max-loss", 0]
    code, out, err = cli("export", pretrained, "--out", tmp_path / "o", *flags)
    assert (code, "agreement" in out, "nothing was written" in err) == (1, True, True)
    assert not (tmp_path / "o").exists()


def test_what_an_export_cannot_do_is_refused(classifier, tmp_path):
    with pytest.raises(bertie.InputError, match="would replace the model"):
        bertie.export(classifier, classifier.path, overwrite=True)
    bertie.export(classifier, tmp_path / "o")
    exported = bertie.load(tmp_path / "o")
    for attempt in (
        lambda: exported.embed("van"),
        lambda: exported.predict("van", int8=True),
        lambda: exported.predict("van", runtime="torch"),
        lambda: bertie.finetune(topic_rows(9), tmp_path / "f", model=exported.path),
    ):
        with pytest.raises(bertie.ModelError, match="that it was made from"):
            attempt()
    (tmp_path / "o/model.onnx").write_bytes(b"damaged")
    with pytest.raises(bertie.ModelError, match="Export the model again"):
        exported.predict("van")


def test_an_exports_tokeniser_cuts_for_other_programs(classifier, tmp_path):
    long = "the my was is today again please help we saw from to " * 99
    bertie.export(classifier, tmp_path)
    encoding = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(long)
    feeds = {
        "input_ids": encoding.ids,
        "attention_mask": encoding.attention_mask,
        "token_type_ids": encoding.type_ids,
    }
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(None, {name: np.array([values]) for name, values in feeds.items()})
    ours = classifier.predict(long, long_text="cut")["score"]
    assert float(torch.tensor(logits).softmax(1).max()) == pytest.approx(ours, abs=1e-4)
    assert close(bertie.predict(tmp_path, long), classifier.predict(long))
