"""Results on standard output, for people or as JSON."""

from collections.abc import Iterable, Mapping
from typing import Any

_PER_CLASS = ("precision", "recall", "f1", "support")
_MOST_CLASSES = 15
_MEANINGS = {
    "majority_accuracy": "baseline: always the commonest label",
    "majority_f1": "baseline: always the commonest label",
    "tfidf_accuracy": "baseline: a word-counting model",
    "tfidf_macro_f1": "baseline: a word-counting model",
    "chance_accuracy": "baseline: guessing",
    "never_answering_f1": "baseline",
    "macro_f1": "every label counts the same",
    "matthews": "0 is chance, 1 perfect",
    "calibration_error": "mean gap between a score and how often it is right",
    "coverage": "share of rows not flagged for review",
    "covered_precision": "share of those that are right",
}


def print_json(values: Iterable[Any]) -> None:
    from bertie.formats.writing import to_json

    for value in values:
        print(to_json(value))


def print_run(summary: Mapping[str, Any] | None, as_json: bool) -> None:
    from bertie.training.group import is_main_process

    if summary is not None and is_main_process():
        print_json([summary]) if as_json else _print_summary(summary)


def _print_summary(summary: Mapping[str, Any]) -> None:
    from bertie.progress import duration

    kept = summary.get("kept_step", summary["steps"])
    print(
        f"Trained {summary['steps']:,} steps in {duration(summary['seconds'])}, at "
        f"{summary['tokens_per_second']:,.0f} tokens/s."
        + f" Kept step {kept:,}."
        * (kept != summary["steps"])
    )
    if before := summary.get("valid_before"):
        after = summary["valid"]
        print("\nTraining text (optimistic)" if after["optimistic"] else "\nHeld-out text")
        print_table([["", "before", "after"], *([key, before[key], after[key]] for key in before)])
    elif valid := summary.get("valid"):
        caveat = " (optimistic: these rows also steered training, unlike a --test)" * valid.get(
            "optimistic", False
        )
        print(f"\nValidation{caveat}")
        print_metrics(valid, per_class="test" not in summary)
    if test := summary.get("test"):
        print("\nTest")
        print_metrics(test)


def print_metrics(metrics: Mapping[str, Any], per_class: bool = True) -> None:
    overall = {key: v for key, v in metrics.items() if "/" not in key and key != "optimistic"}
    if "accuracy_low" in overall:
        interval = f"{overall.pop('accuracy_low'):.3f} to {overall.pop('accuracy_high'):.3f}"
        first = {key: overall.pop(key) for key in ("examples", "accuracy")}
        rivals = {
            k: overall.pop(k) for k in ("majority_accuracy", "tfidf_accuracy") if k in overall
        }
        overall = first | {"  95% interval": interval} | rivals | overall
    print_table([[key, value] for key, value in overall.items()], _MEANINGS)
    names = [key.removeprefix("f1/") for key in metrics if key.startswith("f1/")]
    if not names or not per_class:
        return
    print()
    if len(names) > _MOST_CLASSES:
        print(f"  The {_MOST_CLASSES} weakest of {len(names)} labels; --json has all.")
        names = sorted(names, key=lambda name: metrics[f"f1/{name}"])[:_MOST_CLASSES]
    rows = [[name, *(metrics[f"{key}/{name}"] for key in _PER_CLASS)] for name in names]
    print_table([["label", *_PER_CLASS], *rows])


def print_check(found: Mapping[str, Any]) -> None:
    tokens = found["tokens"]
    columns = [
        [role.replace("_", " "), names if isinstance(names, str) else ", ".join(names)]
        for role, names in found["columns"].items()
    ]
    print_table(
        [
            *([key, found[key]] for key in ("task", "examples")),
            *columns,
            ["bad rows", len(found["problems"])],
            ["duplicate rows", found["duplicates"]],
            ["texts with two labels", found["conflicts"]],
            ["model", found["model"]],
            ["tokens: median, 95%, most", "{median:,}, {p95:,}, {max:,}".format(**tokens)],
            [f"cut at {found['max_length']} tokens", f"{found['truncated_share']:.1%}"],
            ["unknown tokens", f"{found['unknown_rate']:.2%}"],
        ]
    )
    counts = [[name, count] for name, count in found["labels"].items()]
    if len(counts) > 2 * _MOST_CLASSES:
        hidden = [f"({len(counts) - 2 * _MOST_CLASSES} more; --json has all)", ""]
        counts = [*counts[:_MOST_CLASSES], hidden, *counts[-_MOST_CLASSES:]]
    if counts:
        print()
        print_table([["label", "count"], *counts])


def print_glue(tasks: Mapping[str, Mapping[str, Any]]) -> None:
    rows: list[list[Any]] = [
        ["dev set", "score", "deviation", "majority accuracy", "rate", "metrics"]
    ]
    for name, row in tasks.items():
        metrics = ", ".join(f"{key} {value:.4f}" for key, value in row["metrics"].items())
        rate = f"{row['lr']:g}" if row["lr"] else "recipe"
        rows.append([name, row["score"], row["deviation"], row["majority_accuracy"], rate, metrics])
    print_table(rows)
    if any(row["optimistic"] for row in tasks.values()):
        print("\nEach rate was picked on the same dev set, so the scores are optimistic.")


def print_study(results: Mapping[str, Any], as_json: bool) -> None:
    from bertie.progress import duration
    from bertie.training.group import is_main_process

    if not is_main_process():
        return
    if as_json:
        print_json([results])
    elif results.get("dry_run"):
        costs = [
            [run["arm"], run["seed"], run["tokens"], duration(run["seconds"]), _size(run["bytes"])]
            for run in results["runs"]
        ]
        print_table([["arm", "seed", "tokens to pre-train", "time", "disk"], *costs])
        total = f"{duration(results['seconds'])} on this machine, and {_size(results['bytes'])}"
        print(f"\nStill to do: roughly {total} with the corpus and checkpoints.")
    else:
        for metric, lines in results["summary"].items():
            staged = len({line["arm"] for line in lines}) < len(lines)
            header = [metric, "mean", "seeds", "against", "difference", ""]
            print_table([header, *(_compared(line, staged) for line in lines)])
            print()
        print("± is a 95% interval over seeds. Differences are paired by seed.")


def _compared(line: Mapping[str, Any], staged: bool) -> list[Any]:
    def spread(mean: float | None, margin: float | None, sign: str = "") -> str:
        return (
            ""
            if mean is None
            else f"{mean:{sign}.4f}" + ("" if margin is None else f" ± {margin:.4f}")
        )

    return [
        line["arm"] + f" at {line['checkpoint']:.0%}" * staged,
        spread(line["mean"], line["margin"]),
        f"{len(line['values'])}" + f", {line['diverged']} diverged" * bool(line["diverged"]),
        line.get("compared_with", ""),
        spread(line.get("difference"), line.get("difference_margin"), "+"),
        line.get("verdict", ""),
    ]


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def print_inspection(found: Mapping[str, Any]) -> None:
    apart = ("examples", "residual", "without", "residual_without", "plots", "labels")
    facts = {key: value for key, value in found.items() if key not in apart}
    facts["heads"] = ", ".join(found["heads"]) or "none"
    facts["heads"] += f" ({len(found['labels'])} labels)" * (len(found["labels"]) > 1)
    facts["variations"] = ", ".join(f"{k}={v}" for k, v in found["variations"].items()) or "none"
    print_table([[key.replace("_", " "), value] for key, value in facts.items()])
    if "residual" in found:
        print("\nRank collapse: at a residual of 0, all tokens have become the same.")
        columns = {"residual": found["residual"]}
        if "without" in found:
            columns["without " + ", ".join(found["without"])] = found["residual_without"]
        by_layer = enumerate(zip(*columns.values(), strict=True))
        print_table([["layer", *columns], *([layer, *values] for layer, values in by_layer)])


def print_table(rows: list[list[Any]], remarks: Mapping[str, str] | None = None) -> None:
    cells = [[_shown(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        remark = [remarks[first]] if remarks and first in remarks else []
        print(f"  {first:{widths[0]}}", *map(str.rjust, rest, widths[1:]), *remark, sep="  ")


def _shown(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
