"""One entry of the cache, as a folder that many processes may make, use and remove at once. In it:

made-by-coherl   a lock that every user shares; only who holds it alone removes the entry
writing          a lock that the one writer holds, while the others wait
about.json       what the entry is, for people
used-on-HOST     touched while a process on that machine uses the entry
draft-*/         being written, or being removed
whole/           the content, which appears by renaming a draft, and so is never partial
"""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from coherl.support import files
from coherl.support.messages import log

WHOLE = "whole"
_USERS, _WRITER, _ABOUT = "made-by-coherl", "writing", "about.json"
_CONTENT = re.compile(r"(action|reward|flags|tiles|index|frames)\.bin|(dataset|value)\.json.*")
_POLL_SECONDS = 0.1
_TOUCH_SECONDS, _SILENT_SECONDS = 60, 600


@dataclasses.dataclass(frozen=True)
class Entry:
    path: Path
    about: str
    size_bytes: int
    last_used: float  # in Unix time


def describe(path: Path) -> Entry:
    last_used = max(mark.stat().st_mtime for mark in [path / _USERS, *path.glob("used-on-*")])
    size_bytes = sum(file.stat().st_size for file in path.glob("*/*"))
    try:
        about = str(json.loads((path / _ABOUT).read_bytes())["about"])
    except (OSError, ValueError, KeyError, TypeError):
        about = "unfinished"
    return Entry(path, about, size_bytes, last_used)


def is_whole(path: Path) -> bool:
    return (path / WHOLE).is_dir()


@contextlib.contextmanager
def in_use(path: Path) -> Iterator[None]:
    """Makes the entry's folder if need be, and keeps others from removing it."""
    mark, done = _own_mark(path), threading.Event()

    def keep_touching() -> None:
        while not done.wait(_TOUCH_SECONDS):
            with contextlib.suppress(OSError):
                mark.touch()

    try:
        with _shared_lock(path):
            mark.touch()
            threading.Thread(target=keep_touching, daemon=True).start()
            yield
    finally:
        done.set()
        if not is_whole(path):
            remove(path)


def make(path: Path, about: str, write: Callable[[Path], None]) -> bool:
    """Sees to it that an entry in use is whole, and tells whether that took writing it."""
    if is_whole(path):
        return False
    with (path / _WRITER).open("ab") as lock:
        if not files.try_lock(lock):
            log.info(f"Waiting for another process, which is importing {about}.")
            while not files.try_lock(lock):
                time.sleep(_POLL_SECONDS)
        if is_whole(path):
            return False
        # Only a real lock, on one machine, proves that the writers of other drafts are dead.
        if files.try_lock(lock, without_locks=False) and not _is_used_elsewhere(path):
            _remove_drafts(path)
        files.write_json(path / _ABOUT, {"about": about})
        _write_whole(path, write)
    return True


def remove(path: Path) -> bool:
    """Removes an entry, if it is certain that no process uses it. Touches only files of our own names."""
    try:
        with (path / _USERS).open("r+b") as lock:
            is_ours_alone = files.try_lock(lock, without_locks=False) and _is_there(lock, path)
            if not is_ours_alone or _is_used_elsewhere(path):
                return False
            if is_whole(path):
                (path / WHOLE).rename(_new_draft(path))
            _remove_drafts(path)
            for file in (*path.glob("used-on-*"), *path.glob(f"{_ABOUT}*"), path / _WRITER):
                file.unlink(missing_ok=True)
            (path / _USERS).unlink()  # last, since the next user may then come in
    except OSError:
        return False
    with contextlib.suppress(OSError):
        path.rmdir()
    return True


def _write_whole(path: Path, write: Callable[[Path], None]) -> None:
    draft = _new_draft(path)
    draft.mkdir()
    try:
        write(draft)
        files.rename_when_on_disk(draft, path / WHOLE)
    except OSError:
        if not is_whole(path):  # without locks, another writer may have come first
            raise
    finally:
        with contextlib.suppress(OSError):
            _remove_draft(draft)


def _shared_lock(path: Path) -> IO[bytes]:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    while True:
        path.mkdir(exist_ok=True)
        # Somebody may be removing the entry at this moment.
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as opened:
            lock = opened.enter_context((path / _USERS).open("a+b"))
            if files.try_lock(lock, shared=True) and _is_there(lock, path):
                opened.pop_all()
                return lock
        time.sleep(_POLL_SECONDS)


def _is_there(lock: IO[bytes], path: Path) -> bool:
    """Whether an open file is still the lock of the entry's users."""
    return os.path.samestat(os.fstat(lock.fileno()), (path / _USERS).stat())


def _own_mark(path: Path) -> Path:
    return path / f"used-on-{socket.gethostname()}"


def _is_used_elsewhere(path: Path) -> bool:
    """On some cluster file systems, one machine does not see another's locks."""
    others = set(path.glob("used-on-*")) - {_own_mark(path)}
    return any(time.time() - mark.stat().st_mtime < _SILENT_SECONDS for mark in others)


def _new_draft(path: Path) -> Path:
    return path / f"draft-{secrets.token_hex(4)}"


def _remove_drafts(path: Path) -> None:
    for draft in path.glob("draft-*"):
        _remove_draft(draft)


def _remove_draft(draft: Path) -> None:
    if draft.is_symlink():
        return
    for file in draft.iterdir():
        if _CONTENT.fullmatch(file.name):
            file.unlink()
    with contextlib.suppress(OSError):  # it holds a file that is not ours
        draft.rmdir()
