"""Making a folder that a user has named: whole or not at all, by one writer, and without touching its neighbours."""

import contextlib
import itertools
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from coherl.errors import UserError, require
from coherl.support import files

WORKSHOP_LOCK = "lock"
_WORKSHOP_MARK = "made-by-coherl"
_DRAFT = "draft-"


@contextlib.contextmanager
def new_folder(path: Path, workshop: Path | None = None) -> Iterator[Path]:
    """Yields a draft that becomes `path`, a folder that a user has named, if the block ends well.

    The draft lies in a workshop: a locked folder beside `path`, marked as ours. What else the block puts there
    outlives an interruption or a full disk, so that it can resume, but not success or a `UserError`.
    """
    files.require_vacant(path)
    path = path.resolve()
    workshop = workshop or workshop_for(path, "coherl")
    with _occupied(workshop, path):
        files.require_vacant(path)  # whoever held the lock may just have finished
        draft = Path(workshop, _DRAFT + secrets.token_hex(4))
        draft.mkdir()
        try:
            yield draft
            _publish(draft, path)
        except UserError:
            _remove_saved_work(workshop)
            raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        _remove_saved_work(workshop)


def is_workshop(folder: Path) -> bool:
    """An empty folder is one that another process is about to mark."""
    return (folder / _WORKSHOP_MARK).is_file() or not any(folder.iterdir())


def workshop_for(path: Path, label: str, is_usable: Callable[[Path], bool] = is_workshop) -> Path:
    """NAME.LABEL.partial beside `path`. If that is somebody else's, NAME.LABEL2.partial, and so on."""
    path = path.resolve()
    labels = itertools.chain([label], (f"{label}{number}" for number in itertools.count(2)))
    folders = (path.with_name(f"{path.name}.{each}{files.PARTIAL}") for each in labels)

    def suits(folder: Path) -> bool:
        if folder.is_symlink():
            return False
        return not folder.exists() or (folder.is_dir() and is_usable(folder))

    return next(filter(suits, folders))


@contextlib.contextmanager
def _occupied(workshop: Path, path: Path) -> Iterator[None]:
    """Makes and locks a workshop, and removes it again unless work is left in it."""
    mark, lock_path = workshop / _WORKSHOP_MARK, workshop / WORKSHOP_LOCK
    workshop.mkdir(parents=True, exist_ok=True)
    mark.touch()
    with lock_path.open("a") as lock:
        require(files.try_lock(lock), f"Another process is writing {path}. Wait for it or stop it.")
        # Only a real lock proves that the writers of other drafts are dead.
        if files.try_lock(lock, without_locks=False):
            for draft in workshop.glob(f"{_DRAFT}*"):
                shutil.rmtree(draft, ignore_errors=True)
        try:
            yield
        finally:
            lock.close()  # NFS cannot remove a folder while a file of it is open
            with contextlib.suppress(OSError):
                if set(workshop.iterdir()) == {mark, lock_path}:
                    lock_path.unlink()
                    mark.unlink()
                    workshop.rmdir()


def _remove_saved_work(workshop: Path) -> None:
    for entry in workshop.glob("*"):
        if entry.is_dir() and not entry.name.startswith(_DRAFT):
            shutil.rmtree(entry, ignore_errors=True)


def _publish(draft: Path, path: Path) -> None:
    files.sync_all(draft)
    try:
        draft.rename(path)
    except OSError as error:  # most likely, something else has filled it meanwhile
        kept = draft.rename(path.with_name(f"{path.name}.{secrets.token_hex(4)}"))
        raise UserError(
            f"Cannot make {path} ({error.strerror}). The result is whole, in {kept}."
        ) from error
    files.sync(path.parent)
