"""Stopping on Ctrl-C and SIGTERM by an exception, so that scratch files and locks are cleaned up."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


class Stopped(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


@contextlib.contextmanager
def stopping() -> Iterator[None]:
    """Within the block, either signal raises `Stopped`. One that comes while that unwinds is ignored."""

    def stop(signal_number: int, _: object) -> None:
        if not isinstance(sys.exception(), Stopped):
            raise Stopped(signal_number)

    def resend(lost: Any) -> None:
        # Python drops an exception that is raised in a garbage-collection callback, and JAX installs one.
        if isinstance(lost.exc_value, Stopped):
            threading.Timer(0.05, os.kill, (os.getpid(), lost.exc_value.signal_number)).start()
        else:
            previous_hook(lost)

    previous_hook, sys.unraisablehook = sys.unraisablehook, resend
    previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        for number, handler in previous.items():
            signal.signal(number, handler)
