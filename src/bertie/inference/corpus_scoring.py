"""Scoring a pre-trained model on a corpus, with masks that never change."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertie.batch import Array, Example
from bertie.datasets.corpus.excerpts import InputShape
from bertie.datasets.corpus.masking import NextTokens, ScoringMasker
from bertie.datasets.corpus.reading import RawCorpus, as_sources
from bertie.datasets.corpus.shards import Corpus, is_prepared
from bertie.datasets.corpus.stream import ExampleSource
from bertie.datasets.corpus.writing import tokenise
from bertie.errors import InputError
from bertie.group import ALONE, Group
from bertie.inference.batching import run_sequences
from bertie.model.folder import ModelFolder
from bertie.model.tokenizer import Tokenizer
from bertie.notes import note
from bertie.outputs import Output
from bertie.runtimes.base import Runner
from bertie.settings import PAIRED_FORMATS, CorpusEvaluateSettings
from bertie.tasks.columns import Arrays
from bertie.tasks.objective import Objective
from bertie.tasks.scoring.metrics import Metrics

SCORING_LENGTH = 128
SCORING_EXAMPLES = 500


def why_no_pairs(corpus: Corpus, documents: Array, sentence_loss: str | None) -> str | None:
    """Why these documents cannot make pairs, if they cannot."""
    if len(documents) < 2 and sentence_loss != "sop":
        return "the corpus is one document, so no second segment can come from another"
    sentences = np.diff(corpus.document_starts)[documents]
    if sentences[sentences > 1].sum() < sentences.sum() / 2:
        return "most of the corpus is in one-sentence documents, which have no next sentence"
    return None


def prepared_corpus(sources: Sequence[Any], tokenizer: Tokenizer | None) -> Corpus | None:
    """The corpus, if it is already tokenised."""
    if not any(map(is_prepared, sources)):
        return None
    if len(sources) > 1:
        raise InputError("A prepared corpus goes alone. Prepare all of the text in one command.")
    corpus = Corpus(Path(sources[0]))
    if tokenizer is not None and corpus.tokenizer.fingerprint != tokenizer.fingerprint:
        raise InputError(
            f"{corpus.folder} was prepared with another vocabulary. Give the raw text, or prepare "
            "it again with this model as --vocab."
        )
    return corpus


class FixedExamples:
    """Examples to score on. With the paper's masking and a fixed seed, all runs' scores compare."""

    def __init__(
        self,
        corpus: Corpus,
        documents: Array,
        length: int,
        objective: Objective,
        input_format: str,
        most: int | None,
    ) -> None:
        self._corpus, self.objective, tokenizer = corpus, objective, corpus.tokenizer
        shape = InputShape.of(tokenizer, length, input_format, objective.sentence_loss)
        selector = NextTokens(tokenizer) if objective.causal else ScoringMasker(tokenizer)
        source = ExampleSource(corpus, documents, shape, selector, seed=0)
        self.examples = source.first_pass(most or SCORING_EXAMPLES)

    def score(self, runner: Runner, group: Group = ALONE) -> Metrics:
        def run(examples: Sequence[Example]) -> list[Arrays]:
            sequences = [example.sequences[0] for example in examples]
            return run_sequences(
                runner, sequences, lambda i, out: self.objective.reduce(examples[i], out)
            )

        corpus = self._corpus
        unigram = corpus.unigram if len(corpus.held_out) else None
        results = group.map(run, self.examples)
        return self.objective.score(self.examples, results, corpus.tokenizer.mask_id, unigram)


def evaluate_on_corpus(
    folder: ModelFolder,
    data: Any,
    options: CorpusEvaluateSettings,
    has_sentence_head: bool,
    runner_for: Callable[[tuple[Output, ...]], Runner],
) -> Metrics:
    """A prepared corpus is scored on its held-out documents, and raw text on all of them."""
    trained = folder.own.get("pretraining", {})
    positions = folder.config.max_position_embeddings
    length = options.max_length or min(trained.get("scoring_length", SCORING_LENGTH), positions)
    if length > positions:
        raise InputError(f"--max-length {length} is more than the model's {positions} positions.")
    sources = as_sources(data)
    with tempfile.TemporaryDirectory(prefix="bertie-", ignore_cleanup_errors=True) as scratch:
        corpus = prepared_corpus(sources, folder.tokenizer)
        if corpus is None:
            note(f"{folder.name} is not fine-tuned, so it is scored on filling masks in the text.")
            tokenise(RawCorpus(sources, options), folder.tokenizer, Path(scratch), share=0)
            corpus = Corpus(Path(scratch))
        documents = corpus.held_out if len(corpus.held_out) else corpus.training
        loss = trained.get("sentence_loss", "nsp") if has_sentence_head else "none"
        usual = "document-sentences" if loss == "none" else "segment-pairs"
        layout = options.input_format or trained.get("input_format", usual)
        if layout in PAIRED_FORMATS and (reason := why_no_pairs(corpus, corpus.training, loss)):
            note(f"No next-sentence score: {reason}.")
            layout = "document-sentences"
        objective = Objective(loss if layout in PAIRED_FORMATS else "none", folder.config.causal)
        fixed = FixedExamples(corpus, documents, length, objective, layout, options.max_examples)
        if len(fixed.examples) == SCORING_EXAMPLES and options.max_examples is None:
            note(f"Scoring a fixed sample of {SCORING_EXAMPLES}. For more, use --max-examples.")
        return fixed.score(runner_for(fixed.objective.outputs(folder.config)))
