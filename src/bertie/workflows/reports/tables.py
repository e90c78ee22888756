"""The tables and marked texts of a report, as plain data for its template."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertie.formats.tables.labels import sorted_names
from bertie.formats.tables.records import Span
from bertie.tasks.base import Mistake
from bertie.tasks.scoring.wording import overall_scores
from bertie.workflows.reports.facts import RunFacts

_PART_TITLES = {
    "valid_before": "before",
    "valid": "validation",
    "test_before": "test, before",
    "test": "test",
    "training": "training rows",
}
_MOST_IN_A_MATRIX = 12
_CONFUSIONS_LISTED, _LOOKALIKE_SHARE = 20, 0.1
_REVIEW_SCORES = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_EXCERPT = 700  # characters


def scores(facts: RunFacts) -> tuple[list[str], list[list[Any]]]:
    """The columns' titles, and a row for each overall metric."""
    parts = {key: facts.summary[key] for key in _PART_TITLES if key in facts.summary}
    titles = _PART_TITLES | ({"valid": "after"} if "valid_before" in parts else {})
    columns = {}
    for key, metrics in (parts or {"training": facts.metrics}).items():
        heading = f"{titles[key]} (optimistic)" if metrics.get("optimistic") else titles[key]
        columns[heading] = overall_scores(metrics)
    names = dict.fromkeys(name for column in reversed(columns.values()) for name in column)
    return list(columns), [[name, *(c.get(name) for c in columns.values())] for name in names]


def confusions(gold: Sequence[str], guessed: Sequence[str]) -> dict[str, Any]:
    """A matrix for a few classes. For many, which no one could read, the commonest mix-ups."""
    pairs, totals = Counter(zip(gold, guessed, strict=True)), Counter(gold)
    names = sorted_names([*gold, *guessed])
    if len(names) <= _MOST_IN_A_MATRIX:
        cells = [[(pairs[a, b], pairs[a, b] / max(totals[a], 1)) for b in names] for a in names]
        return {"names": names, "matrix": list(zip(names, cells, strict=True))}
    wrong = [[a, b, count, count / totals[a]] for (a, b), count in pairs.most_common() if a != b]
    return {"pairs": wrong[:_CONFUSIONS_LISTED]}


def lookalikes(gold: Sequence[str], guessed: Sequence[str]) -> list[list[Any]]:
    """Pairs of labels that are often taken for each other, with their mix-ups and that share."""
    totals = Counter(gold)
    if len(totals) < 3:  # of two labels, a merge would leave nothing to learn
        return []
    pairs = Counter(tuple(sorted(pair)) for pair in zip(gold, guessed, strict=True))
    rows: list[list[Any]] = [
        [a, b, n, n / (totals[a] + totals[b])] for (a, b), n in pairs.items() if a != b and n > 2
    ]
    rows = [row for row in rows if row[3] >= _LOOKALIKE_SHARE]
    return sorted(rows, key=lambda row: -row[3])[:_CONFUSIONS_LISTED]


def review_choices(claimed: Any, right: Any) -> list[list[float]]:
    """For some thresholds, the share of rows above it and the share of those that are right."""
    above = {t: claimed > t for t in _REVIEW_SCORES if np.any(claimed > t)}
    return [[t, float(np.mean(sure)), float(np.mean(right[sure]))] for t, sure in above.items()]


def mistakes_by_line(facts: RunFacts) -> list[list[Any]]:
    """The worst mistakes without their texts. Answers, choices and entities are texts too."""
    has_labels = facts.mistake_style.has_labels
    return [
        [line, wrong.confidence, *([wrong.expected, wrong.found] if has_labels else [])]
        for line, wrong in facts.mistakes
    ]


def mistake(line: int | str, wrong: Mistake) -> dict[str, Any]:
    """One mistake. Each side is plain words, or an excerpt of the text in parts, some marked."""
    sides = (wrong.expected, wrong.found)
    marked = [set(side) for side in sides if not isinstance(side, str)]
    differing = marked[0] ^ marked[1] if len(marked) == 2 else set().union(*marked)

    def shown(side: str | Sequence[Span]) -> Any:
        if isinstance(side, str):
            return side
        shown_spans = [span for span in side if span in differing] or differing
        parts = _excerpt(wrong.text, side, min((span.start for span in shown_spans), default=0))
        return [(text, span and span.label, span in differing) for text, span in parts]

    return {
        "line": line,
        "confidence": wrong.confidence,
        "text": None if marked else _shortened(wrong.text),
        "aside": wrong.aside and _shortened(wrong.aside),
        "expected": shown(wrong.expected),
        "found": shown(wrong.found),
    }


def _shortened(text: str) -> str:
    return text if len(text) <= _EXCERPT else text[:_EXCERPT] + "…"


def _excerpt(text: str, spans: Sequence[Span], focus: int) -> list[tuple[str, Span | None]]:
    """Parts with their spans. An unmarked part has None."""
    place = 0 if len(text) <= _EXCERPT else max(focus - _EXCERPT // 3, 0)
    end = place + _EXCERPT
    parts: list[tuple[str, Span | None]] = [("…" if place else "", None)]
    for span in sorted(spans):
        if place <= span.start < end:
            parts += [(text[place : span.start], None), (text[span.start : span.end], span)]
            place = span.end
    ending = "…" if max(place, end) < len(text) else ""
    return [*parts, (text[place:end] + ending, None)]
