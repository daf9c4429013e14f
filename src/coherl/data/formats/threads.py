"""Work on many files at once. Threads suffice: inflating and NumPy release the interpreter's lock."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

from coherl.support import cores, progress

MAX_DEFAULT_WORKERS = 8

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextlib.contextmanager
def mapped(
    work: Callable[[Item, progress.Advance], Result],
    items: Iterable[Item],
    advance: progress.Advance,
    workers: int | None = None,
) -> Iterator[Iterator[Result]]:
    """Yields the results in order. When the block is left, unfinished work stops at its next `advance`."""
    stopped, lock = threading.Event(), threading.Lock()

    def advance_or_stop(amount: int) -> None:
        if stopped.is_set():
            raise CancelledError
        with lock:
            advance(amount)

    pool = ThreadPoolExecutor(workers or min(len(cores.usable()), MAX_DEFAULT_WORKERS))
    try:
        yield pool.map(lambda item: work(item, advance_or_stop), items)
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
