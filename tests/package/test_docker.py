"""The Dockerfile's own commands, run in a fresh virtual environment in place of its image."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_its_commands_install_and_serve(classifier, tmp_path):
    venv.create(tmp_path / "environment", with_pip=True)
    path = f"{tmp_path / 'environment/bin'}{os.pathsep}{os.environ['PATH']}"
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {"PATH": path}
    work, commands = tmp_path / "app", {}
    work.mkdir()
    for line in (ROOT / "Dockerfile").read_text().splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "COPY" and not rest.startswith("--from"):  # both stages share `work`
            *sources, target = rest.split()
            for source in sources:
                copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
                copy(ROOT / source, work / target)
        elif instruction == "RUN":
            done = subprocess.run(shlex.split(rest), cwd=work, env=environment, capture_output=True)
            assert done.returncode == 0, done.stderr
        elif instruction in ("CMD", "HEALTHCHECK"):
            commands[instruction] = json.loads(rest.removeprefix("CMD "))
    assert not list(tmp_path.glob("environment/lib/*/site-packages/torch"))
    assert list(tmp_path.glob("environment/lib/*/site-packages/bertie/runtimes/native/kernels-*"))

    # Only where the model lies and where it listens differ from the image.
    local = {"/model": str(classifier.path), "0.0.0.0": "127.0.0.1", "8080": "0"}
    start = [local.get(word, word) for word in commands["CMD"]]
    with subprocess.Popen(start, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = server.stderr.readline().split()[-1]
            reply = httpx.post(f"{address}/predict", json={"inputs": "my parcel"}, trust_env=False)
            assert reply.json()[0]["label"] == "delivery"
            check = [w.replace("http://127.0.0.1:8080", address) for w in commands["HEALTHCHECK"]]
            assert subprocess.run(check, env=environment | {"no_proxy": "*"}).returncode == 0
            server.send_signal(signal.SIGTERM)
            assert server.wait(20) == 0
        finally:
            server.kill()
