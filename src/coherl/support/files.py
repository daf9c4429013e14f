"""The one way to write a file or folder whole: as a draft beside it, which is renamed once it is on disk.

So a crash leaves the old content or the new. A draft's name says whose it is, so that the next writer can clean up.
"""

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
import socket
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from coherl.errors import UserError, require
from coherl.support import locks

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
PARTIAL = ".partial"  # suffix of anything still being written
_MACHINE = f"{zlib.crc32(socket.gethostname().encode()):08x}"
# What follows a path's own name in that of its draft: the writer's machine and process, and a random part.
_DRAFT = re.compile(r"\.coherl-([0-9a-f]{8})-([0-9]{1,7})-[0-9a-f]{8}\.partial")


def new_draft(path: Path) -> Path:
    """A name for a draft of `path` that nothing else has. Removes the drafts of writers that were killed here."""
    for draft, (machine, pid) in _drafts(path).items():
        if machine == _MACHINE and not psutil.pid_exists(int(pid)):
            _discard(draft)
    owner = f"{_MACHINE}-{os.getpid()}-{secrets.token_hex(4)}"
    return path.with_name(f"{path.name}.coherl-{owner}{PARTIAL}")


def publish(draft: Path) -> None:
    """Gives a finished draft its real name. It replaces a file or an empty folder."""
    for written in [*draft.rglob("*"), draft]:
        _sync(written)
    draft.replace(draft.with_name(draft.name.rpartition(".coherl-")[0]))
    _sync(draft.parent)


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which replaces `path` if the block ends well."""
    draft = new_draft(path)
    try:
        yield draft
        publish(draft)
    finally:
        _discard(draft)


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `path` (absent or empty) if the block ends well."""
    with staged_file(path.resolve()) as draft:
        draft.mkdir(parents=True)
        yield draft


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """As `staged_folder`, for long work on a folder that a user has named. A second writer is refused at once."""
    require_vacant(path)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = path.with_name(f".{path.name}.coherl-lock")
    refusal = f"Another process is writing {path}. Wait for it or stop it."
    with locks.require(lock_path, refusal) as lock, contextlib.ExitStack() as staging:
        staging.callback(lock_path.unlink, missing_ok=True)
        require_vacant(path)  # whoever held the lock may just have finished
        if lock.is_enforced:
            remove_drafts(path)
        draft = staging.enter_context(staged_folder(path))
        yield draft
        if not _is_vacant(path):
            kept = draft.rename(path.with_name(f"{path.name}.{secrets.token_hex(4)}"))
            raise UserError(f"{path} has been filled meanwhile. The result is whole, in {kept}.")


def remove_folder(path: Path) -> None:
    """Renames it first, so that a crash in mid-removal leaves no half under its real name."""
    if path.exists():
        shutil.rmtree(path.rename(new_draft(path)))


def remove_drafts(path: Path) -> None:
    """Whoever wrote them. The caller must know that nobody else is writing `path`."""
    for draft in _drafts(path):
        _discard(draft)


def write_atomic(path: Path, content: str | bytes) -> None:
    with staged_file(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def require_vacant(path: Path) -> None:
    require(_is_vacant(path), f"{path} already exists and is not an empty folder. Choose another.")


def _is_vacant(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def _drafts(path: Path) -> dict[Path, tuple[str, ...]]:
    """Each with its writer's machine and process."""
    return {
        draft: match.groups()
        for draft in path.parent.glob(f"*.coherl-*{PARTIAL}")
        if (match := _DRAFT.fullmatch(draft.name.removeprefix(path.name)))
    }


def _discard(draft: Path) -> None:
    with contextlib.suppress(OSError):  # it may be another user's, or gone already
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()


def _sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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

    in_row_order = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    path.write_bytes(safetensors.numpy.save(in_row_order))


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
        raise UserError(f"{path} is missing or damaged ({error}). Restore it.") from error
    if is_newer:
        version = content["format_version"]
        raise NewerFormatError(f"{path} has the newer format version {version}. Upgrade coherl.")
    return content
