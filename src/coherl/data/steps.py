"""The steps among rows. A FINAL row only shows where the step before it led, so it goes with that step.

Counts, shares and fingerprints are of steps. So they do not depend on whether a format keeps that observation.
"""

import numpy as np

from coherl.data.rows import CUT, FINAL, FIRST, LAST, TERMINAL, Columns

_UNSEEN_WEIGHT = 0.01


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


def discounted_returns(
    reward: np.ndarray, flags: np.ndarray, rows: np.ndarray, gamma: float
) -> np.ndarray:
    """[B] the returns that follow `rows` [B], which ascend.

    Where play was cut short, even by a time limit, the rest of a return is unknown. A row then counts only if that
    rest is discounted to 1% or less, and otherwise gets NaN.

    >>> flags = np.array([FIRST, TERMINAL, FIRST, 0, 0, CUT])
    >>> discounted_returns(np.ones(6), flags, np.arange(6), 0.2).round(3).tolist()
    [1.2, 1.0, 1.248, 1.24, nan, nan]
    """
    ends = np.append(np.flatnonzero(flags & LAST), len(flags) - 1)
    own_ends, starts = np.unique(ends[np.searchsorted(ends, rows)], return_index=True)
    found = [np.empty(0)]
    for end, part in zip(own_ends, np.split(rows, starts[1:]), strict=False):
        stop = end + (flags[end] & FINAL == 0)
        sums, span = reward[part[0] : stop].astype(np.float64), 1
        while span < len(sums):  # each entry sums `span` rewards, and then twice as many
            sums[:-span] += gamma**span * sums[span:]
            span *= 2
        is_known = (flags[end] & TERMINAL > 0) | (gamma ** (stop - part) <= _UNSEEN_WEIGHT)
        found.append(np.where(is_known, sums[part - part[0]], np.nan))
    return np.concatenate(found)


def episode_returns(reward: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Of each episode that is here from its start to its end: a terminal step, or a FINAL row."""
    ends = np.flatnonzero(flags & LAST)
    starts = np.concatenate([[0], ends[:-1] + 1])
    whole = (flags[starts] & FIRST > 0) & (flags[ends] & (TERMINAL | FINAL) > 0)
    return np.add.reduceat(np.where(flags & FINAL, 0, reward), starts, dtype=np.float64)[whole]
