"""Refusing a config.json that we would misread, and saying what it leaves open."""

import re
from collections.abc import Mapping
from typing import Any

from bertie.errors import ModelError, listed
from bertie.model.config import SHAPE_FIELDS, EncoderConfig, model_type_of
from bertie.model.families import BERT, FAMILIES
from bertie.notes import note, warn

# Keys that change no hidden state: bookkeeping, and what older releases of transformers wrote.
_WITHOUT_EFFECT = re.compile(
    r"_.*|.*_token_ids?|.*_version|.*dtype|use_cache|use_bfloat16"
    r"|(output|return|pooler|summary|sbert|sparse|num_beam).*"
    r"|bertie|architectures|model_type|id2label|label2id|num_labels|problem_type|finetuning_task"
    r"|gradient_checkpointing|position_embedding_type|is_decoder|add_cross_attention|auto_map"
    r"|tokenizer_class|sentence_transformers|directionality|tie_weights_|sinusoidal_pos_embds"
    r"|down_scale_factor|gap_size|net_structure_type|num_memory_blocks|layer_norm_eps|decoder_bias"
    r"|initializer_cutoff_factor|deterministic_flash_attn|reference_compile|repad_logits_with_grad"
    r"|classifier_dropout|torchscript|do_sample|temperature|top_[kp]|m(ax|in)_length|.*_penalty"
)


def checked_config(stored: Mapping[str, Any], name: str) -> EncoderConfig:
    _refuse_other_models(stored, name)
    family = FAMILIES[model_type_of(stored)]
    absent = {ours: key for ours, key in family.keys.items() if key not in stored}
    if shape := [key for ours, key in absent.items() if ours in SHAPE_FIELDS]:
        lack = f"{name} has a config.json without {listed(shape)}"
        if family is not BERT or "hidden_size" in shape:
            raise ModelError(f"{lack}. Use the config.json that was saved with its weights.")
        warn(f"{lack}, so it is taken to have BERT-base's, as transformers would.")
    try:
        config = EncoderConfig.from_json(stored)
    except (TypeError, AttributeError) as error:
        raise ModelError(
            f"{name} has a value of the wrong kind in config.json ({error}). Fetch it again."
        ) from error

    if not config.layer_norm_eps > 0:
        raise ModelError(
            f"{name} has a layer_norm_eps of {config.layer_norm_eps}. Set it to 1e-12."
        )
    written = config.to_json()
    arithmetic = [key for ours, key in absent.items() if ours in ("hidden_act", "layer_norm_eps")]
    if arithmetic and family is not BERT:
        taken = listed(f"{key} {written[key]}" for key in arithmetic)
        note(f"{name} leaves settings out of config.json, and takes its family's own: {taken}.")
    if unknown := [k for k in stored if k not in written and not _WITHOUT_EFFECT.fullmatch(k)]:
        note(f"{name} has settings that a {config.model_type} ignores: {listed(unknown, 6)}.")
    return config


def _refuse_other_models(stored: Mapping[str, Any], name: str) -> None:
    kind, positions = model_type_of(stored), stored.get("position_embedding_type", "absolute")
    if kind not in FAMILIES:
        fault = f"is a {kind} model, and bertie runs {listed(FAMILIES, len(FAMILIES))}"
    elif positions != "absolute" and kind != "modernbert":  # which never reads the key
        fault = f"uses {positions} positions, where BERT's are absolute"
    elif stored.get("is_decoder") or stored.get("add_cross_attention"):
        fault = "is set up as a decoder, where BERT is an encoder"
    elif any("Model" in auto_class for auto_class in stored.get("auto_map", {})):
        fault = "is computed by code of its own (auto_map), so it may not be BERT"
    else:
        return
    raise ModelError(f"{name} {fault}. Use another model, such as 'base' or 'minilm'.")
