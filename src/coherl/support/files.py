"""Writing so that a crash leaves the old content or the new, and reading our versioned JSON back."""

import contextlib
import errno
import fcntl
import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import psutil

from coherl.errors import UserError, require

PARTIAL = ".partial"  # suffix of anything still being written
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
    staged = re.compile(
        re.escape(path.name) + r"\.coherl-(\d{1,7})-[0-9a-f]{8}" + re.escape(PARTIAL)
    )
    with contextlib.suppress(OSError):  # it may be another user's, or just removed
        for name in os.listdir(path.parent):
            match = staged.fullmatch(name)
            if match and not psutil.pid_exists(int(match[1])):
                path.with_name(name).unlink()


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder that becomes `path` (absent or empty) if the block ends well.

    It clears NAME.partial, so it is only for use inside a locked run folder. Elsewhere, use `workshops.new_folder`.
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
    sync_all(folder)
    folder.replace(path)
    sync(path.parent)


def sync_all(folder: Path) -> None:
    for written in [*folder.rglob("*"), folder]:
        sync(written)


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

    path.write_bytes(
        safetensors.numpy.save(
            {name: np.asarray(array, order="C") for name, array in arrays.items()}
        )
    )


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
        raise UserError(
            f"{path} is missing or damaged ({error}). Restore it from a copy."
        ) from error
    if is_newer:
        raise NewerFormatError(
            f"{path} has format version {content['format_version']}, and this release reads up to "
            f"{newest_version}. Upgrade coherl."
        )
    return content
