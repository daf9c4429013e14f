"""The check that loading does: the starts of a few episodes, up to their first rewards.

It is bounded by work and not by the clock, so that every machine comes to the same answer.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from coherl.data.checking import episodes, shifts
from coherl.data.checking.episodes import Episode
from coherl.data.checking.pictures import Camera
from coherl.data.checking.retracing import Console
from coherl.data.checking.shifts import RewardCheck
from coherl.data.formats.source import Source
from coherl.envs.roms import RomPath

_MAX_TRIES = 3500  # emulated steps in all
_PATIENCE = 500  # emulated steps that get no further, before we give an episode up
_SHARDS, _ROWS = 5, 10_000  # where we look for episodes that are soon rewarded
_MAX_EPISODES = 12
_REWARDS_EACH, _ENOUGH_REWARDS = 3, 9


def check_rewards(source: Source, rom: RomPath = None) -> RewardCheck:
    if not source.game:
        return RewardCheck(None, 0, "the data does not tell its game (add --game)")
    console = Console(source.game, rom, Camera.having(source.camera))
    pairs: list[shifts.Pair] = []
    tries_left, is_lost = _MAX_TRIES, False
    for episode in itertools.islice(_soon_rewarded(source), _MAX_EPISODES):
        if episode.columns.action.max() >= len(console.minimal_actions):
            return RewardCheck(None, 0, f"the data holds actions that {source.game} lacks")
        actions = console.minimal_actions[episode.columns.action]
        trace = console.retrace(episode.frames(source), actions, _PATIENCE, max_tries=tries_left)
        pairs.append((trace.rewards, episode.columns.reward))
        tries_left -= trace.tries
        if tries_left <= 0 or shifts.count_paid(pairs) >= _ENOUGH_REWARDS:
            break
        is_lost |= not trace.reaches(len(episode))
    found = shifts.compare(pairs)
    if is_lost and found.rewards < shifts.MIN_REWARDS:
        why = "the emulator cannot replay its episodes"
        if console.is_other_rom(source.rom_md5):
            why += ", perhaps because it was made with another ROM (add --rom FILE)"
        return dataclasses.replace(found, words=why)
    return found


def _soon_rewarded(source: Source) -> Iterator[Episode]:
    """Episodes up to just after their first rewards, those with the fewest steps to a reward first."""
    lists = []
    for in_shard in episodes.by_shard(source, _SHARDS, _ROWS):
        if openings := [_opening(episode) for episode in in_shard if episode.columns.reward.any()]:
            lists.append(sorted(openings, key=_steps_per_reward))
    return episodes.in_turn(sorted(lists, key=lambda openings: _steps_per_reward(openings[0])))


def _opening(episode: Episode) -> Episode:
    rewarded = np.flatnonzero(episode.columns.reward)[:_REWARDS_EACH]
    return episode[: rewarded[-1] + shifts.MAX_SHIFT + 2]


def _steps_per_reward(episode: Episode) -> float:
    return len(episode) / int(np.count_nonzero(episode.columns.reward))
