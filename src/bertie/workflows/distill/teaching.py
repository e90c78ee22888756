"""Training one student on the teacher's soft targets."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bertie.batch import Array, spread
from bertie.errors import InputError
from bertie.formats.tables.records import Record
from bertie.inference.pooling import MeanVectors
from bertie.inference.predictor import decode_all, encode_all
from bertie.inference.trained import AnyTask, TrainedModel
from bertie.model.folder import ModelFolder
from bertie.model.probe_pooler import POOLER_GAIN
from bertie.model.sentence import DenseModule
from bertie.outputs import Output
from bertie.tasks.base import LOGITS, TrainableTask
from bertie.tasks.classify import Classify
from bertie.tasks.columns import Arrays, Encoded
from bertie.tasks.embed import Embed, unit_length
from bertie.tasks.teaching import SOFT_TEMPERATURE, VECTOR, Teachable
from bertie.training.calibration import Supervised, with_centroids
from bertie.training.fit import fit_examples
from bertie.training.probes.linear import LinearHead
from bertie.training.run import Run
from bertie.workflows.finetune.recipes import plan_of, size_ratio

_VECTOR_SHARE = 10.0  # the teacher's pooled vector says more of a text than its answer does
_FITTED_ROWS = 4000
_FEWEST_STEPS = 200


def teach_answers(
    task: TrainableTask,
    start: ModelFolder,
    records: Sequence[Record],
    targets: Sequence[Arrays],
    run: Run,
) -> tuple[Supervised, dict[str, Any]]:
    """A student for a task with labels, and its steps and time."""
    task.check(start.config, start.tokenizer)
    items = encode_all(task, records, start.tokenizer)
    (output,) = task.outputs(start.config)
    if output.loss == "squared":  # another's model does not know its targets' spread
        values = np.concatenate([taught[LOGITS] for taught in targets])
        output = replace(output, scale=float(values.std()) or 1.0, shift=float(values.mean()))
    elif output.loss != "sigmoid":
        output = replace(output, temperature=SOFT_TEMPERATURE)
    outputs = [output]
    if VECTOR in targets[0]:
        centre = np.mean([taught[VECTOR] for taught in targets], 0)
        targets = [{**taught, VECTOR: taught[VECTOR] - centre} for taught in targets]
        vector = Output(name=VECTOR, size=centre.shape[1], mixer="pooler", loss="cosine")
        outputs.append(replace(vector, share=_VECTOR_SHARE))

    # The mean of the tokens is a better start than [CLS], where transformers can compute it.
    student = TrainedModel.of(start, task, run.options, run.group)
    pooling = student.with_mean_pooling()
    if task.reads_whole_texts and not (start.config.variations or pooling.config.variations):
        # A probe's vector is short, and Adam's steps do not grow with the weights that it needs.
        outputs = [o if o.loss == "squared" else replace(o, scale=1 / POOLER_GAIN) for o in outputs]
        vectors = MeanVectors(start, run.options, run.group)(spread(items, _FITTED_ROWS))
        sample = spread(targets, _FITTED_ROWS)
        wanted = {o.name: np.concatenate([taught[o.name] for taught in sample]) for o in outputs}
        student = pooling.with_heads({n: _least_squares(vectors, x) for n, x in wanted.items()})

    student, facts = _fitted(student, start, outputs, items, targets, run)
    tensors = {n: x for n, x in student.tensors.items() if not n.startswith(f"heads.{VECTOR}.")}
    student = replace(student, tensors=tensors)
    if isinstance(task, Classify):  # from the user's own texts, as the teacher labels them
        pairs = [pair for pair in zip(items, targets, strict=True) if pair[0].record.line]
        labelled = [
            replace(item, record=Record("", label=task.labels[taught[LOGITS].argmax()]))
            for item, taught in spread(pairs, 5 * _FITTED_ROWS)
        ]
        student = with_centroids(student, labelled)
    return student, facts


def teach_vectors(
    task: Embed, start: ModelFolder, records: Sequence[Record], targets: Sequence[Arrays], run: Run
) -> tuple[TrainedModel[Embed], dict[str, Any]]:
    """A student whose vectors lie in the teacher's space, through one dense module."""
    pooling = "mean" if task.pooling == "max" else task.pooling
    task = replace(task, layers=(-1,), dense=(), dimensions=None, normalize=False, pooling=pooling)
    task.check(start.config, start.tokenizer)
    student = TrainedModel.of(start, task, run.options, run.group)
    items = encode_all(task, records, start.tokenizer)
    sample = spread(items, _FITTED_ROWS)
    vectors = np.stack([row["embedding"] for row in decode_all(task, sample, student.run(sample))])
    wanted = np.concatenate([taught[VECTOR] for taught in spread(targets, _FITTED_ROWS)])
    # At the length of the student's own vectors, so that the module's weights suit Adam's steps.
    head = _least_squares(vectors, np.linalg.norm(vectors, axis=1).mean() * unit_length(wanted))
    task = replace(task, dense=(DenseModule(*head),), normalize=True, similarity="cosine")
    outputs = [task.training_output("cosine")]
    return _fitted(replace(student, task=task), start, outputs, items, targets, run)


def _least_squares(vectors: Array, wanted: Array) -> LinearHead:
    """A head that starts as near to the teacher as the untrained student's vectors allow."""
    from sklearn.linear_model import Ridge

    fitted = Ridge(alpha=float(vectors.var(0).sum()) + 1e-9).fit(vectors, wanted)
    weight = np.atleast_2d(fitted.coef_).astype(np.float32, order="C")
    return LinearHead(weight, np.atleast_1d(fitted.intercept_).astype(np.float32))


def _fitted(
    student: TrainedModel[AnyTask],
    start: ModelFolder,
    outputs: Sequence[Output],
    items: Sequence[Encoded],
    targets: Sequence[Arrays],
    run: Run,
) -> tuple[TrainedModel[AnyTask], dict[str, Any]]:
    """The student, trained. A smaller one takes more passes, at a higher rate."""
    options, ratio = run.options, size_ratio(start.config)
    assert isinstance(student.task, Teachable)
    examples = [e for each in map(student.task.soft_examples, items, targets) for e in each]
    if not (count := len(examples)):
        raise InputError("The files have no text that a student could learn from. Check them.")
    batch_size = options.batch_size or min(32, count)
    epochs = options.epochs or min(max(1.2 * ratio**0.32 * (10_000 / count) ** 0.5, 1), 20)
    steps = max(math.ceil(epochs * count / batch_size), 1 if options.epochs else _FEWEST_STEPS)
    rate = min(1e-4 * ratio**0.43, 2e-3)
    plan = plan_of(run, steps, batch_size, rate, run.token_budget(start.config))
    return fit_examples(student, outputs, examples, plan, run, options.dropout or 0.0)
