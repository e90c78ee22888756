"""The published models that `--model auto` starts from, and which of them suit a file."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from bertie.batch import spread
from bertie.datasets.checks import POOR_UNKNOWN_RATE, vocabulary_fit
from bertie.datasets.descriptions import name_as_words
from bertie.errors import InputError, ModelError, listed
from bertie.formats.tables.records import NO_ROW, Dataset, Record
from bertie.model.folder import ModelFolder
from bertie.notes import note
from bertie.settings import FinetuneSettings, flag
from bertie.tasks.base import TrainableTask
from bertie.words import words

AUTO = "auto"
# With an English vocabulary, a word of a tweet takes 1.15 pieces, one of a product's name 1.35, and
# a French one 1.7. Between these two limits a probe tells, where that is cheap.
_SURELY_ENGLISH, _LIKELY_ENGLISH = 1.3, 1.5
_SMALL_WORDS = frozenset(("the", "of", "and", "to", "that", "with", "what", "which", "this"))
_NO_WORD = re.compile(r"(?<!\S)[!-~]*[\d/@_][!-~]*")
_ROWS_BEYOND_NAMES, _ROWS_A_DESCRIBED_LABEL = 100, 40
_NLI = "SNLI and MultiNLI"
_UNREADABLE = 0.1  # the share of unknown tokens at which a model is not worth saving
# Each of these means something only for a model that the user knows.
_ABOUT_A_MODEL = ("freeze", "head", "layers", "combine", "revision", "subfolder")


class BaseModel(NamedTuple):
    """A published model that a run may start from."""

    model: str
    inputs: str  # texts or pairs, which get one answer each; or else a task's name
    megabytes: int
    layers: tuple[int, ...] = ()  # after which a probe may cut it; none if a probe is a poor start
    is_multilingual: bool = False
    is_large: bool = False  # and so is tried only when --max-minutes leaves the time
    has_learnt: str = ""  # public data with labels, on which any score of it is optimistic
    reads_names: bool = False  # of classes, better than the favourite does


# For each kind of input the favourite comes first. Without layers, the rest are only fallbacks.
BASE_MODELS = (
    BaseModel("minilm", "texts", 91, (2, 4, 5, 6)),
    BaseModel("e5-small", "texts", 133, (6, 8, 9, 10, 11, 12), reads_names=True),
    BaseModel("multilingual-minilm", "texts", 471, (6, 8, 10, 11, 12), is_multilingual=True),
    BaseModel("e5-base", "texts", 438, (8, 9, 10, 11, 12), is_large=True),
    BaseModel("cross-encoder/ms-marco-MiniLM-L6-v2", "pairs", 91, (4, 5, 6), has_learnt="MS MARCO"),
    BaseModel("cross-encoder/nli-MiniLM2-L6-H768", "pairs", 328, (4, 5, 6), has_learnt=_NLI),
    BaseModel("multilingual-minilm", "pairs", 471, is_multilingual=True),
    BaseModel("roberta", "tag", 499, (8, 10)),
    BaseModel("dslim/bert-base-NER", "tag", 433, (8, 10), has_learnt="CoNLL-2003"),
    BaseModel("xlm-roberta", "tag", 1116, (8, 10), is_multilingual=True),
    # After 20 steps on SQuAD, which both have learnt, their F1 is 0.89 and 0.84, and base's 0.07.
    BaseModel("deepset/tinyroberta-squad2", "qa", 326, has_learnt="SQuAD"),
    BaseModel("distilbert/distilbert-base-cased-distilled-squad", "qa", 261, has_learnt="SQuAD"),
    BaseModel("xlm-roberta", "qa", 1116, is_multilingual=True),
    # After 25 steps on SWAG it is as accurate as base, in half the time.
    BaseModel("cross-encoder/nli-MiniLM2-L6-H768", "choice", 328, has_learnt=_NLI),
    BaseModel("multilingual-minilm", "choice", 471, is_multilingual=True),
)
Opened = tuple[BaseModel | None, ModelFolder]


def starting_folders(
    kind: type[TrainableTask],
    records: Sequence[Record],
    options: FinetuneSettings,
    winner: Mapping[str, Any] | None = None,
    by_names: bool = False,
) -> list[Opened]:
    """The models that the user names, or else those of the table that suit the records.

    `winner` is the course of any stopped run, whose start stays as it was. A job that goes
    `by_names` of its classes has another favourite, and only the last layer knows what names mean.
    """
    inputs, usual = kind.name, "base-cased" if kind.name == "tag" else "base"
    if kind.reads_whole_texts:
        inputs = "pairs" if records[0].pair is not None else "texts"
    starts = [start for start in BASE_MODELS if start.inputs == inputs]
    if by_names and any(start.reads_names for start in starts):
        starts = [start._replace(layers=start.layers[-1:]) for start in starts]
        starts.sort(key=lambda start: not start.reads_names)
    if winner:
        starts = [start for start in starts if start.model == winner["model"]]
    if not _is_auto(options) or (winner and not starts):
        names = [name for name in options.models if name != AUTO] or [usual]
        return [(None, ModelFolder(name, options.subfolder, options.revision)) for name in names]
    opened, suited = list[Opened](), starts if winner else _suited(starts, records, options)
    failure = None
    for start in suited:  # the weights wait for the file's checks
        try:
            opened.append((start, ModelFolder(start.model)))
        except ModelError as error:
            failure = failure or (error if start.is_multilingual else None)
            _say_missing(start.model)
    if starts and not opened:
        note(f"Falling back on {usual}.")
    opened = opened or [(None, ModelFolder(usual))]
    _require_readable(records, opened[0][1], failure)
    return opened


def leans_on_names(data: Dataset, descriptions: Sequence[Record], uses_names: bool = True) -> bool:
    """Whether it has so few labelled rows that the names of its classes count for more."""
    rows = sum(record.line != NO_ROW for record in data.records)
    are_words = uses_names and all(map(name_as_words, data.label_names[:_ROWS_BEYOND_NAMES]))
    is_few = rows < _ROWS_BEYOND_NAMES
    if descriptions:
        is_few = is_few or rows < _ROWS_A_DESCRIBED_LABEL * len(data.label_names)
    return is_few and data.reading.task == "classify" and (bool(descriptions) or are_words)


def first_here(opened: Sequence[Opened], records: Sequence[Record]) -> int:
    """The place of the first start whose weights are in the cache, or can be downloaded."""
    failure = None
    for place, (start, folder) in enumerate(opened):
        try:
            if start is not None:
                folder.download(start.megabytes)
        except ModelError as error:
            failure = failure or (error if start and start.is_multilingual else None)
            _say_missing(folder.name)
        else:
            _require_readable(records, folder, failure)
            return place
    raise ModelError(
        f"None of {listed(folder.name for _, folder in opened)} is in the cache or could be "
        "downloaded. Check the network, or name a folder with --model."
    )


def say_what_it_has_learnt(folder: ModelFolder) -> dict[str, str]:
    """Also gives that for the summary."""
    learnt = next(
        (s.has_learnt for s in BASE_MODELS if s.has_learnt and s.model == folder.name), ""
    )
    if learnt:
        note(f"{folder.name} has learnt {learnt}. On rows from there, any score is too high.")
    return {"start_has_learnt": learnt} if learnt else {}


def favourite_base_model(
    kind: type[TrainableTask], records: Sequence[Record], by_names: bool = False
) -> ModelFolder:
    """The start that usually wins on such records, cut where it usually does best."""
    opened = starting_folders(kind, records, FinetuneSettings(), by_names=by_names)
    start, folder = opened[first_here(opened, records)]
    depth = folder.config.num_hidden_layers
    return folder.first_layers(min(start.layers[-1], depth) if start and start.layers else depth)


def is_here(start: BaseModel | None, folder: ModelFolder) -> bool:
    """Downloads a start's weights. If that fails, it says that the run goes on without them."""
    try:
        if start is not None:
            folder.download(start.megabytes)
    except ModelError:
        _say_missing(folder.name)
        return False
    return True


def _is_auto(options: FinetuneSettings) -> bool:
    particular = [flag(name) for name in _ABOUT_A_MODEL if getattr(options, name) is not None]
    if options.recipe == "paper":
        particular.append("--recipe=paper")
    if options.document_context:
        particular.append("--document-context")
    if AUTO in options.models and len(options.models) > 1:
        raise InputError("--model auto has candidates of its own. Give it alone, or name yours.")
    if AUTO in options.models and particular:
        note(f"{particular[0]} is for one known model, so the rows do not choose one.")
    return options.model in (None, AUTO) and not particular


def _suited(
    starts: Sequence[BaseModel], records: Sequence[Record], options: FinetuneSettings
) -> list[BaseModel]:
    starts = [start for start in starts if options.max_minutes or not start.is_large]
    english = [start for start in starts if not start.is_multilingual]
    multilingual = [start for start in starts if start.is_multilingual]
    if not multilingual or _is_english(records, english, multilingual[0].inputs == "texts"):
        return english
    note("The text may not be English, so a multilingual model is brought in.")
    return [*multilingual, *(start for start in english if not start.is_large)]


def _is_english(records: Sequence[Record], english: Sequence[BaseModel], can_compare: bool) -> bool:
    """Jargon splits badly too. Unless a cheap probe will tell, small words show it is English."""
    texts = (f"{record.text} {record.pair or ''}" for record in spread(records, 200))
    # Links, addresses and codes are in no language.
    found = [word for text in texts for word in words(_NO_WORD.sub(" ", text))]
    if not can_compare and sum(word in _SMALL_WORDS for word in found) > len(found) / 25:
        return True
    for start in english:
        with suppress(ModelError):
            fit = vocabulary_fit(list(map(Record, found)), ModelFolder(start.model).tokenizer)
            most = _SURELY_ENGLISH if can_compare else _LIKELY_ENGLISH
            return fit.unknown_rate < POOR_UNKNOWN_RATE and fit.pieces_a_word < most
    return False


def _require_readable(
    records: Sequence[Record], fallback: ModelFolder, failure: ModelError | None
) -> None:
    """An English model is no stand-in for a multilingual one, where it cannot read the text."""
    if failure and (rate := vocabulary_fit(records, fallback.tokenizer).unknown_rate) > _UNREADABLE:
        raise ModelError(
            f"This text needs a multilingual model, since {fallback.name} does not know {rate:.0%} "
            f"of its tokens. {failure}"
        )


def _say_missing(name: str) -> None:
    note(f"Going on without {name}, which is not in the cache and could not be downloaded.")
