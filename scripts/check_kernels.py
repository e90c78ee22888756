"""Runs a stored model on the installed kernels, and compares it with ONNX Runtime.

A wheel without kernels would install and run, so the runtime is asked for by name.
"""

from pathlib import Path

import numpy as np

import bertie

model, texts = Path(__file__).parents[1] / "tests/stored/3/start", ["my van", "the parcel is late"]
expected = bertie.embed(model, texts, runtime="onnx")
for int8 in (False, True):
    found = bertie.embed(model, texts, runtime="native", int8=int8)
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
