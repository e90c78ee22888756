"""What labelled files hold and what is wrong with them, without loading a model's weights."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from bertie.datasets.checks import check_rows, repeats, report_findings, vocabulary_fit
from bertie.datasets.joining import file_facts, joined
from bertie.datasets.pair_files import MOST_MADE_UP, read_pairs
from bertie.datasets.pairs import ScoredPairs
from bertie.datasets.reading import require_labels, require_rows, task_named
from bertie.errors import InputError, Problem
from bertie.formats.sources import Source, each_source
from bertie.formats.tables.records import Dataset, Span, report_problems
from bertie.model.tokenizer import Tokenizer
from bertie.settings import CheckSettings, FinetuneSettings
from bertie.tasks.columns import Encoded
from bertie.workflows.finetune.base_models import starting_folders
from bertie.workflows.finetune.task import build_task, read_for_training, with_short_windows

_MOST_MEASURED = 20_000
_PERCENTILES = {"median": 50, "p95": 95, "max": 100}


def check(data: Source, **settings: Any) -> dict[str, Any]:
    """Reads `data` as `finetune` would. Bad rows are listed under `problems`, not raised."""
    options = CheckSettings.of(settings)
    files = read_for_training(data, options)
    for file in files or ():
        require_rows(file)
    if not files or files[0].reading.for_embedding:
        return _check_pairs(files[0] if files else each_source(data)[0], options)
    for file in files:
        if file.reading.why_unlabelled:
            require_labels(file)
    dataset = joined(files)
    if not (found := dataset.records):
        require_labels(dataset)
        report_problems(files[0].source, files[0].problems, skip=False)
        raise InputError(f"No row of {dataset.source} has a label. Label some, or check --label.")
    kind = task_named(dataset.reading.task)
    lenient = FinetuneSettings.shared_with(options, skip_bad_rows=True)
    start, folder = starting_folders(kind, found, lenient)[0]
    if start is not None and start.layers:
        lenient = with_short_windows(lenient, found, folder)
    # One correction teaches nothing alone, but it is meant to go beside other files.
    if dataset.table.written_by == "predict" and len({str(r.label) for r in found}) == 1:
        task = kind.for_gold(dataset).suited_to(dataset, folder)
    else:
        try:
            task = build_task(kind, dataset, lenient, folder)
        except InputError:
            for file in files:  # the rows that were left out are the likelier cause
                report_problems(file.source, file.problems, skip=False)
            raise
    records = dataset.records
    problems = [
        _listed(problem) | ({"file": file.source} if dataset.files else {})
        for file in files
        for problem in sorted({*file.problems})
    ]
    tokenizer, sample = folder.tokenizer, records[:: len(records) // _MOST_MEASURED + 1]
    whole = [" ".join([r.text, r.pair or "", max(r.choices, key=len, default="")]) for r in sample]
    is_paired = records[0].pair is not None or records[0].choices
    specials = tokenizer.pair_special_tokens if is_paired else 2
    lengths = np.array([len(ids) + specials for ids in tokenizer.ids(whole)])
    fit, repeated = vocabulary_fit(records, tokenizer), repeats(records)
    findings = [*check_rows(dataset), *fit.findings()]
    report_findings(dataset, findings)
    first = task.encode(records[:3], tokenizer)
    return {
        **_reading_facts(dataset),
        "task": kind.name,
        "examples": len(records),
        "unlabelled": len(dataset.unlabelled),
        "labels": dict(Counter(dataset.label_names).most_common()),
        "first_examples": [_as_seen(item, tokenizer) for item in first],
        "problems": problems,
        "warnings": list(map(_listed, findings)),
        "duplicates": len(repeated.duplicates),
        "conflicts": len(repeated.conflicts),
        "model": folder.name,
        "tokens": {name: int(np.percentile(lengths, at)) for name, at in _PERCENTILES.items()},
        "max_length": task.max_length,
        "truncated_share": float(np.mean([i.truncated for i in task.encode(sample, tokenizer)])),
        "unknown_rate": fit.unknown_rate,
        "pieces_a_word": fit.pieces_a_word,
        **file_facts(dataset),
    }


def _check_pairs(data: Source, options: CheckSettings) -> dict[str, Any]:
    """What an embedding model would learn from."""
    is_read = isinstance(data, Dataset)
    problems = sorted(data.problems) if is_read else []
    lenient = replace(options, skip_bad_rows=True) if is_read else options
    pairs = read_pairs(data, lenient, options.split or "train,test,dev", MOST_MADE_UP)
    found: dict[str, Any] = {"task": "embed", "examples": len(pairs)}
    found |= _reading_facts(data) if is_read else {}
    if isinstance(pairs, ScoredPairs):
        first = [{"text": r.text, "text_pair": r.pair, "label": r.label} for r in pairs.records[:3]]
    else:
        found |= {"queries": len(pairs), "documents": len(pairs.documents)}
        found["negatives"] = sum(len(query.negatives) for query in pairs.queries)
        first = [
            {"text": query.text, "text_pair": pairs.documents[number], "label": "match"}
            for query in pairs.queries[:3]
            for number in [n for n in query.relevant if n >= 0 and n != query.itself][:1]
        ]
    return found | {"first_examples": first, "problems": list(map(_listed, problems))}


def _reading_facts(dataset: Dataset) -> dict[str, Any]:
    files = dataset.files or [dataset]
    return {
        "format": dataset.table.format,
        "header": dataset.table.named,
        "written_by": dataset.table.written_by,
        "columns": dict(dataset.reading.columns),
        "unused_columns": list(
            dict.fromkeys(name for file in files for name in file.unused_columns)
        ),
        "conventions": dict(dataset.reading.conventions),
        "unchecked": len(dataset.unchecked),
    }


def _listed(problem: Problem) -> dict[str, Any]:
    return {"line": problem.line, "message": problem.message}


def _as_seen(item: Encoded, tokenizer: Tokenizer) -> dict[str, Any]:
    """An example with the tokens that the model reads, and the answer that it learns."""
    record, label = item.record, item.record.label
    if record.choices:
        label = record.choices[label]
    elif isinstance(label, list):
        label = [
            f"{record.text[part.start : part.end]} ({part.label})"
            if isinstance(part, Span)
            else part.text
            for part in label
        ]
    ids = item.sequences[0].ids.tolist() if item.sequences else []
    texts = {"text": record.text} | ({} if record.pair is None else {"text_pair": record.pair})
    label = list(label) if isinstance(label, tuple) else label
    texts |= {"file": record.file} if record.file else {}
    return {"line": record.line, **texts, "tokens": list(map(tokenizer.token, ids)), "label": label}
