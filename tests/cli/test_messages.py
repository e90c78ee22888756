"""Every flag that a message names exists on its command, and in Python is spelt as an argument."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import typer.main

import bertie
from bertie import settings, spelling
from bertie.cli.commands import WORDS_OF_COMMANDS, app

COMMANDS = typer.main.get_command(app).commands
FLAGS = {
    name: {
        flag
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
        if flag[0] == "-"
    }
    for name, command in COMMANDS.items()
}
FLAG = re.compile(r"(?<![\w/-])--[a-z][a-z\d-]*")


def messages():
    """Each string of the library that names a flag, with a stand-in for each value in it."""
    for path in Path(bertie.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        parts = {
            id(part) for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values
        }
        parts |= {id(node.value) for node in nodes if isinstance(node, ast.Expr)}  # docstrings
        for node in nodes if path.parent.name != "cli" and path.name != "spelling.py" else ():
            if isinstance(node, ast.Constant | ast.JoinedStr) and id(node) not in parts:
                values = getattr(node, "values", [node])
                text = "".join(str(v.value) if isinstance(v, ast.Constant) else "7" for v in values)
                if FLAG.search(text):
                    yield text


MESSAGES = sorted(set(messages()))


def without_commands(message):
    return re.sub(r"bertie [a-z]+.*", "", message)


def test_every_flag_of_a_message_is_some_commands():
    assert len(MESSAGES) > 200
    named = {flag for message in MESSAGES for flag in FLAG.findall(message)}
    assert named - set().union(*FLAGS.values()) == set()
    for verb, words in re.findall(
        r"bertie ([a-z]+)(.*?)(?:\. |$)", "\n".join(MESSAGES), re.MULTILINE
    ):
        assert verb not in FLAGS or set(FLAG.findall(words)) <= FLAGS[verb]


@pytest.mark.parametrize("verb", COMMANDS)
def test_a_command_names_only_its_own_flags(verb):
    assert WORDS_OF_COMMANDS[verb][0] == FLAGS[verb]
    with spelling.for_command(*WORDS_OF_COMMANDS[verb]):
        for message in MESSAGES:
            assert set(FLAG.findall(without_commands(spelling.spelt(message)))) <= FLAGS[verb]


def test_python_names_only_its_own_arguments():
    groups = [g for g in vars(settings).values() if dataclasses.is_dataclass(g)]
    arguments = {field.name for group in groups for field in dataclasses.fields(group)}
    for function in (
        *(getattr(bertie, verb) for verb in COMMANDS),
        bertie.Model.predict,
        bertie.Model.evaluate,
    ):
        arguments |= inspect.signature(function).parameters.keys()
    for message in MESSAGES:
        text = without_commands(spelling.spelt(message))
        assert not FLAG.search(text), message
        assert set(re.findall(r"\b([a-z_\d]+)=", text)) <= arguments, message


def test_the_switches_are_the_flags_without_a_value():
    options = [option for command in COMMANDS.values() for option in command.params]
    switches = {option.opts[0] for option in options if getattr(option, "is_flag", False)}
    named = {flag for message in MESSAGES for flag in FLAG.findall(message)}
    assert named & switches <= {f"--{name}" for name in spelling.SWITCHES} <= switches


@pytest.mark.parametrize(
    ("message", "python", "on_command"),
    [
        (
            "No. Add --task=tag, or add --overwrite.",
            "No. Add task='tag', or add overwrite=True.",
            "No. Add --task tag.",
        ),
        ("Add --task=multitarget.", "Add task='multitarget'.", "Add --task multitarget."),
        ("Too long. Use --max-length 64.", "Too long. Use max_length=64.", "Too long."),
        ("Use --in-scope-share.", "Use in_scope_share=.", "Use in_scope_share."),
        ("The label '--task' is odd.", "The label '--task' is odd.", "The label '--task' is odd."),
    ],
)
def test_spellings(message, python, on_command):
    assert str(bertie.InputError(message)) == python
    with spelling.for_command({"--task"}, {"in_scope_share"}):
        assert str(bertie.InputError(message)) == on_command
