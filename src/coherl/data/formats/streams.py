"""What all readers share: files that may or may not be gzipped, whatever their names say, and threads."""

import contextlib
import gzip
import io
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

from coherl.errors import UserError
from coherl.support import cores

FIX = "Download or copy it again."
GZIP_MAGIC = b"\x1f\x8b\x08"
_MAX_DEFAULT_WORKERS = 8


def starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """The inflated content. A cut or damage met while reading it becomes an error that names the file."""
    try:
        with gzip.open(path) if starts_with(path, GZIP_MAGIC) else path.open("rb") as file:
            yield file
    except EOFError as error:
        raise UserError(f"{path} is cut off. {FIX}") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). {FIX}") from error


def read_exactly(file: io.BufferedIOBase, size_bytes: int) -> bytes:
    content = file.read(size_bytes)
    if len(content) < size_bytes:
        raise EOFError
    return content


def skip_to(file: io.BufferedIOBase, position: float) -> int:
    """Seeks as far towards `position` as the file goes. gzip's own seek inflates only 8 kB a call."""
    if not isinstance(file, gzip.GzipFile):
        return file.seek(int(min(position, os.fstat(file.fileno()).st_size)))
    if position < file.tell():
        file.rewind()
    while file.read(int(min(position - file.tell(), 1 << 22))):
        pass
    return file.tell()


def subfolders(folder: Path) -> list[Path]:
    """Those that can be read, without hidden ones and those that a program is still writing."""
    return [
        child
        for child in sorted(folder.iterdir())
        if not child.name.startswith((".", "incomplete.", "__MACOSX"))
        and not child.name.endswith(".partial")
        and ".incomplete" not in child.name
        and os.access(child, os.R_OK | os.X_OK)
        and child.is_dir()
    ]


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


@contextlib.contextmanager
def in_threads(
    work: Callable, items: Iterable, bar: AbstractContextManager, workers: int | None = None
) -> Iterator[Iterator]:
    """Yields `work(item, advance)` of each item in order, with the `advance` of a `progress.track`.

    When the block is left, unfinished work stops at its next `advance`. Threads suffice, since inflating and NumPy
    release the interpreter's lock.
    """
    stopped, lock = threading.Event(), threading.Lock()

    def advance_or_stop(amount: int) -> None:
        if stopped.is_set():
            raise CancelledError
        with lock:
            advance(amount)

    pool = ThreadPoolExecutor(workers or min(len(cores.usable()), _MAX_DEFAULT_WORKERS))
    with bar as advance:
        try:
            yield pool.map(lambda item: work(item, advance_or_stop), items)
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)
