"""The GPU tests, and then fine-tuning speed against transformers. Nothing is downloaded.

    make gpu    # or: python benchmarks/gpu.py [--size base] [--steps 60]

Both sides train random weights on the same random texts, in the precision that bertie would pick.
The peer's batches are grouped by length. Each side runs with and without torch.compile, and is
timed on its second pass over the batches, when all compiling is done.
"""

import argparse
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from contest import bertie_updates, labelled_inputs, transformers_updates

from bertie.batch import FIRST_ROW, UNIT_WEIGHT, Example, TokenSequence
from bertie.model.config import EncoderConfig
from bertie.nn.compiled import compiled_layers
from bertie.nn.device import token_budget
from bertie.nn.precision import pick_precision
from bertie.outputs import Output
from bertie.training.plan import Plan
from bertie.workflows.pretrain.training import new_network

RATE = 2e-5
TESTS = Path(__file__).parents[1] / "tests"


def random_examples(count, config):
    """Lengths are log-normal around 60, and at most 512."""
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(np.log(60), 0.6, count).astype(int).clip(4, 512)
    return [
        Example(
            [TokenSequence(generator.integers(5, config.vocab_size, n), n, {"logits": FIRST_ROW})],
            {"logits": generator.integers(0, 2, 1)},
            {"logits": UNIT_WEIGHT},
        )
        for n in lengths
    ]


def bertie_steps(config, batches, device, precision, compiled):
    output = Output(name="logits", size=2, mixer="pooler", dropout=True, loss="softmax")
    network = new_network(config, (output,), 0).to(device)
    budget = token_budget(config, device)
    plan = Plan(steps=1, lr=RATE, batch_size=0, seed=0, token_budget=budget, precision=precision)
    with compiled_layers(network.encoder, precision) if compiled else nullcontext():
        yield from bertie_updates(network, plan, lambda step: batches[step % len(batches)])


def transformers_steps(config, batches, device, precision, compiled):
    import transformers

    ordered = sorted((e for batch in batches for e in batch), key=lambda example: -example.tokens)
    size = len(batches[0])
    grouped = [
        labelled_inputs(ordered[start : start + size]) for start in range(0, len(ordered), size)
    ]
    inputs = [{name: x.to(device) for name, x in batch.items()} for batch in grouped]
    shape = transformers.BertConfig(**config.to_json(), attn_implementation="sdpa")
    model = transformers.BertForSequenceClassification(shape).to(device)
    yield from transformers_updates(model, inputs, RATE, compiled, precision)


def seconds_for(steps, count, device):
    next(steps)
    for _ in range(2):
        started = time.perf_counter()
        for _ in range(count):
            next(steps)
        torch.get_device_module(device).synchronize()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="base")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rehearse", action="store_true", help="only the benchmark, on the CPU")
    arguments = parser.parse_args()
    device, status = torch.device("cpu" if arguments.rehearse else "cuda:0"), 0
    if not arguments.rehearse:
        if not torch.cuda.is_available():
            sys.exit(f"No CUDA GPU is visible to torch {torch.__version__}, so nothing was run.")
        status = subprocess.call(
            [sys.executable, "-m", "pytest", "-m", "gpu", TESTS / "nn/test_gpu.py"]
        )

    config, size = EncoderConfig.of_size(arguments.size), arguments.batch_size
    precision, examples = (
        pick_precision("auto", device),
        random_examples(arguments.steps * size, config),
    )
    batches = [examples[start : start + size] for start in range(0, len(examples), size)]
    name = "the CPU, as a rehearsal" if arguments.rehearse else torch.cuda.get_device_name(device)
    print(f"\n{arguments.size} on {name}, {precision}, torch {torch.__version__}\n")
    print("| | examples/s |\n|---|---|")
    for compiled in (False, True):
        for side, steps in (("bertie", bertie_steps), ("transformers", transformers_steps)):
            running = steps(config, batches, device, precision, compiled)
            speed = len(examples) / seconds_for(running, len(batches), device)
            running.close()
            print(f"| {side}{', compiled' * compiled} | {speed:,.0f} |", flush=True)
    sys.exit(status)


if __name__ == "__main__":
    main()
