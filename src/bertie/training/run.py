"""A training run's output folder: claiming it, resuming in it, and closing it."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from bertie.batch import Array
from bertie.errors import InputError, listed
from bertie.files import clear_leftovers, locked, unwritable, write_json
from bertie.folders.folder import REPORT_NAME, RUN_FORMAT_VERSION, RUN_NAME, claim_folder, read_run
from bertie.notes import note
from bertie.settings import PathLike, TrainSettings
from bertie.training.group import ALONE, Group, is_launched
from bertie.training.log import LOG_NAME, MetricsLog, is_our_log
from bertie.training.plan import Plan


class Run:
    def __init__(self, out: Path, options: TrainSettings, group: Group) -> None:
        self.out, self.group, self.options = out, group, options
        self.checkpoint = out / "checkpoint" / "state.safetensors"
        self.resuming = options.resume or group.restarted
        if options.tensorboard and find_spec("tensorboard") is None:
            raise InputError("--tensorboard needs the tensorboard package: pip install tensorboard")
        self._ended = group.on_main(self._claim)
        if not all(group.gather(group.size == 1 or out.is_dir())):
            raise InputError(f"Not every host can see {out}. Put --out on a shared file system.")

    def _claim(self) -> dict[str, Any]:
        """Returns the record of the run, where there is nothing left to resume."""
        out, overwrite = self.out, self.options.overwrite
        stopped = self.checkpoint.exists()
        has_model = (out / "config.json").exists()
        may_have_ended = self.resuming and has_model and not (stopped or overwrite)
        ended = read_run(out) if may_have_ended else {}
        if ended and ended.get("finished", True):
            return ended
        if stopped and not (self.resuming or overwrite):
            raise InputError(
                f"{out} holds a run that was stopped. Go on with --resume, or start again with "
                "--overwrite."
            )
        # A run that was killed while saving its model has left this folder to say so.
        was_killed = self.checkpoint.parent.exists()
        records = [RUN_NAME, REPORT_NAME] + ([] if was_killed and is_our_log(out) else [LOG_NAME])
        claim_folder(out, overwrite or (self.resuming and was_killed), records)
        if self.resuming and not stopped:
            note(f"{out} has no checkpoint, so the run starts from its first step.")
        return {}

    def begin(self, plan: Plan | None, **identity: Any) -> dict[str, Any] | None:
        """Records what defines the run. Returns its summary if it has already ended."""
        self.plan = asdict(plan) if plan else {}
        # How a step is split or compiled changes only which dropout masks it draws.
        free = ("token_budget", "compile")
        self.identity = {k: v for k, v in self.plan.items() if k not in free} | identity
        if any(other != self.identity for other in self.group.gather(self.identity)):
            raise InputError("The processes have different data or settings. Give all the same.")
        if self._ended:
            require_same_run(self._ended["identity"], self.identity, self.out)
            note(f"The run in {self.out} has already ended.")
            return dict(self._ended["summary"])
        self.group.on_main(self._clear)
        return None

    def earlier_identity(self) -> dict[str, Any]:
        """That of the run which is being resumed, if there is one."""
        if self._ended or not (self.resuming and self.checkpoint.exists()):
            return dict(self._ended.get("identity", {}))
        try:
            with safe_open(self.checkpoint, "np") as file:
                return dict(json.loads(file.metadata()["bertie"])["identity"])
        except (OSError, SafetensorError):
            return {}  # restoring it will say what is wrong

    def _clear(self) -> None:
        if not self.resuming:
            self.checkpoint.unlink(missing_ok=True)
            (self.out / LOG_NAME).unlink(missing_ok=True)
        try:
            self.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise unwritable(self.out, error) from error

    def log(self) -> MetricsLog | None:
        return MetricsLog(self.out, self.options.tensorboard) if self.group.is_main else None

    def record(self, recipe: str, summary: Mapping[str, Any], finished: bool) -> None:
        """Writes run.json, once a model is saved."""
        record = {"format": RUN_FORMAT_VERSION, "finished": finished, "recipe": recipe}
        record |= {"plan": self.plan, "identity": self.identity, "summary": summary}
        self.group.on_main(lambda: write_json(self.out / RUN_NAME, record))

    def end(self, recipe: str, summary: Mapping[str, Any]) -> None:
        def drop_checkpoint() -> None:
            self.checkpoint.unlink(missing_ok=True)
            clear_leftovers(self.checkpoint.parent)
            if not any(self.checkpoint.parent.iterdir()):
                self.checkpoint.parent.rmdir()

        self.record(recipe, summary, finished=True)
        self.group.on_main(drop_checkpoint)


@contextmanager
def joined_group(device: str) -> Iterator[Group]:
    """The group that `torchrun` started, or else this process alone."""
    if not is_launched():
        yield ALONE
        return
    from bertie.training.distributed import torch_group

    with torch_group(device) as group:
        yield group


@contextmanager
def started_run(out: PathLike, options: TrainSettings) -> Iterator[Run]:
    out = Path(out).expanduser()
    with joined_group(options.device) as group, locked_by_main(group, out):
        yield Run(out, options, group)


@contextmanager
def locked_by_main(group: Group, out: Path) -> Iterator[None]:
    with ExitStack() as stack:
        group.on_main(lambda: stack.enter_context(locked(out)))
        yield


def snapshot_folder(out: Path, share: float) -> Path:
    return out / "snapshots" / f"{share:g}"


def digest(arrays: Iterable[Array]) -> str:
    total = hashlib.sha256()
    for array in arrays:
        total.update(len(array).to_bytes(8, "little"))
        total.update(np.ascontiguousarray(array).data)
    return total.hexdigest()[:32]


def require_same_run(stored: Mapping[str, Any], current: Mapping[str, Any], path: Path) -> None:
    current = json.loads(json.dumps(current))
    if changed := [name for name, value in stored.items() if _differs(value, current.get(name))]:
        raise InputError(
            f"Cannot resume from {path}: these have changed since: {listed(changed)}. Use the "
            "same data and settings, or start again with --overwrite and without --resume."
        )


def _differs(stored: Any, current: Any) -> bool:
    """Only the stored keys count, so that a later release may add more."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return any(_differs(value, current.get(key)) for key, value in stored.items())
    return bool(stored != current)
