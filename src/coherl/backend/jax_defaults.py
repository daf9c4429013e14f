"""How coherl sets JAX up, before JAX is imported. It uses the environment, so the user's own values win."""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

CARD_SHARE = 0.95  # of a GPU's memory; CUDA's libraries need the rest
# JAX refuses both at once.
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_CONTEXT_SHARE = 0.02  # for CUDA's libraries in each further process
_UNREADABLE = r"Error reading persistent compilation cache entry for '(\w+)'"


def apply() -> None:
    """A sweep's processes inherit these."""
    # JAX would reserve its share of a GPU at once, leaving no room for a second run.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # XLA's own caches in that folder expect a single writer, and several runs at once can crash on them.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # Without a home to write in, every run compiles.
        with contextlib.suppress(OSError, RuntimeError):
            cache = (
                Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
                / "coherl"
                / "compiled"
            )
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(cache, os.W_OK):
                os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    if not isinstance(warnings.showwarning, _CacheHealer):
        warnings.filterwarnings("always", _UNREADABLE)
        warnings.showwarning = _CacheHealer(warnings.showwarning)


def card_share(processes: int = 1) -> dict[str, str]:
    """The variable that lets each of so many processes use its part of one GPU. JAX's default is 75% for each."""
    if any(name in os.environ for name in _SHARE_VARIABLES):
        return {}
    share = max(CARD_SHARE - _CONTEXT_SHARE * (processes - 1), 0.5) / processes
    return {_SHARE_VARIABLES[0]: f"{share:.3f}"}


class _CacheHealer:
    """JAX never replaces an entry that a kill cut off. It warns, compiles, and writes the entry only if it is gone."""

    def __init__(self, show_warning: Any) -> None:
        self._show_warning = show_warning

    def __call__(self, message: Warning | str, *details: Any, **more: Any) -> None:
        unreadable, cache = (
            re.match(_UNREADABLE, str(message)),
            os.environ.get("JAX_COMPILATION_CACHE_DIR"),
        )
        entries = list(Path(cache).glob(f"{unreadable[1]}-*-cache")) if unreadable and cache else []
        # The warning names only the function, so its other shapes are compiled again too.
        for entry in entries:
            with contextlib.suppress(OSError):
                entry.unlink()
        if not entries or any(entry.exists() for entry in entries):
            self._show_warning(message, *details, **more)
