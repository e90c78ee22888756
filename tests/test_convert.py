"""Checkpoints written by TensorFlow's own saver, under the names that Google's scripts use."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from support import SHAPE, close
from task_data import ROWS

import bertie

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


def write_checkpoint(model, folder, without=()):
    from tensorflow.compat import v1 as tf

    folder.mkdir()
    stored = safetensors.numpy.load_file(model / "model.safetensors")
    with tf.Graph().as_default(), tf.Session() as session:
        for name, tensor in (in_googles_form(*entry) for entry in stored.items()):
            if name not in without and "decoder" not in name:
                for slot, value in (("", tensor), ("/adam_m", tensor * 0), ("/adam_v", tensor**2)):
                    tf.get_variable(name + slot, initializer=np.ascontiguousarray(value))
        tf.train.create_global_step()
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, str(folder / "bert_model.ckpt"), write_meta_graph=False)
    (folder / "bert_config.json").write_text(json.dumps(SHAPE | {"type_vocab_size": 2}))
    shutil.copy(model / "vocab.txt", folder)
    return folder


def test_a_pretrained_checkpoint_gives_identical_outputs(cli, pretrained, tmp_path):
    import transformers

    source, out = write_checkpoint(pretrained, tmp_path / "tf"), tmp_path / "out"
    code, _, err = cli("convert", source, "--out", out)
    assert (code, "taken as uncased" in err, "Left out" in err) == (0, True, False)
    for inputs in ("My [MASK] was in Oslo", ("we saw", "the van")):
        assert bertie.predict(out, inputs) == bertie.predict(pretrained, inputs)
    _, report = transformers.BertForPreTraining.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("task", ["classify", "qa", "tag"])
def test_fine_tuned_heads_come_along(task, trained, tmp_path):
    original, rows = trained(task), ROWS[task](3)[1:]
    settings = {} if task == "qa" else {"labels": original.labels, "task": task}
    source = write_checkpoint(original.path, tmp_path / "tf")
    model = bertie.convert(source / "bert_model.ckpt", tmp_path / "out", cased=False, **settings)
    assert close(model.predict(rows), original.predict(rows), 1e-9)


def test_faults_are_named(pretrained, tmp_path):
    with pytest.raises(bertie.ModelError, match="no checkpoint"):
        bertie.convert(tmp_path, tmp_path / "out")
    source = write_checkpoint(pretrained, tmp_path / "tf", without=["bert/pooler/dense/bias"])
    with pytest.raises(bertie.ModelError, match="lacks 1 tensor"):
        bertie.convert(source, tmp_path / "out")
    (source / "bert_model.ckpt.data-00000-of-00001").write_bytes(b"cut")
    with pytest.raises(bertie.ModelError, match="cannot be read"):
        bertie.convert(source, tmp_path / "out")
