"""Reading JSON with clear errors, and writing a file so that it appears only when whole."""

import errno
import hashlib
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bertie.errors import InputError, ModelError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def read_json(path: Path) -> Any:
    """One of a model's or a run's own JSON files."""
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read ({error}). Restore or fetch it again.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    """The object in an optional file; empty when the file is absent."""
    stored = read_json(path) if path.exists() else {}
    if not isinstance(stored, dict):
        raise ModelError(f"{path} should hold a JSON object. Restore or fetch it again.")
    return stored


def file_sha(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_json(path: Path, value: Any) -> None:
    with whole_file(path) as partial:
        partial.write_text(
            json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace"
        )


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Gives a scratch path, which replaces `path` only if the block finishes."""
    stem = f".{zlib.crc32(os.fsencode(path.name)):08x}"
    partial = path.with_name(f"{stem}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for leftover in path.parent.glob(f"{stem}.????????.partial"):  # of a write that was killed
            leftover.unlink(missing_ok=True)
        # A private file's successor is private from its first byte.
        partial.touch(0o600 if path.exists() else 0o666)
        yield partial
        flush_to_disk(partial)
        keep_permissions(path, partial)
        partial.replace(path)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        if partial.exists():
            partial.unlink()


def keep_permissions(old: Path, new: Path) -> None:
    """Some network drives have no permissions to set, and refuse any attempt."""
    with suppress(OSError):
        shutil.copymode(old, new)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in (
                errno.EINVAL,
                errno.ENOTSUP,
                errno.ENOSYS,
            ):  # it has no such call
                raise


def unwritable(path: Path, error: Exception) -> InputError:
    cause = getattr(error, "strerror", None) or error
    is_full = getattr(error, "errno", None) in _FULL or "space" in str(cause)
    remedy = "Free some space or choose" if is_full else "Choose"
    return InputError(f"Cannot write {path}: {cause}. {remedy} another --out.")
