"""What defines a distillation, and what a stopped one keeps."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bertie.files import read_json_object, write_json
from bertie.model.folder import ModelFolder
from bertie.settings import DistillSettings
from bertie.training.run import Run, digest_of_records, digest_of_text, require_same_run
from bertie.workflows.distill.texts import Texts

# These change how a run goes, and not what it comes to.
_FREE_SETTINGS = (
    *("resume", "overwrite", "device", "token_budget", "save_every", "compile"),
    *("checkpoint_activations", "tensorboard", "report"),
)


def identity_of(
    teacher: ModelFolder, starts: Sequence[ModelFolder], texts: Texts, options: DistillSettings
) -> dict[str, Any]:
    records = (*texts.training, *texts.held, *texts.tested)
    given = {
        name: str(value) for name, value in asdict(options).items() if name not in _FREE_SETTINGS
    }
    return given | {
        "teacher": teacher.digest,
        "students": [[start.digest, start.config.num_hidden_layers] for start in starts],
        "data": digest_of_records(records),
    }


class Kept:
    """The teacher's soft targets, and the measures of the models that have been tried."""

    def __init__(self, run: Run) -> None:
        # As the run began, since a later release may have more settings.
        identity = run.earlier_identity or run.identity
        require_same_run(identity, run.identity, run.checkpoint)
        key, folder = digest_of_text([identity]), run.checkpoint.parent
        self._run, self._record = run, folder / f"distill-{key}.json"
        self.targets = self._record.with_suffix(".safetensors")
        earlier = folder.glob(f"distill-{'?' * len(key)}.*")
        self._remove(*(path for path in earlier if not (run.resuming and key in path.name)))
        self.tried: list[dict[str, Any]] = read_json_object(self._record).get("tried", [])

    def move_on(self) -> None:
        """Records that the last student has been tried, so that the next starts afresh."""
        self._remove(self._run.checkpoint)
        self._run.group.on_main(lambda: write_json(self._record, {"tried": self.tried}))

    def clear(self) -> None:
        self._remove(self.targets, self._record)

    def _remove(self, *paths: Path) -> None:
        def unlink() -> None:
            for path in paths:
                path.unlink(missing_ok=True)

        self._run.group.on_main(unlink)
