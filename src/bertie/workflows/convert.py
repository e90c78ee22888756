"""From a checkpoint in Google's TensorFlow format to a model folder."""

import os
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from bertie.errors import InputError, ModelError, counted, listed
from bertie.files import read_json_object
from bertie.inference.model import Model
from bertie.model.config import EncoderConfig
from bertie.model.names import POOLER, Names, Tensors
from bertie.model.saving import claim_folder, write_folder
from bertie.model.tokenizer import Tokenizer
from bertie.model.weights import check_tensors
from bertie.notes import note
from bertie.runtimes.shapes import expected_shapes
from bertie.settings import ConvertSettings, PathLike
from bertie.staging import locked
from bertie.tasks import TASKS
from bertie.tasks.objective import IS_NEXT, WORDS, Objective

_TRAINING_STATE = re.compile(r"global_step|.*/(adam_[mv]|AdamWeightDecayOptimizer(_1)?)")
# From Google's names to transformers', in order.
_RENAMES = (
    (r"layer_(\d+)", r"layer/\1"),
    (r"(?<=_embeddings)$", "/weight"),
    (r"^output_", "classifier/output_"),
    (r"^cls/squad", "qa_outputs"),
    (r"(kernel|output_weights)$", "weight"),
    (r"output_bias$", "bias"),
    (r"/", "."),
)


def convert(checkpoint: PathLike, out: PathLike, **settings: Any) -> Model:
    """Converts a folder with `bert_config.json` and `vocab.txt`, or one checkpoint in it."""
    options, out = ConvertSettings.of(settings), Path(out).expanduser()
    prefix = _prefix(Path(checkpoint).expanduser())
    source = prefix.parent
    if out.resolve() == source.resolve():
        raise InputError(f"Converting would replace the vocabulary in {out}. Choose another --out.")
    claim_folder(out, options.overwrite)
    stored = read_json_object(source / "bert_config.json")
    if not stored:
        raise ModelError(
            f"{source} has no bert_config.json. Copy it, with vocab.txt, from the pre-trained "
            f"model."
        )
    config = EncoderConfig.from_json(stored)
    lowercase = None if options.cased is None else not options.cased
    tokenizer = Tokenizer.from_folder(source, str(source), lowercase)
    if tokenizer.size > config.vocab_size:
        raise ModelError(
            f"{source} has {tokenizer.size:,} lines in vocab.txt but {config.vocab_size:,} "
            f"embedding rows. Use the vocabulary that the model was trained with."
        )

    tensors = _read(prefix)
    task_config, outputs = _heads(tensors, config, options)
    optional = () if any(output.mixer == "pooler" for output in outputs) else (POOLER,)
    shapes = expected_shapes(config, outputs)
    check_tensors(shapes, tensors, optional, str(prefix), config)
    kept = {name: tensor for name, tensor in tensors.items() if name in shapes}
    with locked(out):
        write_folder(out, config, task_config, tokenizer, kept)
    note(f"Wrote a {task_config['architectures'][0]} to {out}.")
    return Model(out)


def _prefix(path: Path) -> Path:
    if not path.is_dir():
        path = Path(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path)))
    indexes = path.glob("*.index") if path.is_dir() else path.parent.glob(path.name + ".index")
    found = sorted(indexes)
    if not found:
        raise ModelError(
            f"There is no checkpoint at {path}. Name the folder that holds bert_model.ckpt.index."
        )
    if len(found) > 1:
        names = listed(index.stem for index in found)
        raise InputError(
            f"{path} holds the checkpoints {names}. Name one, as in {found[-1].with_suffix('')}."
        )
    return found[0].with_suffix("")


def _read(prefix: Path) -> Tensors:
    if find_spec("tensorflow") is None:
        raise InputError(
            "Reading Google's checkpoints needs TensorFlow: pip install tensorflow-cpu"
        )
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow

    tensors, unknown = {}, []
    try:
        reader = tensorflow.train.load_checkpoint(str(prefix))
        for name in reader.get_variable_to_shape_map():
            renamed = name
            for pattern, replacement in _RENAMES:
                renamed = re.sub(pattern, replacement, renamed)
            if _TRAINING_STATE.fullmatch(name):
                continue
            ours = Names(EncoderConfig()).ours(renamed)
            if ours is None or not ours.endswith((".weight", ".bias")):
                unknown.append(name)
                continue
            tensor = reader.get_tensor(name).astype(np.float32)
            tensors[ours] = tensor.T if name.endswith("kernel") else tensor
    except (tensorflow.errors.OpError, ValueError, IndexError) as error:
        raise ModelError(f"{prefix} cannot be read ({error}). Fetch it again.") from error
    if unknown:
        note(
            f"Left out {counted(len(unknown), 'tensor')} that BERT does not have: "
            f"{listed(sorted(unknown), 6)}."
        )
    return tensors


def _heads(
    tensors: Tensors, config: EncoderConfig, options: ConvertSettings
) -> tuple[dict[str, Any], Any]:
    """What `config.json` says of the checkpoint's heads, and their outputs."""

    def has(head: str) -> bool:
        return f"heads.{head}.projection.bias" in tensors

    if has("logits"):
        size = len(tensors["heads.logits.projection.bias"])
        labels = options.labels or [f"LABEL_{index}" for index in range(size)]
        if not len(labels) == len(set(labels)) == size:
            raise InputError(f"The head has {size} outputs. Give --labels as many distinct names.")
        name = options.task or ("regress" if size == 1 else "classify")
        if options.task is None:
            note(
                f"The checkpoint does not say what its head is for: taken as {name}. If not, "
                f"use --task."
            )
        task = TASKS[name].from_config(tuple(labels), {})
    elif options.task or options.labels:
        raise InputError("The checkpoint has no classifier. Leave out --task and --labels.")
    elif has("span"):
        task = TASKS["qa"]()
    elif has(WORDS):
        kind = "BertForPreTraining" if has(IS_NEXT) else "BertForMaskedLM"
        objective = Objective("nsp" if has(IS_NEXT) else "none")
        return {"architectures": [kind], "bertie": {}}, objective.outputs(config)
    else:
        return {"architectures": ["BertModel"], "bertie": {}}, ()
    task = replace(task, max_length=min(task.max_length, config.max_position_embeddings))
    return task.to_config(), task.outputs(config)
