"""The errors that bertie raises for faults outside its own code."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches

from bertie.spelling import spelt


class BertieError(Exception):
    """Base of every error whose message is meant for the user."""

    def __str__(self) -> str:
        return spelt(super().__str__())


class InputError(BertieError, ValueError):
    """A file, a setting or an argument is at fault."""


class ModelError(InputError):
    """A model cannot be found, cannot be read, or cannot do what was asked."""


class NoRowsError(InputError):
    """A file holds no rows."""


class NoLabelsError(InputError):
    """A table has no column that could hold labels."""


class NoTextError(InputError):
    """A table has no column that could hold texts."""


class TrainingError(BertieError, RuntimeError):
    """A run had to stop before its end."""


class DivergedError(TrainingError):
    """A run's loss or gradient is no longer finite."""


class BatchTooLargeError(TrainingError):
    """A device has too little memory for a batch."""


class NotFiniteError(ModelError):
    """A model's outputs are not finite."""


class ExportError(BertieError, RuntimeError):
    """An export lost more than it may. `report` holds the measurements."""

    def __init__(self, message: str, report: dict[str, object]) -> None:
        super().__init__(message)
        self.report = report


class WorseModelError(BertieError, RuntimeError):
    """A model is worse than another by more than it may be. `report` holds the comparison."""

    def __init__(self, message: str, report: dict[str, object]) -> None:
        super().__init__(message)
        self.report = report


class DistillError(TrainingError):
    """No student came near enough to its teacher. `report` holds the run's summary."""

    def __init__(self, message: str, report: dict[str, object]) -> None:
        super().__init__(message)
        self.report = report


@dataclass(frozen=True, order=True)
class Problem:
    """What is wrong with one row."""

    line: int
    message: str
    content: str = field(default="", compare=False)  # of a row that could not be split into cells


SKIP_REMEDY = "Correct them, or leave them out with --skip-bad-rows."


class BadRowsError(InputError):
    """Every bad row of one input, reported together."""

    SHOWN = 20

    def __init__(self, source: str, problems: Iterable[Problem], remedy: str) -> None:
        self.source = source
        self.problems = sorted(problems)
        lines = [f"{source} has {counted(len(self.problems), 'bad row')}:"]
        lines += [f"  line {p.line}: {p.message}" for p in self.problems[: self.SHOWN]]
        if len(self.problems) > self.SHOWN:
            lines.append(f"  and {len(self.problems) - self.SHOWN:,} more")
        super().__init__("\n".join([*lines, remedy]))


class NoUsableRowsError(BadRowsError):
    """An input whose rows are all bad, so that skipping them would leave nothing."""


def counted(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def listed(names: Iterable[object], most: int = 12) -> str:
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or all of them when none is near."""
    choices = list(choices)
    near = get_close_matches(word, choices, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from {listed(choices, 60)}."
