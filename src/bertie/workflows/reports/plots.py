"""Plots, each as a data URL that a page can hold without any other file."""

import base64
import io
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from bertie.batch import Array
from bertie.files import whole_file

_BLUE, _GREY = "#2563a8", "#8a9099"
_MOST_POINTS = 1000
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8eaed",
    "axes.axisbelow": True,
    "font.size": 9,
    "text.parse_math": False,  # a $ in a name is a dollar
    "svg.fonttype": "none",
    "svg.hashsalt": "bertie",  # the same figures give the same bytes
}


class _Plot:
    def __init__(self, x_label: str, y_label: str, size: tuple[float, float]) -> None:
        self._figure = Figure(figsize=size)
        self._figure.subplots_adjust(left=0.15, bottom=0.15, right=0.96, top=0.96)
        self.axes = self._figure.add_subplot(xlabel=x_label, ylabel=y_label)

    def url(self, kind: str = "svg", fitted: bool = False) -> str:
        """The picture as a data URL. If `fitted`, it grows to hold its labels."""
        content, box = io.BytesIO(), "tight" if fitted else None
        self._figure.savefig(
            content, format=kind, dpi=150, bbox_inches=box, metadata={"Date": None}
        )
        media = "svg+xml" if kind == "svg" else kind
        return f"data:image/{media};base64," + base64.b64encode(content.getvalue()).decode()


@contextmanager
def _plot(x_label: str, y_label: str, size: tuple[float, float] = (4.6, 3.1)) -> Iterator[_Plot]:
    with matplotlib.rc_context(_STYLE):
        yield _Plot(x_label, y_label, size)


def save(url: str, path: Path) -> None:
    with whole_file(path) as partial:
        partial.write_bytes(base64.b64decode(url.partition(",")[2]))


def curve(
    points: Sequence[tuple[float, float]],
    name: str,
    kept_step: int | None = None,
    levels: Mapping[str, float] | None = None,
    along: str = "step",
) -> str:
    """A value by step, with the step that was kept and any baselines."""
    with _plot(along, name) as plot:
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


def precision_recall(is_rare: Array, chances: Sequence[float], chosen: tuple[float, float]) -> str:
    """With the recall and the precision that the model's own threshold gives."""
    from sklearn.metrics import precision_recall_curve

    precision, recall, _ = precision_recall_curve(is_rare, chances, drop_intermediate=True)
    with _plot("recall", "precision") as plot:
        plot.axes.step(recall, precision, where="post", color=_BLUE)
        plot.axes.plot(*chosen, "o", color=_BLUE, label="this model")
        plot.axes.axhline(is_rare.mean(), color=_GREY, linestyle="--", label="guessing")
        plot.axes.legend(frameon=False)
        return plot.url()


def scatter(gold: Sequence[float], predicted: Sequence[float]) -> str:
    every = len(gold) // _MOST_POINTS + 1
    with _plot("label", "prediction") as plot:
        plot.axes.plot(*[[min(gold), max(gold)]] * 2, color=_GREY, linestyle="--")
        plot.axes.scatter(gold[::every], predicted[::every], 9, _BLUE, alpha=0.4, linewidths=0)
        return plot.url()


def score_against_speed(name: str, models: Sequence[Mapping[str, Any]]) -> str:
    """Each model in fp32, joined to itself in int8."""
    with _plot("rows a second (● fp32, ▲ int8)", name) as plot:
        for model in models:
            prefixes = [prefix for prefix in ("", "int8_") if f"{prefix}score" in model]
            x, y = ([model[p + key] for p in prefixes] for key in ("rows_per_second", "score"))
            (line,) = plot.axes.plot(x, y, marker="o", markevery=[0], label=f" {model['model']}")
            plot.axes.plot(x[1:], y[1:], marker="^", color=line.get_color())
        plot.axes.set_xscale("log")
        plot.axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(0, -0.2))
        return plot.url(fitted=True)


def intervals(name: str, arms: Mapping[str, tuple[Sequence[float], float | None]]) -> str:
    """Each arm's mean and its margin, beside the values that they come from."""
    with _plot(name, "", (4.6, 0.6 + 0.35 * len(arms))) as plot:
        for place, (values, margin) in enumerate(arms.values()):
            plot.axes.errorbar(np.mean(values), place, xerr=margin, fmt="o", color=_BLUE, capsize=3)
            plot.axes.scatter(values, [place + 0.25] * len(values), 9, _GREY, linewidths=0)
        plot.axes.set_yticks(range(len(arms)), list(arms))
        plot.axes.set_ylim(len(arms) - 0.4, -0.6)
        return plot.url(fitted=True)


def lines(
    x_label: str,
    y_label: str,
    series: Mapping[str, Sequence[tuple[float, float, float]]],
    kind: str = "svg",
) -> str:
    """A line for each series. Each point is x, y and the margin of y."""
    with _plot(x_label, y_label) as plot:
        for name, points in series.items():
            x, y, margins = zip(*points, strict=True)
            plot.axes.errorbar(x, y, margins if any(margins) else None, marker=".", label=name)
        plot.axes.legend(frameon=False)
        return plot.url(kind, fitted=True)


def attention_maps(maps: Array, tokens: Sequence[str]) -> str:
    """[layers, heads, queries, keys] as one sheet of squares."""
    layers, heads, size = maps.shape[:3]
    gap = size // 12 + 1
    framed = np.pad(maps, ((0, 0), (0, 0), (0, gap), (0, gap)), constant_values=np.nan)
    sheet = framed.transpose(0, 2, 1, 3).reshape(layers * (size + gap), -1)[:-gap, :-gap]
    side = min(max(12 / max(layers, heads), 0.8), 3)
    with _plot("head", "layer", (side * heads + 1, side * layers + 1)) as plot:
        # The root shows the small weights too.
        plot.axes.imshow(np.sqrt(sheet), cmap="viridis", vmin=0, vmax=1, interpolation="nearest")
        for axis, count in ((plot.axes.xaxis, heads), (plot.axes.yaxis, layers)):
            names = [str(number + 1) for number in range(count)]
            axis.set_ticks(np.arange(count) * (size + gap) + size / 2, names)
        plot.axes.grid(False)
        key = "In each square a row attends to the columns; brighter is more."
        caption = f"{key} {' '.join(tokens)}"
        plot.axes.set_title(textwrap.fill(caption, round(13 * side * heads)), loc="left", size=9)
        return plot.url("png", fitted=True)
