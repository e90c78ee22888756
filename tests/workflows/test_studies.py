import csv
import json
import shutil
import subprocess
import sys
import time

import pytest
from scipy import stats
from support import slow_except, topic_rows, write_csv
from task_data import tag_rows

import bertie
from bertie.workflows.studies.arms import Arm, arms_of
from bertie.workflows.studies.comparison import compare, is_inconclusive
from bertie.workflows.studies.definition import read_study, shipped_studies
from bertie.workflows.studies.migrations import Migration
from bertie.workflows.studies.runs import trials_of

STUDY = """
seeds = 2
tokens = 6000
vocab_size = 100
corpus = "corpus.txt"
[pretrain]
size = "tiny"
hidden_size = 32
max_length = 24
batch_size = 8
max_examples = 16
save_every = 4
[finetune]
max_steps = 30
lr = 3e-3
valid_share = 0
[grid]
mask_rate = [0.15, 0.5]
[[downstream]]
name = "topics"
train = "train.csv"
test = "test.csv"
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory, corpus_file):
    folder = tmp_path_factory.mktemp("study")
    shutil.copy(corpus_file, folder / "corpus.txt")
    write_csv(folder / "train.csv", topic_rows(60))
    write_csv(folder / "test.csv", topic_rows(30, seed=1))
    (folder / "tags.jsonl").write_text("\n".join(map(json.dumps, tag_rows(40))))
    (folder / "study.toml").write_text(STUDY)
    return folder


@pytest.fixture(scope="module")
def finished(files):
    return bertie.study(files / "study.toml", files / "finished"), files / "finished"


def table(out):
    with (out / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def variation(files, tmp_path, old, new):
    path = files / f"{tmp_path.name}.toml"
    assert old in STUDY
    path.write_text(STUDY.replace(old, new))
    return path


@pytest.mark.parametrize("name", slow_except(shipped_studies(), "objectives", "recipes"))
def test_every_shipped_study_runs_at_the_smoke_scale(name, files, tmp_path, cli):
    tags, topics = [files / "tags.jsonl"] * 2, [files / "train.csv", files / "test.csv"]
    tasks = [
        "--downstream",
        *tags,
        *["--downstream", *topics] * (name in ("objectives", "features")),
    ]
    scale = ["--scale", "smoke", "--seeds", 1, "--corpus", files / "corpus.txt"]
    code, out, _ = cli("study", name, "--out", tmp_path, *scale, *tasks, "--json")
    rows = table(tmp_path)
    assert code == 0
    assert len(rows) == len(json.loads(out)["runs"]) > 2
    assert all(row["status"] == "finished" and 0 <= float(row["tags f1"]) <= 1 for row in rows)
    assert "Published figures" in (tmp_path / "study.html").read_text()


@pytest.mark.parametrize("scale", ["laptop", "published"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.large] * (n == "features")) for n in shipped_studies()],
)
def test_every_shipped_study_has_both_real_scales(name, scale, tmp_path):
    listed = bertie.study(name, tmp_path / "out", scale=scale, dry_run=True)
    assert len(listed["runs"]) >= 6
    assert not (tmp_path / "out").exists()
    if scale == "published":
        definition = read_study(name, scale, {}).definition
        unmatched = definition.published["rows"].keys() - {run["arm"] for run in listed["runs"]}
        assert unmatched <= {"size large, mask_rate 0.8"}


def test_the_arm_without_nsp_keeps_paired_segments():
    arms = {arm.name: arm for arm in arms_of(read_study("objectives", "published", {}).definition)}
    assert arms["no NSP"].pretrain == arms["BERT"].pretrain | {"sentence_loss": "none"}
    assert arms["no NSP"].pretrain["input_format"] == "segment-pairs"


def test_a_row_a_run_with_a_control_and_the_achieved_masking(finished):
    rows = table(finished[1])
    arms = ["mask_rate 0.15", "mask_rate 0.5", "no pre-training"]
    assert [(row["arm"], row["seed"]) for row in rows] == [(a, s) for a in arms for s in "01"]
    assert [float(row["masking_rate"]) for row in rows[:4]] == pytest.approx(
        [0.15, 0.15, 0.5, 0.5], abs=0.02
    )
    assert rows[0]["tokens"] == rows[2]["tokens"] != ""  # the same examples, step for step
    assert rows[4]["tokens"] == rows[4]["mlm_loss"] == ""
    assert bertie.load(finished[1] / rows[0]["model"]).predict("the [MASK]")["masks"]


def test_only_a_pre_trained_arm_is_named_with_its_checkpoint(files, tmp_path, cli):
    path = variation(files, tmp_path, "seeds = 2", "seeds = 1\ncheckpoints = [0.5, 1]")
    code, printed, _ = cli("study", path, "--out", tmp_path / "out")
    assert code == 0
    assert "mask_rate 0.5 at 50%" in printed
    assert "no pre-training" in printed
    assert "at 0%" not in printed


def test_a_dry_run_lists_only_what_is_left(files, finished, tmp_path, cli):
    fresh = bertie.study(files / "study.toml", tmp_path / "none", dry_run=True)
    assert [run["tokens"] for run in fresh["runs"]] == [6000, 6000, 0] * 2
    stored = (finished[1] / table(finished[1])[0]["model"] / "model.safetensors").stat().st_size
    assert fresh["runs"][0]["bytes"] == pytest.approx(stored, rel=0.15)
    more = bertie.study(files / "study.toml", finished[1], dry_run=True, seeds=3)
    assert [run["seconds"] > 0 for run in more["runs"]] == [False] * 6 + [True] * 3
    code, out, _ = cli("study", files / "study.toml", "--out", tmp_path / "none", "--dry-run")
    assert (code, "Still to do" in out) == (0, True)


def test_finished_runs_are_skipped_and_a_new_task_reuses_the_models(files, finished, tmp_path, cli):
    out = shutil.copytree(finished[1], tmp_path / "copy")
    code, printed, said = cli("study", files / "study.toml", "--out", out)
    assert (code, table(out)) == (0, table(finished[1]))
    assert "Pre-training" not in said
    assert "Fine-tuning" not in said
    assert "mask_rate 0.5" in printed

    shutil.rmtree(out / table(out)[0]["model"])
    tags = ["--downstream", *[files / "tags.jsonl"] * 2]
    _, _, said = cli("study", files / "study.toml", "--out", out, "--seeds", 1, *tags)
    assert (said.count("Pre-training"), said.count("Fine-tuning")) == (1, 3)


@pytest.mark.slow
def test_a_killed_study_gives_the_same_table(files, finished, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, "-m", "bertie", "study", files / "study.toml", "--out", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (
            len(list(tmp_path.glob("runs/*.json"))) >= 2
            and list(tmp_path.glob("models/*/checkpoint/state.safetensors"))
        ):
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "results.csv").exists()
    bertie.study(files / "study.toml", tmp_path)
    assert "Resuming after step" in capsys.readouterr().err
    assert (tmp_path / "results.csv").read_bytes() == (finished[1] / "results.csv").read_bytes()


@pytest.mark.slow
def test_two_processes_run_a_study_together(files, tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        "2",
    ]
    study = ["study", files / "study.toml", "--out", tmp_path, "--seeds", "1", "--json"]
    done = subprocess.run([*launch, "-m", "bertie", *study], capture_output=True, check=True)
    assert len(json.loads(done.stdout)["runs"]) == len(table(tmp_path)) == 3


def test_a_diverged_run_stays_in_the_table(files, tmp_path):
    path = variation(files, tmp_path, "mask_rate = [0.15, 0.5]", "weight_decay = [0, 1e12]")
    results = bertie.study(path, tmp_path, seeds=1)
    assert [row["status"] for row in table(tmp_path)] == ["finished", "diverged", "finished"]
    line = results["summary"]["topics accuracy"][1]
    assert (line["mean"], line["diverged"]) == (None, 1)
    assert "1 diverged" in (tmp_path / "study.html").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seads", "Did you mean 'seeds'"),
        ("max_length", "max_lenght", "Did you mean 'max_length'"),
        ("max_steps", "max_stepz", "Did you mean 'max_steps'"),
        ("mask_rate", "mask_rte", "Did you mean 'mask_rate'"),
        ("[grid]", "[scale.other.pretrain]\nsise = 'base'\n[grid]", "Did you mean 'size'"),
        ("[grid]", "[published]\nsorce = ''\n[grid]", "Did you mean 'source'"),
        ('name = "topics"', 'lable = "x"', "Did you mean 'label'"),
        ('name = "topics"', "resume = true", "sets resume itself"),
        ("[0.15, 0.5]", "[0.15, 1.5]", "below 1"),
        ("[0.15, 0.5]", "0.15", "a list of values"),
        ("mask_rate = [0.15, 0.5]", "seed = [1, 2]", "sets seed itself"),
        ("tokens = 6000", "", "no budget"),
        ("test.csv", "absent.csv", "absent.csv"),
        ("valid_share = 0", "head = 'bilstm'\nlayers = [-9]", "no layer -9"),
    ],
)
def test_faults_are_refused_before_any_run(old, new, message, files, tmp_path, cli):
    code, _, said = cli("study", variation(files, tmp_path, old, new), "--out", tmp_path / "out")
    assert code == 2
    assert message in said
    assert not (tmp_path / "out").exists()


def test_anothers_results_are_never_replaced(files, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(bertie.InputError, match="no study"):
        bertie.study(files / "study.toml", tmp_path)
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_intervals_and_verdicts_are_scipys_paired_test():
    scores = {"a": [0.50, 0.60, 0.70], "b": [0.52, 0.63, 0.72], "c": [0.65, 0.55, 0.75]}
    arms = [
        Arm(name, {}, None, {}, {}, compared_with="a" if name != "a" else None) for name in scores
    ]
    rows = [
        {"arm": name, "checkpoint": 1.0, "seed": seed, "status": "finished", "f1": value}
        for name, values in scores.items()
        for seed, value in enumerate(values)
    ]
    first, *others = compare(rows, arms, "f1")
    assert first["mean"] + first["margin"] == pytest.approx(
        stats.ttest_1samp(scores["a"], 0).confidence_interval().high
    )
    assert [line["verdict"] for line in others] == ["higher", "within noise"]
    for line in others:
        expected = stats.ttest_rel(scores[line["arm"]], scores["a"]).confidence_interval()
        assert line["difference"] - line["difference_margin"] == pytest.approx(expected.low)


def test_a_files_own_values_beat_a_scales_usual_ones(write):
    text = (
        "seeds = 5\n[pretrain]\nbatch_size = 4\n[finetune]\nepochs = 3\n[grid]\nsize = "
        "['tiny', 'mini']"
    )
    definition = read_study(write("own.toml", text), "laptop", {}).definition
    tiny, mini, *_ = arms_of(definition)
    assert (definition.seeds, definition.tokens) == (5, 1_000_000)
    assert (tiny.config.hidden_size, mini.config.hidden_size) == (128, 256)
    assert (tiny.finetune["epochs"], tiny.finetune.get("max_steps")) == (3, None)
    assert read_study(write("own.toml", text), "smoke", {}).definition.seeds == 2


@pytest.mark.parametrize(
    ("mark", "grid", "keys", "rates"),
    [
        ("", "recipe = ['default', 'paper']", "992cfe5fa7c4 a7b96268ec0c", [0.15, None]),
        ("", "edition = [1, 2]", "037cc872148a 5466c3e714f8", [0.15, None]),
        ('{"format": 1}', "recipe = ['default', 'paper']", "18f6d9b573b4 330d5138708b", [None] * 2),
        ('{"format": 1}', "edition = [1, 2]", "d65aa413f49f b6b6d260d194", [0.15, None]),
    ],
)
def test_an_old_study_keeps_its_keys_and_its_recipe(mark, grid, keys, rates, write):
    """The keys are those that release 0.2.0 gave."""
    migration = Migration.of(write("mark", mark))
    path = write("old.toml", f"seeds = 1\n[grid]\n{grid}")
    definition = read_study(path, "laptop", {}, migration).definition
    arms = arms_of(definition, migration)[:2]
    assert [trial.key for trial in trials_of(definition, arms, "corpus")] == keys.split()
    assert [arm.pretrain.get("mask_rate") for arm in arms] == rates


def test_only_an_old_study_may_name_an_edition(files, tmp_path):
    path = variation(files, tmp_path, "[pretrain]", "[pretrain]\nedition = 1")
    with pytest.raises(bertie.InputError, match="no setting 'edition'"):
        bertie.study(path, tmp_path, dry_run=True)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/.study").write_text('{"format": 1}')
    assert bertie.study(path, tmp_path, dry_run=True)["runs"]


def test_a_changed_model_is_run_again_and_any_axis_name_will_do(
    files, copy_of_pretrained, classifier, write, tmp_path, capsys
):
    text = (
        "seeds = 1\ncontrol = false\nmodel = 'copy'\n[finetune]\nmax_steps = 2\n[grid.arm]\na "
        "= {}\n[grid.model]\nb = {}"
    )
    path, tasks = write("given.toml", text), [(files / "train.csv", files / "test.csv")]
    (row,) = bertie.study(path, tmp_path / "out", downstream=tasks)["runs"]
    assert (row["arm"], row["grid.arm"], row["grid.model"]) == ("a, b", "a", "b")
    shutil.copy(classifier.path / "model.safetensors", copy_of_pretrained)
    capsys.readouterr()
    bertie.study(path, tmp_path / "out", downstream=tasks)
    assert "Fine-tuning" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("untrained", "verdict"), [(0.2, "higher"), (0.6, "higher"), (0.7, "inconclusive")]
)
def test_two_arms_are_ranked_only_if_one_beats_its_control(untrained, verdict):
    config = bertie.EncoderConfig()
    arms = [
        Arm("first", {}, config, {}, {}, control="control"),
        Arm("second", {}, config, {}, {}, compared_with="first", control="control"),
        Arm("control", {}, config, None, {}, True, "first"),
    ]
    scores = {"first": [0.6, 0.61, 0.59], "second": [0.7, 0.71, 0.7], "control": [untrained] * 3}
    rows = [
        {"arm": name, "checkpoint": float(name != "control"), "seed": seed, "f1": score}
        for name, own in scores.items()
        for seed, score in enumerate(own)
    ]
    lines = compare(rows, arms, "f1")
    assert lines[0]["over_control"]["difference"] == pytest.approx(0.6 - untrained)
    assert (lines[1]["verdict"], is_inconclusive(lines)) == (verdict, verdict == "inconclusive")


def test_an_arm_with_its_own_head_or_direction_has_its_own_control():
    arms = {arm.name: arm for arm in arms_of(read_study("objectives", "laptop", {}).definition)}
    assert arms["BERT"].control == arms["no NSP"].control
    assert not arms[arms["BERT"].control].config.causal
    assert arms[arms["left-to-right"].control].config.causal
    assert "head" not in arms[arms["left-to-right"].control].finetune
    assert "head" not in arms[arms["BERT"].control].finetune
    assert arms[arms["left-to-right + BiLSTM"].control].finetune["head"] == "bilstm"


def test_a_caveat_is_said_before_any_run_and_stands_on_the_page(files, finished, tmp_path, cli):
    path = variation(files, tmp_path, "seeds = 2", "seeds = 2\ncaveat = 'It needs <9> seeds.'")
    assert "It needs <9> seeds." in cli("study", path, "--out", tmp_path / "none", "--dry-run")[2]
    out = shutil.copytree(finished[1], tmp_path / "copy")
    bertie.study(path, out)
    assert "It needs &lt;9&gt; seeds." in (out / "study.html").read_text()


@pytest.mark.parametrize(("mark", "steps"), [("", 800), ('{"format": 1}', 400)])
def test_an_old_study_keeps_its_length_of_fine_tuning(mark, steps, write):
    migration = Migration.of(write("mark", mark))
    first, *_ = arms_of(read_study("objectives", None, {}, migration).definition, migration)
    assert (first.finetune["max_steps"], first.pretrain["dropout"]) == (steps, 0)
