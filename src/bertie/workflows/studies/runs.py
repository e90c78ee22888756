"""Doing a study's runs. Each result is a file named after all that determines it."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bertie.datasets.corpus.shards import Corpus
from bertie.errors import DivergedError, InputError, NotFiniteError
from bertie.files import read_json_object, write_json
from bertie.group import Group
from bertie.inference.model import Model
from bertie.model.folder import ModelFolder
from bertie.model.saving import write_folder
from bertie.notes import note, warn
from bertie.settings import PretrainSettings
from bertie.training.run import snapshot_folder
from bertie.workflows.finetune.workflow import finetune
from bertie.workflows.pretrain.budget import leaves_size_open
from bertie.workflows.pretrain.recipes import DEFAULT_SIZE
from bertie.workflows.pretrain.workflow import pretrain
from bertie.workflows.studies.arms import Arm
from bertie.workflows.studies.data import Downstream, fingerprint
from bertie.workflows.studies.definition import Definition, Table

FORMAT_VERSION = 1
FINISHED, DIVERGED = "finished", "diverged"
_MODEL_SCORES = ("mlm_loss", "mlm_accuracy", "mask_loss", "lm_loss", "lm_accuracy", "unigram_loss")
_SENTENCE_SCORES = ("nsp_accuracy", "sop_accuracy")


@dataclass(frozen=True)
class Trial:
    """An arm with one seed: a model, and its fine-tuning on every task from every checkpoint."""

    arm: Arm
    seed: int
    key: str  # arms that differ only in fine-tuning have the same
    checkpoints: Sequence[float]

    def finetuning_key(self, share: float, data: Downstream) -> str:
        return fingerprint(self.key, share, self.arm.finetuning(data.settings), data.digest)


def trials_of(study: Definition, arms: Sequence[Arm], source: str) -> Iterator[Trial]:
    """Every trial, seed by seed, so that an unfinished study has every arm.

    `source` is a digest of the corpus or the model that the arms start from.
    """
    shares = sorted({*map(float, study.checkpoints or ()), 1.0})
    for seed in range(study.seeds):
        for arm in arms:
            checkpoints = shares if arm.pretrain is not None else [0.0 if arm.is_control else 1.0]
            key = fingerprint(source, seed, *arm.identity, checkpoints)
            yield Trial(arm, seed, key, checkpoints)


def read_result(out: Path, key: str) -> Table:
    """A run's stored result, which is empty if the run has not ended."""
    result = read_json_object(out / "runs" / f"{key}.json")
    if result.get("format", 0) > FORMAT_VERSION:
        raise InputError(f"{out} was written by a newer bertie. Upgrade to go on with it.")
    return result


@dataclass(frozen=True)
class Runs:
    out: Path
    start: Corpus | ModelFolder
    downstream: Sequence[Downstream]
    device: str
    group: Group

    def rows(self, trial: Trial) -> list[Table]:
        """A row of results for each checkpoint, after running what is missing."""
        arm, folder = trial.arm, self.out / "models" / trial.key
        model: Table = {"status": FINISHED}
        if arm.pretrain is not None:
            model = self._once(trial.key, lambda: self._pretrained(trial, folder))
        rows = []
        for share in trial.checkpoints:
            levels = {f"grid.{axis}": label for axis, label in arm.levels.items()}
            row = {"arm": arm.name, **levels, "seed": trial.seed, "checkpoint": share}
            row |= {"status": model["status"], **model.get("checkpoints", {}).get(f"{share:g}", {})}
            warnings = list(model.get("warnings", ()))
            tasks = self.downstream if model["status"] == FINISHED else []
            for data in tasks:
                result = self._finetuning(trial, share, data, folder)
                row[f"{data.name} {data.task.metric}"] = result.get("score")
                row["status"] = DIVERGED if result["status"] == DIVERGED else row["status"]
                warnings += [f"{data.name}: {warning}" for warning in result["warnings"]]
            place = f"models/{trial.key}" if arm.pretrain is not None else None
            rows.append(row | {"model": place, "warnings": " ".join(warnings) or None})
        if arm.is_control:
            self.group.on_main(lambda: shutil.rmtree(folder, ignore_errors=True))
        return rows

    def _once(self, key: str, work: Callable[[], Table]) -> Table:
        if result := self.group.on_main(lambda: read_result(self.out, key)):
            return result
        try:
            result = {"format": FORMAT_VERSION, "status": FINISHED} | work()
        except (DivergedError, NotFiniteError) as error:
            warn(f"{error} The run stays in the table.")
            result = {"format": FORMAT_VERSION, "status": DIVERGED, "warnings": [str(error)]}
        self.group.on_main(lambda: write_json(self.out / "runs" / f"{key}.json", result))
        return result

    def _pretrain(self, trial: Trial, folder: Path) -> Table:
        assert isinstance(self.start, Corpus)
        assert trial.arm.pretrain is not None
        settings: Table = {"device": self.device, "report": False} | trial.arm.pretrain
        if leaves_size_open(PretrainSettings.of(settings)):
            settings["size"] = DEFAULT_SIZE  # an arm's size must not vary with its budget
        settings |= {"seed": trial.seed, "snapshots": trial.checkpoints[:-1] or None}
        resume = self.group.on_main(folder.exists)
        return pretrain(self.start.folder, folder, resume=resume, **settings).summary or {}

    def _pretrained(self, trial: Trial, folder: Path) -> Table:
        summary = self._pretrain(trial, folder)
        shared = {f"masking_{name}": share for name, share in summary.get("masking", {}).items()}
        last = {name: summary[name] for name in ("steps", "tokens")}
        last |= {n: summary["valid"][n] for n in _SENTENCE_SCORES if n in summary["valid"]}

        def scored(share: float) -> Table:
            return self._held_out(trial, _at(folder, share)) | shared | (last if share == 1 else {})

        checkpoints = self.group.on_main(lambda: {f"{s:g}": scored(s) for s in trial.checkpoints})
        return {"checkpoints": checkpoints, "warnings": summary["warnings"]}

    def _held_out(self, trial: Trial, folder: Path) -> Table:
        """Scores on held-out text, with one input format and one set of masks for all arms."""
        assert isinstance(self.start, Corpus)
        model = Model(folder, runtime="torch", device=self.group.device_name(self.device))
        corpus, most = self.start.folder, (trial.arm.pretrain or {}).get("max_examples")
        scores = model.evaluate(corpus, input_format="document-sentences", max_examples=most)
        return {name: scores[name] for name in _MODEL_SCORES if name in scores}

    def _finetuning(self, trial: Trial, share: float, data: Downstream, folder: Path) -> Table:
        key = trial.finetuning_key(share, data)
        scratch = self.out / "finetuning" / key

        def work() -> Table:
            settings: Table = {"device": self.device, "report": False, "baseline": False}
            settings["method"] = "full"  # so that every arm is measured in the same way
            settings["keep_overlap"] = True  # a study reruns published splits as they are
            settings |= trial.arm.finetuning(data.settings) | {"seed": trial.seed}
            settings["model"] = self._starting_model(trial, share, folder)
            resume = self.group.on_main(scratch.exists)
            model = finetune(data.train, scratch, test=data.test, resume=resume, **settings)
            summary = model.summary or {}
            score = summary["test"][data.task.metric]
            note(f"{data.name}: {data.task.metric} {score:.4f}")
            return {"score": score, "warnings": summary["warnings"]}

        result = self._once(key, work)
        self.group.on_main(lambda: shutil.rmtree(scratch, ignore_errors=True))
        return result

    def _starting_model(self, trial: Trial, share: float, folder: Path) -> Path | str:
        if trial.arm.is_control:
            self.group.on_main(lambda: self._write_untrained(trial, folder))
            return folder
        if isinstance(self.start, ModelFolder):
            return self.start.name
        # The model may have been deleted since it was trained, and a new task needs it.
        needed = (_at(folder, share) / "config.json", folder / "run.json")
        if not self.group.on_main(lambda: all(path.exists() for path in needed)):
            if self.group.on_main(needed[1].exists):
                self.group.on_main(lambda: shutil.rmtree(folder))
            self._pretrain(trial, folder)
        return _at(folder, share)

    def _write_untrained(self, trial: Trial, folder: Path) -> None:
        from bertie.workflows.pretrain.training import new_network

        config, tokenizer = trial.arm.config, self.start.tokenizer
        if isinstance(self.start, Corpus):
            config = replace(config, vocab_size=tokenizer.size)
        tensors = new_network(config, (), trial.seed, trial.arm.init).to_tensors()
        stored = {"architectures": ["BertModel"], "bertie": {}}
        write_folder(folder, config, stored, tokenizer, tensors)


def _at(folder: Path, share: float) -> Path:
    return folder if share == 1 else snapshot_folder(folder, share)
