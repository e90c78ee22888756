"""The user's files as what a student learns from, and what it is judged on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, cycle, islice
from random import Random
from typing import Self, cast

import numpy as np

from bertie.batch import spread
from bertie.datasets.documents import is_folder_of_documents, read_documents
from bertie.datasets.fingerprints import Fingerprints, are_learnt
from bertie.datasets.pair_files import read_pairs, read_pairs_or_documents
from bertie.datasets.pairs import Pairs, ScoredPairs
from bertie.datasets.reading import accept, read, read_for_model
from bertie.datasets.splitting import FEWEST_HELD_OUT, Separation
from bertie.errors import InputError, counted
from bertie.formats.sources import Source
from bertie.formats.tables.records import Record
from bertie.inference.model_tasks import remembered_reading
from bertie.model.folder import ModelFolder
from bertie.notes import note
from bertie.settings import DistillSettings
from bertie.tasks.base import Task, TrainableTask
from bertie.tasks.embed import Embed
from bertie.training.run import Run
from bertie.workflows.finetune.pairs import quick_to_score
from bertie.workflows.finetune.recipes import usual_held_out_share

_MOST_JUDGED_TEXTS = 2000
_ENOUGH_TEXTS, _MOST_VARIATIONS_A_TEXT = 10_000, 12
_CHANGED_WORDS = 0.2


@dataclass(frozen=True)
class Texts:
    """The rows that a student learns from, is judged on, and is tested on."""

    training: list[Record]  # with labels or without
    held: list[Record]
    tested: list[Record] = field(default_factory=list)
    # An embedding model is judged on pairs, where the user has any.
    held_pairs: Pairs | None = None
    tested_pairs: Pairs | None = None

    def __post_init__(self) -> None:
        if not (self.training and self.held):
            empty = "The --valid file has" if self.training else "The files have"
            raise InputError(f"{empty} no text. Check the path, and for a table --text.")

    @property
    def has_held_labels(self) -> bool:
        return self.held[0].label is not None

    def without(self, learnt: Fingerprints) -> tuple[Self, int]:
        """Without the test rows that have been learnt, and their number."""
        pairs = self.tested_pairs
        is_new = ~are_learnt(pairs.rows if pairs else self.tested, learnt)
        tested, pairs = (
            list(compress(self.tested, is_new)),
            pairs and pairs.take(np.flatnonzero(is_new)),
        )
        return replace(self, tested=tested, tested_pairs=pairs), int((~is_new).sum())


def read_distill_texts(
    sources: Sequence[Source],
    valid: Source,
    test: Source,
    folder: ModelFolder,
    task: TrainableTask | Embed,
    run: Run,
) -> Texts:
    options = cast(DistillSettings, run.options)
    if isinstance(task, Embed):
        return _for_embedding(sources, valid, test, task, options, run.separation)
    like, unsplit = remembered_reading(folder, task), replace(options, split=None)

    def any_rows(source: Source, split: str = "train") -> list[Record]:
        if is_folder_of_documents(source):
            records = [Record(document.text) for document in read_documents(source, options)]
            task.check_records(records, str(source))
        else:
            records = read_for_model(
                task, source, options if split == "train" else unsplit, like, split
            )
        are_words = all(r.text.isascii() and " " not in r.text and r.label is None for r in records)
        if are_words and task.name == "tag":
            raise InputError(
                "The text has one word on each line. If it is CoNLL, end its name in .conll."
            )
        return records

    records = [record for source in sources for record in any_rows(source)]
    tested = [] if test is None else accept(read(test, unsplit, like, "test"), options).records
    task.check_records(tested, "the --test file")
    if valid is not None:
        held = any_rows(valid, "valid")
        held = [record for record in held if record.label is not None] or held
    else:
        with_labels = [record for record in records if record.label is not None]
        enough = len(with_labels) >= min(10 * FEWEST_HELD_OUT, len(records) / 2)
        pool = with_labels if enough else [record for record in records if record.label is None]
        strata = task.strata(pool) if enough else [""] * len(pool)
        records, held = _held_out(records, pool, strata, options, run.separation)
    return Texts(*_apart(records, held, tested, run.separation), tested)


def _held_out(
    records: Sequence[Record],
    pool: Sequence[Record],
    strata: Sequence[str],
    options: DistillSettings,
    separation: Separation,
) -> tuple[list[Record], list[Record]]:
    """The records to learn from, and those of the `pool` to hold out.

    They are drawn as in fine-tuning, so that a teacher from the same file has not learnt them.
    """
    share = options.valid_share or usual_held_out_share(len(pool))
    held = [pool[index] for index in separation.hold_out(pool, strata, share, options.seed).held]
    if not held:
        raise InputError(
            "There are too few texts to judge a student on. Add more, or a --valid file."
        )
    note(f"Holding out {len(held):,} of {len(pool):,} rows for validation.")
    copies = separation.copies([*held, *records])
    return list(compress(records, ~np.isin(copies[len(held) :], copies[: len(held)]))), held


def _apart(
    records: list[Record], held: list[Record], tested: list[Record], separation: Separation
) -> tuple[list[Record], list[Record]]:
    used = separation.apart(records, held, tested)
    return [records[row] for row in used.train], [held[row] for row in used.held]


def _for_embedding(
    sources: Sequence[Source],
    valid: Source,
    test: Source,
    task: Embed,
    options: DistillSettings,
    separation: Separation,
) -> Texts:
    def pairs_and_texts(source: Source, split: str) -> tuple[Pairs | None, list[str]]:
        found = read_pairs_or_documents(source, options, split)
        return (None, [d.text for d in found]) if isinstance(found, list) else (found, found.texts)

    def as_records(texts: Iterable[str]) -> list[Record]:
        return [Record(text) for text in dict.fromkeys(texts)]

    held, held_texts = (None, []) if valid is None else pairs_and_texts(valid, "dev")
    texts: list[str] = []
    for source in sources:
        pairs, texts_of_source = pairs_and_texts(source, "train")
        lacks_judge = valid is None and held is None
        if lacks_judge and isinstance(pairs, ScoredPairs) and len(pairs) >= 10 * FEWEST_HELD_OUT:
            share = options.valid_share or usual_held_out_share(len(pairs))
            fold = separation.hold_out(pairs.rows, pairs.strata, share, options.seed)
            pairs, held = pairs.take(fold.train), pairs.take(fold.held)
            texts_of_source, held_texts = pairs.texts, held.texts
        texts += texts_of_source
    records, judged = as_records(texts), as_records(spread(held_texts, _MOST_JUDGED_TEXTS))
    if valid is None and held is None:
        records, judged = _held_out(records, records, [""] * len(records), options, separation)
    elif held is None:
        records, judged = _apart(records, judged, [], separation)
    if task.include_prompt and not task.prompt:  # the student has to know the prompts too
        prompts = dict.fromkeys(task.for_side(side).prompt for side in ("query", "document"))
        records = as_records(prompt + record.text for record in records for prompt in prompts)
    tested = None if test is None else read_pairs(test, options, "test")
    return Texts(records, judged, [], held and quick_to_score(held, options.seed), tested)


def with_variations(texts: Texts, task: Task, options: DistillSettings) -> Texts:
    """A few texts show little of what the teacher knows, so it answers changed copies too."""
    records, count = texts.training, options.variations
    if not task.reads_whole_texts:
        if count:
            raise InputError(f"variations does not apply to {task.name}. Leave it out.")
        return texts
    if count is None:
        count = min(_ENOUGH_TEXTS - len(records), _MOST_VARIATIONS_A_TEXT * len(records))
    if count < len(records) / 2 and options.variations is None:
        return texts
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
    return replace(texts, training=[*records, *copies])
