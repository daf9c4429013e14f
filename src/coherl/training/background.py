"""Finishing one iteration of each run in threads, while the next one trains."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType
from typing import Generic, Self, TypeVar

from coherl.support import progress

Key = TypeVar("Key", bound=Hashable)


class Background(Generic[Key]):
    """On leaving its block, work is finished after an error, since it saves an iteration, but cut short by a signal."""

    def __init__(self, threads: int) -> None:
        """With 0 threads, `start` does the work itself."""
        self._is_in_turn = not threads
        self._pool = ThreadPoolExecutor(threads or 1, thread_name_prefix="coherl-finishing")
        self._cancelled = threading.Event()
        self._started: dict[Key, Future[None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            if error is None or isinstance(error, Exception):
                self.wait()
        finally:
            self._cancelled.set()
            self._pool.shutdown(cancel_futures=True)

    def start(self, key: Key, work: Callable[[], None]) -> None:
        def cancellable() -> None:
            with progress.cancelled_by(self._cancelled):
                work()

        if self._is_in_turn:
            work()
        else:
            self._started[key] = self._pool.submit(cancellable)

    def wait(self) -> dict[Key, Exception]:
        """Returns when all that was started has ended, with the errors."""
        errors = {key: future.exception() for key, future in self._started.items()}
        self._started.clear()
        return {key: error for key, error in errors.items() if isinstance(error, Exception)}
