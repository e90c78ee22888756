"""The slim install: only `requirements-slim.txt`, and what that requires, can be imported."""

import json
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import close

REQUIREMENTS = Path(__file__).parents[2] / "requirements-slim.txt"
SLIM_COMMAND = """
import sys
sys.modules.update(dict.fromkeys(set(sys.argv[1].split()) - sys.modules.keys()))
from bertie.cli import main
main(sys.argv[2:])
"""


def installed_by(requirement):
    found = {canonicalize_name(requirement.name)}
    for needed in map(Requirement, metadata.requires(requirement.name) or ()):
        extras = ("", *requirement.extras)
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
            found |= installed_by(needed)
    return found


@pytest.fixture(scope="module")
def slim():
    lines = [line for line in REQUIREMENTS.read_text().splitlines() if not line.startswith("#")]
    present = {"bertie"}.union(*(installed_by(Requirement(line)) for line in lines))
    owners = metadata.packages_distributions()
    absent = {m for m, names in owners.items() if not present & set(map(canonicalize_name, names))}
    assert {"torch", "sklearn", "scipy"} <= absent

    def start(*arguments):
        blocked = " ".join(absent - sys.stdlib_module_names)
        command = [sys.executable, "-c", SLIM_COMMAND, blocked, *map(str, arguments)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start


def test_predicts_and_embeds(slim, classifier):
    out, err = slim("predict", classifier.path, "my van", "--int8").communicate()
    assert close(json.loads(out), classifier.predict("my van", int8=True)), err
    out, err = slim("embed", classifier.path, "my van").communicate()
    assert close(json.loads(out)["embedding"], classifier.embed("my van")), err


def test_says_what_is_missing(slim, classifier):
    process = slim("predict", classifier.path, "my van", "--runtime", "torch")
    assert "needs the package torch" in process.communicate()[1]
    assert process.returncode == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_serves_on_loopback_logs_no_text_and_stops_cleanly(slim, classifier):
    process = slim("serve", classifier.path, "--port", 0)
    try:
        address = process.stderr.readline().split()[-1]
        assert address.startswith("http://127.0.0.1:")
        reply = httpx.post(
            f"{address}/predict?q=parcel", json={"inputs": "my parcel"}, trust_env=False
        )
        assert reply.json()[0]["label"] == "delivery"
        process.send_signal(signal.SIGTERM)
        assert (process.communicate(timeout=20), process.returncode) == (("", ""), 0)
    finally:
        process.kill()
