import pytest

from bertie.model.migrations import migrated_config


@pytest.mark.parametrize(
    ("settings", "weights"), [({}, "model.safetensors"), ({"export": {"int8": True}}, "model.onnx")]
)
def test_the_sha_of_the_weights_joins_those_of_the_files(settings, weights):
    stored = {"hidden_size": 8, "bertie": settings | {"weights_sha": "abc"}}
    today = {"hidden_size": 8, "bertie": settings | {"files": {weights: "abc"}}}
    assert migrated_config(stored) == today


def test_other_configs_stay_as_they_are():
    for stored in ({"hidden_size": 8}, {"bertie": {"files": {"vocab.txt": "abc"}}}):
        assert migrated_config(stored) == stored
