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
MAX_TRANSITIONS = 10_000_000  # held at once
CHUNK_ENTRIES = 1 << 21


def require_searchable(hypotheses: int, q_values_each: int = 1) -> None:
    require(hypotheses >= 1, "The class has no hypotheses. Give it at least one.")
    require(hypotheses <= MAX_HYPOTHESES, f"Use at most {MAX_HYPOTHESES:,} hypotheses.")
    fits = hypotheses * q_values_each <= MAX_Q_VALUES
    require(fits, f"Hypotheses x steps x states x actions may be at most {MAX_Q_VALUES:,}.")


def require_fits(*shapes: tuple[int, ...]) -> None:
    shape = max(shapes, key=math.prod)
    fits = math.prod(shape) <= MAX_ARRAY_ENTRIES
    require(fits, f"This needs an array of shape {shape}, and the limit is {MAX_ARRAY_ENTRIES:,}.")


def chunks(hypotheses: np.ndarray, entries_each: int) -> Iterator[np.ndarray]:
    """Splits hypotheses so that work on them, vectorized within a chunk, stays small in memory."""
    size = max(1, CHUNK_ENTRIES // entries_each)
    return (hypotheses[start : start + size] for start in range(0, len(hypotheses), size))
