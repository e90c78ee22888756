"""Spelling the flags in a message for its reader: as one command has them, or as Python does.

Messages are written with flags, such as `--max-length`, by code that many commands share. A
word that is a flag's value is joined to it, as in `--task=tag`, so that none need be guessed.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

# The flags without a value.
SWITCHES = (
    *("overwrite", "resume", "skip-bad-rows", "header", "class-weights", "forget-labels"),
    "keep-overlap",
    *("no-api-key", "int8", "reload", "duplicates", "document-context", "tensorboard"),
    *("checkpoint-activations", "whole-word-masking", "cased", "dry-run"),
)
_VALUE = r"""(?:-?\d+(?:\.\d+)?(?:e-?\d+)?|[A-Z]{3,}|'[^'\n]*'|"'")(?![\w-])"""
# A user's quoted text, and a whole command to type, stay as they are.
_PARTS = re.compile(
    r"""(?<!\w)'[^'\n]*'(?!\w)|"[^"\n]*"|\bbertie [a-z]+(?: [A-Z_]+)? --[^\n]*?(?=\. |\.?$|\n)"""
    r"|(?<![\w/-])--(?P<name>[a-z][a-z\d-]*)"
    rf"(?:=(?P<joined>[\w-]+(?:,[\w-]+)*)| (?P<value>{_VALUE}))?"
)
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])|(?<=\n)")

_command: tuple[Collection[str], Collection[str]] | None = None


@contextmanager
def for_command(flags: Collection[str], settings: Collection[str]) -> Iterator[None]:
    """Within the block, messages are for a command with these flags, and settings for --config."""
    global _command
    before, _command = _command, (flags, settings)
    try:
        yield
    finally:
        _command = before


def spelt(message: str) -> str:
    """The message as its reader needs it. Advice that the command cannot follow is left out."""
    if "--" not in message:
        return message
    if _command is None:
        return _PARTS.sub(_as_argument, message)
    flags, settings = _command

    def is_possible(words: str) -> bool:
        return all(f in flags or _as_name(f) in settings for f in flags_in(words))

    def as_flag(found: re.Match[str]) -> str:
        if found["name"] is None:
            return found[0]
        name, rest = f"--{found['name']}", found[0][found.end("name") - found.start() :]
        return (name if name in flags else _as_name(name)) + re.sub("^=(?!-)", " ", rest)

    first, *rest = _SENTENCE_END.split(message)
    kept = first
    for sentence in rest:
        if not is_possible(sentence):
            choices = list(filter(is_possible, sentence.removesuffix(".").split(", or ")))
            sentence = ", or ".join(choices)
            sentence = sentence and f"{sentence[0].upper()}{sentence[1:]}."
        kept += sentence if kept.endswith("\n") or not sentence else f" {sentence}"
    return _PARTS.sub(as_flag, kept)


def flags_in(message: str) -> list[str]:
    """The flags that a message advises, apart from those in quotes or in a whole command."""
    return [f"--{found['name']}" for found in _PARTS.finditer(message) if found["name"]]


def _as_name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _as_argument(found: re.Match[str]) -> str:
    flag, value = found["name"], found["joined"] or found["value"]
    if flag is None:
        return found[0]
    if flag in ("no-header", "no-text-features", "uncased"):
        return f"{_as_name(flag.removeprefix('no-').removeprefix('un'))}=False"
    if flag in SWITCHES:
        return f"{_as_name(flag)}=True" + (f" {value}" if value else "")
    if value is None:
        return f"{_as_name(flag)}="
    is_literal = found["value"] and re.fullmatch(r"[-\d.e]+|[A-Z]+|['\"].*", value)
    return f"{_as_name(flag)}={value if is_literal else repr(value)}"
