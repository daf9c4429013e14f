"""Writing so that a crash leaves the old content or the new, and reading our versioned JSON back."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from coherl.errors import UserError, require

PARTIAL = ".partial"  # suffix of anything still being written


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomic(path: Path, content: str | bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder that becomes `path` (absent or empty) if the block ends well."""
    path = path.resolve()
    partial = path.with_name(path.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            sync(written)
        partial.replace(path)
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def try_lock(file: IO[Any], *, shared: bool = False) -> bool:
    """The system drops this lock when its process dies, so a killed run never leaves a stale one."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:  # some cluster file systems have no locks
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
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
