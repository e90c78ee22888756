"""Results on standard output, for people or as JSON.

What needs NumPy is imported where it is used, so that --help stays quick.
"""

import shlex
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bertie.group import is_main_process
from bertie.progress import duration

_FEW_ROWS, _MOST_CLASSES, _WIDTH = 8, 15, 88


def print_json(values: Iterable[Any]) -> None:
    from bertie.formats.writing import to_json

    for value in values:
        print(to_json(value))


def show(result: Any, as_json: bool, in_words: Callable[[Any], None] | None = None) -> None:
    """Prints a command's result. Under `torchrun`, only the first process does."""
    if is_main_process() and as_json:
        print_json([result])
    elif is_main_process() and in_words is not None:
        in_words(result)


def print_verdict(summary: Mapping[str, Any], out: Path, task: str | None) -> None:
    """One small table, the verdict and the next command. The report and the JSON have the rest."""
    from bertie.tasks.scoring.wording import PER_LABEL, label_scores, overall_scores

    scores = summary.get("test") or summary.get("valid") or {}
    if "verdict" not in summary:  # as for an embedding model, whose scores before and after say it
        print_run(summary)
    elif "typical_texts" in summary and not scores:
        _print_classes(summary["label_shares"], summary["typical_texts"])
    elif rows := label_scores(scores):
        header = "label" if len(rows) <= _FEW_ROWS else f"the weakest of {len(rows):,} labels"
        print_table([[header, *PER_LABEL.values()], *rows[:_FEW_ROWS]])
    else:
        print_table([list(row) for row in overall_scores(scores).items()][:_FEW_ROWS])
    if "verdict" in summary:
        print("\n" + textwrap.fill(summary["verdict"], _WIDTH, break_on_hyphens=False))
    verb = (
        'search {} "A query" --corpus FILE'
        if task == "embed"
        else "predict {} --input FILE --out predictions.csv"
    )
    print(f"\nNext: bertie {verb.format(shlex.quote(str(out)))}")


def print_run(summary: Mapping[str, Any]) -> None:
    from bertie.tasks.scoring.wording import candidate_table, start_table, student_table

    steps, speed = summary["steps"], summary["tokens_per_second"]
    if "verdict" in summary:
        print(textwrap.fill(summary["verdict"], _WIDTH, break_on_hyphens=False), end="\n\n")
    if len(summary.get("models", ())) > 1:
        header, rows = start_table(summary)
        print_table([header, *rows])
        print()
    if len(summary.get("candidates", ())) > 1 and "students" not in summary:
        header, rows = candidate_table(summary)
        print_table([header, *rows])
    elif steps:
        time = duration(summary["seconds"])
        print(f"Trained {steps:,} steps in {time}, at {speed:,.0f} tokens/s.")
    else:
        print(f"Fitted a probe in {duration(summary['seconds'])}.")
    if summary.get("method") == "none":
        print("Kept the starting model.")
    elif summary["kept_step"] != steps:
        print(f"Kept the weights of step {summary['kept_step']:,}.")
    if "students" in summary:
        header, rows = student_table(summary)
        print()
        print_table([header, *rows])
    valid = summary.get("valid")
    if before := summary.get("valid_before"):
        is_training = summary["valid"]["optimistic"] and "method" not in summary
        print("\nTraining text (optimistic)" if is_training else "\nHeld-out text")
        _print_change(before, summary["valid"])
    elif valid:
        caveat = " (optimistic: these rows also steered training, unlike a --test)"
        heading = "\nCross-validation" if "folds" in summary else "\nValidation"
        print(heading + caveat if valid.get("optimistic") else heading)
        print_metrics(valid, per_label="test" not in summary)
    if before := summary.get("test_before") or summary.get("teacher", {}).get("test"):
        print("\nTest")
        _print_change(before, summary["test"], "teacher" in summary)
    elif test := summary.get("test"):
        print("\nTest (optimistic)" if test.get("optimistic") else "\nTest")
        print_metrics(test)


def _print_classes(shares: Mapping[str, float], typical: Mapping[str, Sequence[str]]) -> None:
    """The largest classes, each with its share of the texts and those that are most typical."""
    for label in sorted(shares, key=shares.__getitem__, reverse=True)[:_MOST_CLASSES]:
        print(f"  {label} ({shares[label]:.0%})")
        for text in typical[label][:2]:
            print(f"      {_shortened(text)}")
    if len(shares) > _MOST_CLASSES:
        print(f"  --json has all {len(shares):,} classes.")


def _shortened(text: str) -> str:
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * _WIDTH]).split())
    return line if len(line) <= _WIDTH else line[: _WIDTH - 3] + "..."


def _print_change(
    before: Mapping[str, Any], after: Mapping[str, Any], is_student: bool = False
) -> None:
    from bertie.tasks.scoring.wording import overall_scores

    old = overall_scores(before)
    names = ("teacher", "student") if is_student else ("before", "after")
    print_table([["", *names], *([k, old.get(k), v] for k, v in overall_scores(after).items())])


def print_metrics(metrics: Mapping[str, Any], per_label: bool = True) -> None:
    from bertie.tasks.scoring.wording import PER_LABEL, label_scores, overall_scores

    print_table([list(row) for row in overall_scores(metrics).items()])
    rows = label_scores(metrics)
    if rows and per_label:
        print()
        if len(rows) > _MOST_CLASSES:
            print(f"  The {_MOST_CLASSES} weakest of {len(rows)} labels; --json has all.")
        print_table([["label", *PER_LABEL.values()], *rows[:_MOST_CLASSES]])


def print_comparison(report: Mapping[str, Any]) -> None:
    from bertie.tasks.scoring.wording import overall_scores

    print(textwrap.fill(report["explanation"], _WIDTH, break_on_hyphens=False), end="\n\n")
    before = overall_scores(report["against"])
    after = overall_scores({key: report[key] for key in report["against"] if key in report})
    print_table([["", "against", "this model"], *([k, before[k], v] for k, v in after.items())])
    if worse := report["worse_labels"]:
        rows = [list(label.values()) for label in worse[:_MOST_CLASSES]]
        print(f"\nLabels that got worse: {len(worse):,}")
        print_table([["label", "F1 before", "after", "rows"], *rows])


def print_groups(found: Sequence[Mapping[str, Any]]) -> None:
    """The largest groups. Each one's first row is its most typical."""
    firsts = {row["group"]: row for row in reversed(found) if row["group"]}
    for number in sorted(firsts)[:_MOST_CLASSES]:
        row = firsts[number]
        print(f"  {number:>2}. {row['suggested']} ({row['group_size']:,} texts)")
        print(f"      {_shortened(row['text'])}")
    if len(firsts) > _MOST_CLASSES:
        print(f"  The sheet has all {len(firsts):,} groups.")


def print_check(found: Mapping[str, Any]) -> None:
    if found["task"] == "embed":
        _print_checked_pairs(found)
        return
    tokens = found["tokens"]
    print_table(
        [
            *([key, found[key]] for key in ("task", "examples", "unlabelled")),
            *_reading_rows(found),
            ["bad rows", len(found["problems"])],
            ["duplicate rows", found["duplicates"]],
            ["texts with two labels", found["conflicts"]],
            ["tokens counted for", found["model"]],
            ["tokens: median, 95%, most", "{median:,}, {p95:,}, {max:,}".format(**tokens)],
            [f"cut at {found['max_length']} tokens", f"{found['truncated_share']:.1%}"],
            ["unknown tokens", f"{found['unknown_rate']:.2%}"],
        ]
    )
    if files := found.get("files"):
        print()
        rows = [[file["file"], file["examples"], len(file["labels"])] for file in files]
        print_table([["file", "rows", "labels"], *rows])
        print(f"  Rows to which a later file gives another label: {found['relabelled']:,}")
    counts = [[name, count] for name, count in found["labels"].items()]
    if len(counts) > 2 * _MOST_CLASSES:
        hidden = [f"({len(counts) - 2 * _MOST_CLASSES} more; --json has all)", ""]
        counts = [*counts[:_MOST_CLASSES], hidden, *counts[-_MOST_CLASSES:]]
    if counts:
        print()
        print_table([["label", "count"], *counts])
    print("\nThe first examples, as the model will see them")
    for example in found["first_examples"]:
        label = example["label"]
        label = ", ".join(label) or "none" if isinstance(label, list) else label
        place = f"{example['line']} of {example['file']}" if "file" in example else example["line"]
        print(f"  line {place}: {textwrap.shorten(' '.join(example['tokens']), 300)}")
        print(f"    learns: {label}")


def _reading_rows(found: Mapping[str, Any]) -> list[list[Any]]:
    """What a table was taken to mean. A folder of documents has none of this."""
    if "columns" not in found:
        return []
    rows = [["format", found["format"] + ("" if found["header"] else ", with no header")]]
    for role, names in (found["columns"] | {"columns left out": found["unused_columns"]}).items():
        rows.append([role.replace("_", " "), names if isinstance(names, str) else ", ".join(names)])
    rows += [
        [name.replace("_", " "), str(how)] for name, how in found["conventions"].items() if how
    ]
    rows.append(["guesses that nobody has checked", found["unchecked"]])
    return [row for row in rows if row[1]]


def _print_checked_pairs(found: Mapping[str, Any]) -> None:
    counts = ("queries", "documents", "negatives") if "queries" in found else ("examples",)
    rows = [[key, found[key]] for key in ("task", *counts)]
    print_table([*rows, *_reading_rows(found), ["bad rows", len(found["problems"])]])
    print("\nThe first pairs")
    for pair in found["first_examples"]:
        print(f"  {textwrap.shorten(pair['text'], 300)}")
        print(f"    {pair['label']}: {textwrap.shorten(pair['text_pair'], 300)}")


def print_glue(results: Mapping[str, Any]) -> None:
    tasks = results["tasks"]
    header = ["dev set", "score", "deviation", "majority accuracy", "rate", "metrics"]
    rows = []
    for name, row in tasks.items():
        metrics = ", ".join(f"{key} {value:.4f}" for key, value in row["metrics"].items())
        rate = f"{row['lr']:g}" if row["lr"] else "recipe"
        rows.append([name, row["score"], row["deviation"], row["majority_accuracy"], rate, metrics])
    print_table([header, *rows])
    if any(row["optimistic"] for row in tasks.values()):
        print("\nEach rate was picked on the same dev set, so the scores are optimistic.")


def print_study(results: Mapping[str, Any]) -> None:
    if results.get("dry_run"):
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
            header = [metric, "mean", "seeds", "over its control", "against", "difference", ""]
            print_table([header, *(_compared(line, staged) for line in lines)])
            if metric in results["inconclusive"]:
                print("  Pre-training is not clearly better than none, so no arm is ranked.")
            print()
        print("± is a 95% interval over seeds. Differences are paired by seed.")


def _compared(line: Mapping[str, Any], staged: bool) -> list[Any]:
    seeds, diverged = len(line["values"]), line["diverged"]
    gain = line.get("over_control", {})
    share = line["checkpoint"]  # 0 for a control
    return [
        f"{line['arm']} at {share:.0%}" if staged and share else line["arm"],
        _with_margin(line["mean"], line["margin"], ".4f"),
        f"{seeds}, {diverged} diverged" if diverged else seeds,
        _with_margin(gain.get("difference"), gain.get("difference_margin"), "+.4f"),
        line.get("compared_with", ""),
        _with_margin(line.get("difference"), line.get("difference_margin"), "+.4f"),
        line.get("verdict", ""),
    ]


def _with_margin(mean: float | None, margin: float | None, style: str) -> str:
    if mean is None:
        return ""
    return f"{mean:{style}}" if margin is None else f"{mean:{style}} ± {margin:.4f}"


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def print_inspection(found: Mapping[str, Any]) -> None:
    apart = ("examples", "residual", "without", "residual_without", "plots", "labels")
    facts = {key: value for key, value in found.items() if key not in apart}
    facts["heads"] = ", ".join(found["heads"]) or "none"
    if len(found["labels"]) > 1:
        facts["heads"] += f" ({len(found['labels'])} labels)"
    facts["variations"] = ", ".join(f"{k}={v}" for k, v in found["variations"].items()) or "none"
    print_table([[key.replace("_", " "), value] for key, value in facts.items()])
    if "residual" in found:
        print("\nRank collapse: at a residual of 0, all tokens have become the same.")
        columns = {"residual": found["residual"]}
        if "without" in found:
            columns["without " + ", ".join(found["without"])] = found["residual_without"]
        by_layer = enumerate(zip(*columns.values(), strict=True))
        print_table([["layer", *columns], *([layer, *values] for layer, values in by_layer)])


def print_table(rows: list[list[Any]]) -> None:
    cells = [[_shown(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        print(f"  {first:{widths[0]}}", *map(str.rjust, rest, widths[1:]), sep="  ")


def _shown(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
