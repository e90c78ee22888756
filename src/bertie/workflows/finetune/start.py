"""What a fine-tuning run starts from, and what must be the same for it to be resumed."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from bertie.batch import Array
from bertie.formats.tables.records import Record
from bertie.inference.model_tasks import trained_task
from bertie.model.names import POOLER, Tensors
from bertie.notes import note
from bertie.tasks.classify import SCOPE
from bertie.training.plan import Plan
from bertie.training.run import Run, digest
from bertie.workflows.finetune.job import Job
from bertie.workflows.finetune.recipes import plan_finetuning, with_dropout


def starting_tensors(job: Job) -> Tensors:
    """The model's weights, with its head only if that is for the same labels."""
    keeps_head = job.task.continuing(trained_task(job.folder), job.folder.config)
    dropped = f"heads.{SCOPE}." if keeps_head else "heads."
    return {name: x.copy() for name, x in job.tensors.items() if not name.startswith(dropped)}


def begin(job: Job, run: Run) -> dict[str, Any] | None:
    """Records what defines the run. Returns its summary if it has already ended."""
    plan, options, folder = None, job.options, job.folder
    if job.method != "probe":
        plan = planned(job, run, job.fine_tuned_rows)
    tensors = starting_tensors(job)
    if plan and any(name.startswith("heads.") for name in tensors):
        note(f"{folder.name} has a head for these labels, which is trained further.")
    elif plan and trained_task(folder) is not None:
        note(f"{folder.name} has a head for other labels, so a new one is trained.")
    pools = job.task.outputs(folder.config)[0].mixer == "pooler"
    if plan and pools and not job.starts_from_probe and POOLER + "weight" not in tensors:
        note(f"{folder.name} has no pooler, so a new one is trained.")

    items = job.rows(job.fine_tuned_rows)
    held = job.rows(job.folds[0].held) if len(job.folds) == 1 else []
    examples = [example for item in items for example in job.task.examples(item)]
    return run.begin(
        plan,
        data=digest(sequence.ids for item in (*items, *held) for sequence in item.sequences),
        labels=digest(a for e in examples for a in (*e.targets.values(), *e.weights.values())),
        validation=digest_of_records([item.record for item in held]),
        test=digest_of_records(job.tested),
        extras=digest_of_records([*job.unlabelled, *job.descriptions, *job.out_of_scope]),
        model=digest(tensors[name] for name in sorted(tensors)),
        task=job.task.to_config(),
        method=job.method,
        folds=len(job.folds),
        keep_overlap=job.keeps_overlap,
        seed=options.seed,
        label_names=options.label_names,
        freeze=options.freeze,
        **asdict(with_dropout(folder.config, options.dropout)),
    )


def digest_of_records(records: Sequence[Record]) -> str:
    return digest(np.frombuffer(ascii((r.content, r.label)).encode(), np.uint8) for r in records)


def planned(job: Job, run: Run, rows: Array) -> Plan:
    """The plan by which a network learns these rows."""
    from bertie.nn.device import pick_device, token_budget  # late, as a probe needs no torch
    from bertie.nn.precision import pick_precision

    options, config = job.options, job.folder.config
    device = pick_device(run.group.device_name(options.device))
    options = replace(options, precision=pick_precision(options.precision, device))
    examples = sum(len(job.task.examples(item)) for item in job.rows(rows))
    budget = token_budget(config, device, options.checkpoint_activations)
    return plan_finetuning(options, job.task, config, examples, budget, job.starts_from_probe)
