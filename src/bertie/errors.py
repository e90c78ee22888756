"""The errors that bertie raises for faults outside its own code."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import islice

from bertie.spelling import spelt


class BertieError(Exception):
    """Base of every error whose message is meant for the user."""

    def __str__(self) -> str:
        return spelt(super().__str__())


class InputError(BertieError, ValueError):
    """A file, a setting or an argument is at fault."""


class ModelError(InputError):
    """A model cannot be found, cannot be read, or cannot do what was asked."""


class NoTextError(InputError):
    """It is not clear where a table has its texts, if it has any."""


class PairingError(InputError):
    """A model of single texts was given pairs, or one of pairs single texts."""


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
        lines_of: dict[str, list[int]] = {}
        for problem in self.problems:
            lines_of.setdefault(problem.message, []).append(problem.line)
        lines = [f"{source} has {counted(len(self.problems), 'bad row')}:"]
        for message, (first, *others) in islice(lines_of.items(), self.SHOWN):
            shown = ", ".join(f"line {line}" for line in others[:5])
            more = f" and {len(others) - 5:,} more" if len(others) > 5 else ""
            lines.append(f"  line {first}: {message}" + (f" (also {shown}{more})" * bool(others)))
        if unshown := sum(map(len, islice(lines_of.values(), self.SHOWN, None))):
            lines.append(f"  and {unshown:,} more")
        super().__init__("\n".join([*lines, remedy]))


class NoRowsError(BadRowsError):
    """An input without one good row. If it has bad ones, its format is probably unknown."""

    def __init__(
        self, source: str, format: str, problems: Iterable[Problem] = (), advice: str = ""
    ) -> None:
        self.source = source
        self.problems = sorted(problems)
        message = f"{source} has no rows. Check that it is the right file."
        if self.problems:
            message = (
                f"{source} was read as {format}, and no row is usable. The first fault is on line "
                f"{self.problems[0].line}: {self.problems[0].message}.\n"
                + (advice or "Correct the rows, or save the file in a format that bertie reads.")
            )
        InputError.__init__(self, message)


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
