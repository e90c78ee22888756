"""The statistics of our next-sentence pairs, for comparing with the original generator's.

python benchmarks/pair_statistics.py SENTENCES_FILE [--passes 200]
"""

import tempfile
from pathlib import Path

import numpy as np
from contest import parser_for

import bertie
from bertie.datasets.corpus.excerpts import InputShape
from bertie.datasets.corpus.masking import Masker
from bertie.datasets.corpus.shards import Corpus
from bertie.datasets.corpus.stream import ExampleSource
from bertie.tasks.objective import IS_NEXT, WORDS

LENGTH = 128


def main():
    parser = parser_for(__doc__)
    parser.add_argument("file")
    parser.add_argument("--passes", type=int, default=200)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        bertie.prepare(arguments.file, folder, valid_share=0)
        corpus = Corpus(Path(folder))
        shape = InputShape.of(corpus.tokenizer, LENGTH, "segment-pairs", "nsp")
        masker = Masker(corpus.tokenizer)
        for seed in range(arguments.passes):
            source = ExampleSource(corpus, corpus.training, shape, masker, seed)
            rows += [
                (
                    e.targets[IS_NEXT][0],
                    e.tokens,
                    e.sequences[0].second_start,
                    len(e.targets[WORDS]),
                )
                for e in source.first_pass(10**9)
            ]
    is_random, lengths, first_lengths, selected = np.array(rows).T
    print(f"pairs a pass     {len(rows) / arguments.passes:,.0f}")
    print(f"random           {is_random.mean():.2%}")
    print(f"mean length      {lengths.mean():.2f}")
    print(f"at full length   {(lengths == LENGTH).mean():.2%}")
    print(f"first segment    {first_lengths.mean():.2f}")
    print(f"selected         {selected.sum() / lengths.sum():.3%}")


if __name__ == "__main__":
    main()
