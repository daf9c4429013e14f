"""The right to write in a run's folder, which one process holds at a time and proves before each write."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

from coherl.errors import UserError, require
from coherl.runs.folder import RunFolder
from coherl.support import locks

_LOCK = ".lock"


class Claim:
    """A lock alone would not do: it goes with a deleted folder, and some file systems have none."""

    def __init__(self, folder: RunFolder, lock: locks.Lock) -> None:
        self.folder, self._lock = folder, lock
        self._signature: str | None = None  # once it is in run.json

    def write_start(self, config_text: str, record: dict[str, Any]) -> None:
        self.require_held()
        signature = secrets.token_hex(8)
        self.folder.write_start(config_text, record | {"writer": signature})
        self._signature = signature

    def is_held(self) -> bool:
        if self._signature is None:
            return self.has_lock()
        try:
            return self.folder.record().get("writer") == self._signature
        except UserError:
            return False

    def require_held(self) -> None:
        if not self.is_held():
            raise UserError(f"{self.folder.path} was deleted, moved or taken over in mid-run.")

    def has_lock(self) -> bool:
        return self._lock.is_in_place()


@contextlib.contextmanager
def claim(folder: RunFolder) -> Iterator[Claim]:
    """Locks the folder. If the run never starts, removes whatever this created."""
    path = folder.path
    require(not path.is_file(), f"--base_dir {path} is a file. Name a folder.")
    created = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(parents=True, exist_ok=True)
    refusal = f"Another process is training in {path}. Wait for it or stop it."
    with locks.require(path / _LOCK, refusal) as lock:
        claimed = Claim(folder, lock)
        try:
            written = (folder.checkpoints, folder.metrics_path, folder.config_path)
            require(
                folder.is_run() or not any(each.exists() for each in written),
                f"{path} holds another program's run, or has lost its run.json. Choose a new --base_dir.",
            )
            yield claimed
        finally:
            if claimed.has_lock() and not folder.is_run():
                (path / _LOCK).unlink()
                with contextlib.suppress(OSError):
                    for each in created:
                        each.rmdir()
