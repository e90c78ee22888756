"""Reading JSON with clear errors, and writes that take effect only when whole."""

import hashlib
import json
import os
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from bertie.errors import InputError, ModelError

_LOCK_NAME = ".bertie.lock"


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
        _keep_permissions(path, partial)
        partial.replace(path)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        if partial.exists():
            partial.unlink()


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keeps other runs out of a folder. The system frees the lock of a process that dies."""
    from filelock import FileLock, Timeout

    made = [folder for folder in (out, *out.absolute().parents) if not folder.exists()]
    lock = FileLock(out / _LOCK_NAME, blocking=False)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out the name of a folder.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is writing to {out}. Wait, or choose another --out."
        ) from None
    except OSError as error:
        raise unwritable(out, error) from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows keeps an open file, and its lock removes it
            (out / _LOCK_NAME).unlink()
        lock.release()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()  # only if nothing was written


def _keep_permissions(old: Path, new: Path) -> None:
    if old.is_file():
        shutil.copymode(old, new)


@contextmanager
def staged_folder(out: Path, replaces: Sequence[str] = ()) -> Iterator[Path]:
    """Gives a scratch folder, whose files move into `out` only if the block finishes.

    The files that `replaces` names are removed first. The first of them says that the folder is
    whole, so it also arrives last, and a mix of old and new files never loads.
    """
    try:
        out.mkdir(parents=True, exist_ok=True)
        clear_leftovers(out)
        with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as scratch:
            yield Path(scratch)
            files = [p.relative_to(scratch) for p in Path(scratch).rglob("*") if p.is_file()]
            for path in files:
                flush_to_disk(scratch / path)
                _keep_permissions(out / path, scratch / path)
            for name in replaces:
                (out / name).unlink(missing_ok=True)
            for path in sorted(files, key=lambda path: str(path) in replaces[:1]):
                (out / path).parent.mkdir(exist_ok=True)
                (scratch / path).replace(out / path)
    except (OSError, SafetensorError) as error:
        raise unwritable(out, error) from error


def clear_leftovers(folder: Path) -> None:
    """Removes the scratch folders of writes that were killed."""
    for leftover in folder.glob(".partial-" + "?" * 8):
        shutil.rmtree(leftover, ignore_errors=True)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def unwritable(path: Path, error: Exception) -> InputError:
    cause = getattr(error, "strerror", None) or error
    return InputError(f"Cannot write {path}: {cause}. Free some space or choose another --out.")
