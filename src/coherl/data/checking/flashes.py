"""Placing rewards without replaying, for games whose episodes depend on more than their actions.

A reward shows on the screen: the score ticks, or something explodes. We measure which pixels change how many steps
from a reward, in the log and in random play of the emulator, and look for the shift at which the two agree.
"""

from collections.abc import Iterable

import numpy as np

from coherl.data.checking import shifts
from coherl.data.checking.shifts import RewardCheck

REACH = 5  # steps before and after a reward that are looked at
_MAX_SHIFT = 2
_MIN_REWARDS, _ENOUGH_REWARDS = 15, 60
# Cosines. Between two random policies in eight games, the right shift gave 0.72 to 0.98 and a wrong one at most 0.55,
# except in YarsRevenge, where none was above 0.21.
_MIN_LIKENESS, _MIN_LEAD = 0.7, 0.15

Play = Iterable[tuple[np.ndarray, np.ndarray]]  # each episode's frames [T, 84, 84] and rewards [T]


def compare(logged: Play, emulated: Play) -> RewardCheck | None:
    """None unless one shift stands out."""
    if (ours := _flashes(logged)) is None or (theirs := _flashes(emulated)) is None:
        return None
    middle = np.arange(_MAX_SHIFT, len(theirs) - _MAX_SHIFT)
    candidates = range(-_MAX_SHIFT, _MAX_SHIFT + 1)
    likeness = {shift: _cosine(theirs[middle], ours[middle + shift]) for shift in candidates}
    *_, second, best = sorted(likeness, key=likeness.__getitem__)
    if likeness[best] < max(_MIN_LIKENESS, likeness[second] + _MIN_LEAD):
        return None
    where = shifts.in_words(best)
    return RewardCheck(best, 0, f"by when the screen shows them, they are {where}")


def _flashes(play: Play) -> np.ndarray | None:
    """[2 REACH + 1, 84, 84] how much more often than usual each pixel changes at each step from a reward."""
    changes = []
    for frames, rewards in play:
        rows = np.flatnonzero(rewards)
        for row in rows[(rows >= REACH) & (rows + REACH + 1 < len(frames))]:
            changes.append(np.diff(frames[row - REACH : row + REACH + 2], axis=0) != 0)
        if len(changes) >= _ENOUGH_REWARDS:
            break
    if len(changes) < _MIN_REWARDS:
        return None
    shares = np.mean(changes, axis=0)
    # Squared, so that the few pixels that change at most rewards outweigh the many that do by chance.
    return np.maximum(shares - np.median(shares, axis=0), 0) ** 2


def _cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.vdot(one, other) / (np.linalg.norm(one) * np.linalg.norm(other) or 1))
