"""One entry of the cache, as a folder that many processes may make, use and remove at once. In it:

made-by-coherl   a lock that every user shares; only who holds it alone removes the entry
writing          a lock that the one writer holds, while the others wait
about.json       what the entry is, for people
used-on-HOST     touched while a process on that machine uses the entry
whole/           the content, which is never partial
"""

import contextlib
import dataclasses
import json
import math
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from coherl.support import files, locks
from coherl.support.messages import log

WHOLE = "whole"
_USERS, _WRITER, _ABOUT = "made-by-coherl", "writing", "about.json"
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
    if locks.is_taken(path / _WRITER):
        log.info(f"Waiting for another process, which is importing {about}.")
    with locks.require(path / _WRITER, "", wait_seconds=math.inf) as lock:
        if is_whole(path):
            return False
        if _is_alone(lock, path):
            files.remove_drafts(path / WHOLE)
        files.write_json(path / _ABOUT, {"about": about})
        try:
            with files.staged_folder(path / WHOLE) as draft:
                write(draft)
        except OSError:
            if not is_whole(path):  # without locks, another writer may have come first
                raise
    return True


def remove(path: Path) -> bool:
    """Removes an entry, if it is certain that no process uses it."""
    try:
        if not (lock := locks.acquire(path / _USERS)):
            return False
        with lock:
            if not _is_alone(lock, path):
                return False
            files.remove_folder(path / WHOLE)
            for each in set(path.iterdir()) - {path / _USERS}:
                if each.is_dir():
                    shutil.rmtree(each)
                else:
                    each.unlink()
            (path / _USERS).unlink()  # last, since the next user may then come in
    except OSError:
        return False
    with contextlib.suppress(OSError):
        path.rmdir()
    return True


def _shared_lock(path: Path) -> locks.Lock:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    while True:
        path.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # somebody has just removed the entry
            if lock := locks.acquire(path / _USERS, shared=True, wait_seconds=math.inf):
                return lock


def _own_mark(path: Path) -> Path:
    return path / f"used-on-{socket.gethostname()}"


def _is_alone(lock: locks.Lock, path: Path) -> bool:
    """Only a real lock proves it, and on some cluster file systems one machine does not see another's."""
    others = set(path.glob("used-on-*")) - {_own_mark(path)}
    are_silent = all(time.time() - mark.stat().st_mtime >= _SILENT_SECONDS for mark in others)
    return lock.is_enforced and are_silent
