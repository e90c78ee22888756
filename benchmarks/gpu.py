"""One verdict on a GPU, within seven minutes and with no download.

    make gpu    # or: python benchmarks/gpu.py [--rehearse]

It runs the GPU tests, then every verb on random weights, and then times bertie beside its fair
peers. Each part has a process and a time limit of its own, so one that fails stops no other. The
first pass over the work, with any compiling, is counted apart from the second, which gives the
speed. --rehearse runs all but the tests and the compiled parts on the CPU, at a very small size.
"""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that looking for a card allows a fork

import torch
from contest import (
    batched,
    bertie_updates,
    labelled_inputs,
    masked_inputs,
    masked_only_model,
    parser_for,
    print_header,
    print_row,
    start_quietly,
    transformers_updates,
)

import bertie
from bertie.datasets.corpus.shards import Corpus
from bertie.formats.tables.records import Record
from bertie.model.config import EncoderConfig
from bertie.model.folder import ModelFolder
from bertie.nn.compiled import compiled_layers
from bertie.nn.device import product_speed, token_budget
from bertie.nn.precision import DTYPES, pick_precision
from bertie.settings import PretrainSettings
from bertie.tasks.classify import Classify
from bertie.tasks.objective import Objective
from bertie.training.plan import Plan
from bertie.workflows.pretrain.plan import plan_pretraining
from bertie.workflows.pretrain.training import new_network
from bertie.workflows.pretrain.workflow import resolve_recipe

ROOT = Path(__file__).parents[1]
ALL_SECONDS, TEST_SECONDS, PART_SECONDS = 410, 70, 60
MARKS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "."]
RATE = 2e-5


class Bench:
    """The sizes, the random data and the model folder that all parts share."""

    def __init__(self, work, rehearses):
        self.work, self.device = work, torch.device("cpu" if rehearses else "cuda:0")
        self.steps, self.batch, self.text_count = (2, 4, 16) if rehearses else (30, 256, 20_000)
        self.size = "tiny" if rehearses else "base"
        self.words = [f"w{n}" for n in range(300 if rehearses else 30_522 - len(MARKS))]
        self.config = EncoderConfig.of_size(self.size, vocab_size=len(MARKS) + len(self.words))
        self.model, self.corpus = work / "model", work / "corpus"

    @property
    def precision(self):
        return pick_precision("auto", self.device)

    def texts(self, count, median):
        """With log-normal lengths, in words that are one token each."""
        generator = random.Random(0)
        lengths = (
            min(int(median * generator.lognormvariate(0, 0.5)) + 1, 500) for _ in range(count)
        )
        return [" ".join(generator.choices(self.words, k=length)) for length in lengths]

    def prepare(self):
        import transformers

        transformers.BertForPreTraining(self.peer_config()).save_pretrained(self.model)
        (self.model / "vocab.txt").write_text("\n".join([*MARKS, *self.words]) + "\n")
        (self.model / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": True}))
        documents = ("\n".join(part) for part in batched(self.texts(self.text_count + 400, 25), 20))
        (self.work / "text.txt").write_text("\n\n".join(documents))
        bertie.prepare(self.work / "text.txt", self.corpus, vocab=self.model, lines="sentences")

    def peer_config(self):
        import transformers

        return transformers.BertConfig(**self.config.to_json(), attn_implementation="sdpa")


def every_verb(bench):
    work, texts = bench.work, bench.texts(40, 12)
    rows = [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(texts)]
    on = {"device": str(bench.device)}
    brief = on | {"max_steps": 2, "report": False}
    bertie.finetune(rows, work / "probe", model=bench.model, method="probe", report=False, **on)
    model = bertie.finetune(rows, work / "tuned", model=bench.model, baseline=False, **brief)
    full, half = (model.predict(texts, precision=name, **on) for name in ("fp32", bench.precision))
    assert max(abs(a["score"] - b["score"]) for a, b in zip(full, half, strict=True)) < 0.05
    model.evaluate(rows, keep_overlap=True, **on)
    bertie.embed(bench.model, texts, **on)
    bertie.search(bench.model, texts[0], corpus=texts, **on)
    bertie.review(rows, model=bench.model, **on)
    bertie.check(rows, model=bench.model)
    bertie.inspect(model, texts[:2])
    bertie.export(work / "probe", work / "export", int8=True)
    bertie.distill(model.path, rows, work / "student", layers=1, max_loss=1, variations=0, **brief)
    pairs = [{"anchor": a, "positive": b} for a, b in zip(texts, reversed(texts), strict=True)]
    bertie.finetune(pairs, work / "embedder", model=bench.model, task="embed", **brief)
    bertie.pretrain(
        bench.corpus, work / "further", model=bench.model, batch_size=4, max_examples=4, **brief
    )


def bertie_training(bench, outputs, batches, compiled, selected=0.0):
    network = new_network(bench.config, outputs, 0).to(bench.device)
    budget = token_budget(bench.config, bench.device, selected_share=selected)
    plan = Plan(
        steps=1, lr=RATE, batch_size=0, seed=0, token_budget=budget, precision=bench.precision
    )
    if not compiled:
        yield from bertie_updates(network, plan, batches)
    with compiled_layers(network.encoder, bench.precision):
        yield from bertie_updates(network, plan, batches)


def peer_training(bench, model, batches, compiled):
    inputs = [{name: x.to(bench.device) for name, x in batch.items()} for batch in batches]
    return transformers_updates(model.to(bench.device), inputs, RATE, compiled, bench.precision)


def fine_tuning(bench, is_ours, compiled=False):
    """Batches of 32 texts as short as Banking77's. The peer's are grouped by length."""
    import transformers

    task, texts = Classify(labels=("a", "b")), bench.texts(bench.steps * min(bench.batch, 32), 12)
    items = task.encode(
        [Record(text, label="a") for text in texts], ModelFolder(bench.model).tokenizer
    )
    examples = [task.examples(item)[0] for item in items]
    batches = batched(
        examples if is_ours else sorted(examples, key=lambda e: e.tokens), min(bench.batch, 32)
    )
    if is_ours:
        steps = bertie_training(
            bench, task.outputs(bench.config), lambda n: batches[n % len(batches)], compiled
        )
    else:
        model = transformers.BertForSequenceClassification(bench.peer_config())
        steps = peer_training(bench, model, map(labelled_inputs, batches), compiled)
    return steps, bench.steps, len(examples), sum(example.tokens for example in examples) * 6


def pre_training(bench, is_ours, compiled=False):
    """At length 128. bertie draws its examples as it goes, and the peer gets them ready-made."""
    settings = resolve_recipe(
        PretrainSettings(recipe="paper", batch_size=bench.batch, max_length=128)
    )[0]
    stream, _ = plan_pretraining(settings, bench.config, Corpus(bench.corpus), "cpu", 1)
    if is_ours:
        outputs = Objective().outputs(bench.config)
        steps = bertie_training(bench, outputs, lambda n: stream.examples(n, 0), compiled, 0.15)
    else:
        batches = [masked_inputs(stream.examples(n, 0)) for n in range(min(bench.steps, 5))]
        steps = peer_training(bench, masked_only_model(bench.peer_config()), batches, compiled)
    return steps, bench.steps, stream.tokens(bench.steps), stream.tokens(bench.steps) * 6


def embedding(bench, is_ours, one_text=False):
    """From texts of about 50 tokens to vectors, in fp16 on a card."""
    texts, is_half = (
        bench.texts(bench.steps if one_text else bench.text_count, 45),
        bench.device.type == "cuda",
    )
    if is_ours:
        precision = "fp16" if is_half else "fp32"
        embed = bertie.load(bench.model, device=str(bench.device), precision=precision).embed
    else:
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(str(bench.model), device=str(bench.device))
        embed = partial((model.half() if is_half else model).encode, batch_size=512)
    calls = [[text] for text in texts] if one_text else [texts]
    tokens = sum(text.count(" ") + 3 for text in texts)
    return map(embed, cycle(calls)), len(calls), len(texts), tokens * 2


def timed(bench, make, is_ours):
    """`make` gives the steps, and for one pass their number, units and operations a weight."""
    started = time.perf_counter()
    steps, count, units, operations = make(bench, is_ours)
    next(steps)
    times = [time.perf_counter() - started]
    for _ in range(2):
        started = time.perf_counter()
        for _ in range(count):
            next(steps)
        torch.get_device_module(bench.device).synchronize()
        times.append(time.perf_counter() - started)
    peak = product_speed(bench.device, DTYPES[bench.precision], 16 * bench.batch)
    share = operations * bench.config.dense_weights / times[2] / peak
    return [
        f"{units / times[2]:,.0f}",
        f"{share:.0%}",
        f"{times[0]:.1f} s",
        f"{max(times[1] - times[2], 0):.1f} s",
    ]


def apart(work, seconds):
    """The cells that `work` gives in a process of its own, or None with why it gave none."""

    def run():
        try:
            sender.send((work() or ["passed"], None))
        except Exception as error:
            traceback.print_exc()
            sender.send((None, f"failed: {type(error).__name__}"))

    if seconds <= 0:
        return None, "no time was left"
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    sender.close()
    try:
        return (
            receiver.recv() if receiver.poll(seconds) else (None, f"stopped after {seconds:.0f} s")
        )
    except EOFError:
        return None, "crashed"
    finally:
        process.kill()


def run_tests():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", ROOT / "tests/nn/test_gpu.py"]
    subprocess.run(command, check=True, stdout=sys.stderr, timeout=TEST_SECONDS)


def parts_of(bench, rehearses):
    """Each part's name, its side and its work. Compiling comes last, as it may use up the time."""
    if not rehearses:
        yield "the card", "", lambda: [torch.cuda.get_device_name()]
        yield "the GPU tests", "", run_tests
    yield "a model and a corpus", "", bench.prepare
    yield "every verb", "", partial(every_verb, bench)
    jobs = [
        ("fine-tuning, rows", "transformers", fine_tuning),
        ("pre-training, tokens", "transformers", pre_training),
        ("embedding, texts", "sentence-transformers", embedding),
        ("one text at a time, texts", "sentence-transformers", partial(embedding, one_text=True)),
    ]
    if not rehearses:
        jobs += [
            (f"{name}, compiled", peer, partial(job, compiled=True))
            for name, peer, job in jobs[1::-1]
        ]
    for name, peer, job in jobs:
        yield name, "bertie", partial(timed, bench, job, True)
        yield name, peer, partial(timed, bench, job, False)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearses, started, failures = parser.parse_args().rehearse, time.monotonic(), 0
    if not (rehearses or torch.cuda.is_available()):
        sys.exit(f"No CUDA GPU is visible to torch {torch.__version__}, so nothing was run.")
    start_quietly()
    # Once here, and not in every part. A peer that is missing fails only its own parts.
    with suppress(ImportError):
        import sentence_transformers  # noqa: F401
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(Path(work), rehearses)
        print(f"{bench.size} on {bench.device}, torch {torch.__version__}\n")
        print_header("work", "", "a second", "of a large product's speed", "start-up", "compiling")
        for name, side, part in parts_of(bench, rehearses):
            limit = TEST_SECONDS + 2 if part is run_tests else PART_SECONDS
            cells, fault = apart(part, min(limit, started + ALL_SECONDS - time.monotonic()))
            print_row(name, side, *(cells or [fault]))
            failures += cells is None
    sys.exit(f"{failures} parts did not pass." if failures else 0)


if __name__ == "__main__":
    main()
