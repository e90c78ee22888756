"""What a run decides before it trains, and which settings go together."""

import json
import math
from dataclasses import replace
from itertools import combinations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TOPICS, topic_rows
from task_data import EVERY_TASK, flags_for

import bertie
from bertie.settings import FinetuneSettings
from bertie.workflows.finetune import strategy
from bertie.workflows.finetune.budget import Workload
from bertie.workflows.finetune.compatibility import PROBED, USES
from bertie.workflows.finetune.recipes import QUICKER_MODELS
from bertie.workflows.finetune.strategy import Contender, strategy_for

SMALL = QUICKER_MODELS["minilm"]
FAVOURITE = Contender(
    name="small",
    configs=[replace(SMALL, num_hidden_layers=4), SMALL],
    row_tokens=15,
    max_length=256,
    is_listed=True,
    suits_probe=True,
)
RIVAL = replace(FAVOURITE, name="deep", configs=[replace(SMALL, num_hidden_layers=12)])
SPEED = 2e11


def planned(rows, seconds=math.inf, asked="auto", labels=77):
    work = Workload(rows=rows, outputs=labels, labels=labels)
    return strategy_for([FAVOURITE, RIVAL], work, asked, FinetuneSettings(), seconds, SPEED)


def test_without_a_limit_every_start_reads_every_row():
    found = planned(10_000)
    assert [(c.model, c.layers) for c in found.courses] == [
        ("small", 4),
        ("small", 6),
        ("deep", 12),
    ]
    assert {course.method for course in found.courses} == {"auto"}
    assert (found.workload.rows, found.workload.folds, planned(200).workload.folds) == (
        10_000,
        1,
        5,
    )


def test_a_limit_drops_rivals_and_fine_tuning_before_it_drops_rows():
    found = planned(10_000, 40)
    assert {(c.model, c.method) for c in found.courses} == {("small", "probe")}
    assert (found.is_sample, planned(300_000, 40).is_sample) == (False, True)


@given(st.integers(1, 10**6), st.floats(0, 5000), st.sampled_from(["auto", "probe", "full"]))
def test_more_time_never_buys_less_and_a_strategy_is_stored_whole(rows, seconds, asked):
    less, more = planned(rows, seconds, asked, 3), planned(rows, 2 * seconds, asked, 3)
    assert min(rows, 100) <= less.workload.rows <= more.workload.rows <= rows
    assert len(less.courses) <= len(more.courses)
    won = replace(less, winner=less.courses[-1])
    assert planned(7).as_stored(json.loads(json.dumps(won.to_json()))) == won


def test_unlabelled_rows_that_are_left_out_are_counted(embedder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(strategy, "_MOST_UNLABELLED", 50)
    settings = {"model": embedder, "method": "probe", "unlabelled": topic_rows(90, seed=1)}
    bertie.finetune(topic_rows(30), tmp_path / "out", **settings)
    assert "Learning from 50 of the 90 unlabelled rows" in capsys.readouterr().err


EXTRAS = {
    "probe": {"method": "probe"},
    "max_steps": {"max_steps": 2},
    "min_precision": {"min_precision": 0.5},
    "label_descriptions": {"label_descriptions": {n: " ".join(w) for n, w in TOPICS.items()}},
    "out_of_scope": {"out_of_scope": ["oslo leeds", "acme ltd"]},
    "names": {"names": {"LOC": ["oslo"]}},
    "several files": {},
    "resume": {},
    "max_minutes": {"max_minutes": 30},
}
# Every two of them meet once, and the tasks take turns among those that both suit.
PAIRS = [
    (suited[number % len(suited)], pair)
    for number, pair in enumerate(combinations(EXTRAS, 2))
    for suited in [
        [t for t in PROBED if all(t in USES[name].tasks for name in pair if name in USES)] or ["qa"]
    ]
]
ALONE = [(task, (name,)) for task, name in product(EVERY_TASK, list(EXTRAS)[:6])]


def goes_together(task, names):
    methods = {USES[name].method for name in names if name in USES} | ({"probe"} & set(names))
    suits = all(task in USES[name].tasks for name in names if name in USES)
    return suits and not {"probe", "full"} <= methods and (task in PROBED or "probe" not in names)


def trained_with(task, names, embedder, out, **more):
    rows = EVERY_TASK[task](60)
    settings = {"model": embedder, "report": False, "baseline": False, **more}
    settings |= flags_for(task)
    for name in names:
        settings |= EXTRAS[name]
    if not {"probe", "max_steps"} & set(names):
        needs_probe = any(USES[name].method == "probe" for name in names if name in USES)
        settings |= {"method": "probe"} if needs_probe else {"max_steps": 2}
    return bertie.finetune(
        [rows[:30], rows[30:]] if "several files" in names else rows, out, **settings
    )


@pytest.mark.parametrize(("task", "names"), [*PAIRS, *ALONE], ids=str)
def test_what_the_table_allows_runs_and_the_rest_is_refused(task, names, embedder, tmp_path):
    if not goes_together(task, names):
        with pytest.raises(bertie.InputError, match="Leave"):
            trained_with(task, names, embedder, tmp_path / "out")
        assert not (tmp_path / "out/config.json").exists()
        return
    model = trained_with(task, names, embedder, tmp_path / "out")
    assert (model.task, "estimate" in model.summary) == (task, True)
    if "resume" in names:
        assert trained_with(task, names, embedder, model.path, resume=True).summary == model.summary
