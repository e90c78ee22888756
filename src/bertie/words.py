"""What a word is, in any script: for names, copies, baselines, keywords and languages."""

import re
import unicodedata
from functools import cache

# Thai, Lao, Myanmar, Khmer, and the scripts of Chinese and Japanese: hiragana, katakana and Han.
_UNSPACED_SCRIPTS = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17d3",
    "\u3041-\u309f",
    "\u30a1-\u30fa\u30fc-\u30ff",
    "\u3005\u3400-\u9fff",
)
_UNSPACED = "".join(_UNSPACED_SCRIPTS)
_UNSPACED_LETTER = re.compile(f"[{_UNSPACED}]")
# What editors put in place of the keyboard's marks, and what they add that cannot be seen.
_PLAIN_MARKS = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u00ad\u200b\ufeff", "")
)


def normalised(text: str) -> str:
    """The text in one form, whatever its case, spacing, typography and Unicode composition."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_PLAIN_MARKS)
    return " ".join(text.casefold().split())


def words(text: str) -> list[str]:
    """The normalised words. Without spaces between words, a run of one script counts as one."""
    return _word_pattern().findall(normalised(text))


def is_unspaced_run(word: str) -> bool:
    """Whether one of `words` is in a script without spaces, and so may be a whole phrase."""
    return bool(_UNSPACED_LETTER.match(word))


@cache
def _word_pattern() -> re.Pattern[str]:
    # Python's \w leaves out combining marks, which are the vowels of Indic scripts.
    marks = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] == "M")
    runs = "|".join(f"[{script}]+" for script in _UNSPACED_SCRIPTS)
    return re.compile(rf"{runs}|[^\W{_UNSPACED}]+(?:[{marks}\u200c\u200d]+[^\W{_UNSPACED}]*)*")
