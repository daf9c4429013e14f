"""Decoded data that outlives a process, so that each dataset is imported once. See docs/data.md.

Each entry is a folder, named by a hash of the source's files and of what was made of them. In it:

    made-by-coherl   a lock that every user shares; only who holds it alone removes the entry
    writing          a lock that the one writer holds, while the others wait
    about.json       what the entry is, for people
    used-on-HOST     touched while a process on that machine uses the entry
    draft-*/         being written, or being removed
    whole/           the content, which appears by renaming a draft, and so is never partial
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from coherl import __version__
from coherl.errors import UserError, require
from coherl.replay import store
from coherl.replay.formats.source import Source
from coherl.support import files, memory, progress

FOLDER_VARIABLE, LIMIT_VARIABLE = "COHERL_DATA_CACHE", "COHERL_DATA_CACHE_GB"
DEFAULT_LIMIT_GB = 50

_REVISION = 1  # raise it when a reader or the check comes to give something else for the same files
_NAME = re.compile(r"import-[0-9a-f]{32}")
_USERS, _WRITER, _ABOUT, _WHOLE = "made-by-coherl", "writing", "about.json", "whole"
_VALUE = "value.json"
_CONTENT = re.compile(r"(action|reward|flags|tiles|index|frames)\.bin|(dataset|value)\.json.*")
_POLL_SECONDS = 0.1
_TOUCH_SECONDS, _SILENT_SECONDS = 60, 600

Result = TypeVar("Result")
Recipe = dict[str, Any]  # one key, which says in words what is made, and the settings for making it


@dataclasses.dataclass(frozen=True)
class Entry:
    path: Path
    about: str
    size_bytes: int
    last_used: float  # in Unix time


def folder() -> Path:
    if named := os.environ.get(FOLDER_VARIABLE):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "coherl" / "data"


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


def dataset(source: Source, recipe: Recipe, write: Callable[[store.Writer], None]) -> store.Stored:
    """The rows that `write` commits. They are mapped from the cache, or else from nameless files in TMPDIR."""

    def write_in(draft: Path) -> None:
        with store.Writer(draft, source.spec, source.game) as writer:
            write(writer)

    if found := _fetch(source, recipe, write_in, store.read):
        stored, release = found
        weakref.finalize(stored.frames.table, release)
        return stored
    return store.temporary(source.spec, source.game, write)


def value(source: Source, recipe: Recipe, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A small result, which must suit JSON."""
    found = _fetch(
        source,
        recipe,
        lambda draft: files.write_json(draft / _VALUE, {"format_version": 1, **compute()}),
        lambda whole: files.read_versioned(whole / _VALUE, 1),
    )
    if not found:
        return compute()
    result, release = found
    release()
    return result


def entries() -> list[Entry]:
    """The least recently used first."""
    found = []
    for path in folder().glob("import-*"):
        # It may be another user's, or just removed.
        with contextlib.suppress(OSError, ValueError):
            if _NAME.fullmatch(path.name) and not path.is_symlink():
                marks = [path / _USERS, *path.glob("used-on-*")]
                last_used = max(mark.stat().st_mtime for mark in marks)
                size_bytes = sum(file.stat().st_size for file in path.glob("*/*"))
                found.append(Entry(path, _about(path), size_bytes, last_used))
    return sorted(found, key=lambda entry: entry.last_used)


def trim(to_bytes: int) -> list[Entry]:
    """Removes the entries that were used longest ago, until the rest fit. Returns the rest.

    It spares whatever is in use, so the rest may not fit. What killed writers left goes in any case.
    """
    found, kept = entries(), []
    total = sum(entry.size_bytes for entry in found)
    for entry in found:
        is_due = total > to_bytes or not (entry.path / _WHOLE).is_dir()
        if is_due and _remove(entry.path):
            total -= entry.size_bytes
        else:
            kept.append(entry)
    return kept


def clear() -> list[Entry]:
    """Removes every entry that is not in use, and returns the rest."""
    return [entry for entry in entries() if not _remove(entry.path)]


def _fetch(
    source: Source, recipe: Recipe, write: Callable[[Path], None], read: Callable[[Path], Result]
) -> tuple[Result, Callable[[], None]] | None:
    """An entry's content and the function that lets go of it, or None if the cache cannot serve."""
    if not (limit := limit_bytes()):
        return None
    name, about = _name(source, recipe), f"{source.path.absolute()}: {next(iter(recipe))}"

    def write_unchanged(draft: Path) -> None:
        write(draft)
        require(
            _name(source, recipe) == name,
            f"The files in {source.path} changed while they were being read. Run this again.",
        )

    try:
        path = folder() / name
        for _ in range(2):  # a damaged entry is removed, and made again
            with contextlib.ExitStack() as using:
                using.enter_context(_in_use(path))
                is_new = _make(path, about, write_unchanged)
                try:
                    result = read(path / _WHOLE)
                except UserError:
                    progress.say(f"Warning: {path} is damaged. Importing {source.path} again.")
                else:
                    is_over = _is_over(limit, is_new)
                    return result, _releaser(using.pop_all(), limit if is_over else None)
            if not _remove(path):
                break
    except (OSError, RuntimeError) as error:  # RuntimeError: there is no home folder
        if isinstance(error, OSError) and _concerns(error, source):
            raise
        progress.say(
            f"Warning: the data cache cannot be used ({error}), so {source.path} is read anew at each start. "
            f"Set {FOLDER_VARIABLE} to a folder with room."
        )
    return None


def _name(source: Source, recipe: Recipe) -> str:
    made_of = [source.identity(), source.game, repr(source.spec), source.rewards == "moved"]
    described = json.dumps([_REVISION, __version__, made_of, recipe])
    return f"import-{hashlib.sha256(described.encode()).hexdigest()[:32]}"


def _concerns(error: OSError, source: Source) -> bool:
    return error.filename is not None and Path(error.filename) in source.files


def _is_over(limit: int, should_say: bool) -> bool:
    """Trims the cache, and tells whether it is still too large."""
    total = sum(entry.size_bytes for entry in trim(limit))
    if total > limit and should_say:
        progress.say(
            f"Warning: what may be in use in {folder()} takes {memory.describe(total)}, and its limit is "
            f"{memory.describe(limit)}. So later runs may import their data again. Raise {LIMIT_VARIABLE}."
        )
    return total > limit


def _releaser(using: contextlib.ExitStack, trim_to_bytes: int | None) -> Callable[[], None]:
    def release() -> None:
        using.close()
        if trim_to_bytes is not None:
            trim(trim_to_bytes)

    return release


@contextlib.contextmanager
def _in_use(path: Path) -> Iterator[None]:
    """Makes the entry's folder if need be, and keeps others from removing it."""
    mark, done = path / f"used-on-{socket.gethostname()}", threading.Event()

    def keep_touching() -> None:
        while not done.wait(_TOUCH_SECONDS):
            with contextlib.suppress(OSError):
                mark.touch()

    try:
        with _shared_lock(path):
            mark.touch()
            threading.Thread(target=keep_touching, daemon=True).start()
            try:
                yield
            finally:
                done.set()
    finally:
        if not (path / _WHOLE).is_dir():
            _remove(path)


def _shared_lock(path: Path) -> IO[bytes]:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    while True:
        path.mkdir(exist_ok=True)
        # Somebody may be removing the entry at this moment.
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as opened:
            lock = opened.enter_context((path / _USERS).open("a+b"))
            if files.try_lock(lock, shared=True) and _is_still_there(lock, path / _USERS):
                opened.pop_all()
                return lock
        time.sleep(_POLL_SECONDS)


def _is_still_there(lock: IO[bytes], path: Path) -> bool:
    return os.path.samestat(os.fstat(lock.fileno()), path.stat())


def _make(path: Path, about: str, write: Callable[[Path], None]) -> bool:
    """Sees to it that the entry is whole, and tells whether that took writing it."""
    whole = path / _WHOLE
    if whole.is_dir():
        return False
    with (path / _WRITER).open("ab") as lock:
        if not files.try_lock(lock):
            progress.say(f"Waiting for another process, which is importing {about}.")
            while not files.try_lock(lock):
                time.sleep(_POLL_SECONDS)
        if whole.is_dir():
            return False
        # Only a real lock, on one machine, proves that the writers of other drafts are dead.
        if files.try_lock(lock, without_locks=False) and not _is_used_elsewhere(path):
            _remove_drafts(path)
        files.write_json(path / _ABOUT, {"about": about})
        draft = path / f"draft-{secrets.token_hex(4)}"
        draft.mkdir()
        try:
            write(draft)
            try:
                files.rename_when_on_disk(draft, whole)
            except OSError:
                if not whole.is_dir():  # without locks, another writer may have come first
                    raise
        finally:
            with contextlib.suppress(OSError):
                _remove_content(draft)
    return True


def _remove(path: Path) -> bool:
    """Removes an entry, if it is certain that no process uses it. Touches only files of our own names."""
    try:
        with (path / _USERS).open("r+b") as lock:
            is_ours_alone = files.try_lock(lock, without_locks=False)
            if not (is_ours_alone and _is_still_there(lock, path / _USERS)):
                return False
            if _is_used_elsewhere(path):
                return False
            if (path / _WHOLE).is_dir():
                (path / _WHOLE).rename(path / f"draft-{secrets.token_hex(4)}")
            _remove_drafts(path)
            for file in (*path.glob("used-on-*"), *path.glob(f"{_ABOUT}*"), path / _WRITER):
                file.unlink(missing_ok=True)
            (path / _USERS).unlink()  # last, since the next user may then come in
    except OSError:
        return False
    with contextlib.suppress(OSError):
        path.rmdir()
    return True


def _is_used_elsewhere(path: Path) -> bool:
    """On some cluster file systems, one machine does not see another's locks."""
    return any(
        time.time() - mark.stat().st_mtime < _SILENT_SECONDS
        for mark in path.glob("used-on-*")
        if mark.name != f"used-on-{socket.gethostname()}"
    )


def _remove_drafts(path: Path) -> None:
    for draft in path.glob("draft-*"):
        _remove_content(draft)


def _remove_content(draft: Path) -> None:
    if draft.is_symlink():
        return
    for file in draft.iterdir():
        if _CONTENT.fullmatch(file.name):
            file.unlink()
    with contextlib.suppress(OSError):  # it holds a file that is not ours
        draft.rmdir()


def _about(path: Path) -> str:
    try:
        return str(json.loads((path / _ABOUT).read_bytes())["about"])
    except (OSError, ValueError, KeyError, TypeError):
        return "unfinished"
