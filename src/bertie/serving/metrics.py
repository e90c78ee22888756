"""What the server counts, in Prometheus' form."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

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


class Metrics:
    def __init__(self) -> None:
        own = self._registry = CollectorRegistry()
        self.requests = Counter("bertie_requests", "Requests.", ["route", "status"], registry=own)
        self.seconds = Histogram("bertie_request_seconds", "Their time.", ["route"], registry=own)
        self.reloads = Counter("bertie_reloads", "Changes of model.", ["outcome"], registry=own)
        self._tokens = Counter("bertie_tokens", "Tokens computed.", registry=own)
        sizes = [2**power for power in range(11)]
        self._inputs = Histogram(
            "bertie_batch_inputs", "Inputs run together.", buckets=sizes, registry=own
        )
        self.waiting = Gauge(
            "bertie_queue_inputs", "Inputs that wait.", registry=own, multiprocess_mode="livesum"
        )
        self._predictions = Counter("bertie_predictions", "Inputs answered.", registry=own)
        self._labels = Counter("bertie_predicted_labels", "By label.", ["label"], registry=own)
        self._flags = Counter("bertie_flagged", "Predictions with a flag.", ["flag"], registry=own)
        for flag in FLAGS:
            self._flags.labels(flag)  # a share needs its 0 too

    def count_round(self, inputs: int, tokens: int, waiting: int) -> None:
        self._inputs.observe(inputs)
        self._tokens.inc(tokens)
        self.waiting.set(waiting)

    def count_predictions(self, predictions: Sequence[Mapping[str, Any]]) -> None:
        """Only the model's own labels are counted, and never a user's text."""
        self._predictions.inc(len(predictions))
        for prediction in predictions:
            for found in (prediction, *prediction.get("entities", ())):
                if "label" in found:
                    self._labels.labels(found["label"]).inc()
            for label in prediction.get("labels", ()):
                self._labels.labels(label).inc()
            for flag in filter(prediction.get, FLAGS):
                self._flags.labels(flag).inc()

    def text(self) -> bytes:
        if SHARED_METRICS not in os.environ:
            return generate_latest(self._registry)
        every_worker = CollectorRegistry()
        multiprocess.MultiProcessCollector(every_worker)
        return generate_latest(every_worker)
