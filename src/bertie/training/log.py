"""A run's metrics log: a JSON object a line, and TensorBoard's events on request."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertie.files import unwritable, whole_file
from bertie.model.saving import LOG_NAME


def read_log(folder: Path) -> list[dict[str, Any]]:
    path = folder / LOG_NAME
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    # Whatever follows the last line feed was cut off by a kill.
    return [json.loads(line) for line in text.split("\n")[:-1]]


def is_our_log(folder: Path) -> bool:
    try:
        return all({"step", "seconds"} <= line.keys() for line in read_log(folder))
    except (ValueError, AttributeError):
        return False


class MetricsLog:
    def __init__(self, folder: Path, tensorboard: Path | None = None) -> None:
        self._folder, self._tensorboard = folder, tensorboard
        self._events: Any = None

    def open(self, step: int) -> None:
        """Drops the lines after `step`: a resumed run is about to write them again."""
        kept = [line for line in read_log(self._folder) if line["step"] <= step] if step else []
        with whole_file(self._folder / LOG_NAME) as partial:
            partial.write_text("".join(json.dumps(line) + "\n" for line in kept), encoding="utf-8")
        if self._tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._events = SummaryWriter(str(self._tensorboard), purge_step=step + bool(step))

    def write(self, line: Mapping[str, Any]) -> None:
        try:
            with (self._folder / LOG_NAME).open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise unwritable(self._folder / LOG_NAME, error) from error
        if self._events is not None:
            part, values = ("valid", line["valid"]) if "valid" in line else ("train", line)
            for name in values.keys() - {"step", "seconds", "rare_label"}:
                self._events.add_scalar(f"{part}/{name}", values[name], line["step"])

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
