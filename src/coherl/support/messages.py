"""The logger named `coherl`, which carries every message. It prints to stderr unless the user's own logging does."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from tqdm import tqdm

log = logging.getLogger("coherl")


class _BesideBars(logging.Handler):
    """Prints a line without tearing a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
        if not (log.propagate and sys.stderr in streams):
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


@contextlib.contextmanager
def each_once() -> Iterator[None]:
    """Within the block, a message is not repeated. A sweep makes the same checks of many runs."""
    first: dict[str, logging.LogRecord] = {}

    def is_new(record: logging.LogRecord) -> bool:
        return first.setdefault(record.getMessage(), record) is record

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


log.addHandler(_BesideBars())
log.setLevel(log.level or logging.INFO)
