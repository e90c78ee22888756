"""Fine-tuning speed on a CPU, against transformers, on the same examples with the same dropout.

    python benchmarks/finetune_speed.py TRAIN_FILE [--model base] [--steps 16]

There are two contests, each on the same examples for both sides. Against per-batch padding, they
are a random sample. Against sorted batches, they are whole batches at even intervals from the file
sorted by length, which is that peer's best case: almost no padding.

The peer runs as it comes, with our malloc setting, and if asked with that and torch.compile.
"""

import itertools
import random

from contest import (
    batched,
    bertie_updates,
    compete,
    encoded,
    encoder_operations,
    for_model,
    labelled_inputs,
    parser_for,
    report,
    spread_batches,
    start_quietly,
    task_and_records,
    transformers_classifier,
    transformers_updates,
)

from bertie.cpu import keep_freed_memory
from bertie.model.folder import ModelFolder
from bertie.model.names import POOLER

RATE = 2e-5
PEERS = ("padded", "sorted")
TUNINGS = ("stock", "malloc", "compiled")


def bertie_steps(model, task, batches, every_example, precision):
    from bertie.nn.device import token_budget
    from bertie.nn.network import Network
    from bertie.training.plan import Plan
    from bertie.training.word_rows import narrowed_word_table

    start_quietly()
    folder = ModelFolder(model)
    outputs = task.outputs(folder.config)
    network = Network.from_tensors(
        folder.config, outputs, folder.tensors(), model, ["heads.", POOLER]
    )
    budget = token_budget(folder.config, network.device)
    plan = Plan(steps=1, lr=RATE, batch_size=0, seed=0, token_budget=budget, precision=precision)
    # The word rows of the whole file, as in a real run.
    with narrowed_word_table(network.encoder, (e.sequences[0] for e in every_example)):
        yield from bertie_updates(network, plan, lambda step: batches[step % len(batches)])


def transformers_steps(path, task, batches, precision, tuning):
    if tuning != "stock":
        keep_freed_memory()  # as the bertie command does
    model = transformers_classifier(path, task)
    inputs = [for_model(labelled_inputs(batch), model) for batch in batches]
    yield from transformers_updates(model, inputs, RATE, tuning == "compiled", precision)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="base")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--turn", type=int, default=1, help="steps before the next rival's turn")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--tunings", nargs="+", choices=TUNINGS, default=TUNINGS[:2])
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--warmup", type=int, default=1, help="steps that are not timed")
    arguments = parser.parse_args()
    size, steps, precision = arguments.batch_size, arguments.steps, arguments.precision

    task, records = task_and_records(arguments.file)
    folder = ModelFolder(arguments.model)
    folder.tensors()  # downloads them
    examples = encoded(task, records, folder.tokenizer)
    sample = random.Random(0).sample
    for peer in arguments.peers:
        by_length = spread_batches(examples, steps, size)
        chosen = sample(
            examples if peer == "padded" else list(itertools.chain(*by_length)), steps * size
        )
        shuffled = batched(chosen, size)
        theirs = (folder.path, task, shuffled if peer == "padded" else by_length, precision)
        rivals = {"bertie": (bertie_steps, (arguments.model, task, shuffled, examples, precision))}
        for tuning in arguments.tunings:
            rivals[f"transformers, {peer}, {tuning}"] = (transformers_steps, (*theirs, tuning))
        results, ceiling = compete(rivals, steps, arguments.warmup, arguments.turn)
        operations = sum(encoder_operations(folder.config, example.tokens, 1) for example in chosen)
        report(results, len(chosen), "examples", operations, ceiling)


if __name__ == "__main__":
    main()
