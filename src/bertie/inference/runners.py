"""Choosing the engine for a model, and building each of its runners once."""

import copy
import shutil
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from bertie.cpu import LOADING
from bertie.errors import InputError, ModelError
from bertie.group import Group
from bertie.inference.model_tasks import no_head
from bertie.inference.predictor import Predictor
from bertie.model.folder import ModelFolder
from bertie.model.names import Tensors
from bertie.outputs import Output
from bertie.runtimes.base import Described, Runner, Runtime
from bertie.settings import InferenceSettings, RunSettings
from bertie.tasks.base import Task

Outputs = tuple[Output, ...]

# The quickest comes first. Each is imported only when it is tried, since torch takes seconds.
RUNTIMES = {
    "native": "bertie.runtimes.native.runner",
    "onnx": "bertie.runtimes.onnx.runner",
    "torch": "bertie.nn.runner",
}


class Runners:
    """The runners of one folder's model. Threads may share it."""

    def __init__(self, folder: ModelFolder, tensors: Tensors | None = None) -> None:
        """`tensors` stand in for the folder's own."""
        self._folder, self._tensors = folder, tensors
        self._built: dict[Hashable, Runner] = {}
        self._is_intact: Callable[[], bool] = lambda: True

    @property
    def is_loaded(self) -> bool:
        return bool(self._tensors or self._built)

    def copied_weights(self) -> Tensors:
        return {name: tensor.copy() for name, tensor in self._weights().items()}

    def predictor(self, task: Task, options: InferenceSettings) -> Predictor:
        runner = self.get(task.outputs(self._folder.config), options)
        return Predictor(task, self._folder.tokenizer, runner)

    def has_head(self, output: str) -> bool:
        if self._folder.exported:
            return self._folder.exported["output"] == output
        return f"heads.{output}.projection.bias" in self._weights()

    def get(self, outputs: Outputs, options: InferenceSettings) -> Runner:
        engine = (options.runtime, options.device, options.int8, options.threads, options.prepack)
        key = (outputs, engine, options.precision)
        with nullcontext() if key in self._built else LOADING:
            if key not in self._built:
                self._built[key] = self._build(outputs, options)
        runner = copy.copy(self._built[key])
        runner.token_budget = options.token_budget or runner.token_budget
        return runner

    def _weights(self) -> Tensors:
        with LOADING:
            if not self._tensors:
                self._tensors = self._folder.tensors(mapped=True)
                self._is_intact = self._folder.weights_watch()
            if not self._is_intact():
                raise ModelError(f"{self._folder.name} has been written over. Load it again.")
            return self._tensors

    def _build(self, outputs: Outputs, options: InferenceSettings) -> Runner:
        folder = self._folder
        if folder.exported:
            return self._exported(outputs, options)
        if not all(self.has_head(output.name) for output in outputs if output.size):
            raise no_head(folder)
        return build_runner(folder, self._weights(), outputs, options, self._is_intact)

    def _exported(self, outputs: Outputs, options: InferenceSettings) -> Runner:
        from bertie.runtimes.onnx.runner import ExportedRunner

        folder, stored = self._folder, self._folder.exported or {}
        remedy = "Use the model that it was made from."
        if (outputs[0].name, self._folder.stored_layers(outputs[0])) != (
            stored["output"],
            stored["layers"],
        ):
            raise ModelError(f"{folder.name} was exported for {stored['task']} alone. {remedy}")
        needs_other = options.runtime in ("torch", "native") or options.is_half
        if needs_other or options.device not in ("auto", "cpu"):
            raise ModelError(
                f"{folder.name} is an export, which runs on ONNX Runtime and the CPU. {remedy}"
            )
        if options.int8 and not stored["int8"]:
            raise ModelError(f"{folder.name} was exported without --int8. {remedy}")
        return ExportedRunner(folder.onnx_file(), folder.config, outputs, options.threads)


def build_runner(
    model: Described,
    tensors: Tensors,
    outputs: Outputs,
    options: InferenceSettings,
    is_intact: Callable[[], bool] = lambda: True,
) -> Runner:
    """A runner in the runtime that the settings name, or else in the first that can do the job."""
    if options.int8 or options.runtime not in ("auto", "torch") or is_cpu(options.device):
        options = replace(options, device="cpu")
    reasons, options = {}, replace(options, runtime="torch") if options.is_half else options
    for name in RUNTIMES if options.runtime == "auto" else [options.runtime]:
        runtime = cast(Runtime, import_module(RUNTIMES[name]))
        reasons[name] = runtime.refusal(model.config, outputs, options)
        if reasons[name] is None:
            return runtime.build(model, tensors, outputs, options, is_intact)
    # Only int8 can be refused by all, and ONNX Runtime is the last that could have run it.
    raise InputError(reasons["onnx" if options.runtime == "auto" else options.runtime])


def settings_in_run(group: Group, options: RunSettings) -> InferenceSettings:
    """How a process predicts during a run. On a CPU, fp32 has the quicker runtimes."""
    settings = InferenceSettings(
        device=group.device_name(options.device), token_budget=options.token_budget
    )
    asked = replace(settings, precision=getattr(options, "precision", "auto"))
    return asked if asked.is_half and not is_cpu(settings.device) else settings


def is_cpu(device: str) -> bool:
    """Whether prediction runs on the CPU, as it does on a Mac unless the user asks for MPS.

    torch is asked only where there may be a CUDA card, since importing it takes seconds.
    """
    has_driver = any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg"))
    if device != "auto":
        return device == "cpu"
    if not (has_driver or shutil.which("nvidia-smi")) or find_spec("torch") is None:
        return True
    from bertie.nn.device import pick_device

    return pick_device().type == "cpu"
