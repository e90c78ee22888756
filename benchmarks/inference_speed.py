"""Inference speed on a CPU against other engines: pooled vectors, from token ids.

    python benchmarks/inference_speed.py FILE [FILE...] [--model base] [--batches 8]

The texts are whole batches of 32 taken at even intervals from each file sorted by length, so the
peers pad almost nothing. It needs the `benchmarks` extra.
"""

import argparse
import itertools
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from contest import compete, padded_inputs, spread_batches

from bertie.cli.process import keep_freed_memory
from bertie.datasets.reading import read_labelled
from bertie.folders.folder import ModelFolder
from bertie.inference.predictor import run_sequences
from bertie.inference.runners import Runners
from bertie.outputs import Output
from bertie.settings import FinetuneSettings, InferenceSettings
from bertie.tasks.base import LOGITS

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def on_bertie(path, work, int8):
    options = InferenceSettings(runtime="onnx", int8=int8)
    runner = Runners(ModelFolder(path)).get((Output(name=LOGITS, mixer="pooler"),), options)

    def run(batch):
        sequences = [example.sequences[0] for example in batch]
        return np.concatenate(run_sequences(runner, sequences, lambda _, out: out[LOGITS]))

    return run


def on_transformers(path, work):
    import torch
    import transformers

    model = transformers.BertModel.from_pretrained(path, attn_implementation="sdpa").eval()
    return torch.inference_mode()(lambda batch: model(**padded_inputs(batch)).pooler_output.numpy())


def on_onnxruntime(path, work):
    import onnxruntime

    session = onnxruntime.InferenceSession(work / "fused.onnx", providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, as_arrays(batch))[0]


def on_openvino(path, work):
    os.environ["CI"] = "true"  # switches off its telemetry
    import openvino

    hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Core().compile_model(work / "plain.onnx", "CPU", hints)
    return lambda batch: model(as_arrays(batch))[0]


def on_ctranslate2(path, work, precision):
    import ctranslate2

    encoder = ctranslate2.Encoder(
        str(work / "ct2"), compute_type=precision, intra_threads=os.cpu_count()
    )

    def run(batch):
        sequences = [example.sequences[0] for example in batch]
        segments = [[int(i >= s.second_start) for i in range(len(s))] for s in sequences]
        result = encoder.forward_batch([s.ids.tolist() for s in sequences], token_type_ids=segments)
        return np.array(result.pooler_output)

    return run


ENGINES = {
    "bertie": (on_bertie, False),
    "transformers": (on_transformers,),
    "ONNX Runtime, fused": (on_onnxruntime,),
    "OpenVINO": (on_openvino,),
    "CTranslate2": (on_ctranslate2, "float32"),
    "CTranslate2, with bertie's malloc setting": (on_ctranslate2, "float32"),
    "bertie int8": (on_bertie, True),
    "CTranslate2 int8": (on_ctranslate2, "int8"),
    "CTranslate2 int8, with bertie's malloc setting": (on_ctranslate2, "int8"),
}


def as_arrays(batch):
    return {name: values.numpy() for name, values in padded_inputs(batch).items()}


def engine_steps(name, path, work, batches):
    if "bertie" in name:
        keep_freed_memory()
    start, *options = ENGINES[name]
    run = start(path, work, *options)
    for index, batch in itertools.cycle(enumerate(batches)):
        yield
        np.save(work / f"{name}-{index}.npy", run(batch))


def convert_for_peers(folder, work):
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
    counts = fused.get_fused_operator_statistics()
    print("Fused:", {name: count for name, count in counts.items() if count})

    model.bert.save_pretrained(work / "source")
    transformers.AutoTokenizer.from_pretrained(folder.path).save_pretrained(work / "source")
    TransformersConverter(str(work / "source")).convert(str(work / "ct2"))


def compare(file, folder, work, count, names):
    settings = FinetuneSettings()
    kind, dataset = read_labelled(file, settings)
    task = replace(kind.for_training(dataset, settings), max_length=128)
    examples = [task.examples(item)[0] for item in task.encode(dataset.records, folder.tokenizer)]
    batches = spread_batches(examples, count, 32)
    rivals = {name: (engine_steps, (name, folder.path, work, batches)) for name in names}
    results, _ = compete(rivals, count)

    def vectors(name):
        return np.concatenate([np.load(work / f"{name}-{index}.npy") for index in range(count)])

    exact = vectors("transformers" if "transformers" in names else "bertie")
    print(f"\n{file}\n\n| | rows/s | bertie's speed-up | relative error |\n|---|---|---|---|")
    for name, result in results.items():
        ours = results["bertie int8" if "int8" in name else "bertie"]
        error = np.linalg.norm(vectors(name) - exact) / np.linalg.norm(exact)
        speed, ratio = 32 * count / result.seconds, result.seconds / ours.seconds
        print(f"| {name} | {speed:.1f} | {ratio:.2f} | {error:.2g} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="base")
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the peers' models")
    arguments = parser.parse_args()
    folder = ModelFolder(arguments.model)
    folder.tensors()  # downloads them
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.keep or Path(scratch)
        if not (work / "ct2").exists():
            work.mkdir(exist_ok=True)
            convert_for_peers(folder, work)
        for file in arguments.files:
            compare(file, folder, work, arguments.batches, arguments.engines)


if __name__ == "__main__":
    main()
