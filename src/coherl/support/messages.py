"""The logger named `coherl`, which carries every message. It prints to stderr unless the user's own logging does."""

import logging
import sys

from tqdm import tqdm

log = logging.getLogger("coherl")


class _BesideBars(logging.Handler):
    """Prints a line without tearing a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
        if not (log.propagate and sys.stderr in streams):
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


log.addHandler(_BesideBars())
log.setLevel(log.level or logging.INFO)
