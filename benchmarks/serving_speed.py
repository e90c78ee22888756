"""A server on loopback against offline prediction: its answers, its throughput, and overload.

    python benchmarks/serving_speed.py CLASSIFIER FILE [--clients 32] [--requests 5000]

The clients share the machine with the server.
"""

import argparse
import asyncio
import itertools
import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager

import aiohttp
import numpy as np

import bertie
from bertie.cli.process import keep_freed_memory
from bertie.datasets.reading import read_labelled
from bertie.settings import ReadSettings


@contextmanager
def served(model, *flags):
    command = [sys.executable, "-m", "bertie", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
        finally:
            process.terminate()


async def send(address, texts, clients):
    """Each text's status, body and seconds."""
    replies, waiting = {}, iter(enumerate(texts))

    async def client(session):
        for index, text in waiting:
            started = time.perf_counter()
            async with session.post("/predict", json={"inputs": text}) as response:
                replies[index] = (
                    response.status,
                    await response.read(),
                    time.perf_counter() - started,
                )

    async with aiohttp.ClientSession(address, connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return [replies[index] for index in range(len(texts))]


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=5000)
    arguments = parser.parse_args()
    keep_freed_memory()
    records = read_labelled(arguments.file, ReadSettings())[1].records
    texts = [
        record.text for record in itertools.islice(itertools.cycle(records), arguments.requests)
    ]
    np.random.default_rng(0).shuffle(texts)
    model = bertie.load(arguments.model)
    model.predict(texts[:100])

    expected, replies, seconds = [], [], np.zeros(2)
    with served(arguments.model) as address:
        asyncio.run(send(address, texts[:100], arguments.clients))
        for start in range(0, len(texts), 1000):  # in turns, as the machine's speed drifts
            part = texts[start : start + 1000]
            offline = timed(lambda: model.predict(part))  # noqa: B023
            online = timed(lambda: asyncio.run(send(address, part, arguments.clients)))  # noqa: B023
            expected, replies = expected + offline[0], replies + online[0]
            seconds += offline[1], online[1]
    gaps = [
        abs(entry["score"] - prediction["scores"][entry["label"]])
        for (_, body, _), prediction in zip(replies, expected, strict=True)
        for entry in json.loads(body)
    ]
    waits = np.percentile([reply[2] for reply in replies], [50, 99]) * 1000
    print(
        f"statuses {dict(Counter(reply[0] for reply in replies))}; largest gap in a score "
        f"{max(gaps):.1g}"
    )
    print(
        f"offline {len(texts) / seconds[0]:.0f} texts/s, served {len(texts) / seconds[1]:.0f}: "
        f"{seconds[0] / seconds[1]:.0%}"
    )
    print(f"latency: median {waits[0]:.0f} ms, 99% {waits[1]:.0f} ms")

    with served(arguments.model, "--max-queue", "8") as address:
        replies = asyncio.run(send(address, texts[:1000], arguments.clients))
    refusals = [wait * 1000 for status, _, wait in replies if status == 429]
    print(
        f"with a queue of 8: {dict(Counter(reply[0] for reply in replies))}; a 429 takes "
        f"{np.median(refusals):.0f} ms"
    )


if __name__ == "__main__":
    main()
