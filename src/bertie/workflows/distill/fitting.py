"""The part of distillation that needs torch: training one student on the teacher's lessons."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from bertie.batch import UNIT_WEIGHT, Array, Example, spread
from bertie.errors import InputError
from bertie.formats.tables.records import Record
from bertie.inference.pooling import MeanVectors
from bertie.inference.predictor import Predictor, decode_all, encode_all
from bertie.inference.runners import Runners
from bertie.model.folder import ModelFolder
from bertie.model.mean_layer import POOLER_GAIN, takes_mean_layer, with_mean_layer
from bertie.model.names import POOLER, Tensors
from bertie.model.sentence import DenseModule
from bertie.nn.device import pick_device, seeded, token_budget
from bertie.nn.network import Network
from bertie.outputs import Output
from bertie.settings import DistillSettings, InferenceSettings
from bertie.tasks.base import LOGITS, Arrays, Encoded, Task, TrainableTask
from bertie.tasks.classify import SCOPE, Classify
from bertie.tasks.embed import STATES, Embed, unit_length
from bertie.tasks.pooled import PooledTask, mean_logits
from bertie.tasks.regress import Regress
from bertie.training.plan import Plan
from bertie.training.probes.linear import LinearHead, Rows, centroids
from bertie.training.run import Run
from bertie.workflows.distill.targets import TEMPERATURE, student_examples
from bertie.workflows.distill.teacher import VECTOR, Teacher
from bertie.workflows.finetune.candidate import head_tensors
from bertie.workflows.finetune.embedder.fitting import (
    EmbeddingNetwork,
    embedder_of,
    fit,
    vector_output,
)
from bertie.workflows.finetune.recipes import plan_of, size_ratio, with_dropout

_VECTOR_SHARE = 10.0  # the teacher's pooled vector says more of a text than its answer does
_FITTED_ROWS = 4000
_FEWEST_STEPS = 200


class Student(NamedTuple):
    """A trained student, which has no folder of its own yet."""

    folder: ModelFolder  # its starting model's, with its own config
    task: Task
    tensors: Tensors
    facts: dict[str, Any]


def teach(
    teacher: Teacher,
    start: ModelFolder,
    records: Sequence[Record],
    lessons: Sequence[Arrays],
    options: DistillSettings,
    run: Run,
) -> Student:
    longest = min(teacher.task.max_length, start.trained_length)
    task = replace(teacher.task, max_length=longest)
    if isinstance(task, TrainableTask):
        return _teach_task(
            replace(task, head="linear", layers=(-1,), combine="join"),
            start,
            records,
            lessons,
            options,
            run,
        )
    assert isinstance(task, Embed)
    return _teach_vectors(task, start, records, lessons, options, run)


def _teach_task(
    task: TrainableTask,
    start: ModelFolder,
    records: Sequence[Record],
    lessons: Sequence[Arrays],
    options: DistillSettings,
    run: Run,
) -> Student:
    if isinstance(task, Classify):
        task = replace(task, centroids=False, out_of_scope_below=None)
    task.check(start.config, start.tokenizer)
    config, items = start.config, encode_all(task, records, start.tokenizer)
    tensors = {name: x for name, x in start.tensors().items() if not name.startswith("heads.")}
    (output,) = task.outputs(config)
    outputs = [
        replace(output, temperature=TEMPERATURE) if output.loss in ("softmax", "group") else output
    ]
    if isinstance(task, PooledTask) and VECTOR in lessons[0]:
        centre = np.mean([lesson[VECTOR] for lesson in lessons], 0)
        lessons = [{**lesson, VECTOR: lesson[VECTOR] - centre} for lesson in lessons]
        outputs.append(
            Output(
                name=VECTOR,
                size=centre.shape[1],
                mixer="pooler",
                loss="cosine",
                share=_VECTOR_SHARE,
            )
        )
    if isinstance(task, Regress):  # another's model does not know its targets' spread
        values = np.concatenate([lesson[LOGITS] for lesson in lessons])
        outputs[0] = replace(output, scale=float(values.std()) or 1.0, shift=float(values.mean()))

    # The mean of the tokens is a better start than [CLS], where transformers can compute it.
    reads_mean = isinstance(task, PooledTask) and takes_mean_layer(config)
    reads_mean = reads_mean and not with_mean_layer(config, {})[0].variations
    if reads_mean:
        config, tensors = with_mean_layer(config, tensors)
        # A probe's vector is short, and Adam's steps do not grow with the weights that it needs.
        outputs = [o if o.loss == "squared" else replace(o, scale=1 / POOLER_GAIN) for o in outputs]
        vectors = MeanVectors(start, options, run.group)(spread(items, _FITTED_ROWS))
        for own in outputs:
            wanted = np.concatenate([lesson[own.name] for lesson in spread(lessons, _FITTED_ROWS)])
            tensors |= head_tensors(own.name, _least_squares(vectors, wanted))

    device = pick_device(run.group.device_name(options.device))
    with seeded(device, options.seed):
        network = Network.from_tensors(
            with_dropout(config, options.dropout or 0.0),
            outputs,
            tensors,
            start.name,
            ("heads.", POOLER),
        )
    if reads_mean:
        network.freeze_mean_layer()
    examples = [
        e for pair in zip(items, lessons, strict=True) for e in student_examples(task, *pair)
    ]
    facts = fit(
        network.to(device),
        examples,
        _plan(start, len(examples), device, options),
        start.name,
        options,
        run,
    )
    tensors = {
        n: x for n, x in network.to_tensors().items() if not n.startswith(f"heads.{VECTOR}.")
    }
    student = Student(start.with_config(config, reads_mean), task, tensors, facts)
    return _with_scope_head(student, items, lessons, options, run) if reads_mean else student


def _with_scope_head(
    student: Student,
    items: Sequence[Encoded],
    lessons: Sequence[Arrays],
    options: DistillSettings,
    run: Run,
) -> Student:
    """Each label's mean vector, from the texts that the teacher gives that label."""
    if not isinstance(student.task, Classify):
        return student
    settings = InferenceSettings(device=run.group.device_name(options.device))
    runner = Runners(student.folder, student.tensors).get(
        (Output(name=LOGITS, mixer="pooler"),), settings
    )
    own = [
        pair for pair in zip(items, lessons, strict=True) if pair[0].record.line
    ]  # no variations
    items, lessons = zip(*spread(own, 5 * _FITTED_ROWS), strict=True)
    results = run.group.map(Predictor(student.task, student.folder.tokenizer, runner).run, items)
    labels = np.eye(len(student.task.labels))[[lesson[LOGITS].argmax() for lesson in lessons]]
    rows = Rows(
        np.stack([mean_logits(result) for result in results]).astype(np.float32),
        labels,
        np.ones(len(labels)),
    )
    tensors = student.tensors | head_tensors(SCOPE, centroids(rows))
    return student._replace(task=replace(student.task, centroids=True), tensors=tensors)


def _teach_vectors(
    task: Embed,
    start: ModelFolder,
    records: Sequence[Record],
    lessons: Sequence[Arrays],
    options: DistillSettings,
    run: Run,
) -> Student:
    """The student's vectors lie in the teacher's space, through one dense module."""
    pooling = "mean" if task.pooling == "max" else task.pooling
    bare = replace(task, layers=(-1,), dense=(), dimensions=None, normalize=False, pooling=pooling)
    bare.check(start.config, start.tokenizer)
    items, wanted = (
        encode_all(bare, records, start.tokenizer),
        np.concatenate([own[VECTOR] for own in lessons]),
    )
    tensors = start.tensors()
    predictor = Predictor(
        bare, start.tokenizer, embedder_of(start, bare, tensors, options, run.group).runner
    )
    sample = spread(items, _FITTED_ROWS)
    vectors = [
        row["embedding"] for row in decode_all(bare, sample, run.group.map(predictor.run, sample))
    ]
    # At the length of the student's own vectors, so that the module's weights suit Adam's steps.
    length = np.linalg.norm(vectors, axis=1).mean()
    head = _least_squares(
        np.stack(vectors), length * unit_length(np.stack(spread(list(wanted), _FITTED_ROWS)))
    )
    task = replace(
        bare, dense=(DenseModule(head.weight, head.bias),), normalize=True, similarity="cosine"
    )

    options = replace(options, dropout=options.dropout or 0.0)
    network = EmbeddingNetwork(start, task, vector_output(task, "cosine"), options, run.group)
    examples = [
        Example([item.sequences[0]], {STATES: vector[None]}, {STATES: UNIT_WEIGHT})
        for item, vector in zip(items, wanted, strict=True)
    ]
    plan = _plan(start, len(examples), network.network.device, options)
    facts = fit(network.network, examples, plan, start.name, options, run)
    return Student(start, *network.weights(), facts)


def _least_squares(vectors: Array, wanted: Array) -> LinearHead:
    """A head that starts as near to the teacher as the untrained student's vectors allow."""
    from sklearn.linear_model import Ridge

    fitted = Ridge(alpha=float(vectors.var(0).sum()) + 1e-9).fit(vectors, wanted)
    weight = np.atleast_2d(fitted.coef_).astype(np.float32, order="C")
    return LinearHead(weight, np.atleast_1d(fitted.intercept_).astype(np.float32))


def _plan(
    start: ModelFolder, examples: int, device: torch.device, options: DistillSettings
) -> Plan:
    """A smaller student takes more passes at a higher rate, and a larger file fewer passes."""
    if not examples:
        raise InputError("The files have no text that a student could learn from. Check them.")
    ratio, batch_size = size_ratio(start.config), options.batch_size or min(32, examples)
    epochs = options.epochs or min(max(1.2 * ratio**0.32 * (10_000 / examples) ** 0.5, 1), 20)
    steps = max(math.ceil(epochs * examples / batch_size), 1 if options.epochs else _FEWEST_STEPS)
    budget = token_budget(start.config, device, options.checkpoint_activations)
    return plan_of(options, device, steps, batch_size, min(1e-4 * ratio**0.43, 2e-3), budget)
