"""Checkpoints written by TensorFlow's own saver, under the names that Google's scripts use."""

import json
import shutil
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from support import SHAPE, close
from task_data import ROWS

import bertie

DATA = ".data-00000-of-00001"
_PARTS = {
    "bert.embeddings.word_embeddings.weight": "bert/embeddings/word_embeddings",
    "bert.embeddings.position_embeddings.weight": "bert/embeddings/position_embeddings",
    "bert.embeddings.token_type_embeddings.weight": "bert/embeddings/token_type_embeddings",
    "cls.predictions.bias": "cls/predictions/output_bias",
    "cls.seq_relationship.weight": "cls/seq_relationship/output_weights",
    "cls.seq_relationship.bias": "cls/seq_relationship/output_bias",
    "qa_outputs.weight": "cls/squad/output_weights",
    "qa_outputs.bias": "cls/squad/output_bias",
    "classifier.weight": "output_weights",
    "classifier.bias": "output_bias",
}


def in_googles_form(name, tensor):
    if name in _PARTS:
        return _PARTS[name], tensor
    scope, leaf = name.replace("layer.", "layer_").replace(".", "/").rsplit("/", 1)
    if scope.endswith("LayerNorm"):
        return f"{scope}/{'gamma' if leaf == 'weight' else 'beta'}", tensor
    return (f"{scope}/kernel", tensor.T) if leaf == "weight" else (f"{scope}/bias", tensor)


class StandInReader:
    """TensorFlow's checkpoint reader over a NumPy archive, as the library is a large download."""

    def __init__(self, prefix):
        self._tensors = dict(np.load(prefix + DATA))

    def get_variable_to_shape_map(self):
        return {name: tensor.shape for name, tensor in self._tensors.items()}

    def get_tensor(self, name):
        return self._tensors[name]


def save_with_numpy(variables, prefix):
    Path(prefix + ".index").touch()
    with Path(prefix + DATA).open("wb") as file:
        np.savez(file, global_step=0, **variables)


def save_with_tensorflow(variables, prefix):
    from tensorflow.compat import v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        for name, value in variables.items():
            tf.get_variable(name, initializer=np.ascontiguousarray(value))
        tf.train.create_global_step()
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, prefix, write_meta_graph=False)


@pytest.fixture(params=["stand-in", pytest.param("tensorflow", marks=pytest.mark.large)])
def write_checkpoint(request, monkeypatch):
    save = save_with_tensorflow
    if request.param == "stand-in":
        save, module = save_with_numpy, module_from_spec(ModuleSpec("tensorflow", None))
        module.train = SimpleNamespace(load_checkpoint=StandInReader)
        module.errors = SimpleNamespace(OpError=OSError)
        monkeypatch.setitem(sys.modules, "tensorflow", module)

    def write(model, folder, without=()):
        folder.mkdir()
        stored, variables = safetensors.numpy.load_file(model / "model.safetensors"), {}
        for name, tensor in (in_googles_form(*entry) for entry in stored.items()):
            if name not in without and "decoder" not in name:
                variables |= {name: tensor, f"{name}/adam_m": tensor * 0, f"{name}/adam_v": tensor}
        save(variables, str(folder / "bert_model.ckpt"))
        (folder / "bert_config.json").write_text(json.dumps(SHAPE | {"type_vocab_size": 2}))
        shutil.copy(model / "vocab.txt", folder)
        return folder

    return write


def test_a_pretrained_checkpoint_gives_identical_outputs(
    write_checkpoint, cli, pretrained, tmp_path
):
    import transformers

    source, out = write_checkpoint(pretrained, tmp_path / "tf"), tmp_path / "out"
    code, _, err = cli("convert", source, "--out", out)
    assert (code, "taken as uncased" in err, "Left out" in err) == (0, True, False)
    for inputs in ("My [MASK] was in Oslo", ("we saw", "the van")):
        assert bertie.predict(out, inputs) == bertie.predict(pretrained, inputs)
    _, report = transformers.BertForPreTraining.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("task", ["classify", "qa", "tag"])
def test_fine_tuned_heads_come_along(write_checkpoint, task, trained, tmp_path):
    original, rows = trained(task), ROWS[task](3)[1:]
    settings = {} if task == "qa" else {"labels": original.labels, "task": task}
    source = write_checkpoint(original.path, tmp_path / "tf")
    model = bertie.convert(source / "bert_model.ckpt", tmp_path / "out", cased=False, **settings)
    assert close(model.predict(rows), original.predict(rows), 1e-9)


def test_faults_are_named(write_checkpoint, pretrained, tmp_path):
    with pytest.raises(bertie.ModelError, match="no checkpoint"):
        bertie.convert(tmp_path, tmp_path / "out")
    source = write_checkpoint(pretrained, tmp_path / "tf", without=["bert/pooler/dense/bias"])
    with pytest.raises(bertie.ModelError, match="lacks 1 tensor"):
        bertie.convert(source, tmp_path / "out")
    (source / "bert_model.ckpt.data-00000-of-00001").write_bytes(b"cut")
    with pytest.raises(bertie.ModelError, match="cannot be read"):
        bertie.convert(source, tmp_path / "out")
