"""What the server counts, in Prometheus' form."""

import collections
import os
from functools import partial
from itertools import chain

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
    multiprocess,
)

from bertie.inference.bulk import FLAGS
from bertie.serving.workers import SHARED_METRICS
from bertie.tasks.columns import Answers


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        counter = partial(Counter, registry=self._registry)
        histogram = partial(Histogram, registry=self._registry)
        gauge = partial(Gauge, registry=self._registry, multiprocess_mode="livesum")
        self.requests = counter("bertie_requests", "Requests.", ["route", "status"])
        self.seconds = histogram("bertie_request_seconds", "Their time.", ["route"])
        self.reloads = counter("bertie_reloads", "Changes of model.", ["outcome"])
        self._tokens = counter("bertie_tokens", "Tokens computed.")
        sizes = [2**power for power in range(11)]
        self._inputs = histogram("bertie_batch_inputs", "Inputs run together.", buckets=sizes)
        self.waiting = gauge("bertie_queue_inputs", "Inputs that wait.")
        self._predictions = counter("bertie_predictions", "Inputs answered.")
        self._labels = counter("bertie_predicted_labels", "By label.", ["label"])
        self._flags = counter("bertie_flagged", "Predictions with a flag.", ["flag"])
        for flag in FLAGS:
            self._flags.labels(flag)  # a share needs its 0 too

    def count_round(self, inputs: int, tokens: int, waiting: int) -> None:
        self._inputs.observe(inputs)
        self._tokens.inc(tokens)
        self.waiting.set(waiting)

    def count_predictions(self, answers: Answers, by_label: bool) -> None:
        """Counts the model's labels and flags, and never a user's text."""
        self._predictions.inc(len(answers))
        labels = [*filter(None, answers.column("label")), *chain(*answers.column("labels", ()))]
        labels += [entity["label"] for entity in chain(*answers.column("entities", ()))]
        for targets in answers.column("targets", {}):
            labels += [f"{column}={answer['label'] or ''}" for column, answer in targets.items()]
        for label, count in collections.Counter(labels if by_label else ()).items():
            self._labels.labels(label).inc(count)
        for flag in answers.columns.keys() & FLAGS:
            self._flags.labels(flag).inc(sum(answers.column(flag, False)))

    def text(self) -> bytes:
        if SHARED_METRICS not in os.environ:
            return generate_latest(self._registry)
        every_worker = CollectorRegistry()
        multiprocess.MultiProcessCollector(every_worker)
        return generate_latest(every_worker)
