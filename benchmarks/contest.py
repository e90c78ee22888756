"""What the benchmarks share: their command lines, output and data, and a fair timing of rivals.

Each rival has a process, for its own peak memory, and they take turns step by step. Anything heavy
is imported where it is used, since an import here would count in every rival's time and memory.
"""

import argparse
import itertools
import json
import logging
import math
import multiprocessing
import platform
import random
import resource
import sys
import time
import types
from dataclasses import dataclass, replace

BERTIE = [sys.executable, "-m", "bertie"]
NO_EXTRAS = {"baseline": False, "report": False}


def parser_for(docstring):
    """A parser whose help keeps the lines of the script's docstring."""
    return argparse.ArgumentParser(
        description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def start_quietly():
    """Gives this process the malloc setting of the bertie command, and shows only errors."""
    from bertie.cpu import keep_freed_memory

    logging.getLogger("bertie").setLevel(logging.ERROR)
    keep_freed_memory()


def print_json(row):
    print(json.dumps(row), flush=True)


def print_row(*cells):
    """One row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names):
    print_row(*names)
    print("|---" * len(names) + "|", flush=True)


def labelled_table(file):
    from bertie.datasets.reading import read
    from bertie.settings import ReadSettings

    return read(file, ReadSettings()).table


def sampled_table(table, most, seed=0):
    return replace(table, rows=random.Random(seed).sample(table.rows, min(most, len(table.rows))))


def records_of(file):
    from bertie.datasets.reading import accept, read
    from bertie.settings import ReadSettings

    return accept(read(file, ReadSettings()), ReadSettings()).records


def as_rows(records):
    """The records as `bertie.finetune` takes them."""
    return [
        {"text": record.text}
        | ({} if record.pair is None else {"text_pair": record.pair})
        | {"label": list(record.label) if isinstance(record.label, tuple) else record.label}
        for record in records
    ]


def task_and_records(file):
    """The task that `finetune` would make of the file by default, and the file's records."""
    from bertie.datasets.reading import accept, read, task_named
    from bertie.settings import FinetuneSettings

    settings = FinetuneSettings()
    dataset = accept(read(file, settings), settings)
    return task_named(dataset.reading.task).for_training(dataset, settings), dataset.records


def encoded(task, records, tokenizer):
    """One example for each record: its first window."""
    return [task.examples(item)[0] for item in task.encode(records, tokenizer)]


def batched(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def peak_bytes(usage):
    """From a process's resource usage, which macOS gives in bytes and Linux in KiB."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass
class Result:
    seconds: float = 0.0
    peak_bytes: int = 0


def _serve(pipe, make_steps, arguments):
    """`make_steps` is a generator that sets up, yields, and then yields after each step."""
    steps = make_steps(*arguments)
    next(steps)
    pipe.send("ready")
    while pipe.recv():
        started = time.perf_counter()
        next(steps)
        pipe.send(time.perf_counter() - started)
    pipe.send(peak_bytes(resource.getrusage(resource.RUSAGE_SELF)))


_PRODUCT = (2000, 768, 3072)
_PRODUCTS_A_TURN = 8


def _matrix_products():
    """torch's product and ours, in turn. Only the best time counts."""
    import torch

    from bertie.cpu import keep_freed_memory
    from bertie.nn.kernels.linear import linear

    keep_freed_memory()
    rows, inner, columns = _PRODUCT
    a, b = torch.randn(rows, inner), torch.randn(columns, inner)
    for product in itertools.cycle([torch.nn.functional.linear, linear]):
        yield
        product(a, b, None)


def compete(rivals, steps, warmup=1, turn=1):
    """Runs `rivals`, {name: (generator function, arguments)}, for `turn` steps at a time.

    Returns each one's result, and the CPU's fp32 matrix-product rate: the mean of the best
    product after each turn.
    """
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for name, rival in (rivals | {"ceiling": (_matrix_products, ())}).items():
        pipes[name], far_end = context.Pipe()
        context.Process(target=_serve, args=(far_end, *rival), daemon=True).start()
        far_end.close()
        pipes[name].recv()

    def take_turn(name, count):
        time.sleep(0.25)  # the last rival's threads spin for a moment before they rest
        times = []
        for _ in range(_PRODUCTS_A_TURN if name == "ceiling" else count):
            pipes[name].send(True)
            times.append(pipes[name].recv())
        return min(times) if name == "ceiling" else sum(times)

    results = {name: Result() for name in pipes}
    for name in pipes:
        take_turn(name, warmup)
    turns = range(0, steps, turn)
    for done in turns:
        for name in pipes:
            results[name].seconds += take_turn(name, min(turn, steps - done))
    for name, pipe in pipes.items():
        pipe.send(False)
        results[name].peak_bytes = pipe.recv()
    return results, 2 * math.prod(_PRODUCT) * len(turns) / results.pop("ceiling").seconds


def spread_batches(examples, count, size):
    """Whole batches at even intervals from the examples sorted by length, in a random order."""
    ordered = sorted(examples, key=lambda example: example.tokens)
    starts = [int((index + 0.5) / count * (len(ordered) - size)) for index in range(count)]
    return [ordered[start : start + size] for start in random.Random(0).sample(starts, count)]


def labelled_inputs(examples):
    import torch

    labels = torch.tensor([example.targets["logits"][0] for example in examples])
    return padded_inputs(examples) | {"labels": labels}


def masked_inputs(examples):
    """Pre-training examples as transformers takes them."""
    import torch

    inputs = padded_inputs(examples)
    labels = torch.full_like(inputs["input_ids"], -100)
    for row, example in zip(labels, examples, strict=True):
        row[example.sequences[0].rows["words"]] = torch.tensor(example.targets["words"])
    is_random = torch.tensor([example.targets["is_next"][0] for example in examples])
    return inputs | {"labels": labels, "next_sentence_label": is_random}


def masked_only_model(config):
    """The fair peer in pre-training, which scores only the masked tokens."""
    import torch
    import transformers

    class MaskedOnly(transformers.BertForPreTraining):
        def forward(self, labels, next_sentence_label, **inputs):
            found, masked = self.bert(**inputs), labels >= 0
            scores = self.cls(found.last_hidden_state[masked], found.pooler_output)
            targets = labels[masked], next_sentence_label
            return types.SimpleNamespace(
                loss=sum(map(torch.nn.functional.cross_entropy, scores, targets))
            )

    return MaskedOnly(config)


def padded_inputs(examples):
    """The examples as transformers takes them, padded to the longest."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    sequences = [example.sequences[0] for example in examples]
    fields = {
        "input_ids": [torch.tensor(s.ids) for s in sequences],
        "token_type_ids": [torch.arange(len(s)) >= s.second_start for s in sequences],
        "attention_mask": [torch.ones(len(s)) for s in sequences],
    }
    return {name: pad_sequence(rows, batch_first=True).long() for name, rows in fields.items()}


def for_model(inputs, model):
    """Some families take no segments, and RoBERTa finds its positions by its own padding."""
    if getattr(model.config, "type_vocab_size", 0) < 2:
        del inputs["token_type_ids"]
    inputs["input_ids"][inputs["attention_mask"] == 0] = model.config.pad_token_id
    return inputs


def transformers_classifier(path, task):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    classes = transformers.AutoModelForSequenceClassification
    return classes.from_pretrained(path, num_labels=len(task.labels))


def bertie_updates(network, plan, batches):
    """What the training loop does in a step."""
    from bertie.training.loop import Stepper
    from bertie.training.optimizer import Adam
    from bertie.training.state import Counters

    counters = Counters()
    stepper = Stepper(network, Adam(network, plan), plan, counters)
    while True:
        yield
        started = stepper.start(stepper.pack(batches(counters.step)), plan.lr)
        counters.step += 1
        stepper.finish(started)


def transformers_updates(model, batches, rate, compiled=False, precision="fp32"):
    """What `Trainer` does in a step, without its overheads."""
    import torch

    from bertie.nn.precision import autocast

    optimizer = torch.optim.AdamW(model.train().parameters(), rate, weight_decay=0.01, fused=True)
    scaler = torch.amp.GradScaler(model.device.type, enabled=precision == "fp16")
    run = torch.compile(model, dynamic=True) if compiled else model
    for inputs in itertools.cycle(batches):
        yield
        with autocast(model.device, precision):
            loss = run(**inputs).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def report(results, amount, unit, useful_operations, ceiling):
    import torch
    import transformers

    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}, "
        f"transformers {transformers.__version__}\n"
    )
    print_header("", f"{unit}/s", "bertie's speed-up", "peak memory")
    ours = results["bertie"].seconds
    for name, result in results.items():
        speed, memory = amount / result.seconds, result.peak_bytes / 2**30
        print_row(name, f"{speed:,.1f}", f"{result.seconds / ours:.2f}", f"{memory:.2f} GiB")
    rate = useful_operations / ours
    print(
        f"\nbertie's useful arithmetic: {rate / 1e9:.0f} GFLOP/s, {rate / ceiling:.0%} of the "
        f"fp32 matrix-product ceiling of {ceiling / 1e9:.0f}."
    )


def encoder_operations(config, length, rows_read):
    """The products that one sequence's forward and backward passes need, and no others."""
    width, layers = config.hidden_size, config.num_hidden_layers
    layer_weights, key_value_weights = config.dense_weights // layers, 2 * width * width
    asking = (layers - 1) * length + rows_read
    dense = asking * (layer_weights - key_value_weights) + layers * length * key_value_weights
    return 6 * dense + 12 * asking * length * width
