"""Embedding models against sentence-transformers on a CPU, and a search of a million vectors.

    python benchmarks/embedding_speed.py training BEIR_DIR|PAIRS [--steps 4]
    python benchmarks/embedding_speed.py encoding BEIR_DIR [--rows 400]
    python benchmarks/embedding_speed.py million

In training both sides get the same batches of 32 pairs, in-batch negatives, dropout and fused
AdamW. The peer has our malloc setting, and its batches are tokenised beforehand.
"""

import argparse
import itertools
import json
import logging
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from contest import bertie_updates, compete
from inference_speed import INPUTS

import bertie
from bertie.cpu import keep_freed_memory
from bertie.datasets.pair_files import read_pairs
from bertie.datasets.pairs import of_triplets
from bertie.model.hub import SHORT_NAMES
from bertie.settings import ReadSettings

MODEL, BATCH_SIZE, RATE = SHORT_NAMES["minilm"], 32, 2e-5


def bertie_steps(batches):
    from bertie.inference.model_tasks import embedding_task
    from bertie.model.folder import ModelFolder
    from bertie.nn.device import token_budget
    from bertie.nn.network import Network
    from bertie.settings import EmbedSettings, FinetuneSettings
    from bertie.training.plan import Plan
    from bertie.workflows.finetune.pairs import training_examples

    logging.getLogger("bertie").setLevel(logging.ERROR)
    keep_freed_memory()
    folder, options = ModelFolder(MODEL), FinetuneSettings(device="cpu")
    task = embedding_task(folder, EmbedSettings())
    outputs = [task.training_output("contrastive")]
    network = Network.from_tensors(folder.config, outputs, folder.tensors(), folder.name)
    network.freeze_unused()
    pairs = [of_triplets("", [(query, [text], []) for query, text in batch]) for batch in batches]
    steps = [training_examples(own, task, folder.tokenizer, options) for own in pairs]
    budget = token_budget(folder.config, network.device, splits_cost=True)
    plan = Plan(steps=1, lr=RATE, batch_size=BATCH_SIZE, seed=0, token_budget=budget)
    yield from bertie_updates(network, plan, lambda step: steps[step % len(steps)])


def peer_steps(batches):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    keep_freed_memory()
    model = SentenceTransformer(MODEL, device="cpu").train()
    loss = MultipleNegativesRankingLoss(model)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    sides = [
        [model.preprocess(list(side)) for side in zip(*batch, strict=True)] for batch in batches
    ]
    for features in itertools.cycle(sides):
        yield
        loss([dict(side) for side in features], None).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()


def training(arguments):
    data = read_pairs(arguments.data, ReadSettings(), "train")
    pairs = [(query.text, data.documents[min(query.relevant)]) for query in data.queries]
    drawn = random.Random(0).sample(pairs, BATCH_SIZE * (arguments.steps + 1))
    batches = [drawn[start : start + BATCH_SIZE] for start in range(0, len(drawn), BATCH_SIZE)]
    rivals = {
        "bertie": (bertie_steps, (batches,)),
        "sentence-transformers": (peer_steps, (batches,)),
    }
    show(compete(rivals, arguments.steps)[0], BATCH_SIZE * arguments.steps, "pairs")


def bertie_passes(parts):
    logging.getLogger("bertie").setLevel(logging.ERROR)
    keep_freed_memory()
    model = bertie.load(MODEL)
    for texts in itertools.cycle(parts):
        yield
        model.embed(texts)


def peer_passes(parts, engine, work):
    """Its onnx and openvino back ends run an exported graph under its own tokeniser and pooling."""
    import torch
    from sentence_transformers import SentenceTransformer

    keep_freed_memory()
    model = SentenceTransformer(MODEL, device="cpu")
    if engine != "torch":
        run = exported(model[0].auto_model, engine, work)

        def forward(features, **_):
            inputs = {name: features[name].numpy() for name in INPUTS}
            return {**features, "token_embeddings": torch.from_numpy(run(inputs))}

        model[0].forward = forward
    for texts in itertools.cycle(parts):
        yield
        model.encode(texts)


def exported(bert, engine, work):
    import torch

    class States(torch.nn.Module):
        def forward(self, ids, mask, segments):
            return self.bert(ids, mask, segments).last_hidden_state

    module, ones, path = States(), torch.ones(2, 8, dtype=torch.long), f"{work}/{engine}.onnx"
    module.bert = bert
    bert.set_attn_implementation("eager")  # the only kind that ONNX Runtime's optimiser fuses
    axes = {name: {0: "batch", 1: "length"} for name in INPUTS}
    options = {"input_names": list(INPUTS), "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(module.eval(), (ones, ones.tril(4), ones * 0), path, dynamo=False, **options)
    if engine == "openvino":
        import openvino

        model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda inputs: model(inputs)[0]
    import onnxruntime
    from onnxruntime.transformers import optimizer

    shape = bert.config.num_attention_heads, bert.config.hidden_size
    optimizer.optimize_model(path, "bert", *shape).save_model_to_file(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def encoding(arguments):
    documents = read_pairs(arguments.data, ReadSettings(), "test").documents
    texts = random.Random(0).sample(documents, arguments.rows)
    parts = [texts[0::2], texts[1::2]]
    with tempfile.TemporaryDirectory() as work:
        rivals = {"bertie": (bertie_passes, (parts,))}
        for engine in ("torch", "onnx", "openvino"):
            rivals[f"sentence-transformers, {engine}"] = (peer_passes, (parts, engine, work))
        show(compete(rivals, len(parts))[0], len(texts), "texts")


def million(arguments):
    """Random vectors under the schema of a real file, in one row group: the hardest to stream."""
    import pyarrow
    from pyarrow import parquet

    rows, queries = 1_000_000, ["my card was declined", "a protein that binds DNA"]
    with tempfile.TemporaryDirectory() as work:
        path = Path(work, "vectors.parquet")
        bertie.embed(MODEL, ["a text"], out=path)
        # Started now, since a child's peak memory begins at its parent's.
        waiting = (
            "import os, sys; input(); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
        )
        command = [
            sys.executable,
            "-c",
            waiting,
            "-m",
            "bertie",
            "search",
            MODEL,
            *queries,
            "--corpus",
            path,
        ]
        search = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

        vectors = np.random.default_rng(0).standard_normal((rows, 384), np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        lists = pyarrow.ListArray.from_arrays(
            np.arange(rows + 1, dtype=np.int32) * 384, vectors.ravel()
        )
        columns = [[f"text {row}" for row in range(rows)], lists, np.zeros(rows, bool)]
        table = pyarrow.table(columns, schema=parquet.read_schema(path))
        parquet.write_table(table, path, row_group_size=rows, use_dictionary=False)
        expected = np.argsort(-bertie.embed(MODEL, queries) @ vectors.T)[:, :10].tolist()

        started = time.perf_counter()
        lines = search.communicate("\n")[0].splitlines()
    found = [[int(hit["id"]) for hit in json.loads(line)["hits"]] for line in lines]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000
    print(
        f"{time.perf_counter() - started:.1f} s, {peak:.0f} MB; NumPy's hits: {found == expected}"
    )


def show(results, amount, unit):
    for name, result in results.items():
        ratio, peak = result.seconds / results["bertie"].seconds, result.peak_bytes / 2**30
        print(f"| {name} | {amount / result.seconds:.1f} {unit}/s | {ratio:.2f} | {peak:.2f} GiB |")


def main():
    checks = {"training": training, "encoding": encoding, "million": million}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("data", nargs="?")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rows", type=int, default=400)
    arguments = parser.parse_args()
    checks[arguments.check](arguments)


if __name__ == "__main__":
    main()
