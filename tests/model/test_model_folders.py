import json
import shutil
import socket

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import VOCABULARY, edit_json, topic_rows

import bertie
from bertie.model import saving
from bertie.model.folder import ModelFolder

TEXT = "my parcel was refused"


def resave(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def old_norm_names(folder):
    def rename(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    resave(folder, lambda tensors: {rename(name): t for name, t in tensors.items()})


def no_prefix(folder):
    resave(folder, lambda tensors: {n.removeprefix("bert."): t for n, t in tensors.items()})


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def sharded(folder):
    model = transformers.BertForPreTraining.from_pretrained(folder)
    model.save_pretrained(folder / "shards", max_shard_size="40KB")
    (folder / "model.safetensors").unlink()
    shutil.copytree(folder / "shards", folder, dirs_exist_ok=True)
    assert len(list(folder.glob("model-*.safetensors"))) > 1


def no_model_type(folder):
    edit_json(folder / "config.json", drop=["model_type", "architectures", "layer_norm_eps"])


def only_tokenizer_json(folder):
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    (folder / "vocab.txt").unlink()
    (folder / "tokenizer_config.json").unlink()


def windows_vocabulary(folder):
    (folder / "vocab.txt").write_bytes("\r\n".join(VOCABULARY).encode())


@pytest.mark.parametrize(
    "change",
    [
        old_norm_names,
        no_prefix,
        pickled,
        sharded,
        no_model_type,
        only_tokenizer_json,
        windows_vocabulary,
    ],
)
def test_other_layouts_give_equal_outputs(change, pretrained, copy_of_pretrained):
    change(copy_of_pretrained)
    assert np.array_equal(bertie.embed(copy_of_pretrained, TEXT), bertie.embed(pretrained, TEXT))


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16])
def test_half_precision_weights(kind, copy_of_pretrained):
    resave(copy_of_pretrained, lambda tensors: {n: t.to(kind) for n, t in tensors.items()})
    expected = load_file(copy_of_pretrained / "model.safetensors")["bert.pooler.dense.weight"]
    assert torch.equal(bertie.load(copy_of_pretrained).encoder().pooler.weight, expected.float())


def test_a_missing_encoder_tensor_is_an_error(copy_of_pretrained):
    lost = "bert.encoder.layer.1.output.dense.weight"
    resave(copy_of_pretrained, lambda tensors: {n: t for n, t in tensors.items() if n != lost})
    with pytest.raises(bertie.ModelError, match=lost):
        bertie.embed(copy_of_pretrained, TEXT)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "roberta"}, "needs RobertaTokenizer"),
        ({"model_type": "distilbert"}, "without .dim"),
        ({"model_type": "gpt2"}, "gpt2 model"),
        ({"drop": ["model_type"], "architectures": ["RobertaModel"]}, "RobertaModel"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"is_decoder": True}, "decoder"),
        ({"hidden_act": "mish"}, "mish"),
        ({"num_hidden_layers": 1}, "no place in its config"),
        ({"intermediate_size": 128}, r"\[64, 32\].*\[128, 32\]"),
        ({"vocab_size": 100}, f"{len(VOCABULARY)} tokens but only 100 embedding rows"),
        ({"bertie": {"format": 99}}, "Upgrade bertie"),
    ],
)
def test_what_would_be_misread_is_refused(changes, message, copy_of_pretrained):
    edit_json(copy_of_pretrained / "config.json", **changes)
    with pytest.raises(bertie.ModelError, match=message):
        bertie.embed(copy_of_pretrained, TEXT)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_file_is_named(name, copy_of_pretrained):
    (copy_of_pretrained / name).write_bytes(b"{ cut off")
    with pytest.raises(bertie.ModelError, match=name):
        bertie.embed(copy_of_pretrained, TEXT)


def test_a_pickle_of_anything_but_tensors_is_refused(copy_of_pretrained):
    (copy_of_pretrained / "model.safetensors").unlink()
    torch.save({"weight": json.JSONDecoder}, copy_of_pretrained / "pytorch_model.bin")
    with pytest.raises(bertie.ModelError, match="Weights only load failed"):
        bertie.embed(copy_of_pretrained, TEXT)


@pytest.mark.parametrize("claimed", ["BertModel", "BertForSequenceClassification"])
def test_no_class_is_predicted_without_a_trained_head(claimed, copy_of_pretrained):
    edit_json(copy_of_pretrained / "config.json", architectures=[claimed])
    with pytest.raises(bertie.ModelError, match="bertie finetune YOUR_FILE --model"):
        bertie.predict(copy_of_pretrained, TEXT)


def test_case_is_taken_from_the_vocabulary_with_a_note(copy_of_pretrained, capsys):
    (copy_of_pretrained / "tokenizer_config.json").unlink()
    (copy_of_pretrained / "vocab.txt").write_text("\n".join([*VOCABULARY[:-2], "Apple", "apple"]))
    upper, lower = ModelFolder(copy_of_pretrained).tokenizer.ids(["Apple", "apple"])
    assert (upper, lower) == ([len(VOCABULARY) - 2], [len(VOCABULARY) - 1])
    assert "taken as cased" in capsys.readouterr().err


def test_a_typed_marker_is_text(pretrained):
    tokenizer = ModelFolder(pretrained).tokenizer
    assert tokenizer.ids(["a [SEP] [MASK]"]) == tokenizer.ids(["a [ sep ] [ mask ]"])


def test_added_tokens_survive_loading_and_saving(copy_of_pretrained, tmp_path):
    (copy_of_pretrained / "vocab.txt").write_text("\n".join(VOCABULARY[:-2]))
    reference = transformers.AutoTokenizer.from_pretrained(copy_of_pretrained)
    reference.add_tokens(["covid"])
    reference.add_tokens(["[E1]"], special_tokens=True)
    reference.save_pretrained(copy_of_pretrained)
    out = bertie.finetune(
        topic_rows(9), tmp_path / "out", model=copy_of_pretrained, max_steps=1
    ).path
    text = "my COVID [E1] claim"
    expected = reference(text, add_special_tokens=False).input_ids
    assert ModelFolder(out).tokenizer.ids([text]) == [expected]
    assert transformers.AutoTokenizer.from_pretrained(out)(text).input_ids[1:-1] == expected


@pytest.mark.hub
def test_a_cached_model_loads_without_the_network(monkeypatch):
    online = bertie.embed("tiny", TEXT)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("used the network"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", pytest.fail)
    assert np.array_equal(bertie.embed("tiny", TEXT), online)


def test_an_unknown_name_lists_the_short_names(monkeypatch):
    def offline(name, **options):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(bertie.ModelError, match=r"no such folder.*no route.*'minilm'"):
        bertie.load("my-modle")


def test_a_full_disk_leaves_the_old_model_whole(classifier, tmp_path, monkeypatch):
    out = shutil.copytree(classifier.path, tmp_path / "model")

    def full_disk(path, names, tensors):
        (path / "model.safetensors").write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saving, "write_weights", full_disk)
    with pytest.raises(bertie.BertieError, match="No space left"):
        bertie.finetune(topic_rows(9), out, model=out, max_steps=1, overwrite=True)
    assert bertie.predict(out, TEXT) == classifier.predict(TEXT)
    assert not list(out.glob(".partial*"))
