"""BERT and its relatives, as data: what each calls things, and where its arithmetic differs.

The left side of every table is our own name, which is BERT's. `{}` is a layer's number.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bertie.errors import ModelError

Values = Mapping[str, Any]
_FULL, _SLIDING = "full_attention", "sliding_attention"


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _layer(stored: str, **parts: str) -> dict[str, str]:
    return {f"encoder.layers.{{}}.{ours}": f"{stored}.{theirs}" for ours, theirs in parts.items()}


def _without(table: Mapping[str, str], *names: str) -> dict[str, str]:
    return {name: value for name, value in table.items() if name not in names}


def _words_head(dense: str, norm: str, projection: str) -> dict[str, str]:
    parts = {"mixer.dense": dense, "mixer.norm": norm, "projection": projection}
    return {f"heads.words.{ours}": theirs for ours, theirs in parts.items()}


@dataclass(frozen=True, kw_only=True)
class Family:
    classes: str  # how transformers' class names begin
    keys: Mapping[str, str]  # each field of `EncoderConfig` that config.json states, and its key
    defaults: Values = field(default_factory=dict)  # for absent keys, where they are not BERT's
    fixed: Values = field(default_factory=dict)  # fields that have no key
    # What takes more than a new name: from config.json to fields, and from fields back.
    read: Callable[[Values], Values] = lambda stored: {}
    write: Callable[[Values], Values] = lambda values: {}

    prefix: str  # of the tensors in `encoder`
    encoder: Mapping[str, str]
    heads: Mapping[str, str]
    # The names that differ in one of transformers' classes, by what follows its "For".
    heads_for: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    decoder: str | None = None  # the vocabulary's matrix, where that is apart from its bias
    fused: bool = False  # one matrix for queries, keys and values, and the gate before its values

    dropouts: Mapping[str, str]  # each place that drops out, and the field with its rate
    transform_act: str | None = None  # of the masked-LM head, where that ignores `hidden_act`
    shared_head: bool = False  # the pooler's layers come before every projection
    first_norm: bool = True  # whether the first layer's attention has a norm
    pair_loss: str | None = None  # what its head for pairs judges, if it has one
    wordpiece_class: str = "BertTokenizer"
    exact_share: float = 0.0  # of its layers, from the first, that int8 leaves in fp32


_HIDDEN, _CLASSIFIER = "hidden_dropout_prob", "classifier_dropout"
_EMBEDDINGS = {
    "encoder.embeddings.words": "embeddings.word_embeddings",
    "encoder.embeddings.positions": "embeddings.position_embeddings",
    "encoder.embeddings.segments": "embeddings.token_type_embeddings",
    "encoder.embeddings.norm": "embeddings.LayerNorm",
}
_TASK_HEADS = {"heads.logits.projection": "classifier", "heads.span.projection": "qa_outputs"}
_TWO_LAYER_CLASSIFIER = {
    "encoder.pooler": "classifier.dense",
    "heads.logits.projection": "classifier.out_proj",
}

BERT = Family(
    classes="Bert",
    keys=_same(
        *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"),
        *("intermediate_size", "hidden_act", _HIDDEN, "attention_probs_dropout_prob", _CLASSIFIER),
        *("max_position_embeddings", "type_vocab_size", "initializer_range", "layer_norm_eps"),
        "tie_word_embeddings",
    ),
    prefix="bert.",
    encoder={
        **_EMBEDDINGS,
        "encoder.embeddings.widen": "embeddings.projection",
        **_layer(
            "encoder.layer.{}",
            query="attention.self.query",
            key="attention.self.key",
            value="attention.self.value",
            attention_out="attention.output.dense",
            attention_norm="attention.output.LayerNorm",
            expand="intermediate.dense",
            contract="output.dense",
            output_norm="output.LayerNorm",
        ),
        "encoder.final_norm": "encoder.final_LayerNorm",
        "encoder.pooler": "pooler.dense",
    },
    heads={
        **_TASK_HEADS,
        "heads.is_next.projection": "cls.seq_relationship",
        **_words_head(
            "cls.predictions.transform.dense",
            "cls.predictions.transform.LayerNorm",
            "cls.predictions",
        ),
    },
    decoder="cls.predictions.decoder",
    dropouts={
        **dict.fromkeys(("embeddings", "attention_out", "feed_forward"), _HIDDEN),
        **dict.fromkeys(("pooled", "tokens"), _CLASSIFIER),
    },
    pair_loss="nsp",
)

ROBERTA = replace(
    BERT,
    classes="Roberta",
    read=lambda stored: {"position_offset": stored.get("pad_token_id", 1) + 1},
    prefix="roberta.",
    heads=_TASK_HEADS | _words_head("lm_head.dense", "lm_head.layer_norm", "lm_head"),
    heads_for={"SequenceClassification": _TWO_LAYER_CLASSIFIER},
    decoder="lm_head.decoder",
    dropouts={**BERT.dropouts, "before_pooler": _CLASSIFIER},
    transform_act="gelu",
    pair_loss=None,
)

MPNET = replace(
    ROBERTA,
    classes="MPNet",
    keys=_without(BERT.keys, "type_vocab_size", _CLASSIFIER)
    | {"relative_buckets": "relative_attention_num_buckets"},
    defaults={"relative_buckets": 32},
    fixed={"type_vocab_size": 0, "position_offset": 2},
    read=BERT.read,
    prefix="mpnet.",
    encoder={
        **BERT.encoder,
        "encoder.relative_bias": "encoder.relative_attention_bias",
        **_layer(
            "encoder.layer.{}.attention",
            query="attn.q",
            key="attn.k",
            value="attn.v",
            attention_out="attn.o",
            attention_norm="LayerNorm",
        ),
    },
)

DISTILBERT = Family(
    classes="DistilBert",
    keys={
        **_same("vocab_size", "max_position_embeddings"),
        **_same("initializer_range", "tie_word_embeddings"),
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        _HIDDEN: "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        _CLASSIFIER: "seq_classif_dropout",
        "span_dropout": "qa_dropout",
    },
    defaults={_CLASSIFIER: 0.2, "span_dropout": 0.1},
    fixed={"type_vocab_size": 0, "pooler_act": "relu"},
    prefix="distilbert.",
    encoder=_EMBEDDINGS
    | _layer(
        "transformer.layer.{}",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        expand="ffn.lin1",
        contract="ffn.lin2",
        output_norm="output_layer_norm",
    ),
    heads={
        **_TASK_HEADS,
        "encoder.pooler": "pre_classifier",
        **_words_head("vocab_transform", "vocab_layer_norm", "vocab_projector"),
    },
    dropouts={
        **dict.fromkeys(("embeddings", "feed_forward", "tokens"), _HIDDEN),
        **{"pooled": _CLASSIFIER, "span": "span_dropout"},
    },
    wordpiece_class="DistilBertTokenizer",
)


def _read_electra(stored: Values) -> Values:
    usual = {"summary_type": "first", "summary_use_proj": True, "summary_activation": "gelu"}
    changed = [key for key, value in usual.items() if stored.get(key, value) != value]
    if changed and "ElectraForMultipleChoice" in (stored.get("architectures") or ()):
        raise ModelError(f"bertie computes only ELECTRA's usual {changed[0]}. Use another model.")
    # Embeddings as wide as the layers are not projected.
    return {"embedding_size": None} if stored["embedding_size"] == stored["hidden_size"] else {}


ELECTRA = replace(
    ROBERTA,
    classes="Electra",
    keys={**BERT.keys, "embedding_size": "embedding_size"},
    fixed={"pooler_act": "gelu"},
    read=_read_electra,
    write=lambda values: {"embedding_size": values["embedding_size"] or values["hidden_size"]},
    prefix="electra.",
    encoder=_without(BERT.encoder, "encoder.pooler")
    | {"encoder.embeddings.widen": "embeddings_project"},
    heads={
        **_TASK_HEADS,
        "encoder.pooler": "sequence_summary.summary",
        **_words_head(
            "generator_predictions.dense", "generator_predictions.LayerNorm", "generator_lm_head"
        ),
    },
    decoder=None,
)

ALBERT = Family(
    classes="Albert",
    keys={
        **BERT.keys,
        _CLASSIFIER: "classifier_dropout_prob",
        "embedding_size": "embedding_size",
        "layer_groups": "num_hidden_groups",
        "group_size": "inner_group_num",
    },
    defaults={
        "hidden_act": "gelu_new",
        _HIDDEN: 0.0,
        "attention_probs_dropout_prob": 0.0,
        _CLASSIFIER: 0.1,
        "layer_groups": 1,
    },
    # Our depth counts every layer that runs, where ALBERT's counts groups.
    read=lambda stored: {
        "num_hidden_layers": stored["num_hidden_layers"] * stored.get("inner_group_num", 1)
    },
    write=lambda values: {"num_hidden_layers": values["num_hidden_layers"] // values["group_size"]},
    prefix="albert.",
    encoder={
        **_EMBEDDINGS,
        "encoder.embeddings.widen": "encoder.embedding_hidden_mapping_in",
        **_layer(
            "encoder.albert_layer_groups.{}.albert_layers.{}",
            query="attention.query",
            key="attention.key",
            value="attention.value",
            attention_out="attention.dense",
            attention_norm="attention.LayerNorm",
            expand="ffn",
            contract="ffn_output",
            output_norm="full_layer_layer_norm",
        ),
        "encoder.pooler": "pooler",
    },
    heads={
        **_TASK_HEADS,
        "heads.is_next.projection": "sop_classifier.classifier",
        **_words_head("predictions.dense", "predictions.LayerNorm", "predictions"),
    },
    decoder="predictions.decoder",
    dropouts=_without(BERT.dropouts, "feed_forward"),
    pair_loss="sop",
)


def _read_modernbert(stored: Values) -> Values:
    """The published files and transformers 5 write the same facts in two forms."""
    every, depth = stored.get("global_attn_every_n_layers", 3), stored["num_hidden_layers"]
    kinds = stored.get("layer_types") or [_SLIDING if n % every else _FULL for n in range(depth)]
    bases = {
        _FULL: stored.get("global_rope_theta") or 160_000.0,
        _SLIDING: stored.get("local_rope_theta") or 10_000.0,
    }
    for kind, rope in (stored.get("rope_parameters") or {}).items():
        if kind not in bases or rope.get("rope_type", "default") != "default":
            raise ModelError("bertie computes only the default rope_type. Use another model.")
        bases[kind] = rope.get("rope_theta", bases[kind])
    if stored.get("rope_scaling"):
        raise ModelError("bertie does not compute rope_scaling. Use another model.")
    if len(kinds) != depth or not set(kinds) <= bases.keys():
        raise ModelError(f"layer_types must name {_FULL} or {_SLIDING} for each layer.")
    return {
        "intermediate_size": 2 * stored["intermediate_size"],  # ours counts the gate too
        "local_layers": tuple(number for number, kind in enumerate(kinds) if kind == _SLIDING),
        "rotary_bases": (bases[_FULL], bases[_SLIDING]),
    }


def _write_modernbert(values: Values) -> Values:
    layers, (full, sliding) = range(values["num_hidden_layers"]), values["rotary_bases"]
    global_layers = [number for number in layers if number not in values["local_layers"]]
    return {
        "intermediate_size": values["intermediate_size"] // 2,
        "layer_types": [_FULL if number in global_layers else _SLIDING for number in layers],
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": base}
            for kind, base in ((_FULL, full), (_SLIDING, sliding))
        },
        # The older form, for transformers 4.
        "global_attn_every_n_layers": next((n for n in global_layers if n), len(layers)),
        "global_rope_theta": full,
        "local_rope_theta": sliding,
    }


_MODERN_RATES = {
    _HIDDEN: "mlp_dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    **_same("embedding_dropout", _CLASSIFIER),
}
_MODERN_BIASES = {
    "linear_biases": "attention_bias",
    "feed_forward_biases": "mlp_bias",
    "norm_biases": "norm_bias",
    "pooler_bias": "classifier_bias",
}
MODERNBERT = Family(
    classes="ModernBert",
    keys={
        **_same("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"),
        **_same("intermediate_size", "max_position_embeddings", "local_attention"),
        **_same("initializer_range", "tie_word_embeddings"),
        **_MODERN_RATES,
        **_MODERN_BIASES,
        "hidden_act": "hidden_activation",
        "layer_norm_eps": "norm_eps",
        "pooling": "classifier_pooling",
        "pooler_act": "classifier_activation",
    },
    defaults={
        **dict.fromkeys(_MODERN_RATES, 0.0),
        **dict.fromkeys(_MODERN_BIASES, False),
        "layer_norm_eps": 1e-5,
        "local_attention": 128,
        "pooler_act": "gelu",
    },
    fixed={"type_vocab_size": 0, "pre_norm": True, "gated_feed_forward": True, "pooler_norm": True},
    read=_read_modernbert,
    write=_write_modernbert,
    prefix="model.",
    encoder={
        "encoder.embeddings.words": "embeddings.tok_embeddings",
        "encoder.embeddings.norm": "embeddings.norm",
        **_layer(
            "layers.{}",
            query_key_value="attn.Wqkv",
            attention_out="attn.Wo",
            attention_norm="attn_norm",
            expand="mlp.Wi",
            contract="mlp.Wo",
            output_norm="mlp_norm",
        ),
        "encoder.final_norm": "final_norm",
    },
    heads={
        **_TASK_HEADS,
        "encoder.pooler": "head.dense",
        "encoder.pooler.norm": "head.norm",
        "heads.words.projection": "decoder",
    },
    heads_for={"QuestionAnswering": {"heads.span.projection": "classifier"}},
    fused=True,
    dropouts={
        "embeddings": "embedding_dropout",
        "attention_out": "attention_probs_dropout_prob",
        "activation": _HIDDEN,
        **dict.fromkeys(("pooled", "tokens", "span"), _CLASSIFIER),
    },
    shared_head=True,
    first_norm=False,
)

# By `model_type`.
FAMILIES = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": replace(ROBERTA, classes="XLMRoberta", exact_share=1 / 3),
    "camembert": replace(ROBERTA, classes="Camembert"),
    "distilbert": DISTILBERT,
    "electra": ELECTRA,
    "albert": ALBERT,
    "mpnet": MPNET,
    "modernbert": MODERNBERT,
}
