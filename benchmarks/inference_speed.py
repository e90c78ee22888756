"""Inference speed on a CPU against other engines, with each one's accuracy on the task.

    python benchmarks/inference_speed.py CLASSIFIER TRAIN_FILE TEST_FILE [--rows 1540]

The classifier is a fully fine-tuned BERT. Every engine starts from token ids, and the engines take
turns, a quarter of the rows at a time, which each runs again and again for two seconds or more. The
peers get batches of similar length and run one on each core, which is their quickest way. NNCF
calibrates on 300 training rows. It needs the `benchmarks` extra.
"""

import itertools
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from contest import (
    batched,
    compete,
    encoded,
    padded_inputs,
    parser_for,
    print_header,
    print_row,
    records_of,
)

from bertie.batch import Batch, spread
from bertie.cpu import keep_freed_memory
from bertie.inference.batching import run_batches
from bertie.inference.model_tasks import trained_task
from bertie.inference.runners import Runners
from bertie.model.folder import ModelFolder
from bertie.outputs import Output
from bertie.settings import InferenceSettings
from bertie.tasks.base import LOGITS

os.environ["CI"] = "true"  # switches off the telemetry of OpenVINO and NNCF
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
TURNS, LEAST_SECONDS, BATCH_SIZE, CORES = 4, 2, 16, os.cpu_count()


def on_bertie(path, work, int8, runtime="auto"):
    options = InferenceSettings(runtime=runtime, int8=int8)
    runner = Runners(ModelFolder(path)).get((Output(name=LOGITS, mixer="pooler"),), options)

    def run(examples):
        whole = Batch.of_sequences([example.sequences[0] for example in examples])
        return run_batches(runner, whole, lambda members, batch, outputs: outputs)[LOGITS]

    return run


def in_batches(run_batch, streams=CORES):
    """The examples come sorted by length."""
    pool = ThreadPoolExecutor(streams)

    def run(examples):
        return np.concatenate(list(pool.map(run_batch, batched(examples, BATCH_SIZE))))

    return run


def on_transformers(path, work):
    import torch
    import transformers

    model = transformers.BertModel.from_pretrained(path, attn_implementation="sdpa").eval()
    run = torch.inference_mode()(lambda batch: model(**padded_inputs(batch)).pooler_output.numpy())
    return in_batches(run, 1)


def on_onnxruntime(path, work):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(work / "fused.onnx", options, ["CPUExecutionProvider"])
    return in_batches(lambda batch: session.run(None, as_arrays(batch))[0])


def on_openvino(path, work, file, precision):
    import openvino

    hints = {"NUM_STREAMS": CORES, "INFERENCE_PRECISION_HINT": precision}
    model, own = openvino.Core().compile_model(work / file, "CPU", hints), threading.local()

    def run(batch):
        if not hasattr(own, "request"):
            own.request = model.create_infer_request()
        return own.request.infer(as_arrays(batch))[0]

    return in_batches(run)


def on_ctranslate2(path, work, precision):
    import ctranslate2

    threads = {"inter_threads": CORES, "intra_threads": 1}
    encoder = ctranslate2.Encoder(str(work / "ct2"), compute_type=precision, **threads)

    def run(batch):
        sequences = [example.sequences[0] for example in batch]
        segments = [[int(i >= s.second_start) for i in range(len(s))] for s in sequences]
        result = encoder.forward_batch([s.ids.tolist() for s in sequences], token_type_ids=segments)
        return np.array(result.pooler_output)

    return in_batches(run)


ENGINES = {
    "bertie": (on_bertie, False),
    "bertie on ONNX Runtime": (on_bertie, False, "onnx"),
    "transformers": (on_transformers,),
    "ONNX Runtime, fused": (on_onnxruntime,),
    "OpenVINO": (on_openvino, "plain.onnx", "f32"),
    "CTranslate2": (on_ctranslate2, "float32"),
    "bertie int8": (on_bertie, True),
    "bertie int8 on ONNX Runtime": (on_bertie, True, "onnx"),
    "OpenVINO bf16": (on_openvino, "plain.onnx", "bf16"),
    "OpenVINO int8": (on_openvino, "int8.xml", "f32"),
    "OpenVINO int8 and bf16": (on_openvino, "int8.xml", "bf16"),
    "CTranslate2 int8": (on_ctranslate2, "int8"),
}


def as_arrays(batch):
    return {name: values.numpy() for name, values in padded_inputs(batch).items()}


def engine_steps(name, path, work, parts):
    keep_freed_memory()  # which helps the peers too
    start, *options = ENGINES[name]
    run = start(path, work, *options)
    run(parts[0][-8 * BATCH_SIZE :])
    for index, part in itertools.cycle(enumerate(parts)):
        yield
        started, passes = time.perf_counter(), 0
        while time.perf_counter() - started < LEAST_SECONDS:
            vectors, passes = run(part), passes + 1
        seconds = (time.perf_counter() - started) / passes
        alone = [seconds_of(run, [example]) for example in spread(part, 12)]
        np.savez(work / f"{name}-{index}.npz", vectors=vectors, seconds=[seconds], alone=alone)


def seconds_of(run, examples):
    started = time.perf_counter()
    run(examples)
    return time.perf_counter() - started


def multiply_adds(config, examples):
    """Those of the dense layers, where the last layer has only keys and values for most rows."""
    layer, tokens = config.dense_weights / config.num_hidden_layers, sum(e.tokens for e in examples)
    last = 2 * config.hidden_size**2
    return tokens * (config.dense_weights - layer + last) + len(examples) * (layer - last)


def convert_for_peers(folder, work, calibration):
    import nncf
    import openvino
    import torch
    import transformers
    from ctranslate2.converters import TransformersConverter
    from onnxruntime.transformers import optimizer

    class Pooled(torch.nn.Module):
        """With eager attention, the only kind that ONNX Runtime's optimiser fuses."""

        def __init__(self):
            super().__init__()
            self.bert = transformers.BertModel.from_pretrained(
                folder.path, attn_implementation="eager"
            )

        def forward(self, ids, mask, segments):
            return self.bert(ids, mask, segments).pooler_output

    model, ones = Pooled().eval(), torch.ones(2, 8, dtype=torch.long)
    mask = ones.tril(4)  # with padding, or the trace would leave masking out
    axes = {name: {0: "batch", 1: "length"} for name in INPUTS}
    torch.onnx.export(
        model,
        (ones, mask, ones * 0),
        work / "plain.onnx",
        input_names=list(INPUTS),
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    shape = folder.config.num_attention_heads, folder.config.hidden_size
    fused = optimizer.optimize_model(str(work / "plain.onnx"), "bert", *shape)
    fused.save_model_to_file(str(work / "fused.onnx"))

    samples = nncf.Dataset([as_arrays([example]) for example in calibration])
    plain = openvino.Core().read_model(work / "plain.onnx")
    quantised = nncf.quantize(plain, samples, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(quantised, work / "int8.xml", compress_to_fp16=False)

    model.bert.save_pretrained(work / "source")
    transformers.AutoTokenizer.from_pretrained(folder.path).save_pretrained(work / "source")
    TransformersConverter(str(work / "source")).convert(str(work / "ct2"))


def examples_of(file, folder, most):
    task, records = trained_task(folder), records_of(file)
    task.check_records(records, file)
    examples = encoded(task, spread(records, most + 1), folder.tokenizer)
    return sorted(examples, key=lambda example: -example.tokens)


def compare(examples, folder, work, names):
    parts = [examples[turn::TURNS] for turn in range(TURNS)]
    rivals = {name: (engine_steps, (name, folder.path, work, parts)) for name in names}
    compete(rivals, TURNS, warmup=0)
    tensors, gold = folder.tensors(), [e.targets[LOGITS][0] for part in parts for e in part]
    weight, bias = (tensors[f"heads.{LOGITS}.projection.{name}"] for name in ("weight", "bias"))

    def saved(name, key):
        return np.concatenate([np.load(work / f"{name}-{turn}.npz")[key] for turn in range(TURNS)])

    exact, billions = saved(names[0], "vectors"), multiply_adds(folder.config, examples) / 1e9
    print()
    columns = ("rows/s", "accuracy", "relative error", "one text, ms", "billion multiply-adds/s")
    print_header(f"{len(gold)} rows", *columns)
    for name in names:
        vectors, seconds = saved(name, "vectors"), saved(name, "seconds").sum()
        print_row(
            name,
            f"{len(gold) / seconds:.1f}",
            f"{np.mean((vectors @ weight.T + bias).argmax(1) == gold):.4f}",
            f"{np.linalg.norm(vectors - exact) / np.linalg.norm(exact):.2g}",
            f"{np.median(saved(name, 'alone')) * 1000:.2f}",
            f"{billions / seconds:.0f}",
        )


def main():
    parser = parser_for(__doc__)
    parser.add_argument("model")
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--rows", type=int, default=4000, help="the most test rows")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the peers' models")
    arguments = parser.parse_args()
    folder = ModelFolder(arguments.model)
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.keep or Path(scratch)
        if not (work / "ct2").exists():
            work.mkdir(exist_ok=True)
            convert_for_peers(folder, work, examples_of(arguments.train, folder, 300))
        compare(
            examples_of(arguments.test, folder, arguments.rows), folder, work, arguments.engines
        )


if __name__ == "__main__":
    main()
