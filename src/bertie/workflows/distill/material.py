"""The user's files as what a student learns from, and what it is judged on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from random import Random

from bertie.batch import spread
from bertie.datasets.documents import read_documents
from bertie.datasets.pair_files import read_pairs, read_pairs_or_documents
from bertie.datasets.pairs import Pairs, ScoredPairs
from bertie.datasets.reading import Unlabelled, read_for
from bertie.datasets.splitting import hold_out
from bertie.errors import BadRowsError, InputError, counted
from bertie.folders.folder import ModelFolder
from bertie.formats.decoding import InputFile
from bertie.formats.sources import Source, open_table
from bertie.inference.model_tasks import reading_conventions
from bertie.notes import note, quiet
from bertie.settings import DistillSettings, ReadSettings
from bertie.tables.records import Record
from bertie.tasks.base import Task, TrainableTask
from bertie.tasks.qa import QuestionAnswering
from bertie.tasks.tag import Tag
from bertie.workflows.finetune.embedder.examples import quick_to_score

_MOST_HELD_OUT, _FEWEST_HELD_OUT = 2000, 5
_ENOUGH_TEXTS, _MOST_VARIATIONS_A_TEXT = 10_000, 12
_CHANGED_WORDS = 0.2


@dataclass(frozen=True)
class Material:
    training: list[Record]  # with labels or without
    held: list[Record]
    tested: list[Record] = field(default_factory=list)
    # An embedding model is judged on pairs, where the user has any.
    held_pairs: Pairs | None = None
    tested_pairs: Pairs | None = None

    @property
    def has_held_labels(self) -> bool:
        return self.held[0].label is not None


def read_material(
    sources: Sequence[Source],
    valid: Source,
    test: Source,
    folder: ModelFolder,
    task: Task,
    options: DistillSettings,
) -> Material:
    if not isinstance(task, TrainableTask):
        return _for_embedding(sources, valid, test, options)
    columns, conventions = folder.own.get("columns", {}), reading_conventions(folder, task)

    def labelled(source: Source) -> list[Record]:
        dataset = read_for(
            type(task), source, options, columns, conventions, partly=source is not test
        )
        task.check_records(dataset.records, dataset.source)
        task.check_records(dataset.unlabelled, dataset.source)
        return [*dataset.records, *dataset.unlabelled]

    def any_rows(source: Source) -> list[Record]:
        if is_plain_text(source, options):
            records = _lines(source, options)
        else:
            try:
                return labelled(source)
            except BadRowsError:
                raise
            except InputError as error:
                if options.label:
                    raise
                rows = Unlabelled(type(task), source, options, columns).checked_rows()
                records = [record for record, _ in rows if record.text.strip()]
                note(f"Read {counted(len(records), 'text')} without labels. {error}")
        task.check_records(records, "the unlabelled texts")
        return records

    records = [record for source in sources for record in any_rows(source)]
    tested = [] if test is None else labelled(test)
    if valid is not None:
        held = any_rows(valid)
        held = [record for record in held if record.label is not None] or held
    else:
        with_labels = [record for record in records if record.label is not None]
        enough = len(with_labels) >= 10 * _FEWEST_HELD_OUT or len(with_labels) == len(records)
        pool = with_labels if enough else [record for record in records if record.label is None]
        held = _held_out(pool, task.strata(pool) if enough else [""] * len(pool), options)
    return Material(_apart_from(held if valid is None else [], records), held, tested)


def is_plain_text(source: Source, options: ReadSettings) -> bool:
    """A list of strings, a folder of documents, or a text file that is no table and has no tags."""
    if isinstance(source, list | tuple):
        return all(isinstance(text, str) for text in source)
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    if path.is_dir():
        return not any(path.rglob("*.ann")) and any(child.is_file() for child in path.iterdir())
    if not path.is_file() or InputFile(path, options.encoding).suffix not in (".txt", ".md", ""):
        return False
    with quiet():
        return open_table(path, options, labelled=False).columns == ["text"]


def _lines(source: Source, options: ReadSettings) -> list[Record]:
    documents = read_documents(source, ReadSettings(encoding=options.encoding))
    return [Record(document.text, line=line) for line, document in enumerate(documents, 1)]


def _held_out(
    records: Sequence[Record], strata: Sequence[str], options: DistillSettings
) -> list[Record]:
    """As fine-tuning does, so that a teacher from the same file and seed has not learnt them."""
    share = options.valid_share or min(0.1, _MOST_HELD_OUT / max(len(records), 1))
    held = [records[index] for index in hold_out(records, strata, share, options.seed).held]
    if not held:
        raise InputError(
            "There are too few texts to judge a student on. Add more, or a --valid file."
        )
    note(f"Holding out {len(held):,} of {len(records):,} rows for validation.")
    return held


def _apart_from(held: Sequence[Record], records: Sequence[Record]) -> list[Record]:
    known = {record.content for record in held}
    return [record for record in records if record.content not in known]


def _for_embedding(
    sources: Sequence[Source], valid: Source, test: Source, options: DistillSettings
) -> Material:
    texts: list[str] = []
    held = None if valid is None else read_pairs(valid, options, "dev")
    for source in sources:
        found = read_pairs_or_documents(source, options, "train")
        if held is None and isinstance(found, ScoredPairs) and len(found) >= 10 * _FEWEST_HELD_OUT:
            found, held = found.split(
                options.valid_share or min(0.1, _MOST_HELD_OUT / len(found)), options.seed
            )
        texts += [document.text for document in found] if isinstance(found, list) else found.texts
    records = [Record(text) for text in dict.fromkeys(texts)]
    if held is None:
        judged = _held_out(records, [""] * len(records), options)
        records = _apart_from(judged, records)
    else:
        held = quick_to_score(held, options.seed)
        judged = [Record(text) for text in spread(held.texts, _MOST_HELD_OUT)]
    tested = None if test is None else read_pairs(test, options, "test")
    return Material(records, judged, [], held, tested)


def with_variations(material: Material, task: Task, options: DistillSettings) -> Material:
    """A few texts show little of what the teacher knows, so it answers changed copies too."""
    records, count = material.training, options.variations
    if isinstance(task, Tag | QuestionAnswering):
        if count:
            raise InputError(f"variations does not apply to {task.name}. Leave it out.")
        return material
    if count is None:
        count = min(_ENOUGH_TEXTS - len(records), _MOST_VARIATIONS_A_TEXT * len(records))
    if count < len(records) / 2 and options.variations is None:
        return material
    random = Random(options.seed)
    words = [word for record in records for word in record.text.split()]

    def varied(text: str) -> str:
        own = text.split()
        if random.random() < 0.5:  # one text's start, and another's end
            other = random.choice(records).text.split()
            own = own[: random.randint(0, len(own))] + other[random.randint(0, len(other)) :]
        changed = (
            random.choice(["", random.choice(words)]) if random.random() < _CHANGED_WORDS else w
            for w in own
        )
        return " ".join(filter(None, changed)) or text

    copies = [
        Record(varied(r.text), r.pair and varied(r.pair)) for r in islice(cycle(records), count)
    ]
    if copies:
        note(f"Adding {counted(count, 'variation')} of the texts, for the teacher to answer.")
    return replace(material, training=[*records, *copies])
