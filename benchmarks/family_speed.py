"""Each family's fine-tuning and fp32 inference against transformers', on a CPU.

    python benchmarks/family_speed.py TRAIN_FILE [--models base roberta] [--length 4096]

Fine-tuning draws batches at random, and the peer pads each to its longest. Inference takes batches
sorted by length, in which the peer pads almost nothing. The peer has our malloc setting. With
--length, the file's texts are joined into texts of exactly that many tokens.
"""

import itertools
import random
from dataclasses import replace

from contest import (
    batched,
    compete,
    encoded,
    for_model,
    padded_inputs,
    parser_for,
    print_header,
    print_row,
    spread_batches,
    start_quietly,
    task_and_records,
    transformers_classifier,
)
from finetune_speed import bertie_steps, transformers_steps

from bertie.cpu import keep_freed_memory
from bertie.inference.batching import run_sequences
from bertie.inference.runners import build_runner
from bertie.model.folder import ModelFolder
from bertie.settings import InferenceSettings


def bertie_passes(model, task, batches):
    from bertie.model.names import POOLER
    from bertie.nn.network import Network

    start_quietly()
    folder = ModelFolder(model)
    outputs, new = task.outputs(folder.config), ["heads.", POOLER]
    network = Network.from_tensors(folder.config, outputs, folder.tensors(), model, new)
    runner = build_runner(folder, network.to_tensors(), outputs, InferenceSettings(device="cpu"))
    for batch in itertools.cycle(batches):
        yield
        run_sequences(runner, [example.sequences[0] for example in batch], lambda _, out: out)


def transformers_passes(path, task, batches):
    import torch

    keep_freed_memory()
    model = transformers_classifier(path, task).eval()
    for batch in itertools.cycle(batches):
        yield
        with torch.inference_mode():
            model(**for_model(padded_inputs(batch), model))


def main():
    parser = parser_for(__doc__)
    parser.add_argument("file")
    parser.add_argument("--models", nargs="+", default=["base", "distilbert", "roberta", "mpnet"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--length", type=int)
    parser.add_argument("--warmup", type=int, default=1)
    arguments = parser.parse_args()
    size, steps, length = arguments.batch_size, arguments.steps, arguments.length

    task, records = task_and_records(arguments.file)
    if length:
        task, texts = replace(task, max_length=length), [record.text for record in records]
        records = [
            replace(record, text=" ".join(random.Random(number).choices(texts, k=length // 4)))
            for number, record in enumerate(records[: 2 * steps * size])
        ]
    print_header(
        "model", "work", "bertie, rows/s", "transformers", "ratio", "peak GiB, ours and theirs"
    )
    for model in arguments.models:
        folder = ModelFolder(model)
        folder.tensors()  # downloads them
        examples = encoded(task, records, folder.tokenizer)
        drawn = batched(random.Random(0).sample(examples, steps * size), size)
        by_length = spread_batches(examples, steps, size)
        contests = {
            "fine-tuning": {
                "bertie": (bertie_steps, (model, task, drawn, examples, "fp32")),
                "peer": (transformers_steps, (folder.path, task, drawn, "fp32", "malloc")),
            },
            "inference": {
                "bertie": (bertie_passes, (model, task, by_length)),
                "peer": (transformers_passes, (folder.path, task, by_length)),
            },
        }
        for work, rivals in contests.items():
            ours, theirs = compete(rivals, steps, arguments.warmup)[0].values()
            print_row(
                model,
                work,
                f"{steps * size / ours.seconds:.3g}",
                f"{steps * size / theirs.seconds:.3g}",
                f"{theirs.seconds / ours.seconds:.2f}",
                f"{ours.peak_bytes / 2**30:.1f}, {theirs.peak_bytes / 2**30:.1f}",
            )


if __name__ == "__main__":
    main()
