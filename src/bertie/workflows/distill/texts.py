"""The user's files as what a student learns from, and what it is judged on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from random import Random

from bertie.batch import spread
from bertie.datasets.checks import apart_from
from bertie.datasets.documents import as_rows, is_plain_text, read_documents, reopenable
from bertie.datasets.pair_files import read_pairs, read_pairs_or_documents
from bertie.datasets.pairs import Pairs, ScoredPairs
from bertie.datasets.reading import Unlabelled, read_for
from bertie.datasets.splitting import hold_out
from bertie.errors import BadRowsError, InputError, counted
from bertie.formats.sources import Source
from bertie.formats.tables.records import Record
from bertie.inference.model_tasks import reading_conventions
from bertie.model.folder import ModelFolder
from bertie.notes import note
from bertie.settings import DistillSettings, ReadSettings
from bertie.tasks.base import Task, TrainableTask
from bertie.tasks.embed import Embed
from bertie.workflows.finetune.pairs import quick_to_score

_MOST_HELD_OUT, _FEWEST_HELD_OUT = 2000, 5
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


def read_distill_texts(
    sources: Sequence[Source],
    valid: Source,
    test: Source,
    folder: ModelFolder,
    task: TrainableTask | Embed,
    options: DistillSettings,
) -> Texts:
    sources, valid = [reopenable(source, options) for source in sources], reopenable(valid, options)
    if isinstance(task, Embed):
        return _for_embedding(sources, valid, test, task, options)
    columns, conventions = folder.own.get("columns", {}), reading_conventions(folder, task)

    def labelled(source: Source, partly: bool, split: str) -> list[Record]:
        reading = options if split == "train" else replace(options, split=None)
        dataset = read_for(type(task), source, reading, columns, conventions, partly, split)
        task.check_records([*dataset.records, *dataset.unlabelled], dataset.source)
        return [*dataset.records, *dataset.unlabelled]

    def any_rows(source: Source, split: str = "train") -> list[Record]:
        if is_plain_text(source, options):
            records = _lines(source, task, options)
        else:
            try:
                return labelled(source, partly=True, split=split)
            except InputError as error:
                if options.label or isinstance(error, BadRowsError):
                    raise
                rows = Unlabelled(type(task), source, options, columns).checked_rows()
                records = [record for record, _ in rows if record.text.strip()]
                note(f"Read {counted(len(records), 'text')} without labels. {error}")
        task.check_records(records, "the unlabelled texts")
        return records

    records = [record for source in sources for record in any_rows(source)]
    tested = [] if test is None else labelled(as_rows(test), partly=False, split="test")
    if valid is not None:
        held = any_rows(valid, "valid")
        held = [record for record in held if record.label is not None] or held
        records = apart_from(records, held, "--valid")
    else:
        with_labels = [record for record in records if record.label is not None]
        enough = len(with_labels) >= min(10 * _FEWEST_HELD_OUT, len(records) / 2)
        pool = with_labels if enough else [record for record in records if record.label is None]
        held = _held_out(pool, task.strata(pool) if enough else [""] * len(pool), options)
        records = _without(held, records)
    return Texts(apart_from(records, tested, "--test"), held, tested)


def _lines(source: Source, task: Task, options: ReadSettings) -> list[Record]:
    documents = read_documents(source, ReadSettings(encoding=options.encoding))
    texts = [document.text for document in documents]
    are_words = texts and all(text.isascii() and " " not in text for text in texts)
    if are_words and not task.reads_whole_texts:
        raise InputError(
            "The text has one word on each line. If it is CoNLL, end its name in .conll."
        )
    return [Record(text, line=line) for line, text in enumerate(texts, 1)]


def _held_out(
    records: Sequence[Record], strata: Sequence[str], options: DistillSettings
) -> list[Record]:
    """As fine-tuning does, so that a teacher from the same file and seed has not learnt them."""
    share = _held_out_share(len(records), options)
    held = [records[index] for index in hold_out(records, strata, share, options.seed).held]
    if not held:
        raise InputError(
            "There are too few texts to judge a student on. Add more, or a --valid file."
        )
    note(f"Holding out {len(held):,} of {len(records):,} rows for validation.")
    return held


def _held_out_share(rows: int, options: DistillSettings) -> float:
    return options.valid_share or min(0.1, _MOST_HELD_OUT / max(rows, 1))


def _without(held: Sequence[Record], records: Sequence[Record]) -> list[Record]:
    known = {record.content for record in held}
    return [record for record in records if record.content not in known]


def _for_embedding(
    sources: Sequence[Source], valid: Source, test: Source, task: Embed, options: DistillSettings
) -> Texts:
    def read(source: Source, split: str) -> tuple[Pairs | None, list[str]]:
        try:
            found = read_pairs_or_documents(source, options, split)
        except InputError:  # in its labels, if the texts alone can be read
            found = list(read_documents(source, options))
        return (None, [d.text for d in found]) if isinstance(found, list) else (found, found.texts)

    def as_records(texts: Iterable[str]) -> list[Record]:
        return [Record(text) for text in dict.fromkeys(texts)]

    held, held_texts = (None, []) if valid is None else read(valid, "dev")
    texts: list[str] = []
    for source in sources:
        pairs, texts_of_source = read(source, "train")
        lacks_judge = valid is None and held is None
        if lacks_judge and isinstance(pairs, ScoredPairs) and len(pairs) >= 10 * _FEWEST_HELD_OUT:
            pairs, held = pairs.split(_held_out_share(len(pairs), options), options.seed)
            texts_of_source, held_texts = pairs.texts, held.texts
        texts += texts_of_source
    records, judged = as_records(texts), as_records(spread(held_texts, _MOST_HELD_OUT))
    if valid is None and held is None:
        judged = _held_out(records, [""] * len(records), options)
    if held is None:
        records = (
            _without(judged, records) if valid is None else apart_from(records, judged, "--valid")
        )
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
