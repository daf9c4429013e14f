"""Decoded data that outlives a process, so that each dataset is imported once. See docs/data.md.

An entry is a folder named by a hash of all that it was made of, so it is never stale. Many processes may make, use
and remove it at once. In it:

made-by-coherl   a lock that every user shares; only who holds it alone removes the entry
writing          a lock that the one writer holds, while the others wait
about.json       what the entry is, for people
used-on-HOST     touched while a process on that machine uses the entry
whole/           the content, which is never partial
"""

import contextlib
import hashlib
import json
import math
import os
import shutil
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from coherl import __version__
from coherl.batch import Spec
from coherl.data import store
from coherl.data.formats.source import Source
from coherl.errors import UserError, require
from coherl.support import files, locks
from coherl.support.messages import log

FOLDER_VARIABLE, LIMIT_VARIABLE = "COHERL_DATA_CACHE", "COHERL_DATA_CACHE_GB"

_REVISION = 2  # raise it when a reader or the check comes to give something else for the same files
_USERS, _WRITER, _ABOUT, _WHOLE = "made-by-coherl", "writing", "about.json", "whole"
_OWN_MARK = f"used-on-{socket.gethostname()}"
_TOUCH_SECONDS, _SILENT_SECONDS = 60, 600


class Entry(NamedTuple):
    path: Path
    about: str
    size_bytes: int
    last_used: float  # in Unix time


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "coherl/data")
    return Path(os.path.expanduser(os.environ.get(FOLDER_VARIABLE) or default)).absolute()


def limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or "50"
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise UserError(f"{LIMIT_VARIABLE} must be a number of gigabytes, such as 50, not {text!r}.")


def rows(
    about: str, made_of: object, spec: Spec, game: str | None, write: store.Write
) -> store.Stored:
    """The rows that `write` commits. They are mapped from the cache, or else from nameless files in TMPDIR.

    `about` is what `coherl data cache` lists. `made_of` is all that the rows depend on, as JSON would hold it.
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


def dataset(source: Source, what: str, settings: object, write: store.Write) -> store.Stored:
    """As `rows`, for those that are made of a source. `settings` is all else that they depend on."""
    identity = _identity(source)

    def write_unchanged(writer: store.Writer) -> None:
        write(writer)
        require(_identity(source) == identity, f"{source.path} changed while it was read. Retry.")

    about = f"{source.path.absolute()}: {what}"
    return rows(about, [identity, what, settings], source.spec, source.game, write_unchanged)


def value(source: Source, what: str, settings: object, compute: Callable[[], dict]) -> dict:
    """As `dataset`, for a small result that suits JSON."""
    with contextlib.ExitStack() as using:
        kept = _fetch(
            f"{source.path.absolute()}: {what}",
            [_identity(source), what, settings],
            lambda draft: files.write_json(draft / "value.json", compute()),
            lambda whole: json.loads((whole / "value.json").read_bytes()),
            using,
        )
        return kept or compute()


def entries(root: Path) -> list[Entry]:
    """The least recently used first."""
    found = []
    for path in root.glob(f"import-{'?' * 32}"):
        about = "unfinished"
        with contextlib.suppress(OSError, ValueError, KeyError):
            about = json.loads((path / _ABOUT).read_bytes())["about"]
        with contextlib.suppress(OSError):  # it may be not ours, or just removed
            used = max(mark.stat().st_mtime for mark in [path / _USERS, *path.glob("used-on-*")])
            found.append(Entry(path, about, sum(f.stat().st_size for f in path.glob("*/*")), used))
    return sorted(found, key=lambda entry: entry.last_used)


def clear(root: Path) -> list[Entry]:
    """Removes every entry that is not in use, and returns the rest."""
    return [entry for entry in entries(root) if not _remove(entry.path)]


def _identity(source: Source) -> object:
    return [source.identity(), source.game, source.rewards == "moved"]


def _fetch(
    about: str, made_of: object, write: Callable, read: Callable, using: contextlib.ExitStack
) -> Any:
    """What `read` finds in the folder that `write` fills, or None if the cache cannot serve.

    The entry stays until `using` closes.
    """
    if not (limit := limit_bytes()):
        return None
    described = json.dumps([_REVISION, __version__, made_of])
    path = folder() / f"import-{hashlib.sha256(described.encode()).hexdigest()[:32]}"
    try:
        for _ in range(2):  # a damaged entry is removed, and made again
            using.callback(_trim, path.parent, limit)  # this entry itself may be too large to keep
            using.enter_context(_in_use(path))
            if not (path / _WHOLE).is_dir():
                _make(path, about, write)
                if _trim(path.parent, limit) > limit:
                    log.warning(f"The data in use exceeds the cache's {LIMIT_VARIABLE}. Raise it.")
            with contextlib.suppress(ValueError, FileNotFoundError):
                return read(path / _WHOLE)
            log.warning(f"{path} is damaged. Making it again.")
            using.close()
            if not _remove(path):
                break
    except OSError as error:
        culprit = Path(error.filename or path)
        if not (culprit.is_relative_to(path) or path.is_relative_to(culprit)):
            raise
        log.warning(f"The data cache cannot be used ({error}). Name another in {FOLDER_VARIABLE}.")
    return None


@contextlib.contextmanager
def _in_use(path: Path) -> Iterator[None]:
    """Makes the entry's folder if need be, and keeps others from removing it."""
    done, lock = threading.Event(), None

    def keep_touching() -> None:
        while not done.wait(_TOUCH_SECONDS):
            with contextlib.suppress(OSError):
                (path / _OWN_MARK).touch()

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    while not lock:
        path.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # somebody has just removed the entry
            lock = locks.acquire(path / _USERS, shared=True, wait_seconds=math.inf)
    with lock, contextlib.ExitStack() as touching:
        (path / _OWN_MARK).touch()
        touching.callback(done.set)
        threading.Thread(target=keep_touching, daemon=True).start()
        yield


def _make(path: Path, about: str, write: Callable[[Path], None]) -> None:
    if locks.is_taken(path / _WRITER):
        log.info(f"Waiting for another process, which is importing {about}.")
    with locks.require(path / _WRITER, "", wait_seconds=math.inf) as lock:
        if (path / _WHOLE).is_dir():
            return
        if _is_alone(lock, path):
            files.remove_drafts(path / _WHOLE)
        files.write_json(path / _ABOUT, {"about": about})
        try:
            with files.staged_folder(path / _WHOLE) as draft:
                write(draft)
        except OSError:
            if not (path / _WHOLE).is_dir():  # without locks, another writer may have come first
                raise


def _trim(root: Path, limit_bytes: int) -> int:
    """Removes unfinished entries, and the least recently used until the rest fit. Returns the size of the rest."""
    found = entries(root)
    total_bytes = sum(entry.size_bytes for entry in found)
    for path, _, size_bytes, _ in found:
        if (total_bytes > limit_bytes or not (path / _WHOLE).is_dir()) and _remove(path):
            total_bytes -= size_bytes
    return total_bytes


def _remove(path: Path) -> bool:
    """Removes an entry, if it is certain that no process uses it."""
    try:
        with locks.require(path / _USERS, "in use") as lock:
            if not _is_alone(lock, path):
                return False
            files.remove_folder(path / _WHOLE)
            # The lock goes last, since the next user may then come in.
            for each in sorted(path.iterdir(), key=lambda each: each.name == _USERS):
                shutil.rmtree(each) if each.is_dir() else each.unlink()
    except (OSError, UserError):
        return False
    with contextlib.suppress(OSError):
        path.rmdir()
    return True


def _is_alone(lock: locks.Lock, path: Path) -> bool:
    """Only a real lock proves it, and on some cluster file systems one machine does not see another's."""
    others = set(path.glob("used-on-*")) - {path / _OWN_MARK}
    are_silent = all(time.time() - mark.stat().st_mtime >= _SILENT_SECONDS for mark in others)
    return lock.is_enforced and are_silent
