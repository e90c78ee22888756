"""Limits on one record, far above real use, beyond which a file is refused at once."""

from bertie.errors import InputError

LONGEST_RECORD = 2**24  # characters
DEEPEST_NESTING = 64
MOST_COLUMNS = 16_384  # as in Excel


def too_long(source: str, line: int) -> InputError:
    return InputError(
        f"{source}, line {line}: a record has more than {LONGEST_RECORD:,} characters. Check the "
        "file's format and its quotes, or split the record."
    )


def check_width(source: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(f"{source} has more than {MOST_COLUMNS:,} columns. Check its format.")
