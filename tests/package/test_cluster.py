"""The manual's recipe for more than one machine, on a local Dask cluster."""

import pickle
import re
from pathlib import Path

import pandas
import pytest
from dask.distributed import Client, LocalCluster
from support import close, topic_rows

import bertie

PAGE = Path(__file__).parents[2] / "docs/serving.md"


def test_a_model_that_has_run_still_pickles_with_its_settings(classifier):
    model = bertie.load(classifier.path, int8=True)
    expected, pickled = model.predict("my van"), pickle.dumps(model)
    assert len(pickled) < 1000
    assert pickle.loads(pickled).predict("my van") == expected


@pytest.mark.slow
def test_the_recipe_runs_in_other_processes(classifier, monkeypatch, tmp_path):
    (recipe,) = [
        block
        for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)
        if "dask" in block
    ]
    rows = pandas.DataFrame(topic_rows(40))[["text"]]
    (tmp_path / "messages").mkdir()
    rows[:25].to_parquet(tmp_path / "messages/0.parquet")
    rows[25:].to_parquet(tmp_path / "messages/1.parquet")
    recipe = recipe.replace('"small"', repr(str(classifier.path)))
    for name in ("messages", "labelled"):
        recipe = recipe.replace(f'"{name}"', repr(str(tmp_path / name)))
    local = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**local) as cluster, Client(cluster):
        exec(recipe, {})
    found = pandas.read_parquet(tmp_path / "labelled")
    expected = classifier.predict(rows["text"].tolist())
    assert close(found["score"].tolist(), [row["score"] for row in expected])
