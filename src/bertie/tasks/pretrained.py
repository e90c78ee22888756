"""What a pre-trained checkpoint does as it is: fill in `[MASK]`, and judge the next sentence."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bertie.batch import FIRST_ROW
from bertie.errors import InputError, ModelError
from bertie.formats.tables.records import Record
from bertie.model.config import EncoderConfig
from bertie.model.tokenizer import Tokenizer
from bertie.outputs import Output
from bertie.settings import LongText
from bertie.tasks.base import Task, require_segments
from bertie.tasks.columns import Arrays, Encoded, Prediction
from bertie.tasks.objective import IS_NEXT, NEXT_SENTENCE_OUTPUT, WORDS, words_output
from bertie.tasks.scoring.calibration import softmax
from bertie.tasks.sequences.windows import fit_to_length, read_each_once, tokenise_pairs

MASK = "[MASK]"
ANY_MASK = re.compile(r"\[MASK\]|<mask>")  # either spelling does, for any model


def has_mask(record: Record) -> bool:
    return bool(ANY_MASK.search(f"{record.text} {record.pair}"))


@dataclass(frozen=True, kw_only=True)
class FillMask(Task):
    name = "fill-mask"
    architecture = "BertForMaskedLM"
    answer_key = "masks"
    long_text_options = ("windows",)
    long_text: LongText = "windows"
    top_k: int | None = 5
    targets: tuple[int, ...] = ()  # the only tokens to consider, if any are given

    def check(self, config: EncoderConfig, tokenizer: Tokenizer) -> None:
        super().check(config, tokenizer)
        if config.causal:
            raise ModelError(f"A left-to-right model has never seen {MASK}. Fine-tune it first.")
        if tokenizer.mask_id is None:
            raise ModelError(f"The model's vocabulary has no {MASK}. Use another model.")

    def check_records(self, records: Sequence[Record], source: str) -> None:
        if bare := [record.line for record in records if not has_mask(record)]:
            raise InputError(f"{source}, line {bare[0]}: there is no {MASK} to fill. Add one.")

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        return (words_output(config),)

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer) -> list[Encoded]:
        def with_masks(text: str) -> list[int]:
            *before, last = ANY_MASK.split(text)
            # Where a piece holds the space before its word, so does the mask.
            parts = tokenizer.ids([*(part.rstrip() for part in before), last])
            return [piece for ids in parts for piece in (*ids, tokenizer.mask_id or 0)][:-1]

        items = []
        for record in records:
            pair = None if record.pair is None else with_masks(record.pair)
            part = (with_masks(record.text), pair)
            masks = tokenizer.sequence(*part, {}).ids == tokenizer.mask_id
            sequences, places, truncated = read_each_once(part, masks, WORDS, self, tokenizer)
            layout = (tokenizer, np.flatnonzero(masks), places)
            items.append(Encoded(record, sequences, truncated, layout=layout))
        return items

    def reduce(self, arrays: Arrays) -> Arrays:
        allowed = np.array(self.targets) if self.targets else np.arange(arrays[WORDS].shape[1])
        best = allowed[np.argsort(-arrays[WORDS][:, allowed], kind="stable")[:, : self.top_k]]
        return {"ids": best, "scores": np.take_along_axis(softmax(arrays[WORDS]), best, 1)}

    def decode(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        """A mask that was cut off has no candidates."""
        tokenizer, masks, places = item.layout
        rows = (
            row
            for r in results
            for row in zip(r["ids"].tolist(), r["scores"].tolist(), strict=True)
        )
        candidates = {
            place: [
                {"token": tokenizer.text_of(i), "score": s, "id": i}
                for i, s in zip(*row, strict=True)
            ]
            for place, row in zip(places, rows, strict=True)
        }
        return {"masks": [candidates.get(place, []) for place in masks]}


@dataclass(frozen=True, kw_only=True)
class NextSentence(Task):
    name = "next-sentence"
    architecture = "BertForPreTraining"
    answer_key = "is_next"
    long_text_options = ("cut", "head-tail")

    def check(self, config: EncoderConfig, tokenizer: Tokenizer) -> None:
        super().check(config, tokenizer)
        require_segments(config, tokenizer)

    def check_records(self, records: Sequence[Record], source: str) -> None:
        if any(record.pair is None for record in records):
            raise InputError("Next-sentence prediction needs a second text. Give it with --pair.")

    def outputs(self, config: EncoderConfig) -> tuple[Output, ...]:
        return (NEXT_SENTENCE_OUTPUT,)

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer) -> list[Encoded]:
        items = []
        for record, whole in zip(records, tokenise_pairs(records, tokenizer), strict=True):
            (part,), truncated = fit_to_length(whole, self, tokenizer)
            sequence = tokenizer.sequence(*part, {IS_NEXT: FIRST_ROW})
            items.append(Encoded(record, [sequence], truncated, empty=not all(whole)))
        return items

    def decode(self, item: Encoded, results: Sequence[Arrays]) -> Prediction:
        # Class 0 is the true next segment.
        return {"is_next": float(softmax(results[0][IS_NEXT][0])[0])}


PRETRAINED_TASKS: dict[str, type[Task]] = {"fill-mask": FillMask, "next-sentence": NextSentence}
