"""The CPU cores that this process may use. Under Slurm or in a local sweep, they are fewer than the machine has."""

import os
import sys


def usable() -> list[int]:
    """Their numbers."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
