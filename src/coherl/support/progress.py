"""Progress and notices on stderr: a bar on a terminal, plain lines in a log file."""

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError

from tqdm import tqdm

LINE_PERIOD_SECONDS = 15.0
QUIET_SECONDS = 2.0  # work that ends sooner shows nothing

Advance = Callable[[int], object]

_cancelled: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "cancelled", default=None
)


def say(message: str) -> None:
    """Prints a line without tearing a bar."""
    tqdm.write(message, file=sys.stderr)


@contextlib.contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Once `event` is set, the block's next report of progress ends it. Signals reach only the main thread."""
    token = _cancelled.set(event)
    try:
        yield
    finally:
        _cancelled.reset(token)


@contextlib.contextmanager
def track(label: str, total: int, unit: str) -> Iterator[Advance]:
    """Yields a function to call with each amount of work done; shows the rate and the time left."""
    cancelled = _cancelled.get()

    def advance(amount: int) -> None:
        if cancelled and cancelled.is_set():
            raise CancelledError
        show(amount)

    with _shown(label, total, unit) as show:
        yield advance


@contextlib.contextmanager
def _shown(label: str, total: int, unit: str) -> Iterator[Advance]:
    if sys.stderr.isatty():
        with tqdm(
            desc=label, total=total, unit=f" {unit}", leave=False, delay=0.5, dynamic_ncols=True
        ) as bar:
            yield bar.update
        return

    done, last_line = 0, (0, time.monotonic())
    next_line = last_line[1] + QUIET_SECONDS

    def advance(amount: int) -> None:
        nonlocal done, last_line, next_line
        done += amount
        now = time.monotonic()
        if now >= next_line and done > last_line[0]:
            # The recent rate, since a warm-up is far faster.
            rate = (done - last_line[0]) / (now - last_line[1])
            left = tqdm.format_interval(max(total - done, 0) / rate)
            estimate = f", {rate:{',.1f' if rate >= 1 else '.2g'}}/s, {left} left"
            # Its rate would promise weeks.
            is_only_set_up = last_line[0] == 0 and done < total / 10_000
            say(f"{label}: {done:,}/{total:,} {unit}{'' if is_only_set_up else estimate}")
            last_line, next_line = (done, now), now + LINE_PERIOD_SECONDS

    yield advance
