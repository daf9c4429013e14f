"""Timing a loop over a window, as `benchmarks/dopamine_speed.py` times Dopamine's."""

import time
from collections.abc import Callable

from coherl.support.progress import Advance

_SETTLE_SECONDS = 0.5


class _TimeIsUpError(Exception):
    """Leaves a loop half done."""


def rate(
    loop: Callable[[Advance], object],
    seconds: float,
    skipped: int = 1,
    wait: Callable[[], object] = lambda: None,
) -> float:
    """The work a second that `loop` reports.

    Args:
        loop: calls its argument with each amount of work started. It must outlast the window.
        seconds: the least length of the window.
        skipped: the least work before the window opens.
        wait: returns when the work started has been done.
    """
    done, first_call, opened = 0, 0.0, 0.0

    def advance(amount: int) -> None:
        nonlocal done, first_call, opened
        done, now = done + amount, time.perf_counter()
        first_call = first_call or now
        if opened and now - opened >= seconds:
            wait()
            raise _TimeIsUpError(done / (time.perf_counter() - opened))
        if not opened and done >= skipped and now - first_call >= min(seconds, _SETTLE_SECONDS):
            wait()
            done, opened = 0, time.perf_counter()

    try:
        result = loop(advance)
    except _TimeIsUpError as measured:
        return measured.args[0]
    raise RuntimeError(f"The loop ended before its window did, with {result}.")
