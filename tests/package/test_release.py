"""A program written against any release still finds all that it used, or an upgrade step."""

import json
import re
from pathlib import Path

import pytest
import typer.main
from stored.interface import interface

RELEASES = sorted(Path(__file__).parents[1].glob("stored/*/interface.json"))
CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text("utf-8")


def removed(changelog):
    """The lines of the interface that stand in the first column of a table headed Removed."""
    sections = re.findall(r"^### Removed\n(.*?)(?=^#|\Z)", changelog, re.MULTILINE | re.DOTALL)
    return set(re.findall(r"^\| `([^`]+)` \|", "".join(sections), re.MULTILINE))


def missing(release):
    return sorted(set(json.loads(release.read_text())) - set(interface()) - removed(CHANGELOG))


def test_only_the_first_column_under_removed_counts():
    changelog = "| `a` | b |\n### Removed\n| `c` | `d` |\nGive `e`.\n## 0.1.0\n| `f` | g |\n"
    assert removed(changelog) == {"c"}


def test_what_the_changelog_calls_removed_is_gone():
    assert removed(CHANGELOG).isdisjoint(interface())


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
