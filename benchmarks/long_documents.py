"""Tags and questions documents of growing length, whose last line holds the answer.

python benchmarks/long_documents.py TAGGER QA_MODEL
"""

import sys
import time

import bertie

FILLER = "the committee met again and nothing was decided there.\n"  # ten tokens
LAST_LINE = "The spare key is kept in Oslo."


def main(tagger, reader):
    tagger, reader = bertie.load(tagger), bertie.load(reader)
    for tokens in (10, 5_000, 20_000):
        text, started = FILLER * (tokens // 10) + LAST_LINE, time.perf_counter()
        entity = tagger.predict(text)["entities"][-1]["text"]
        between = time.perf_counter()
        answer = reader.predict("Where is the spare key kept?", context=text, always_answer=True)
        print(
            f"{tokens:,} tokens: tagged {entity!r} in {between - started:.2f} s, "
            f"answered {answer['answer']!r} in {time.perf_counter() - between:.2f} s"
        )


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
