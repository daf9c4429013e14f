"""By how many rows are the stored rewards ahead of those that the emulator paid?"""

import dataclasses

import numpy as np

MAX_SHIFT = 3  # rows, early or late
MIN_REWARDS = 2  # on fewer, we name no shift

# What the emulator paid for an episode's steps, and what its rows store.
Pair = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class RewardCheck:
    shift: int | None  # rows by which the rewards are early, or late if below 0; None if not known
    rewards: int  # how many the emulator paid
    words: str  # the finding, as the end of a sentence
    differ: bool = False  # no shift explains them


def compare(pairs: list[Pair]) -> RewardCheck:
    """
    >>> compare([(np.array([0, 5, 0, 0, 5, 0, 0]), np.array([1, 0, 0, 1, 0, 0, 0]))]).words
    'all 2 that the emulator paid are stored one row early'
    """
    count, candidates = count_paid(pairs), range(-MAX_SHIFT, MAX_SHIFT + 1)
    shifts = [shift for shift in candidates if all(_fits(*pair, shift) for pair in pairs)]
    if not shifts:
        words = "they differ from the emulator's, and no shift explains it"
        return RewardCheck(None, count, words, differ=True)
    if len(shifts) > 1 or count < MIN_REWARDS:
        return RewardCheck(None, count, "the steps replayed hold too few distinct rewards to tell")
    (shift,) = shifts
    return RewardCheck(shift, count, f"all {count:,} that the emulator paid are {in_words(shift)}")


def count_paid(pairs: list[Pair]) -> int:
    return sum(int(np.count_nonzero(paid)) for paid, _ in pairs)


def in_words(shift: int) -> str:
    """
    >>> in_words(1), in_words(-2)
    ('stored one row early', 'stored 2 rows late')
    """
    if not shift:
        return "stored on the steps that earn them"
    rows = "one row" if abs(shift) == 1 else f"{abs(shift)} rows"
    return f"stored {rows} {'early' if shift > 0 else 'late'}"


def _fits(paid: np.ndarray, stored: np.ndarray, shift: int) -> bool:
    """Whether row t - `shift` holds what step t paid, as it is or clipped."""
    steps = np.arange(max(shift, 0), min(len(paid), len(stored) + shift))
    paid, stored = paid[steps], stored[steps - shift]
    return bool((stored == paid).all() or (stored == paid.clip(-1, 1)).all())
