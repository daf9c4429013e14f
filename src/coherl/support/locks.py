"""The one way to lock. The system drops such a lock when its process dies, so a kill never leaves a stale one."""

import contextlib
import errno
import fcntl
import io
import os
import time
from pathlib import Path

from coherl.errors import UserError

# What flock says on a file system without locks. 524 is the kernel's own ENOTSUPP, which Cray's DVS lets out.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, 524)
_POLL_SECONDS = 0.05


class Lock(io.FileIO):
    """An open file, locked until every process that has inherited it has closed it."""

    # Some cluster file systems have no locks. There everybody gets one, and it proves nothing about other processes.
    is_enforced = True

    def take(self, *, shared: bool) -> bool:
        try:
            fcntl.flock(self, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            self.is_enforced = False
        return True

    def is_in_place(self) -> bool:
        """A lock that is closed, or whose file has been deleted or moved, keeps nobody out."""
        if self.closed:
            return False
        try:
            return os.path.samestat(os.fstat(self.fileno()), os.stat(self.name))
        except OSError:
            return False


def acquire(path: Path, *, shared: bool = False, wait_seconds: float = 0) -> Lock | None:
    """Opens a file to append to, making it if need be, and locks it. None if another process keeps it locked."""
    deadline = time.monotonic() + wait_seconds
    while True:
        with contextlib.ExitStack() as opened:
            lock = opened.enter_context(Lock(path.absolute(), "a+"))
            if lock.take(shared=shared) and lock.is_in_place():
                opened.pop_all()
                return lock
        if time.monotonic() >= deadline:
            return None
        time.sleep(_POLL_SECONDS)


def require(path: Path, refusal: str, *, wait_seconds: float = 0) -> Lock:
    """As `acquire`, but stops with `refusal`."""
    if lock := acquire(path, wait_seconds=wait_seconds):
        return lock
    raise UserError(refusal)


def is_taken(path: Path) -> bool:
    """Writes nothing, but shares the lock for an instant: whoever acquires it should be ready to wait."""
    with contextlib.suppress(FileNotFoundError), Lock(path) as lock:
        return not lock.take(shared=True)
    return False
