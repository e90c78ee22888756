"""Rasa's NLU training data, in YAML: intents, and examples with entities marked in them."""

import re
from collections.abc import Iterator
from typing import Any

from bertie.errors import InputError
from bertie.formats.decoding import InputFile
from bertie.formats.tables.table import Table

SUFFIXES = (".yml", ".yaml")
# [words](entity), [words](entity:value), [words]{"entity": ...} or [words][{"entity": ...}, ...]
_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\(([^():]+)(?::[^)]*)?\)|(\{[^}]+\}|\[\s*\{.*?\}\s*\]))")


def read_rasa(file: InputFile) -> Table:
    """The labels are the intents. The entities stand beside them, for a tagger."""
    import yaml

    try:
        root = yaml.compose(file.text(), yaml.SafeLoader)  # nodes know their line
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or "it cannot be parsed"
        raise InputError(f"{file.name}{place}: this is not YAML ({cause}). Correct it.") from None
    blocks = _fields(root).get("nlu")
    if blocks is None or blocks.id != "sequence":
        raise InputError(
            f"{file.name} has no list called 'nlu', as Rasa's data has. Check the file."
        )

    table, rows = Table(file.name), []
    for block in map(_fields, blocks.value):
        if "intent" not in block or "examples" not in block:
            continue  # synonyms, patterns and lookup tables hold no examples
        for line, example in _examples(block["examples"]):
            if example is None or block["intent"].id != "scalar":
                table.reject(line, "is not an example of an intent, as in '- a text'")
                continue
            text, entities = _without_markup(example)
            rows.append((line, {"text": text, "intent": block["intent"].value, "slots": entities}))
    return table.rebuilt(rows, format="Rasa's NLU data")


def _fields(node: Any) -> dict[str, Any]:
    is_mapping = node is not None and node.id == "mapping"
    return {str(key.value): value for key, value in node.value} if is_mapping else {}


def _examples(node: Any) -> Iterator[tuple[int, str | None]]:
    """An intent's examples: the lines of one block of text, or a list of objects with a `text`."""
    if node.id == "sequence":
        for item in node.value:
            text = _fields(item).get("text", item)
            yield item.start_mark.line + 1, text.value.strip() if text.id == "scalar" else None
        return
    lines = node.value.split("\n") if node.id == "scalar" else ["?"]
    for line, content in enumerate(lines, node.start_mark.line + 2):
        if content.strip() and not content.lstrip().startswith("#"):
            yield line, content.strip()[1:].strip() if content.lstrip().startswith("-") else None


def _without_markup(example: str) -> tuple[str, list[dict[str, Any]]]:
    text, entities, place = "", [], 0
    for found in _ENTITY.finditer(example):
        text += example[place : found.start()]
        named = re.search(r"""entity["']\s*:\s*["']([^"']+)""", found[3] or "")
        label = found[2] or (named and named[1])
        entities.append({"start": len(text), "end": len(text) + len(found[1]), "label": label})
        text, place = text + found[1], found.end()
    return text + example[place:], entities
