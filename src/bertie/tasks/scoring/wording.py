"""The words that people read in place of the keys of a result."""

from collections.abc import Mapping
from typing import Any

from bertie.progress import duration

_TITLES = {
    "examples": "rows",
    "overlap": "learnt rows that were left out",
    "majority_accuracy": "accuracy of the commonest label",
    "tfidf_accuracy": "accuracy of a word-counting model",
    "tfidf_f1": "F1 of a word-counting model",
    "tfidf_r2": "R² of a word-counting model",
    "chance_accuracy": "accuracy of guessing",
    "f1": "F1",
    "majority_f1": "F1 of the commonest label",
    "never_answering_f1": "F1 of never answering",
    "has_answer_f1": "F1 where there is an answer",
    "has_answer_exact_match": "exact match where there is an answer",
    "no_answer_accuracy": "accuracy where there is no answer",
    "macro_f1": "mean F1 of the labels",
    "tfidf_macro_f1": "mean F1 of a word-counting model",
    "matthews": "Matthews correlation (0 is chance)",
    "predicted_classes": "labels that it predicts",
    "entities_found": "entities that it found",
    "coverage": "share not flagged for review",
    "covered_precision": "share of those that is right",
    "out_of_scope_auroc": "chance that an in-scope text outranks another",
    "out_of_scope_recall": "share of out-of-scope texts that is flagged",
    "in_scope_recall": "share of in-scope texts that is not",
    "truncated": "rows that were cut",
    "pearson": "Pearson correlation",
    "spearman": "Spearman correlation",
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "r2": "variance explained (R²)",
    "mask_loss": "loss on [MASK]",
    "unigram_loss": "loss of word frequencies alone",
    "lr": "peak learning rate",
    "ndcg@10": "nDCG@10",
    "mrr@10": "MRR@10",
    "bm25_ndcg@10": "nDCG@10 of BM25, a word search",
    "bm25_mrr@10": "MRR@10 of BM25",
    "bm25_recall@100": "recall@100 of BM25",
    "first_stage_ndcg@10": "nDCG@10 before re-ranking",
    "agreement": "agreement with the original",
}
_PREFIXES = {"mlm": "masked-LM", "lm": "next-token", "nsp": "next-sentence", "sop": "order"}
PER_LABEL = {"precision": "precision", "recall": "recall", "f1": "F1", "support": "rows"}


def title(key: str) -> str:
    """The words for a metric or a setting."""
    if "/" in key:  # one column's
        metric, _, column = key.partition("/")
        return f"{title(metric)}: {column}"
    if key.endswith("_low"):
        return f"95% interval of the {title(key.removesuffix('_low'))}"
    first, *rest = key.split("_")
    return _TITLES.get(key, " ".join([_PREFIXES.get(first, first), *rest]))


def is_of_a_label(key: str) -> bool:
    return "/" in key and key.partition("/")[0] in PER_LABEL


def overall_scores(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The scores over all labels, by their titles, with the accuracy beside its baselines."""
    scores = {key: value for key, value in metrics.items() if not is_of_a_label(key)}
    scores.pop("optimistic", None)
    for name in [key.removesuffix("_low") for key in scores if key.endswith("_low")]:
        low, high = scores[f"{name}_low"], scores.pop(f"{name}_high")
        scores[f"{name}_low"] = f"{low:.3f} to {high:.3f}"
    if not scores.get("overlap"):
        scores.pop("overlap", None)
    first = ["examples", "overlap"]
    if "rare_label" in scores:
        first += ["rare_label", "recall", "precision", "f1", "f1_low", "average_precision"]
    first += ["accuracy", "accuracy_low", "majority_accuracy", "tfidf_accuracy"]
    return {title(key): scores[key] for key in (*first, *scores) if key in scores}


def label_scores(metrics: Mapping[str, Any]) -> list[list[Any]]:
    """A row for each label with its `PER_LABEL` scores, the weakest first."""
    names = [key.removeprefix("f1/") for key in metrics if key.startswith("f1/")]
    names.sort(key=lambda name: metrics[f"f1/{name}"])
    return [[name, *(metrics[f"{key}/{name}"] for key in PER_LABEL)] for name in names]


def candidate_table(summary: Mapping[str, Any]) -> tuple[list[str], list[list[Any]]]:
    """The titles and rows of a table of what fine-tuning tried."""
    metric, rows = summary["metric"], []
    for candidate in summary["candidates"]:
        valid = candidate["valid"] or {}
        name = "a probe" if candidate["method"] == "probe" else "fine-tuning"
        figures = [duration(candidate["seconds"]), valid.get("examples"), valid.get(metric)]
        outcome = "kept" if candidate["method"] == summary["method"] else ""
        rows.append([name, *figures, candidate.get("probe_score"), outcome])
    return ["tried", "time", "held-out rows", title(metric), "the probe on those rows", ""], rows


def start_table(summary: Mapping[str, Any]) -> tuple[list[str], list[list[Any]]]:
    """The titles and rows of a table of the starting models that the rows chose among."""
    rows = []
    for start in summary["models"]:
        outcome = "kept" if start["model"] == summary["model"] else ""
        figures = [start["layers"], duration(start["seconds"]), start["score"]]
        rows.append([start["model"], *figures, outcome])
    return ["base model", "best layer", "time", title(summary["metric"]), ""], rows


def student_table(summary: Mapping[str, Any]) -> tuple[list[str], list[list[Any]]]:
    """The titles and rows of a table of a teacher and its students."""
    rows = []
    for model in summary["students"]:
        fp32 = [model["score"], round(model["rows_per_second"])]
        int8: list[Any] = [None, None]
        if "int8_score" in model:
            int8 = [model["int8_score"], round(model["int8_rows_per_second"])]
        outcome = "kept" if model is summary["students"][-1] else ""
        rows.append([model["model"], *fp32, *int8, outcome])
    return ["model", title(summary["metric"]), "rows/s", "in int8", "rows/s", ""], rows
