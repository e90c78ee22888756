"""Writes a sample of each stored format, as today's code makes it.

    python tests/stored/write.py tests/stored/VERSION

Run it once for a new version, and never over an old one: those stand for what users have.
"""

import json
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import bertie

ROWS = [{"text": text, "label": label} for text, label in [("a van", "x"), ("a bug", "y")] * 4]
TEXTS = ["a van", "the bug"]
FINETUNE = {"max_steps": 6}
PRETRAIN = {"max_steps": 6, "max_length": 16, "batch_size": 2, "max_examples": 2}
STUDY = """seeds = 1
tokens = 100
corpus = "corpus"
[pretrain]
recipe = "cramming"
size = "tiny"
hidden_size = 8
max_length = 16
batch_size = 2
max_examples = 2
[finetune]
max_steps = 2
valid_share = 0
[[downstream]]
train = "rows.csv"
test = "rows.csv"
"""


def write_study(out):
    """Its one pre-trained model is also the sample of a variant."""
    (out / "study.toml").write_text(STUDY)
    (out / "rows.csv").write_text("text,label\n" + "a van,x\na bug,y\n" * 4)
    bertie.study(out / "study.toml", out / "study")


def write_start(folder):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "the", "van", "bug", "."]
    shape = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=len(words),
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.5,
        **shape,
    )
    transformers.set_seed(0)
    transformers.BertForPreTraining(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")


def stopped_after_three_steps(work):
    from bertie.training.optimizer import Adam

    update = Adam.update

    def updating(self, step, *others):
        if step == 2:
            signal.raise_signal(signal.SIGINT)
        return update(self, step, *others)

    with mock.patch.object(Adam, "update", updating), suppress(KeyboardInterrupt):
        work()


def main(out):
    out.mkdir()
    start = out / "start"
    write_start(start)
    bertie.prepare([{"text": "A van. The bug. A bug."}] * 5, out / "corpus", vocab=start)
    model = bertie.finetune(ROWS, out / "model", model=start, report=False, **FINETUNE)
    bertie.export(model, out / "export")
    stopped_after_three_steps(
        lambda: bertie.finetune(ROWS, out / "finetuning", model=start, **FINETUNE)
    )
    stopped_after_three_steps(
        lambda: bertie.pretrain(out / "corpus", out / "pretraining", model=start, **PRETRAIN)
    )
    with tempfile.TemporaryDirectory() as whole:
        loss = bertie.pretrain(out / "corpus", whole, model=start, **PRETRAIN).summary["valid"][
            "mlm_loss"
        ]
    write_study(out)
    expected = {"predictions": model.predict(TEXTS), "mlm_loss": loss}
    (out / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
