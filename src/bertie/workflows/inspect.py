"""What a model is, and what its layers do to some texts."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from bertie.batch import Batch, TokenSequence
from bertie.errors import InputError, counted
from bertie.formats.sources import Source
from bertie.inference.inputs import Inputs
from bertie.inference.model import Model
from bertie.inference.model_tasks import remembered_reading, trained_task
from bertie.model.folder import ModelFolder
from bertie.notes import note
from bertie.runtimes.native.runner import kernel_for
from bertie.settings import InspectSettings, PathLike
from bertie.staging import locked, staged_folder
from bertie.tasks.embed import Embed
from bertie.tasks.objective import IS_NEXT, WORDS

_MAPPED_TOKENS = 40


def inspect(
    model: Model | PathLike,
    inputs: Any = None,
    *,
    input: Source = None,
    out: PathLike | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """A model's size, heads, case and limits. With texts, its rank collapse by layer too.

    `without` names "skips" or "feed-forward" to switch off. Plots go to the folder `out`.
    """
    if isinstance(settings.get("without"), str):
        settings["without"] = [part.strip() for part in settings["without"].split(",")]
    options = InspectSettings.of(settings)
    if not isinstance(model, Model):
        model = Model(model, subfolder=options.subfolder, revision=options.revision)
    folder = ModelFolder(model.name)
    if inputs is None and input is None:
        if options.without or out is not None:
            raise InputError("--without and --out need texts to run. Add --input FILE.")
        return _facts(folder)
    sequences = _sequences(Inputs(inputs, input), folder, options)
    return _facts(folder) | _probed(model, folder, sequences, options, out)


def _facts(folder: ModelFolder) -> dict[str, Any]:
    config, task = folder.config, trained_task(folder)
    tensors = {} if folder.exported else folder.tensors(mapped=True)
    heads = {
        WORDS: "next-token" if config.causal else "fill-mask",
        IS_NEXT: "sentence-order" if folder.sentence_head == "sop" else "next-sentence",
    }
    found = [name for head, name in heads.items() if f"heads.{head}.projection.bias" in tensors]
    has_bilstm = task and any(output.has_bilstm for output in task.outputs(config))
    sizes = [tensor.size for name, tensor in tensors.items() if name.startswith("encoder.")]
    return {
        "model": folder.name,
        "family": config.model_type,
        "parameters": sum(sizes) or None,  # of the encoder and the pooler
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "attention_heads": config.num_attention_heads,
        "intermediate_size": config.intermediate_size,
        "activation": config.hidden_act,
        "variations": config.variations,
        "heads": [task.name] if task else found,
        "labels": list(task.labels) if task else [],
        "vocab_size": folder.tokenizer.size,
        "cased": folder.tokenizer.is_cased,
        "max_positions": config.max_position_embeddings,
        "max_length": task.max_length if task else config.max_position_embeddings,
        "segment_types": config.type_vocab_size,
        "exported": bool(folder.exported),
        "int8_kernel": None if folder.exported or has_bilstm else kernel_for(config),
    }


def _sequences(given: Inputs, folder: ModelFolder, options: InspectSettings) -> list[TokenSequence]:
    rows = given.open(Embed, options, remembered_reading(folder)).checked_rows()
    with_text = (record for record, _ in rows if record.text.strip())
    records = list(islice(with_text, options.max_examples))
    if not records:
        raise InputError("The input has no text. Check the file, and for a table --text.")
    length = min(options.max_length, folder.config.max_position_embeddings)
    items = Embed(max_length=length).encode(records, folder.tokenizer)
    cut = sum(item.truncated for item in items)
    remark = f", {cut} cut to {length} tokens" if cut else ""
    note(f"Measuring the first {counted(len(items), 'text')}{remark}.")
    return [item.sequences[0] for item in items]


def _probed(
    model: Model,
    folder: ModelFolder,
    sequences: Sequence[TokenSequence],
    options: InspectSettings,
    out: PathLike | None,
) -> dict[str, Any]:
    from bertie.nn.inspection import residual, trace
    from bertie.nn.packed import Packed

    encoder, without = model.encoder(), options.without or []
    packed = [Packed.of_batch(Batch.of_sequences([sequence])) for sequence in sequences]

    def by_layer(parts: Sequence[str]) -> list[float]:
        each = [list(map(residual, trace(encoder, one, parts).states)) for one in packed]
        return list(np.mean(each, 0).tolist())

    found: dict[str, Any] = {"examples": len(sequences), "residual": by_layer([])}
    series = {"the whole model": found["residual"]}
    if without:
        found |= {"without": without, "residual_without": by_layer(without)}
        series["without " + " and ".join(without)] = found["residual_without"]
    if out is None:
        note("For plots of this and of attention, add --out DIR.")
        return found

    from bertie.workflows.reports import plots

    paths = [Path(out).expanduser() / name for name in ("rank-collapse.png", "attention.png")]
    points = {name: [(*point, 0.0) for point in enumerate(line)] for name, line in series.items()}
    shown = slice(_MAPPED_TOKENS)
    attention = trace(encoder, packed[0], without).attention
    maps = np.stack([layer[:, shown, shown] for layer in attention])
    tokens = [folder.tokenizer.token(index) for index in sequences[0].ids[shown]]
    with locked(paths[0].parent), staged_folder(paths[0].parent, paths[0].name) as staging:
        plots.save(plots.lines("layer", "residual", points, "png"), staging / paths[0].name)
        plots.save(plots.attention_maps(maps, tokens), staging / paths[1].name)
    note(f"Wrote {paths[0]}, and {paths[1]} for the first text.")
    return found | {"plots": list(map(str, paths))}
