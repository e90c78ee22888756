"""A server on loopback against offline prediction: its answers, its throughput, and a reload.

    python benchmarks/serving_speed.py CLASSIFIER FILE [--workers 2] [--texts 1 32] [--int8]
        [--then MODEL]

The clients share the machine with the server, so their own share of it is shown. With --then, the
served folder is overwritten by that model while the requests go on.
"""

import asyncio
import itertools
import json
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import uvloop
from contest import BERTIE, batched, parser_for, records_of

import bertie
from bertie.cpu import keep_freed_memory
from bertie.model.folder import ModelFolder

TURNS = 4


@contextmanager
def served(model, *flags):
    command = [*BERTIE, "serve", model, "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
        finally:
            process.terminate()


async def send(address, texts, size, clients):
    """Each request's headers, body and seconds. Bare sockets keep the clients' own cost low."""
    bodies = [
        json.dumps({"inputs": [[text] for text in part]}).encode() for part in batched(texts, size)
    ]
    replies, waiting, place = {}, iter(enumerate(bodies)), urlsplit(address)
    opening = b"POST /predict HTTP/1.1\r\nhost: here\r\ncontent-type: application/json\r\n"

    async def client():
        reader, writer = await asyncio.open_connection(place.hostname, place.port)
        for index, body in waiting:
            started = time.perf_counter()
            writer.write(b"%bcontent-length: %d\r\n\r\n%b" % (opening, len(body), body))
            status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = dict(line.split(": ", 1) for line in lines) | {"status": status.split()[1]}
            content = await reader.readexactly(int(headers["content-length"]))
            replies[index] = headers, content, time.perf_counter() - started
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return [replies[index] for index in range(len(bodies))]


def timed(work):
    """The result, the seconds, and those that this process spent on a core."""
    started, used = time.perf_counter(), time.process_time()
    return work(), time.perf_counter() - started, time.process_time() - used


def largest_gap(reply, predictions):
    return max(
        abs(entry["score"] - prediction["scores"][entry["label"]])
        for answer, prediction in zip(json.loads(reply[1]), predictions, strict=True)
        for entry in answer
    )


def throughput(model, address, texts, size, clients):
    expected, replies, seconds = [], [], np.zeros(3)
    for part in np.array_split(np.array(texts, dtype=object).reshape(-1, size), TURNS):
        own = part.ravel().tolist()  # in turns, as the machine's speed drifts
        offline = timed(lambda: model.predict(own))  # noqa: B023
        online = timed(lambda: uvloop.run(send(address, own, size, clients)))  # noqa: B023
        expected, replies = expected + offline[0], replies + online[0]
        seconds += offline[1], *online[1:]
    gap = max(largest_gap(r, expected[n * size : (n + 1) * size]) for n, r in enumerate(replies))
    print(
        f"{size} a request: offline {len(texts) / seconds[0]:.0f} texts/s, served "
        f"{len(texts) / seconds[1]:.0f}, or {seconds[0] / seconds[1]:.0%}. The clients took "
        f"{seconds[2] / seconds[1] / os.cpu_count():.0%} of the cores. Median wait "
        f"{np.median([reply[2] for reply in replies]) * 1000:.0f} ms. Largest gap {gap:.1g}."
    )


def across_a_reload(old, new, texts, arguments):
    expected = {ModelFolder(m).digest: bertie.predict(m, texts) for m in (old, new)}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(old, folder, dirs_exist_ok=True)
        with served(folder, "--reload", "--workers", arguments.workers) as address:
            threading.Timer(0.2, shutil.copytree, (new, folder), {"dirs_exist_ok": True}).start()
            replies = uvloop.run(send(address, texts, 1, arguments.clients))
    owners = [reply[0]["x-bertie-model-sha"] for reply in replies]
    gap = max(largest_gap(replies[n], [expected[sha][n]]) for n, sha in enumerate(owners))
    print(
        f"Across a reload: statuses {dict(Counter(reply[0]['status'] for reply in replies))}, by "
        f"each model {list(Counter(owners).values())}, largest gap from its own answer {gap:.1g}."
    )


def main():
    parser = parser_for(__doc__)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--rows", type=int, default=5120)
    parser.add_argument("--texts", type=int, nargs="*", default=[1, 32], help="in one request")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--then")
    parser.add_argument("--int8", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    records = records_of(arguments.file)
    texts = [record.text for record in itertools.islice(itertools.cycle(records), arguments.rows)]
    np.random.default_rng(0).shuffle(texts)
    model = bertie.load(arguments.model, int8=arguments.int8)
    model.predict(texts[:1000])
    flags = ["--workers", arguments.workers, *["--int8"] * arguments.int8]
    with served(arguments.model, *flags) as address:
        uvloop.run(send(address, texts[:200], 1, arguments.clients))
        for size in arguments.texts:
            throughput(model, address, texts, size, arguments.clients)
    if arguments.then:
        across_a_reload(arguments.model, arguments.then, texts, arguments)


if __name__ == "__main__":
    main()
