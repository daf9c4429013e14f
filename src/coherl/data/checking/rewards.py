"""The check that loading does: on which rows does a log store its rewards?

It is bounded by work and not by the clock, so that every machine comes to the same answer.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from coherl.data.checking import episodes, shifts
from coherl.data.checking.episodes import Episode
from coherl.data.checking.retracing import Console
from coherl.data.checking.shifts import RewardCheck
from coherl.data.formats.source import Source
from coherl.envs.roms import RomPath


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
    lists = episodes.by_shard(source, SHORT.shards, SHORT.rows)
    found = _replayed(source, console, _soon_rewarded(lists), SHORT)
    if found.shift is not None or found.differ or not persist:
        return found
    lists = episodes.by_shard(source, LONG.shards, LONG.rows)
    # Where a game carries its random numbers over from the episode before, only a log's first one replays.
    first = _soon_rewarded([lists[0][:1]])
    found = _replayed(source, console, episodes.in_turn([first, _soon_rewarded(lists)]), LONG)
    if found.shift is not None or found.differ:
        return found
    rewarded = (each for each in episodes.in_turn(lists) if each.columns.reward.any())
    logged = ((episode.frames(source), episode.columns.reward) for episode in rewarded)
    return shifts.by_flashes(logged, console.random_play(_RANDOM_STEPS)) or found


def _replayed(
    source: Source, console: Console, openings: Iterable[Episode], effort: Effort
) -> RewardCheck:
    pairs: list[shifts.Pair] = []
    tries_left, is_lost = effort.tries, False
    for episode in itertools.islice(openings, effort.episodes):
        if episode.columns.action.max() >= len(console.minimal_actions):
            return RewardCheck(None, 0, f"the data holds actions that {source.game} lacks")
        frames, actions = episode.frames(source), console.minimal_actions[episode.columns.action]
        trace = console.retrace(frames, actions, effort.patience, max_tries=tries_left)
        pairs.append((trace.rewards, episode.columns.reward))
        tries_left -= trace.tries
        if tries_left <= 0 or shifts.count_paid(pairs) >= _ENOUGH_REWARDS:
            break
        is_lost |= not trace.reaches(len(episode))
    found = shifts.compare(pairs)
    if is_lost and found.rewards < shifts.MIN_REWARDS:
        return found._replace(words="its episodes do not replay (if on another ROM, add --rom)")
    return found


def _soon_rewarded(by_shard: list[list[Episode]]) -> Iterator[Episode]:
    """Episodes up to just after their first rewards, those with the fewest steps to a reward first."""
    lists = []
    for in_shard in by_shard:
        if openings := [_opening(episode) for episode in in_shard if episode.columns.reward.any()]:
            lists.append(sorted(openings, key=_steps_per_reward))
    return episodes.in_turn(sorted(lists, key=lambda openings: _steps_per_reward(openings[0])))


def _opening(episode: Episode) -> Episode:
    rewarded = np.flatnonzero(episode.columns.reward)[:_REWARDS_EACH]
    return episode[: rewarded[-1] + shifts.MAX_SHIFT + 2]


def _steps_per_reward(episode: Episode) -> float:
    return len(episode) / int(np.count_nonzero(episode.columns.reward))
