"""The one way to write a folder: at any moment it holds all the old files or all the new.

The folder itself cannot be swapped, since it may be mounted, or hold the user's own files. So the
new files are written to a hidden folder within it:

    .bertie-swap/new/       the new files
    .bertie-swap/plan.json  the names that arrive and leave; once it exists, the swap is finished
    .bertie-swap/old/       hard links to the old files
    .bertie-swap/current    a symbolic link to old, and then to new

Each name in the folder becomes a link through `current`, so that turning that one link changes
them all at once, for every program. The links then give way to the new files themselves.
"""

import errno
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from safetensors import SafetensorError

from bertie.errors import InputError
from bertie.files import flush_to_disk, keep_permissions, read_json, unwritable, write_json

_LOCK_NAME, _SWAP_NAME = ".bertie.lock", ".bertie-swap"


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keeps other runs out of a folder. The system frees the lock of a process that dies."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out the name of a folder.")
    with _holding(out / _LOCK_NAME, out):
        try:
            _finish_swap(out)
        except OSError as error:
            raise unwritable(out, error) from error
        yield


def locked_file(out: Path | None) -> AbstractContextManager[None]:
    """Keeps other commands from writing a file, and shows at once that it can be written."""
    if out is None or not out.suffix:
        return nullcontext()
    return _holding(out.with_name(f".{zlib.crc32(os.fsencode(out.name)):08x}.lock"), out)


@contextmanager
def _holding(path: Path, out: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(path, blocking=False)
    try:
        made = [folder for folder in path.absolute().parents if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is writing to {out}. Wait, or choose another --out."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP):  # some network drives have no locks
            raise unwritable(out, error) from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows keeps an open file, and its lock removes it
            path.unlink()
        lock.release()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()  # only if nothing was written


@contextmanager
def staged_folder(out: Path, marker: str, old_files: Iterable[str] = ()) -> Iterator[Path]:
    """Gives a scratch folder, whose files replace the `old_files` of `out` if the block finishes.

    `marker` is the file without which no reader opens the folder. Other files are left alone.
    """
    swap = out / _SWAP_NAME
    try:
        out.mkdir(parents=True, exist_ok=True)
        _finish_swap(out)
        swap.mkdir(0o700)
        try:
            (swap / "new").mkdir()
            yield swap / "new"
            _write_plan(out, marker, old_files)
        finally:
            try:
                _finish_swap(out)
            except KeyboardInterrupt:
                _finish_swap(out)
                raise
    except (OSError, SafetensorError) as error:
        raise unwritable(out, error) from error


def publish(draft: Path, out: Path, marker: str, old_files: Iterable[str]) -> None:
    """Puts the files of the folder `draft` in place of the `old_files` of `out`, and removes it."""
    with staged_folder(out, marker, old_files) as staging:
        copy_files(draft, files_in(draft), staging, _link_or_copy)
    shutil.rmtree(draft)


def mend(folder: Path, marker: str = "") -> None:
    """For a reader: finishes a swap whose writer was killed.

    While the `marker` is there, a swap that has no plan yet has changed nothing, and is left alone.
    """
    is_open = marker and (folder / marker).exists()
    if (folder / _SWAP_NAME / ("plan.json" if is_open else "")).exists():
        with suppress(InputError), locked(folder):  # which finishes it, unless the writer lives
            pass


def copy_files(
    source: Path,
    names: Iterable[str],
    target: Path,
    copy: Callable[[Path, Path], object] = shutil.copyfile,
) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        copy(source / name, target / name)


def files_in(folder: Path) -> list[str]:
    """The path of each file, relative to the folder."""
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _write_plan(out: Path, marker: str, old_files: Iterable[str]) -> None:
    swap = out / _SWAP_NAME
    arriving = sorted(files_in(swap / "new"), key=lambda name: name == marker)
    for name in arriving:
        if (out / name).is_dir():
            raise InputError(f"{out / name} is a folder, where a file must go. Move it away.")
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        flush_to_disk(swap / "new" / name)
        keep_permissions(out / name, swap / "new" / name)
    leaving = [name for name in sorted({*old_files} - {*arriving}) if (out / name).is_file()]
    keep_permissions(out, swap)
    write_json(swap / "plan.json", {"marker": marker, "arriving": arriving, "leaving": leaving})


def _finish_swap(out: Path) -> None:
    """Carries out any plan, and clears up. Each step may be done again after a kill."""
    swap = out / _SWAP_NAME
    if (swap / "plan.json").exists():
        plan = read_json(swap / "plan.json")
        waiting = [name for name in plan["arriving"] if (swap / "new" / name).exists()]
        # A folder may come from a stranger, and so may its plan.
        if not all(
            _stays_within(out, name) for name in (plan["marker"], *waiting, *plan["leaving"])
        ):
            raise InputError(f"{swap} names files outside {out}. Remove it.")
        try:
            _switch_links(out, [*waiting, *plan["leaving"]])
        except OSError:
            # Windows and some file systems have no links. The folder is closed until it is whole.
            if plan["marker"] in waiting:
                (out / plan["marker"]).unlink(missing_ok=True)
        for name in plan["leaving"]:
            (out / name).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (out / parent).rmdir()  # only if it is empty
        for name in waiting:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (swap / "new" / name).replace(out / name)
        (swap / "plan.json").unlink()
    if swap.exists():
        shutil.rmtree(swap)


def _stays_within(folder: Path, name: str) -> bool:
    return (folder / name).parent.resolve().is_relative_to(folder.resolve())


def _switch_links(out: Path, names: Sequence[str]) -> None:
    swap = out / _SWAP_NAME
    current = swap / "current"
    if current.is_symlink() and current.readlink().name == "new":
        return

    def point(link: Path, target: str) -> None:
        (swap / "link").unlink(missing_ok=True)
        (swap / "link").symlink_to(target)
        (swap / "link").replace(link)

    point(current, "old")
    for name in names:
        kept = swap / "old" / name
        if (out / name).exists() and not kept.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.hardlink_to((out / name).resolve())
        point(out / name, os.path.relpath(current / name, (out / name).parent))
    point(current, "new")
