"""Writing entities for the tools in which people correct them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bertie.errors import counted
from bertie.files import whole_file
from bertie.formats.conll import DOCUMENT_START
from bertie.formats.own_output import GUESS
from bertie.model.tokenizer import encodable
from bertie.notes import note

Entities = Sequence[Mapping[str, Any]]
# Label Studio imports one JSON list, and not an object a line.
TOOL_SUFFIXES = {"doccano": (".jsonl",), "label-studio": (".json",)}


class TaggedSentence(NamedTuple):
    words: Sequence[str]
    tags: Sequence[str]
    document: str | None = None
    comments: Sequence[str] = ()


def write_conll(out: Path, sentences: Iterable[TaggedSentence]) -> None:
    """A word and its tag on each line, with a tab between them, since either may hold a space."""
    without_words, document = 0, None
    with whole_file(out) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        for number, sentence in enumerate(sentences):
            lines = [f"{DOCUMENT_START}\tO", ""] if number and sentence.document != document else []
            lines += [f"# review = {_one_line(comment)}" for comment in sentence.comments]
            pairs = zip(sentence.words, sentence.tags, strict=True)
            lines += [f"{_one_line(word) or '_'}\t{_one_line(tag)}" for word, tag in pairs]
            file.write("".join(f"{line}\n" for line in (*lines, "")))
            without_words, document = without_words + (not sentence.words), sentence.document
    if without_words:
        note(
            f"{out} has no place for a text without words: left out "
            f"{counted(without_words, 'row')}."
        )


def _one_line(text: str) -> str:
    return " ".join(encodable(text).split())


def for_doccano(text: str, entities: Entities, others: Mapping[str, Any]) -> dict[str, Any]:
    """doccano counts in UTF-16 units, as a browser does, and shows other keys as metadata."""

    def units(place: int) -> int:
        return len(text[:place].encode("utf-16-le", "surrogatepass")) // 2

    spans = [[units(entity["start"]), units(entity["end"]), entity["label"]] for entity in entities]
    # It reads rows through pandas, so an empty cell would come back as NaN, which it cannot store.
    others = {
        "input_filename" if k == "filename" else k: "" if v is None else v
        for k, v in others.items()
    }
    return {**others, "text": text, GUESS: spans, "label": spans}


def for_label_studio(text: str, entities: Entities, others: Mapping[str, Any]) -> dict[str, Any]:
    """A task with a prediction, under the names of Label Studio's own template for entities."""
    results = [
        {
            "from_name": "label",
            "to_name": "text",
            "type": "labels",
            "value": {k: entity[k] for k in ("start", "end", "text")}
            | {"labels": [entity["label"]]},
            "score": entity["score"],
        }
        for entity in entities
    ]
    # The tool can list the tasks by this score, the least sure first.
    score = min((entity["score"] for entity in entities), default=1.0)
    prediction = {"model_version": "bertie", "score": score, "result": results}
    return {"data": {**others, "text": text}, "predictions": [prediction]}
