"""The command line: parse, call the library, print. This is the only place that exits."""

import errno
import os
import sys

from bertie.cli.commands import WORDS_OF_COMMANDS, app
from bertie.cli.process import prepare_process
from bertie.errors import BertieError, InputError
from bertie.spelling import for_command


def main(arguments: list[str] | None = None) -> None:
    verb = next(iter(sys.argv[1:] if arguments is None else arguments), "")
    prepare_process(verb)
    with for_command(*WORDS_OF_COMMANDS.get(verb, ((), ()))):
        _run(arguments)


def _report(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)


def _run(arguments: list[str] | None) -> None:
    try:
        try:
            app(arguments, prog_name="bertie")
        finally:
            sys.stdout.flush()
    except BertieError as error:
        _report(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except ModuleNotFoundError as error:
        # The slim install leaves out what only training and scoring need.
        _report(f"this needs the package {error.name}. Install bertie in full.")
        sys.exit(2)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        if error.errno != errno.EPIPE:  # which only says that a reader such as `head` has left
            _report(f"cannot write the results: {error.strerror}. Free some space.")
        # Python would complain again while exiting.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
