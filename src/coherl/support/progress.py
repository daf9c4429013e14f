"""Progress on stderr: a bar on a terminal, plain lines in a log file."""

import contextlib
import contextvars
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError

from tqdm import tqdm

from coherl.support.messages import log

LINE_PERIOD_SECONDS = 15.0
QUIET_SECONDS = 2.0  # work that ends sooner shows nothing

Advance = Callable[[int], object]

_cancelled = contextvars.ContextVar[threading.Event | None]("cancelled", default=None)


@contextlib.contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Once `event` is set, the block's next report of progress ends it. Signals reach only the main thread."""
    token = _cancelled.set(event)
    try:
        yield
    finally:
        _cancelled.reset(token)


@contextlib.contextmanager
def track(
    label: str, total: int, unit: str, in_bursts: bool = False, in_notebooks: bool = False
) -> Iterator[Advance]:
    """Yields a function to call with each amount of work done; shows the rate and the time left.

    The rate is the recent one, since a warm-up is far faster. For work that ends `in_bursts`, it is the mean so far.
    A notebook can redraw only its last line, so a bar shows `in_notebooks` only where no other is nested in it.
    """
    cancelled, bar = _cancelled.get(), None
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    if (sys.stderr.isatty() or (in_notebooks and is_notebook)) and log.isEnabledFor(logging.INFO):
        style = {"leave": False, "delay": 0.5, "dynamic_ncols": True}
        bar = tqdm(None, label, total, unit=f" {unit}", smoothing=0 if in_bursts else 0.3, **style)
    show = _lines(label, total, unit, in_bursts) if bar is None else bar.update

    def advance(amount: int) -> None:
        if cancelled and cancelled.is_set():
            raise CancelledError
        show(amount)

    with contextlib.nullcontext() if bar is None else bar:
        yield advance


def _lines(label: str, total: int, unit: str, in_bursts: bool) -> Advance:
    done, start = 0, (0, time.monotonic())
    last_line = start
    next_line = last_line[1] + QUIET_SECONDS

    def advance(amount: int) -> None:
        nonlocal done, last_line, next_line
        done += amount
        now = time.monotonic()
        if now >= next_line and done > last_line[0]:
            done_then, then = start if in_bursts else last_line
            rate = (done - done_then) / (now - then)
            left = tqdm.format_interval(max(total - done, 0) / rate)
            estimate = f", {rate:{',.1f' if rate >= 1 else '.2g'}}/s, {left} left"
            # Its rate would promise weeks.
            is_only_set_up = last_line[0] == 0 and done < total / 10_000
            log.info(f"{label}: {done:,}/{total:,} {unit}{'' if is_only_set_up else estimate}")
            last_line, next_line = (done, now), now + LINE_PERIOD_SECONDS

    return advance
