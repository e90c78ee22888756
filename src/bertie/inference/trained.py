"""A trained model in memory. Every kind of training starts from one, and gives one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from bertie.batch import Array
from bertie.group import ALONE, Group
from bertie.inference.predictor import Predictor
from bertie.inference.runners import Outputs, build_runner, settings_in_run
from bertie.model.config import EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.model.names import Tensors
from bertie.model.probe_pooler import with_probe_pooler
from bertie.model.saving import write_folder
from bertie.model.tokenizer import Tokenizer
from bertie.runtimes.base import Runner
from bertie.settings import InferenceSettings, RunSettings
from bertie.tasks.base import Task
from bertie.tasks.columns import Encoded, Results
from bertie.tasks.embed import Embed

AnyTask = TypeVar("AnyTask", bound=Task)


@dataclass(frozen=True, kw_only=True)
class TrainedModel(Generic[AnyTask]):
    """A config, a tokenizer, a task and tensors. It predicts and it saves, and never changes."""

    name: str  # of the model that it began as, for messages
    config: EncoderConfig
    tokenizer: Tokenizer
    task: AnyTask
    tensors: Tensors
    is_embedder: bool = False  # the mean of its tokens was trained to say what a text means
    remembered: Mapping[str, Any] = field(default_factory=dict)  # such as its file's columns
    sentence_files: Mapping[str, bytes] = field(default_factory=dict)
    settings: InferenceSettings  # under which it predicts
    group: Group = ALONE  # the processes that share that work

    @classmethod
    def of(
        cls,
        folder: ModelFolder,
        task: AnyTask,
        options: RunSettings,
        group: Group = ALONE,
        heads: Sequence[str] = (),
    ) -> Self:
        """A folder's encoder with a task, and with those of its `heads` that are named."""
        kept = ("encoder.", *(f"heads.{name}." for name in heads))
        return cls(
            name=folder.name,
            config=folder.config,
            tokenizer=folder.tokenizer,
            task=task,
            tensors={n: x for n, x in folder.tensors(mapped=True).items() if n.startswith(kept)},
            is_embedder=folder.is_embedder,
            sentence_files=folder.sentence_files,
            settings=settings_in_run(group, options),
            group=group,
        )

    def has_head(self, name: str) -> bool:
        return f"heads.{name}.projection.bias" in self.tensors

    def with_heads(self, heads: Mapping[str, tuple[Array, Array]]) -> Self:
        """The model with these linear heads, each a weight and a bias."""
        tensors = dict(self.tensors)
        for name, (weight, bias) in heads.items():
            tensors[f"heads.{name}.projection.weight"] = weight
            tensors[f"heads.{name}.projection.bias"] = bias
        return replace(self, tensors=tensors)

    def with_mean_pooling(self) -> Self:
        """The encoder, ready for heads that read the mean of the tokens."""
        config, tensors = with_probe_pooler(self.config, self.tensors)
        return replace(self, config=config, tensors=tensors)

    def runner(self, outputs: Outputs = (), settings: InferenceSettings | None = None) -> Runner:
        """A runner of the task's outputs under its own settings, unless others are given."""
        outputs, settings = outputs or self.task.outputs(self.config), settings or self.settings
        runner = build_runner(self, self.tensors, outputs, settings)
        runner.token_budget = settings.token_budget or runner.token_budget
        return runner

    def predictor(self, settings: InferenceSettings | None = None) -> Predictor:
        return Predictor(self.task, self.tokenizer, self.runner((), settings))

    def run(self, items: Sequence[Encoded], runner: Runner | None = None) -> Results:
        """The outputs for encoded records, which all the processes share out."""
        predictor = Predictor(self.task, self.tokenizer, runner or self.runner())
        return self.group.map(predictor.run, items)

    def save(self, out: Path) -> None:
        stored = self.task.to_config()
        stored["bertie"] |= self.remembered
        if self.config.probe_pooler:
            stored["bertie"] |= {"embedder": self.is_embedder}
        files = (
            self.task.files(self.config) if isinstance(self.task, Embed) else self.sentence_files
        )
        parts = (self.config, stored, self.tokenizer, self.tensors, files)
        self.group.on_main(lambda: write_folder(out, *parts))
