"""Small random models of each family, with unusual sizes and tokenisers of the right kinds."""

import functools

import tokenizers
import torch
import transformers
from support import VOCABULARY
from task_data import ROWS
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

ANGLED = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
SIZES = {
    "hidden_size": 36,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "intermediate_size": 50,
    "max_position_embeddings": 402,
    "initializer_range": 0.1,
}
_ROBERTA = SIZES | {"type_vocab_size": 1, "layer_norm_eps": 1e-5, "hidden_act": "relu"}
# Each family's classes, its kind of tokeniser and its config.
FAMILIES = {
    "roberta": ("Roberta", "bytes", _ROBERTA),
    "xlm-roberta": ("XLMRoberta", "unigram", _ROBERTA),
    "camembert": ("Camembert", "unigram", _ROBERTA),
    "distilbert": (
        "DistilBert",
        "wordpiece",
        {"dim": 36, "n_layers": 3, "n_heads": 3, "hidden_dim": 50, "initializer_range": 0.1},
    ),
    "electra": ("Electra", "wordpiece", SIZES | {"embedding_size": 20}),
    "albert": (
        "Albert",
        "wordpiece",
        SIZES | {"embedding_size": 20, "num_hidden_groups": 2, "inner_group_num": 2},
    ),
    "mpnet": ("MPNet", "angled wordpiece", SIZES),
    "modernbert": (
        "ModernBert",
        "bytes",
        SIZES
        | {"local_attention": 6, "global_attn_every_n_layers": 3, "classifier_pooling": "mean"}
        | {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "cls_token_id": 0}
        | {"sep_token_id": 2, "mlp_bias": True},
    ),
}


@functools.cache
def small_tokenizer(kind):
    if kind == "wordpiece":
        return transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(VOCABULARY)})
    if kind == "angled wordpiece":
        pieces = [*ANGLED, "[UNK]", *VOCABULARY[5:]]
        return transformers.MPNetTokenizer(vocab={piece: n for n, piece in enumerate(pieces)})
    if kind == "bytes":
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=380,
            special_tokens=ANGLED,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator([row["text"] for row in ROWS["tag"](200)], trainer)
        # As in ModernBERT, the offsets keep the space before a word.
        backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), False, False)
    else:
        plain = [piece for piece in VOCABULARY[5:] if not piece.startswith("##")]
        pieces = [*ANGLED, "\u2581", *plain, *(f"\u2581{word}" for word in plain if len(word) > 1)]
        backend = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 3))
        backend.add_special_tokens(ANGLED)
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
        backend.decoder = decoders.Metaspace()
        backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), False, False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")


def write_small_model(family, head, folder, **changes):
    """`head` is what follows the family in the name of a class, such as ForMaskedLM."""
    classes, kind, sizes = FAMILIES[family]
    tokenizer = small_tokenizer(kind)
    config = getattr(transformers, f"{classes}Config")(vocab_size=len(tokenizer), **sizes | changes)
    torch.manual_seed(0)
    model = getattr(transformers, classes + head)(config)
    with torch.no_grad():
        for parameter in model.parameters():
            # Biases of 0 and norms of 1 would hide a swapped or missing tensor.
            parameter.add_(torch.randn_like(parameter) * 0.05)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
