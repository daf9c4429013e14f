"""Decoded data that outlives a process, so that each dataset is imported once. See docs/data.md.

An entry is named by a hash of the source's files and of what was made of them, so it is never stale.
"""

import contextlib
import hashlib
import json
import math
import os
import re
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from coherl import __version__
from coherl.data import cache_entries, store
from coherl.data.cache_entries import Entry
from coherl.data.formats.source import Source
from coherl.errors import UserError, require
from coherl.support import files, memory
from coherl.support.messages import log

FOLDER_VARIABLE, LIMIT_VARIABLE = "COHERL_DATA_CACHE", "COHERL_DATA_CACHE_GB"
DEFAULT_LIMIT_GB = 50

_REVISION = 2  # raise it when a reader or the check comes to give something else for the same files
_NAME = re.compile(r"import-[0-9a-f]{32}")
_VALUE = "value.json"

Result = TypeVar("Result")


def folder() -> Path:
    if named := os.environ.get(FOLDER_VARIABLE):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "coherl/data")


def limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    require(
        0 <= gigabytes < math.inf,
        f"{LIMIT_VARIABLE} must be a number of gigabytes, such as 50, or 0 for no cache. It is {text!r}.",
    )
    return int(gigabytes * 1e9)


def dataset(
    source: Source, what: str, settings: object, write: Callable[[store.Writer], None]
) -> store.Stored:
    """The rows that `write` commits. They are mapped from the cache, or else from nameless files in TMPDIR.

    Args:
        source: what they are made of.
        what: words for them, which `coherl data cache` lists.
        settings: all else that they depend on, as JSON would hold it.
        write: makes them.
    """

    def write_in(draft: Path) -> None:
        with store.Writer(draft, source.spec, source.game) as writer:
            write(writer)

    with contextlib.ExitStack() as using:
        if stored := _fetch(source, what, settings, write_in, store.read, using):
            # On NFS, removing a file kills the processes on other machines that have it mapped.
            weakref.finalize(stored.frames.table, using.pop_all().close)
            return stored
    return store.temporary(source.spec, source.game, write)


def value(
    source: Source, what: str, settings: object, compute: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """As `dataset`, for a small result that suits JSON."""

    def write(draft: Path) -> None:
        files.write_json(draft / _VALUE, {"format_version": 1, "value": compute()})

    def read(whole: Path) -> dict[str, Any]:
        return files.read_versioned(whole / _VALUE, 1)["value"]

    with contextlib.ExitStack() as using:
        return _fetch(source, what, settings, write, read, using) or compute()


def entries(root: Path) -> list[Entry]:
    """The least recently used first."""
    found = []
    for path in root.glob("import-*"):
        if _NAME.fullmatch(path.name) and not path.is_symlink():
            with contextlib.suppress(OSError):  # it may be another user's, or just removed
                found.append(cache_entries.describe(path))
    return sorted(found, key=lambda entry: entry.last_used)


def clear(root: Path) -> list[Entry]:
    """Removes every entry that is not in use, and returns the rest."""
    return [entry for entry in entries(root) if not cache_entries.remove(entry.path)]


def _fetch(
    source: Source,
    what: str,
    settings: object,
    write: Callable[[Path], None],
    read: Callable[[Path], Result],
    using: contextlib.ExitStack,
) -> Result | None:
    """An entry's content, or None if the cache cannot serve. The entry stays until `using` closes."""
    if not (limit := limit_bytes()):
        return None
    path = _path(source, what, settings)

    def write_unchanged(draft: Path) -> None:
        write(draft)
        require(
            _path(source, what, settings) == path,
            f"The files in {source.path} changed while they were being read. Run this again.",
        )

    try:
        for _ in range(2):  # a damaged entry is removed, and made again
            using.callback(_trim, path.parent, limit)  # this entry itself may be too large to keep
            using.enter_context(cache_entries.in_use(path))
            if cache_entries.make(path, f"{source.path.absolute()}: {what}", write_unchanged):
                _make_room(path.parent, limit)
            with contextlib.suppress(UserError):
                return read(path / cache_entries.WHOLE)
            log.warning(f"{path} is damaged. Importing {source.path} again.")
            using.close()
            if not cache_entries.remove(path):
                break
    except OSError as error:
        if error.filename and Path(error.filename) in source.files:
            raise
        log.warning(
            f"the data cache cannot be used ({error}), so {source.path} is read anew at each start. "
            f"Set {FOLDER_VARIABLE} to a folder with room."
        )
    return None


def _path(source: Source, what: str, settings: object) -> Path:
    made_of = [source.identity(), source.game, repr(source.spec), source.rewards == "moved"]
    described = json.dumps([_REVISION, __version__, made_of, what, settings])
    return folder() / f"import-{hashlib.sha256(described.encode()).hexdigest()[:32]}"


def _make_room(root: Path, limit_bytes: int) -> None:
    if (total_bytes := _trim(root, limit_bytes)) > limit_bytes:
        log.warning(
            f"what may be in use in {root} takes {memory.describe(total_bytes)}, and its limit is "
            f"{memory.describe(limit_bytes)}. So later runs may import their data again. Raise {LIMIT_VARIABLE}."
        )


def _trim(root: Path, limit_bytes: int) -> int:
    """Removes the entries that were used longest ago until the rest fit, and returns their size.

    It spares whatever is in use, so the rest may not fit. What killed writers left goes in any case.
    """
    found = entries(root)
    total_bytes = sum(entry.size_bytes for entry in found)
    for entry in found:
        is_due = total_bytes > limit_bytes or not cache_entries.is_whole(entry.path)
        if is_due and cache_entries.remove(entry.path):
            total_bytes -= entry.size_bytes
    return total_bytes
