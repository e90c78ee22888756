"""Means over seeds, their intervals, and which differences are more than noise."""

from collections.abc import Mapping, Sequence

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
            if judged := _judged(by_seed, other):
                line |= {"compared_with": arm.compared_with, **judged}
            if judged := _judged(by_seed, scores.get((arm.control or "", 0.0), {})):
                line["over_control"] = judged
            lines.append(line)
    # Where neither does better than no pre-training, a difference between two arms means nothing.
    idle = {(line["arm"], line["checkpoint"]) for line in lines if _gains_nothing(line)}
    for line in lines:
        if {
            (name, line["checkpoint"]) for name in (line["arm"], line.get("compared_with"))
        } <= idle:
            line["verdict"] = INCONCLUSIVE
    return lines


def is_inconclusive(lines: Sequence[Table]) -> bool:
    """Whether no arm is clearly better than its control."""
    controlled = [line for line in lines if "over_control" in line]
    return bool(controlled) and all(map(_gains_nothing, controlled))


def _gains_nothing(line: Table) -> bool:
    return line.get("over_control", {}).get("verdict") in ("within noise", "lower")


def _judged(own: Mapping[int, float], other: Mapping[int, float]) -> Table:
    """Arms share their seeds' initial weights and data order, so differences are paired."""
    mean, margin = interval([own[seed] - other[seed] for seed in own if seed in other])
    if mean is None:
        return {}
    if margin is None:
        verdict = "one seed cannot tell"
    else:
        verdict = "within noise" if abs(mean) <= margin else "higher" if mean > 0 else "lower"
    return {"difference": mean, "difference_margin": margin, "verdict": verdict}
