"""Plots, each as a data URL that a page can hold without any other file."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bertie.batch import Array

_BLUE, _GREY = "#2563a8", "#8a9099"
_MOST_POINTS = 1000
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8eaed",
    "axes.axisbelow": True,
    "font.size": 9,
    "svg.hashsalt": "bertie",  # the same figures give the same bytes
}


class _Plot:
    def __init__(self, x_label: str, y_label: str) -> None:
        self._figure = Figure(figsize=(4.6, 3.1))
        self._figure.subplots_adjust(left=0.15, bottom=0.15, right=0.96, top=0.96)
        self.axes = self._figure.add_subplot(xlabel=x_label, ylabel=y_label)

    def url(self) -> str:
        content = io.BytesIO()
        self._figure.savefig(content, format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()


@contextmanager
def _plot(x_label: str, y_label: str) -> Iterator[_Plot]:
    with matplotlib.rc_context(_STYLE):
        yield _Plot(x_label, y_label)


def curve(
    points: Sequence[tuple[float, float]],
    name: str,
    kept_step: int | None = None,
    levels: Mapping[str, float] | None = None,
) -> str:
    """A value by step, with the step that was kept and any baselines."""
    with _plot("step", name) as plot:
        steps, values = zip(*points[:: len(points) // _MOST_POINTS + 1], strict=True)
        plot.axes.plot(steps, values, color=_BLUE, marker="." if len(points) < 30 else "")
        if kept_step:
            plot.axes.axvline(kept_step, color=_GREY, linestyle=":", label="kept")
        for label, level in (levels or {}).items():
            plot.axes.axhline(level, color=_GREY, linestyle="--", label=label)
        if kept_step or levels:
            plot.axes.legend(frameon=False)
        return plot.url()


def reliability(rows: Array, claimed: Array, delivered: Array) -> str:
    with _plot("the model's score", "share that is right") as plot:
        plot.axes.plot([0, 1], [0, 1], color=_GREY, linestyle="--")
        sizes = 8 + 150 * (rows / rows.max()) ** 0.5
        plot.axes.scatter(claimed, delivered, sizes, color=_BLUE, alpha=0.8, linewidths=0)
        return plot.url()


def scatter(gold: Sequence[float], predicted: Sequence[float]) -> str:
    every = len(gold) // _MOST_POINTS + 1
    with _plot("label", "prediction") as plot:
        plot.axes.plot(*[[min(gold), max(gold)]] * 2, color=_GREY, linestyle="--")
        plot.axes.scatter(gold[::every], predicted[::every], 9, _BLUE, alpha=0.4, linewidths=0)
        return plot.url()
