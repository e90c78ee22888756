"""The package as pip installs it, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import topic_rows, write_csv

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
ALONE = ["--no-deps", "--no-build-isolation"]
USE = """
import json, sys, bertie
model = bertie.finetune("rows.csv", "model", model=sys.argv[1], lr=3e-3, max_steps=80)
study = bertie.study("cramming", "study", scale="smoke", dry_run=True)  # reads two recipes too
print(json.dumps([bertie.__file__, model.predict("my parcel")["label"], len(study["runs"])]))
"""


def as_wheel(folder):
    subprocess.run([*PIP, "wheel", *ALONE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def as_git_url(folder):
    """Only what git would commit, so that a file that it ignores by mistake is missed."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-C", folder]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [as_wheel, as_git_url])
def test_it_trains_predicts_reports_and_finds_its_files(source, pretrained, tmp_path):
    site = tmp_path / "site"
    subprocess.run(
        [*PIP, "install", *ALONE, "--target", site, source(tmp_path / "source")], check=True
    )
    write_csv(tmp_path / "rows.csv", topic_rows(90))
    environment = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
    said = subprocess.check_output(
        [sys.executable, "-c", USE, pretrained], cwd=tmp_path, env=environment
    )
    assert json.loads(said) == [str(site / "bertie/__init__.py"), "delivery", 8]
    assert "data:image/svg" in (tmp_path / "model/report.html").read_text(encoding="utf-8")

    def data_files(package):
        found = (path for path in package.rglob("*") if path.is_file())
        return {path.relative_to(package) for path in found if path.suffix not in (".py", ".pyc")}

    assert data_files(site / "bertie") == data_files(ROOT / "src/bertie")
