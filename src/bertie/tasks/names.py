"""Matching a file's label names to a model's."""

from collections import Counter
from collections.abc import Iterable, Sequence

from bertie.errors import InputError, counted, listed
from bertie.formats.labels import label_key
from bertie.notes import note, warn

_RARE = 5


def match_names(found: Iterable[str], labels: Sequence[str], source: str) -> dict[str, str]:
    """The model's spelling of each name. One that it never saw is reported, and kept as it is."""
    if not (counts := Counter(found)):
        return {}
    known = {label_key(label): label for label in labels}
    if all(label == f"LABEL_{index}" for index, label in enumerate(labels)):
        # transformers' placeholders stand for the class numbers.
        known |= {str(index): label for index, label in enumerate(labels)}
    matched = {name: name if name in labels else known.get(label_key(name)) for name in counts}
    unseen = [name for name, label in matched.items() if label is None]
    if unseen and len(unseen) == len(counts):
        raise InputError(
            f"{source} has the labels {listed(unseen, 6)}, and the model knows only "
            f"{listed(labels, 6)}. Use the model's names, or check --label."
        )
    if unseen:
        warn(
            f"{source}: the model never saw {listed(unseen)}. That is "
            f"{counted(sum(counts[name] for name in unseen), 'label')}, counted as wrong."
        )
    return {name: label or name for name, label in matched.items()}


def spelt_as_in(labels: Sequence[str], name: str) -> str:
    if name in labels:
        return name
    return next((label for label in labels if label_key(label) == label_key(name)), name)


def report_rare(names: Iterable[str], source: str) -> None:
    rare = [f"{name} ({count})" for name, count in Counter(names).most_common() if count < _RARE]
    if rare:
        note(f"{source}: labels with too few rows to learn well: {listed(reversed(rare))}.")
