"""Writing so that a crash leaves the old content or the new, and reading our versioned JSON back."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import psutil

from coherl.errors import UserError, require

PARTIAL = ".partial"  # suffix of anything still being written
WORKSHOP_LOCK = "lock"
_WORKSHOP_MARK = "made-by-coherl"
_DRAFT = "draft-"
# What flock says on a file system without locks. 524 is the kernel's own ENOTSUPP, which Cray's DVS lets out.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, 524)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomic(path: Path, content: str | bytes) -> None:
    with staged_file(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yields a new file that replaces `path` if the block ends well. No other file or writer has its name."""
    _remove_abandoned(path)
    partial = path.with_name(f"{path.name}.coherl-{os.getpid()}-{secrets.token_hex(4)}{PARTIAL}")
    partial.touch(exist_ok=False)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned(path: Path) -> None:
    """Removes what processes were staging for `path` when they were killed."""
    staged = re.compile(re.escape(path.name) + r"\.coherl-(\d{1,7})-[0-9a-f]{8}" + re.escape(PARTIAL))
    with contextlib.suppress(OSError):  # it may be another user's, or just removed
        for name in os.listdir(path.parent):
            match = staged.fullmatch(name)
            if match and not psutil.pid_exists(int(match[1])):
                path.with_name(name).unlink()


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder that becomes `path` (absent or empty) if the block ends well.

    It clears NAME.partial, so it is only for use inside a locked run folder. Elsewhere, use `new_folder`.
    """
    path = path.resolve()
    partial = path.with_name(path.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        rename_when_on_disk(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def rename_when_on_disk(folder: Path, path: Path) -> None:
    _sync_all(folder)
    folder.replace(path)
    sync(path.parent)


def _sync_all(folder: Path) -> None:
    for written in [*folder.rglob("*"), folder]:
        sync(written)


@contextlib.contextmanager
def new_folder(path: Path, workshop: Path | None = None) -> Iterator[Path]:
    """Yields a draft that becomes `path`, a folder that a user has named, if the block ends well.

    The draft lies in a workshop: a locked folder beside `path`, marked as ours. What else the block puts there
    outlives an interruption or a full disk, so that it can resume, but not success or a `UserError`.
    """
    require_vacant(path)
    path = path.resolve()
    workshop = workshop or workshop_for(path, "coherl")
    with _occupied(workshop, path):
        require_vacant(path)  # whoever held the lock may just have finished
        draft = Path(workshop, _DRAFT + secrets.token_hex(4))
        draft.mkdir()
        try:
            yield draft
            _publish(draft, path)
        except UserError:
            _remove_saved_work(workshop)
            raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        _remove_saved_work(workshop)


def is_workshop(folder: Path) -> bool:
    """An empty folder is one that another process is about to mark."""
    return (folder / _WORKSHOP_MARK).is_file() or not any(folder.iterdir())


def workshop_for(path: Path, label: str, is_usable: Callable[[Path], bool] = is_workshop) -> Path:
    """NAME.LABEL.partial beside `path`. If that is somebody else's, NAME.LABEL2.partial, and so on."""
    path = path.resolve()
    labels = itertools.chain([label], (f"{label}{number}" for number in itertools.count(2)))
    folders = (path.with_name(f"{path.name}.{each}{PARTIAL}") for each in labels)

    def suits(folder: Path) -> bool:
        if folder.is_symlink():
            return False
        return not folder.exists() or (folder.is_dir() and is_usable(folder))

    return next(filter(suits, folders))


@contextlib.contextmanager
def _occupied(workshop: Path, path: Path) -> Iterator[None]:
    """Makes and locks a workshop, and removes it again unless work is left in it."""
    mark, lock_path = workshop / _WORKSHOP_MARK, workshop / WORKSHOP_LOCK
    workshop.mkdir(parents=True, exist_ok=True)
    mark.touch()
    with lock_path.open("a") as lock:
        require(try_lock(lock), f"Another process is writing {path}. Wait for it or stop it.")
        if try_lock(lock, without_locks=False):  # only a real lock proves that the writers of other drafts are dead
            for draft in workshop.glob(f"{_DRAFT}*"):
                shutil.rmtree(draft, ignore_errors=True)
        try:
            yield
        finally:
            lock.close()  # NFS cannot remove a folder while a file of it is open
            with contextlib.suppress(OSError):
                if set(workshop.iterdir()) == {mark, lock_path}:
                    lock_path.unlink()
                    mark.unlink()
                    workshop.rmdir()


def _remove_saved_work(workshop: Path) -> None:
    for entry in workshop.glob("*"):
        if entry.is_dir() and not entry.name.startswith(_DRAFT):
            shutil.rmtree(entry, ignore_errors=True)


def _publish(draft: Path, path: Path) -> None:
    _sync_all(draft)
    try:
        draft.rename(path)
    except OSError as error:  # most likely, something else has filled it meanwhile
        kept = draft.rename(path.with_name(f"{path.name}.{secrets.token_hex(4)}"))
        raise UserError(f"Cannot make {path} ({error.strerror}). The result is whole, in {kept}.") from error
    sync(path.parent)


def try_lock(file: IO[Any], *, shared: bool = False, without_locks: bool = True) -> bool:
    """The system drops this lock when its process dies, so a killed run never leaves a stale one.

    Some cluster file systems have no locks. There the answer is `without_locks`.
    """
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return without_locks
    return True


def require_vacant(path: Path) -> None:
    require(
        not path.exists() or (path.is_dir() and not any(path.iterdir())),
        f"{path} already exists and is not an empty folder. Choose another path, or remove it.",
    )


def crc32(path: Path, size_bytes: int | None = None) -> int:
    """Checksum of a file, or of its first `size_bytes`."""
    left = path.stat().st_size if size_bytes is None else size_bytes
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(min(left, 1 << 22)):
            checksum = zlib.crc32(block, checksum)
            left -= len(block)
    return checksum


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """As safetensors, which would write an array's memory as it lies. A device may return one column by column."""
    import numpy as np
    import safetensors.numpy

    path.write_bytes(safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()}))


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomic(path, json.dumps(content, indent=1) + "\n")


class NewerFormatError(UserError):
    """The file is whole, but a later release wrote it: it must not be treated as damaged."""


def read_versioned(path: Path, newest_version: int) -> dict[str, Any]:
    """Reads a JSON object whose `format_version` this release knows."""
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format_version"] > newest_version
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from error
    if is_newer:
        raise NewerFormatError(
            f"{path} has format version {content['format_version']}, and this release reads up to "
            f"{newest_version}. Upgrade coherl."
        )
    return content
