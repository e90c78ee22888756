"""The package as pip installs it, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import slow_except, topic_rows, write_csv

from bertie.runtimes.native.library import runnable_here

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
ALONE = ["--no-deps", "--no-build-isolation"]
USE = """
import json, sys, bertie
model = bertie.finetune("rows.csv", "model", model=sys.argv[1], lr=3e-3, max_steps=80)
study = bertie.study("cramming", "study", scale="smoke", dry_run=True)  # reads two recipes too
print(json.dumps([bertie.__file__, model.predict("my parcel")["label"], len(study["runs"])]))
"""
USE_INT8 = """
import json, sys, bertie
label = bertie.predict(sys.argv[1], "my parcel", int8=True)["label"]
print(json.dumps([bertie.__file__, label, bertie.inspect(sys.argv[1])["int8_kernel"]]))
"""


def as_wheel(folder):
    subprocess.run([*PIP, "wheel", *ALONE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def as_git_url(folder):
    """Only what git would commit, so that a file that it ignores by mistake is missed."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", "hatch_build.py", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-C", folder]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


def installed(source, folder):
    site = folder / "site"
    subprocess.run(
        [*PIP, "install", *ALONE, "--target", site, source(folder / "source")], check=True
    )
    return site


def said_by(script, model, site):
    environment = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script, model]
    package, *said = json.loads(subprocess.check_output(command, cwd=site.parent, env=environment))
    assert package == str(site / "bertie/__init__.py")
    return said


@pytest.mark.parametrize("source", slow_except([as_wheel, as_git_url], as_git_url))
def test_without_a_compiler_it_installs_and_predicts_in_int8(
    source, classifier, tmp_path, monkeypatch
):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert said_by(USE_INT8, classifier.path, installed(source, tmp_path)) == ["delivery", None]


@pytest.mark.parametrize("source", slow_except([as_wheel, as_git_url], as_wheel))
def test_it_trains_predicts_reports_and_finds_its_files(source, pretrained, tmp_path):
    site = installed(source, tmp_path)
    write_csv(tmp_path / "rows.csv", topic_rows(90))
    assert said_by(USE, pretrained, site) == ["delivery", 8]
    assert said_by(USE_INT8, tmp_path / "model", site) == [
        "delivery",
        next(iter(runnable_here()), None),
    ]
    assert "data:image/svg" in (tmp_path / "model/report.html").read_text(encoding="utf-8")

    def data_files(package):
        found = (path for path in package.rglob("*") if path.is_file())
        return {path.relative_to(package) for path in found if path.suffix not in (".py", ".pyc")}

    assert data_files(site / "bertie") == data_files(ROOT / "src/bertie")
