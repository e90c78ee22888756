"""What a study runs on: its corpus, prepared once, and its downstream files."""

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bertie.datasets.corpus.reading import RawCorpus, as_sources
from bertie.datasets.corpus.shards import MANIFEST, Corpus
from bertie.datasets.reading import accept, read, task_named
from bertie.errors import InputError
from bertie.files import file_sha
from bertie.inference.corpus_scoring import prepared_corpus
from bertie.model.folder import ModelFolder, load_tokenizer
from bertie.notes import note
from bertie.settings import CorpusSettings, FinetuneSettings, PathLike
from bertie.tasks.base import TrainableTask, check_layers
from bertie.training.run import digest
from bertie.workflows.finetune.task import task_of_data, with_head
from bertie.workflows.prepare import DEFAULT_VOCABULARY, prepare, vocab
from bertie.workflows.studies.arms import Arm, refuse_reserved_settings
from bertie.workflows.studies.definition import Definition, Table, within

_CHARACTERS_A_TOKEN = 3.5


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def model_identity(model: str) -> str:
    folder = ModelFolder(model)
    tensors = folder.tensors(mapped=True)
    return fingerprint(digest(tensors[n] for n in sorted(tensors)), folder.tokenizer.fingerprint)


@dataclass(frozen=True)
class Downstream:
    name: str
    train: Path
    test: Path
    settings: Table
    digest: str
    task: TrainableTask
    rows: int
    tokens_a_row: float  # roughly


def read_downstream(entries: Sequence[Table], arms: Sequence[Arm]) -> list[Downstream]:
    """The downstream tasks, read now so that a fault does not wait for hours of pre-training."""
    found: list[Downstream] = []
    for entry in entries:
        settings = {k: v for k, v in entry.items() if k not in ("name", "train", "test")}
        with within("[[downstream]]"):
            options = FinetuneSettings.of(settings)
            refuse_reserved_settings(settings)
            if not all(isinstance(entry.get(k), str | os.PathLike) for k in ("train", "test")):
                raise InputError("Each needs two files, train and test.")
        train, test = Path(entry["train"]).expanduser(), Path(entry["test"]).expanduser()
        data = accept(read(train, options), options)
        task = task_of_data(task_named(data.reading.task), data, options)
        tested = accept(read(test, options, data.reading, "test,valid"), options)
        task.check_records(tested.records, str(test))
        for arm in arms:
            with within(f"the arm {arm.name!r} on {train}"):
                arm_options = FinetuneSettings.of(arm.finetuning(settings))
                check_layers(with_head(task, arm_options).outputs(arm.config)[0].layers, arm.config)
        name = str(entry.get("name") or _name_of(train))
        if any(other.name == name for other in found):
            name += f" {len(found) + 1}"
        characters = sum(record.characters for record in data.records) / len(data.records)
        content = fingerprint(file_sha(train), file_sha(test))
        rows, tokens = len(data.records), 2 + characters / _CHARACTERS_A_TOKEN
        found.append(Downstream(name, train, test, settings, content, task, rows, tokens))
    return found


def _name_of(train: Path) -> str:
    stem = train.name.partition(".")[0]
    return train.resolve().parent.name if stem == "train" else stem


class StudyCorpus:
    def __init__(self, corpus: Any, study: Definition, out: Path) -> None:
        self._study, self._out, self._sources = study, out, as_sources(corpus)
        with within("[reading]"):
            options = CorpusSettings.of(study.reading)
        self._named = load_tokenizer(study.vocab) if study.vocab else None
        self.given = prepared_corpus(self._sources, self._named)
        sources = [] if self.given else RawCorpus(self._sources, options, out).sources
        if not all(isinstance(source, Path) and source.is_file() for source in sources):
            raise InputError("A study needs its corpus in files. Run bertie prepare on it first.")
        self.files = [source for source in sources if isinstance(source, Path)]

    @cached_property
    def identity(self) -> str:
        study = self._study
        if self.given:
            return fingerprint(self.given.manifest["digest"], self.given.tokenizer.fingerprint)
        digests = [file_sha(path) for path in self.files]
        named = self._named.fingerprint if self._named else None
        return fingerprint(digests, named, study.vocab_size, study.cased, study.reading)

    def prepare(self) -> Path:
        """The prepared corpus's folder. All arms share it, and so do restarts."""
        study = self._study
        if self.given:
            if study.vocab_size and study.vocab_size != self.given.tokenizer.size:
                note(f"{self.given.folder} is already tokenised, so its own vocabulary is used.")
            return self.given.folder
        folder = self._out / "corpora" / self.identity
        if not (folder / MANIFEST).exists():
            source: PathLike = study.vocab or DEFAULT_VOCABULARY
            shared: Table = study.reading | {"overwrite": True}
            if study.vocab_size:
                source = folder / "vocabulary"
                vocab(self.files, source, vocab_size=study.vocab_size, cased=study.cased, **shared)
            prepare(self.files, folder, vocab=source, **shared)
            shutil.rmtree(folder / "vocabulary", ignore_errors=True)
        return Corpus(folder).folder
