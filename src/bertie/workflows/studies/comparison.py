"""Means over seeds, their intervals, and which differences are more than noise."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from bertie.workflows.studies.arms import Arm
from bertie.workflows.studies.definition import Table
from bertie.workflows.studies.runs import DIVERGED

INCONCLUSIVE = "inconclusive"


def interval(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The mean, and half the width of its 95% interval by Student's t."""
    if len(values) < 2:
        return (values[0] if values else None), None
    spread = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return float(np.mean(values)), float(spread)


def compare(rows: Sequence[Table], arms: Sequence[Arm], metric: str) -> list[Table]:
    """A line for each arm and checkpoint that has the metric, or would have had it."""
    scores: dict[tuple[str, float], dict[int, float]] = {}
    lost: dict[tuple[str, float], int] = {}
    for row in rows:
        key = row["arm"], row["checkpoint"]
        if row.get(metric) is not None:
            scores.setdefault(key, {})[row["seed"]] = row[metric]
        elif row["status"] == DIVERGED:
            lost[key] = lost.get(key, 0) + 1
    lines = []
    for arm in arms:
        for share in sorted({share for name, share in scores | lost if name == arm.name}):
            by_seed = scores.get((arm.name, share), {})
            # A control stands at 0, and is compared with the finished model.
            other = scores.get((arm.compared_with or "", share or 1.0), {})
            mean, margin = interval(list(by_seed.values()))
            line = {"arm": arm.name, "checkpoint": share, "mean": mean, "margin": margin}
            line |= {"values": list(by_seed.values()), "diverged": lost.get((arm.name, share), 0)}
            # Arms share their seeds' initial weights and data order, so differences are paired.
            if differences := [by_seed[seed] - other[seed] for seed in by_seed if seed in other]:
                line |= {"compared_with": arm.compared_with, **_judged(differences)}
            lines.append(line)
    # Where pre-training does no better than none, differences between its kinds mean nothing.
    controls = {arm.name for arm in arms if arm.is_control}
    verdicts = {line.get("verdict") for line in lines if line["arm"] in controls}
    if verdicts & {"within noise", "higher"}:
        lines = [line | {"verdict": INCONCLUSIVE} if "verdict" in line else line for line in lines]
    return lines


def is_inconclusive(lines: Sequence[Table]) -> bool:
    return any(line.get("verdict") == INCONCLUSIVE for line in lines)


def _judged(differences: Sequence[float]) -> Table:
    mean, margin = interval(differences)
    assert mean is not None
    if margin is None:
        verdict = "one seed cannot tell"
    else:
        verdict = "within noise" if abs(mean) <= margin else "higher" if mean > 0 else "lower"
    return {"difference": mean, "difference_margin": margin, "verdict": verdict}
