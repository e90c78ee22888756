"""The losses for embeddings against sentence-transformers', and the cached gradient."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from support import topic_rows

from bertie.datasets.pairs import ScoredPairs, of_classes, of_triplets
from bertie.formats.tables.records import Record
from bertie.inference.model_tasks import embedding_task
from bertie.model.folder import ModelFolder
from bertie.model.names import Names
from bertie.nn.device import seeded
from bertie.nn.network import Network
from bertie.settings import EmbedSettings, FinetuneSettings
from bertie.training.contrastive import compared_loss
from bertie.training.loop import Step, accumulate
from bertie.workflows.finetune.pairs import training_examples

TEXTS = [row["text"] for row in topic_rows(18)]
COLUMNS = [TEXTS[:6], TEXTS[6:12], TEXTS[12:]]
TRIPLETS = of_triplets("", [(a, [p], [n]) for a, p, n in zip(*COLUMNS, strict=True)])
SCORES = [0.0, 1.5, 1.5, 4.0, 2.0, 5.0]
SCORED = ScoredPairs("", list(map(Record, *COLUMNS[:2], SCORES)))


def prepared(embedder, data, widths=()):
    folder, options = ModelFolder(embedder), FinetuneSettings(device="cpu")
    task = embedding_task(folder, EmbedSettings())
    output = task.training_output("cosent" if data is SCORED else "contrastive", widths)
    network = Network.from_tensors(folder.config, [output], folder.tensors(), folder.name)
    return network, training_examples(data, task, folder.tokenizer, options)


def gradients(network):
    found = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
    network.zero_grad()
    return found


@pytest.mark.parametrize("budget", [20, 10_000])
@pytest.mark.parametrize(("data", "widths"), [(TRIPLETS, ()), (TRIPLETS, (8,)), (SCORED, ())])
def test_the_loss_and_gradient_match_sentence_transformers(data, widths, budget, embedder):
    reference = SentenceTransformer(str(embedder), device="cpu").eval()
    loss = (losses.CoSENTLoss if data is SCORED else losses.MultipleNegativesRankingLoss)(reference)
    if widths:
        loss = losses.MatryoshkaLoss(reference, loss, [32, *widths])
    features = list(map(reference.preprocess, COLUMNS[:2] if data is SCORED else COLUMNS))
    expected = loss(features, torch.tensor(SCORES))
    expected.backward()

    network, examples = prepared(embedder, data, widths)
    assert float(accumulate(network.eval(), Step(examples, budget))) == pytest.approx(
        expected.item(), abs=1e-4
    )
    names, parameters = Names(network.encoder.config), reference[0].auto_model.named_parameters()
    theirs = {names.ours(name): p.grad for name, p in parameters if p.grad is not None}
    torch.testing.assert_close(gradients(network), theirs, atol=1e-4, rtol=1e-4)


def test_the_cached_gradient_is_the_plain_one_with_dropout(embedder):
    network, examples = prepared(embedder, TRIPLETS)
    step, (output,) = Step(examples, 45), network.train().outputs
    assert len(step.batches) > 2
    torch.manual_seed(0)
    cached_loss, cached = accumulate(network, step), gradients(network)

    torch.manual_seed(0)
    vectors = []
    for seed, batch in zip(
        torch.randint(2**31, (len(step.batches),)).tolist(), step.batches, strict=True
    ):
        with seeded(network.device, seed):
            vectors.append(network(batch)[output.name])
    described = [(3, example.targets[output.name]) for example in step.examples]
    loss = compared_loss(output, torch.cat(vectors), described)
    loss.backward()
    torch.testing.assert_close((cached_loss, cached), (loss.detach(), gradients(network)))
    assert float(accumulate(network.eval(), step)) != pytest.approx(loss.item(), abs=1e-3)


@pytest.mark.parametrize(
    "rows",
    [
        [("help", ["my van"], []), ("please", ["My  van"], [])],  # a repeated text
        [("help", ["my van"], []), ("help", ["the parcel"], [])],  # a second right answer
        [("help", ["my van"], []), ("my van", ["help"], [])],  # the anchor itself
    ],
)
def test_a_right_text_is_never_a_negative(rows, embedder):
    network, examples = prepared(embedder, of_triplets("", rows))
    assert float(accumulate(network.eval(), Step(examples, 100))) == 0


def test_texts_of_one_class_are_not_each_others_negatives(embedder):
    records = [Record(row["text"], label=row["label"]) for row in topic_rows(12)]
    network, examples = prepared(embedder, of_classes("", records))
    first = [e for e in examples if e.targets["states"][1] == examples[0].targets["states"][1]]
    assert float(accumulate(network.eval(), Step(first, 100))) == 0
    assert np.isfinite(float(accumulate(network, Step(examples, 100))))
    assert float(accumulate(network, Step(examples, 100))) > 0
