"""The check that loading does: on which rows does a log store its rewards?

It is bounded by work and not by the clock, so that every machine comes to the same answer.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from coherl.data.checking import retracing
from coherl.data.checking.retracing import Console, Episode
from coherl.data.formats.source import Source
from coherl.envs.roms import RomPath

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


class Effort(NamedTuple):
    shards: int  # in which we look for episodes that are soon rewarded
    rows: int  # of each
    episodes: int
    tries: int  # emulated steps in all
    patience: int  # emulated steps that get no further, before we give an episode up


SHORT = Effort(shards=5, rows=10_000, episodes=12, tries=3500, patience=500)
LONG = Effort(shards=10, rows=30_000, episodes=40, tries=30_000, patience=2000)
_REWARDS_EACH, _ENOUGH_REWARDS = 3, 9
_RANDOM_STEPS = 20_000


def check_rewards(source: Source, rom: RomPath = None, *, persist: bool = False) -> RewardCheck:
    """Replays the starts of a few episodes, up to their first rewards.

    If that does not tell, `persist` replays many more, and then looks at when the screen shows each reward.
    """
    if not source.game:
        return RewardCheck(None, 0, "the data does not tell its game (add --game)")
    console = Console(source.game, rom, source.camera)
    lists = retracing.by_shard(source, SHORT.shards, SHORT.rows)
    found = _replayed(source, console, _soon_rewarded(lists), SHORT)
    if found.shift is not None or found.differ or not persist:
        return found
    lists = retracing.by_shard(source, LONG.shards, LONG.rows)
    # Where a game carries its random numbers over from the episode before, only a log's first one replays.
    first = _soon_rewarded([lists[0][:1]])
    found = _replayed(source, console, retracing.in_turn([first, _soon_rewarded(lists)]), LONG)
    if found.shift is not None or found.differ:
        return found
    rewarded = (each for each in retracing.in_turn(lists) if each.columns.reward.any())
    logged = ((episode.frames(source), episode.columns.reward) for episode in rewarded)
    return by_flashes(logged, console.random_play(_RANDOM_STEPS)) or found


def _replayed(
    source: Source, console: Console, openings: Iterable[Episode], effort: Effort
) -> RewardCheck:
    pairs: list[Pair] = []
    tries_left, is_lost = effort.tries, False
    for episode in itertools.islice(openings, effort.episodes):
        if episode.columns.action.max() >= len(console.minimal_actions):
            return RewardCheck(None, 0, f"the data holds actions that {source.game} lacks")
        frames, actions = episode.frames(source), console.minimal_actions[episode.columns.action]
        trace = console.retrace(frames, actions, effort.patience, max_tries=tries_left)
        pairs.append((trace.rewards, episode.columns.reward))
        tries_left -= trace.tries
        if tries_left <= 0 or count_paid(pairs) >= _ENOUGH_REWARDS:
            break
        is_lost |= not trace.reaches(len(episode))
    found = compare(pairs)
    if is_lost and found.rewards < MIN_REWARDS:
        return found._replace(words="its episodes do not replay (if on another ROM, add --rom)")
    return found


def _soon_rewarded(by_shard: list[list[Episode]]) -> Iterator[Episode]:
    """Episodes up to just after their first rewards, those with the fewest steps to a reward first."""
    lists = []
    for in_shard in by_shard:
        if openings := [_opening(episode) for episode in in_shard if episode.columns.reward.any()]:
            lists.append(sorted(openings, key=_steps_per_reward))
    return retracing.in_turn(sorted(lists, key=lambda openings: _steps_per_reward(openings[0])))


def _opening(episode: Episode) -> Episode:
    rewarded = np.flatnonzero(episode.columns.reward)[:_REWARDS_EACH]
    return episode[: rewarded[-1] + MAX_SHIFT + 2]


def _steps_per_reward(episode: Episode) -> float:
    return len(episode) / int(np.count_nonzero(episode.columns.reward))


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
