"""What is too large to run. Models ask before they allocate anything."""

import math
from collections.abc import Iterator

import numpy as np

from coherl.errors import require

MAX_HYPOTHESES = 1_000_000
# Hypotheses x steps x states x actions: one pass over them takes seconds.
MAX_Q_VALUES = 250_000_000
MAX_ARRAY_ENTRIES = 40_000_000  # 320 MB
MAX_HORIZON = 100
MAX_ITERATIONS = 10_000
MAX_TRANSITIONS = 10_000_000  # held at once
CHUNK_ENTRIES = 1 << 21


def require_searchable(hypotheses: int, q_values_each: int = 1) -> None:
    require(hypotheses >= 1, "The class has no hypotheses. Give it at least one.")
    count = f"{hypotheses:,}" if hypotheses < 10**15 else f"about 10^{math.log10(hypotheses):.0f}"
    require(
        hypotheses <= MAX_HYPOTHESES,
        f"The class has {count} hypotheses, and the exact search takes at most {MAX_HYPOTHESES:,}. "
        "Use a smaller class.",
    )
    require(
        hypotheses * q_values_each <= MAX_Q_VALUES,
        f"The class has {hypotheses * q_values_each:,} Q-values (hypotheses x steps x states x actions), and the "
        f"exact search takes at most {MAX_Q_VALUES:,}. Lower one of the four.",
    )


def require_fits(what: str, **axes: int) -> None:
    entries = math.prod(axes.values())
    require(
        entries <= MAX_ARRAY_ENTRIES,
        f"{what} would hold {entries:,} numbers ({' x '.join(axes).replace('_', ' ')}), and the limit is "
        f"{MAX_ARRAY_ENTRIES:,}. Lower one of these.",
    )


def chunks(hypotheses: np.ndarray, entries_each: int) -> Iterator[np.ndarray]:
    """Splits hypotheses so that work on them, vectorized within a chunk, stays small in memory."""
    size = max(1, CHUNK_ENTRIES // entries_each)
    return (hypotheses[start : start + size] for start in range(0, len(hypotheses), size))
