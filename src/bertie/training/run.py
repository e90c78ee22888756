"""A training run's output folder: claiming it, resuming in it, and closing it."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from bertie.batch import Array
from bertie.datasets.fingerprints import Fingerprints, write_fingerprints
from bertie.datasets.splitting import Separation
from bertie.errors import InputError, NotFiniteError, listed
from bertie.files import unwritable, write_json
from bertie.formats.tables.records import Record
from bertie.group import ALONE, Group, is_launched
from bertie.model.config import EncoderConfig
from bertie.model.folder import RUN_FORMAT_VERSION, RUN_NAME, read_run
from bertie.model.saving import LOG_NAME, REPORT_NAME, claim_folder, model_files, snapshot_files
from bertie.notes import note
from bertie.settings import PathLike, TrainSettings
from bertie.staging import locked, mend, publish
from bertie.training.clock import Clock
from bertie.training.log import MetricsLog, is_our_log
from bertie.training.migrations import exact_key, migrated_identity, separation_of
from bertie.training.plan import Plan

if TYPE_CHECKING:
    import torch


class Run:
    """A run writes its model to `draft`. A model in `out` stays there until the run ends well."""

    def __init__(self, out: Path, options: TrainSettings, group: Group) -> None:
        self.out, self.group, self.options = out, group, options
        self.checkpoint = out / "checkpoint" / "state.safetensors"
        self.draft = self.checkpoint.with_name("model")
        self.recipe: str = getattr(options, "recipe", "default")
        self.clock = Clock(getattr(options, "max_minutes", None), group)
        self.resuming = options.resume or group.restarted
        if options.tensorboard and find_spec("tensorboard") is None:
            raise InputError("--tensorboard needs the tensorboard package: pip install tensorboard")
        starts = options.model if isinstance(options.model, list) else [options.model]
        if any(start and Path(start).resolve() == self.draft.resolve() for start in starts):
            raise InputError(
                f"This run would write over {self.draft}. Move that folder, or choose another "
                "--out."
            )
        self._ended = group.on_main(self._claim)
        self.replaces_model = group.on_main(self._finds_model)
        if not all(group.gather(group.size == 1 or out.is_dir())):
            raise InputError(f"Not every host can see {out}. Put --out on a shared file system.")

    def _claim(self) -> dict[str, Any]:
        """Returns the record of the run, where there is nothing left to resume."""
        out, overwrite = self.out, self.options.overwrite
        stopped = self.checkpoint.exists()
        has_model = (out / "config.json").exists()
        # A run that was stopped before its first checkpoint has left this folder to say so.
        was_killed = self.checkpoint.parent.exists()
        may_have_ended = self.resuming and has_model and not (was_killed or overwrite)
        ended = read_run(out) if may_have_ended else {}
        if ended and ended.get("finished", True):
            return ended
        if stopped and not (self.resuming or overwrite):
            raise InputError(
                f"{out} holds a run that was stopped. Go on with --resume, or start again with "
                "--overwrite."
            )
        records = [RUN_NAME, REPORT_NAME] + ([] if was_killed and is_our_log(out) else [LOG_NAME])
        claim_folder(out, overwrite or (self.resuming and was_killed), records)
        if self.resuming and not stopped:
            note(f"{out} has no checkpoint, so the run starts from its first step.")
        return {}

    def _finds_model(self) -> bool:
        """Whether `out` holds a model or snapshots of another run than this."""
        has_model = (self.out / "config.json").exists()
        if not self.resuming:
            return has_model or (self.options.overwrite and bool(snapshot_files(self.out)))
        is_interim = read_run(self.out).get("finished") is False
        return (self.draft / LOG_NAME).exists() or (has_model and not is_interim)

    @cached_property
    def device(self) -> "torch.device":
        from bertie.nn.device import pick_device  # late, as a probe needs no torch

        return pick_device(self.group.device_name(self.options.device))

    @cached_property
    def precision(self) -> Any:
        from bertie.nn.precision import pick_precision

        return pick_precision(self.options.precision, self.device)

    def token_budget(self, config: EncoderConfig, **how: Any) -> int:
        """The most tokens that the device trains on at a time."""
        from bertie.nn.device import token_budget

        return token_budget(config, self.device, self.options.checkpoint_activations, **how)

    @property
    def progress_folder(self) -> Path:
        """Where the log and any snapshots go while the run lasts."""
        return self.draft if self.replaces_model else self.out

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

    @property
    def has_checkpoint(self) -> bool:
        """Whether it goes on with training that was stopped."""
        return self.resuming and self.checkpoint.exists()

    @cached_property
    def earlier_identity(self) -> dict[str, Any]:
        """That of the run which is being resumed, if there is one, as it was stored."""
        if self._ended or not self.has_checkpoint:
            return dict(self._ended.get("identity", {}))
        try:
            with safe_open(self.checkpoint, "np") as file:
                return dict(json.loads(file.metadata()["bertie"])["identity"])
        except (OSError, SafetensorError):
            return {}  # restoring it will say what is wrong

    @cached_property
    def resumed(self) -> dict[str, Any]:
        """That identity in today's terms."""
        return migrated_identity(self.earlier_identity)

    @cached_property
    def separation(self) -> Separation:
        return separation_of(self.resumed)

    def _clear(self) -> None:
        if not self.resuming:
            self.checkpoint.unlink(missing_ok=True)
            shutil.rmtree(self.draft, ignore_errors=True)
            (self.progress_folder / LOG_NAME).unlink(missing_ok=True)
        try:
            self.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise unwritable(self.out, error) from error

    def log(self) -> MetricsLog | None:
        events = self.out / "tensorboard" if self.options.tensorboard else None
        return MetricsLog(self.progress_folder, events) if self.group.is_main else None

    def keep_interim(self, summary: Mapping[str, Any]) -> Path:
        """Makes the draft a model to fall back on. Returns the folder that holds it."""
        self._record(summary, finished=False)
        if self.replaces_model:
            return self.draft
        self.group.on_main(self._publish)
        return self.out

    def end(self, summary: Mapping[str, Any], learnt: Fingerprints = ()) -> None:
        """Puts the draft in place of any model in `out`, and removes the checkpoint."""
        self._record(summary, finished=True)
        self.group.on_main(self._publish)
        if learnt:
            self.group.on_main(lambda: write_fingerprints(self.out, learnt))
        self.group.on_main(self.drop_checkpoint)
        note(f"Saved the model to {self.out}.")
        if self.options.report:
            note(f"The report is {self.out / REPORT_NAME}.")

    def drop_checkpoint(self) -> None:
        self.checkpoint.unlink(missing_ok=True)
        mend(self.checkpoint.parent)
        if not any(self.checkpoint.parent.iterdir()):
            self.checkpoint.parent.rmdir()

    def _record(self, summary: Mapping[str, Any], finished: bool) -> None:
        scores = [*(summary.get("valid") or {}).values(), *summary.get("test", {}).values()]
        if not np.isfinite([score for score in scores if not isinstance(score, str)]).all():
            raise NotFiniteError(
                "The model's scores are not finite, so it is not saved. Check the labels for huge "
                "numbers, or try a lower --lr."
            )
        record = {"format": RUN_FORMAT_VERSION, "finished": finished, "recipe": self.recipe}
        record |= {"plan": self.plan, "identity": self.identity, "summary": summary}
        self.group.on_main(lambda: write_json(self.draft / RUN_NAME, record))

    def _publish(self) -> None:
        old_files = {*model_files(self.out), LOG_NAME, *snapshot_files(self.out)}
        if not self.replaces_model:  # the log and the snapshots there are this run's own
            old_files -= {LOG_NAME, *snapshot_files(self.out)}
        publish(self.draft, self.out, "config.json", old_files)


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


def digest_of_text(values: Iterable[object]) -> str:
    return digest(np.frombuffer(ascii(value).encode(), np.uint8) for value in values)


def digest_of_records(records: Iterable[Record]) -> str:
    return digest_of_text((exact_key(record), record.label) for record in records)


def digest_of_tensors(tensors: Mapping[str, Array]) -> str:
    return digest(tensors[name] for name in sorted(tensors))


def require_same_run(stored: Mapping[str, Any], current: Mapping[str, Any], path: Path) -> None:
    stored, current = migrated_identity(stored), json.loads(json.dumps(current))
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
