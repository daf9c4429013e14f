"""How much memory this process may still take."""

import contextlib
import mmap
import re
from pathlib import Path
from typing import Any

import psutil

_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|OUT_OF_MEMORY|ALLOC_FAILED|[Oo]ut of memory")


def available_bytes() -> int:
    """Free host memory, within the limit of a container or a Slurm job (cgroup v2) if there is one."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2])
        for level in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no limit at this level
                limit = int(Path(f"/sys/fs/cgroup{level}/memory.max").read_text())
                available = min(available, limit - psutil.Process().memory_info().rss)
    return available


def available_on(device: Any) -> int:
    """Free bytes on a JAX device."""
    stats = device.memory_stats() or {}  # a CPU reports none
    if "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return available_bytes()


def has_run_out(error: BaseException) -> bool:
    """Whether an error says that the host or a device is out of memory. JAX has no class for that."""
    if isinstance(error, MemoryError):
        return True
    is_from_jax = type(error) is ValueError or isinstance(error, RuntimeError)
    return is_from_jax and bool(_OUT_OF_MEMORY.search(str(error)))


def shared_mapping(array: Any) -> mmap.mmap | None:
    """The map of a file behind `array`, unless it is copy-on-write: dropping its pages would undo the user's edits."""
    while (base := getattr(array, "base", None)) is not None:
        if isinstance(base, mmap.mmap):
            is_shared = getattr(array, "mode", "c") != "c"
            return base if is_shared and hasattr(mmap, "MADV_DONTNEED") else None
        array = base
    return None


def release_pages(array: Any) -> None:
    """Pages of a memory map that were read count as this process's memory until it lets go. They stay cached."""
    if mapping := shared_mapping(array):
        with contextlib.suppress(OSError):  # locked pages
            mapping.madvise(mmap.MADV_DONTNEED)


def describe(size_bytes: int) -> str:
    return f"{size_bytes:,} bytes ({size_bytes / 1e9:.2f} GB)"
