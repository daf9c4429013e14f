"""By how many rows are the stored rewards ahead of those that the emulator paid?"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

MAX_SHIFT = 3  # rows, early or late
MIN_REWARDS = 2  # on fewer, we name no shift

_REACH, _MAX_FLASH_SHIFT = 5, 2  # steps before and after a reward in which we look at the screen
_MIN_FLASHES, _ENOUGH_FLASHES = 15, 60
# Cosines. Between two random policies in eight games, the right shift gave 0.72 to 0.98 and a wrong one at most 0.55,
# except in YarsRevenge, where none was above 0.21.
_MIN_LIKENESS, _MIN_LEAD = 0.7, 0.15

Pair = tuple[np.ndarray, np.ndarray]  # an episode's rewards, as paid and as stored
Play = Iterable[tuple[np.ndarray, np.ndarray]]  # each episode's frames [T, 84, 84] and rewards [T]


class RewardCheck(NamedTuple):
    shift: int | None  # rows by which the rewards are early, or late if below 0; None if not known
    rewards: int  # how many the emulator paid
    words: str  # the finding, as the end of a sentence
    differ: bool = False  # no shift explains them


def compare(pairs: list[Pair]) -> RewardCheck:
    count, candidates = count_paid(pairs), range(-MAX_SHIFT, MAX_SHIFT + 1)
    shifts = [shift for shift in candidates if all(_fits(*pair, shift) for pair in pairs)]
    if not shifts:
        return RewardCheck(None, count, "they differ from the emulator's at any shift", differ=True)
    if len(shifts) > 1 or count < MIN_REWARDS:
        return RewardCheck(None, count, "the steps replayed hold too few distinct rewards to tell")
    (shift,) = shifts
    return RewardCheck(shift, count, f"all {count:,} that the emulator paid are {in_words(shift)}")


def count_paid(pairs: list[Pair]) -> int:
    return sum(int(np.count_nonzero(paid)) for paid, _ in pairs)


def in_words(shift: int) -> str:
    if not shift:
        return "stored on the steps that earn them"
    rows = "one row" if abs(shift) == 1 else f"{abs(shift)} rows"
    return f"stored {rows} {'early' if shift > 0 else 'late'}"


def _fits(paid: np.ndarray, stored: np.ndarray, shift: int) -> bool:
    """Whether row t - `shift` holds what step t paid, as it is or clipped."""
    steps = np.arange(max(shift, 0), min(len(paid), len(stored) + shift))
    paid, stored = paid[steps], stored[steps - shift]
    return bool((stored == paid).all() or (stored == paid.clip(-1, 1)).all())


def by_flashes(logged: Play, emulated: Play) -> RewardCheck | None:
    """Places rewards without replaying. None unless one shift stands out.

    A reward shows on the screen: the score ticks, or something explodes. We measure which pixels change how many
    steps from a reward, in the log and in random play, and look for the shift at which the two agree.
    """
    if (ours := _flashes(logged)) is None or (theirs := _flashes(emulated)) is None:
        return None
    middle = np.arange(_MAX_FLASH_SHIFT, len(theirs) - _MAX_FLASH_SHIFT)
    candidates = range(-_MAX_FLASH_SHIFT, _MAX_FLASH_SHIFT + 1)
    likeness = {shift: _cosine(theirs[middle], ours[middle + shift]) for shift in candidates}
    *_, second, best = sorted(likeness, key=likeness.__getitem__)
    if likeness[best] < max(_MIN_LIKENESS, likeness[second] + _MIN_LEAD):
        return None
    return RewardCheck(best, 0, f"by when the screen shows them, they are {in_words(best)}")


def _flashes(play: Play) -> np.ndarray | None:
    """[2 _REACH + 1, 84, 84] how much more often than usual each pixel changes at each step from a reward."""
    changes = []
    for frames, rewards in play:
        rows = np.flatnonzero(rewards)
        for row in rows[(rows >= _REACH) & (rows + _REACH + 1 < len(frames))]:
            changes.append(np.diff(frames[row - _REACH : row + _REACH + 2], axis=0) != 0)
        if len(changes) >= _ENOUGH_FLASHES:
            break
    if len(changes) < _MIN_FLASHES:
        return None
    shares = np.mean(changes, axis=0)
    # Squared, so that the few pixels that change at most rewards outweigh the many that do by chance.
    return np.maximum(shares - np.median(shares, axis=0), 0) ** 2


def _cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.vdot(one, other) / (np.linalg.norm(one) * np.linalg.norm(other) or 1))
