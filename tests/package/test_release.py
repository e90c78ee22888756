"""A program written against any release still finds all that it used."""

import json
from pathlib import Path

import pytest
import typer.main
from stored.interface import interface

RELEASES = sorted(Path(__file__).parents[1].glob("stored/*/interface.json"))


def missing(release):
    return sorted(set(json.loads(release.read_text())) - set(interface()))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
def test_nothing_of_a_released_interface_is_gone(release):
    assert missing(release) == []


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
def test_the_guard_notices_a_removed_flag(release, monkeypatch):
    build = typer.main.get_command

    def without_lr(app):
        group = build(app)
        finetune = group.commands["finetune"]
        finetune.params = [option for option in finetune.params if option.name != "lr"]
        return group

    monkeypatch.setattr(typer.main, "get_command", without_lr)
    assert missing(release) == ["command finetune: --lr takes a value"]
