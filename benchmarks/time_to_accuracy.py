"""From a labelled CSV to a classifier: bertie beside the scripts that one could write instead.

python benchmarks/time_to_accuracy.py TRAIN.csv TEST.csv [RIVAL...] [--model minilm]

Each rival is a fresh process. Its time runs until it has a model, with imports and loading
included, and leaves out the scoring of the test file. transformers has no stopping rule of its own,
so it is scored after each epoch, which flatters it.
"""

import csv
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from contest import batched, parser_for, print_header, print_row

from bertie.cpu import keep_freed_memory
from bertie.model.hub import SHORT_NAMES


def read(path):
    with open(path, encoding="utf-8", newline="") as file:  # noqa: PTH123
        _, *rows = csv.reader(file)
    return [row[0] for row in rows], [row[1] for row in rows]


def with_bertie(method):
    def train(arguments, scratch):
        import bertie

        model = bertie.finetune(arguments.train, scratch, model=arguments.model, method=method)
        yield lambda texts: [row["label"] for row in model.predict(texts)]

    return train


def with_scikit_learn(arguments, scratch):
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression

    (texts, labels), model = read(arguments.train), SentenceTransformer(arguments.model)
    head = LogisticRegression(C=20, max_iter=300).fit(model.encode(texts), labels)
    yield lambda texts: head.predict(model.encode(texts))


def with_setfit(arguments, scratch):
    """20 pairs of each kind for a row and one epoch, as in SetFit's paper."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    (texts, labels), model = read(arguments.train), SetFitModel.from_pretrained(arguments.model)
    settings = TrainingArguments(
        output_dir=scratch,
        batch_size=16,
        num_epochs=1,
        num_iterations=20,
        report_to="none",
        save_strategy="no",
        show_progress_bar=False,
    )
    rows = Dataset.from_dict({"text": texts, "label": labels})
    Trainer(model=model, args=settings, train_dataset=rows).train()
    yield model.predict


def with_transformers(arguments, scratch):
    """`Trainer` at its quickest, without its overheads: fused AdamW, and `group_by_length`."""
    import torch
    import transformers
    from transformers.trainer_pt_utils import get_length_grouped_indices

    texts, labels = read(arguments.train)
    names, batch = sorted(set(labels)), 32
    targets = torch.tensor([names.index(label) for label in labels])
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        arguments.model, num_labels=len(names)
    )
    steps = arguments.epochs * -(-len(texts) // batch)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.lr, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    def padded(texts):
        return tokenizer(texts, padding=True, truncation=True, return_tensors="pt")

    @torch.no_grad()
    def predict(texts):
        parts = map(padded, batched(texts, batch))
        return [names[n] for part in parts for n in model.eval()(**part).logits.argmax(1)]

    lengths = [len(ids) for ids in tokenizer(texts)["input_ids"]]
    for _ in range(arguments.epochs):
        for rows in torch.tensor(get_length_grouped_indices(lengths, batch)).split(batch):
            inputs = padded([texts[row] for row in rows])
            model.train()(**inputs, labels=targets[rows]).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        yield predict


RIVALS = {
    "probe": with_bertie("probe"),
    "auto": with_bertie("auto"),
    "scikit-learn": with_scikit_learn,
    "setfit": with_setfit,
    "transformers": with_transformers,
}


def run(name, arguments):
    keep_freed_memory()  # for every rival
    texts, labels = read(arguments.test)
    with tempfile.TemporaryDirectory() as scratch:
        seconds, started = 0.0, time.perf_counter()
        for predict in RIVALS[name](arguments, scratch):
            seconds += time.perf_counter() - started
            right = sum(a == b for a, b in zip(predict(texts), labels, strict=True))
            print_row(name, f"{seconds:.1f}", f"{right / len(labels):.4f}")
            started = time.perf_counter()


def main():
    parser = parser_for(__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("rivals", nargs="*", default=list(RIVALS), help=", ".join(RIVALS))
    parser.add_argument("--model", default="minilm", type=lambda name: SHORT_NAMES.get(name, name))
    parser.add_argument("--epochs", type=int, default=5, help="for transformers")
    parser.add_argument("--lr", type=float, default=3e-4, help="for transformers")
    arguments = parser.parse_args()
    print_header("", "seconds", "test accuracy")
    for name in arguments.rivals:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(run, name, arguments).result()


if __name__ == "__main__":
    main()
