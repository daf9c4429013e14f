"""Decoded data that outlives a process, so that each dataset is imported once. See docs/data.md.

An entry is named by a hash of all that it was made of, such as a source's files, so it is never stale.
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
from coherl.batch import Spec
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
Write = Callable[[store.Writer], object]  # appends rows, and commits them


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


def rows(about: str, made_of: object, spec: Spec, game: str | None, write: Write) -> store.Stored:
    """The rows that `write` commits. They are mapped from the cache, or else from nameless files in TMPDIR.

    Args:
        about: words for them, which `coherl data cache` lists.
        made_of: all that they depend on, as JSON would hold it.
        spec: their shapes.
        game: the game that they are of.
        write: makes them.
    """

    def write_in(draft: Path) -> None:
        with store.Writer(draft, spec, game) as writer:
            write(writer)

    with contextlib.ExitStack() as using:
        if stored := _fetch(about, [made_of, repr(spec), game], write_in, store.read, using):
            # On NFS, removing a file kills the processes on other machines that have it mapped.
            weakref.finalize(stored.frames.table, using.pop_all().close)
            return stored
    return store.temporary(spec, game, write)


def dataset(source: Source, what: str, settings: object, write: Write) -> store.Stored:
    """As `rows`, for those that are made of a source. `settings` is all else that they depend on."""
    identity = _identity(source)

    def write_unchanged(writer: store.Writer) -> None:
        write(writer)
        require(
            _identity(source) == identity,
            f"The files in {source.path} changed while they were being read. Run this again.",
        )

    about = f"{source.path.absolute()}: {what}"
    return rows(about, [identity, what, settings], source.spec, source.game, write_unchanged)


def value(
    source: Source, what: str, settings: object, compute: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """As `dataset`, for a small result that suits JSON."""

    def write(draft: Path) -> None:
        files.write_json(draft / _VALUE, compute())

    def read(whole: Path) -> dict[str, Any]:
        return json.loads((whole / _VALUE).read_bytes())

    about, made_of = f"{source.path.absolute()}: {what}", [_identity(source), what, settings]
    with contextlib.ExitStack() as using:
        return _fetch(about, made_of, write, read, using) or compute()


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
    about: str,
    made_of: object,
    write: Callable[[Path], None],
    read: Callable[[Path], Result],
    using: contextlib.ExitStack,
) -> Result | None:
    """An entry's content, or None if the cache cannot serve. The entry stays until `using` closes."""
    if not (limit := limit_bytes()):
        return None
    described = json.dumps([_REVISION, __version__, made_of])
    path = folder() / f"import-{hashlib.sha256(described.encode()).hexdigest()[:32]}"
    try:
        for _ in range(2):  # a damaged entry is removed, and made again
            using.callback(_trim, path.parent, limit)  # this entry itself may be too large to keep
            using.enter_context(cache_entries.in_use(path))
            if cache_entries.make(path, about, write):
                _make_room(path.parent, limit)
            with contextlib.suppress(UserError, ValueError, FileNotFoundError):
                return read(path / cache_entries.WHOLE)
            log.warning(f"{path} is damaged. Making it again.")
            using.close()
            if not cache_entries.remove(path):
                break
    except OSError as error:
        culprit = Path(error.filename or path)
        if not (culprit.is_relative_to(path) or path.is_relative_to(culprit)):
            raise
        log.warning(
            f"The data cache cannot be used ({error}), so each start reads the data anew. "
            f"Set {FOLDER_VARIABLE} to a folder with room."
        )
    return None


def _identity(source: Source) -> object:
    return [source.identity(), source.game, source.rewards == "moved"]


def _make_room(root: Path, limit_bytes: int) -> None:
    if (total_bytes := _trim(root, limit_bytes)) > limit_bytes:
        log.warning(
            f"What may be in use in {root} takes {memory.describe(total_bytes)}, and its limit is "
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
