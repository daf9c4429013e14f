"""How coherl sets JAX up, before JAX is imported. It uses the environment, so the user's own values win."""

import contextlib
import importlib
import os
from pathlib import Path

CARD_SHARE = 0.95  # of a GPU's memory; CUDA's libraries need the rest
# JAX refuses both at once.
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_CONTEXT_SHARE = 0.02  # for CUDA's libraries in each further process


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
            caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            cache = Path(caches, "coherl", "compiled")
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(cache, os.W_OK):
                os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    with contextlib.suppress(KeyError, OSError):
        _remove_cut_off_entries(Path(os.environ["JAX_COMPILATION_CACHE_DIR"]))


def card_share(processes: int = 1) -> dict[str, str]:
    """The variable that lets each of so many processes use its part of one GPU. JAX's default is 75% for each."""
    if any(name in os.environ for name in _SHARE_VARIABLES):
        return {}
    share = max(CARD_SHARE - _CONTEXT_SHARE * (processes - 1), 0.5) / processes
    return {_SHARE_VARIABLES[0]: f"{share:.3f}"}


def _remove_cut_off_entries(cache: Path) -> None:
    """JAX never replaces an entry that a kill cut off, but warns and compiles. Each entry is checked once."""
    marker, start = cache / ".checked", cache / ".checking"
    checked_until = marker.stat().st_mtime if marker.exists() else 0
    start.touch()
    for entry in cache.glob("*-cache"):
        if entry.stat().st_mtime >= checked_until and not _is_whole(entry.read_bytes()):
            entry.unlink()
    start.replace(marker)


def _is_whole(compressed: bytes) -> bool:
    for library in ("zlib", "compression.zstd", "zstandard"):  # JAX uses whichever it finds
        with contextlib.suppress(Exception):
            return bool(importlib.import_module(library).decompress(compressed))
    return False
