"""The steps among rows. A FINAL row only shows where the step before it led, so it goes with that step.

Counts, shares and fingerprints are of steps. So they do not depend on whether a format keeps that observation.
"""

import numpy as np

from coherl.data.rows import CUT, FINAL, FIRST, LAST, TERMINAL, Columns


def count(flags: np.ndarray) -> int:
    return len(flags) - int(np.count_nonzero(flags & FINAL))


def row_of(steps: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """The row of each step, by its number among the steps. The number after the last gives `len(flags)`.

    >>> row_of(np.arange(4), np.array([FIRST, CUT | FINAL, FIRST, 0, CUT | FINAL])).tolist()
    [0, 2, 3, 5]
    """
    final_rows = np.flatnonzero(flags & FINAL)
    steps_before_each = final_rows - np.arange(len(final_rows))
    return steps + np.searchsorted(steps_before_each, steps, "right")


def only(columns: Columns) -> Columns:
    """As a format without FINAL rows would hold the same play: the step before each is cut."""
    is_final = columns.flags & FINAL > 0
    flags = columns.flags | np.uint8(CUT * np.append(is_final[1:], False))
    return columns._replace(flags=flags).at(~is_final)


def episode_returns(reward: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Of each episode that is here from its start to its end: a terminal step, or a FINAL row."""
    ends = np.flatnonzero(flags & LAST)
    starts = np.concatenate([[0], ends[:-1] + 1])
    whole = (flags[starts] & FIRST > 0) & (flags[ends] & (TERMINAL | FINAL) > 0)
    return np.add.reduceat(np.where(flags & FINAL, 0, reward), starts, dtype=np.float64)[whole]
