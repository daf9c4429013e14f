"""What `coherl data check` shows: do a log's frames, actions, rewards and game overs fit together?"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np

from coherl import games
from coherl.data.checking import episodes, retracing, shifts
from coherl.data.checking.episodes import Episode
from coherl.data.checking.pictures import Camera
from coherl.data.checking.retracing import Console, Trace
from coherl.data.formats.source import FULL_ACTION_SET, Source
from coherl.envs.environment import MAX_EPISODE_STEPS
from coherl.envs.roms import RomPath
from coherl.errors import require
from coherl.support import progress

AGREE, DIFFER, UNKNOWN = "agree", "differ", "unknown"

_PATIENCE = 10_000  # emulated steps that get no further, before we give an episode up
_TRIAL_ROWS, _TRIAL_PATIENCE = 100, 500  # enough to tell which reading of the actions fits
_LOG_LIKELIHOOD_95 = 1.92  # half the 95th percentile of chi-squared with one degree of freedom


@dataclasses.dataclass(frozen=True)
class Report:
    fields: dict[str, Any]
    findings: list[str]  # sentences
    is_sound: bool  # nothing differs, or only what loading corrects


@dataclasses.dataclass(frozen=True)
class _Reading:
    """A way to understand the stored actions. The default is how training does."""

    shift: int = 0
    is_full_set: bool = False

    def __str__(self) -> str:
        if self.is_full_set:
            return "numbered by the full set of 18, not by the game's minimal set"
        return shifts.in_words(self.shift) if self.shift else AGREE

    def joystick(self, console: Console, episode: Episode) -> np.ndarray:
        rows = np.clip(np.arange(len(episode)) - self.shift, 0, len(episode) - 1)
        known = np.arange(FULL_ACTION_SET) if self.is_full_set else console.minimal_actions
        return known.take(episode.columns.action[rows], mode="clip")


class _Replay(NamedTuple):
    episode: Episode
    trace: Trace
    first_frame: np.ndarray
    sticky_evidence: np.ndarray  # [rates]

    @property
    def is_whole(self) -> bool:
        return self.trace.reaches(len(self.episode))


def check(source: Source, num_episodes: int, max_steps: int, rom: RomPath = None) -> Report:
    """Replays up to `max_steps` of each of some episodes, spread over the data."""
    require(source.game, f"The data in {source.path} does not tell its game. Add --game.")
    game = games.find(str(source.game))
    require(
        game and source.spec.frame_shape == (84, 84),
        f"The data in {source.path} is from {source.game}, and only Atari can be replayed.",
    )
    console = Console(str(game), rom, Camera.having(source.camera))
    chosen = _spread(source, num_episodes, max_steps)
    frames = [episode.frames(source) for episode in chosen]
    reading = _best_reading(console, chosen, frames)
    replays = []
    with progress.track(f"Replaying {game}", sum(map(len, chosen)), "steps") as advance:
        for episode, pictures in zip(chosen, frames, strict=True):
            taken = reading.joystick(console, episode)
            trace = console.retrace(pictures, taken, _PATIENCE, ends=episode.ends, advance=advance)
            evidence = console.sticky_evidence(trace, pictures, taken)
            replays.append(_Replay(episode, trace, pictures[0], evidence))
    return _report(source, console, reading, replays)


def _report(source: Source, console: Console, reading: _Reading, replays: list[_Replay]) -> Report:
    whole = [each for each in replays if each.is_whole]
    lost = [each for each in replays if not each.is_whole]
    rewards = shifts.compare([(e.trace.rewards, e.episode.columns.reward) for e in replays])
    endings = {_ending(console, each.episode, each.trace) for each in whole if each.episode.ends}
    wrong_endings = sorted(endings - {AGREE, UNKNOWN})

    findings = _why_lost(source, console, lost) if lost else []
    if whole and reading != _Reading():
        findings.append(f"The actions are {reading}. Training would learn from wrong actions.")
    findings += [f"Game overs are {ending}." for ending in wrong_endings]
    will_move = rewards.shift == 1 and source.rewards in ("unchecked", "undecided", "unknown")
    are_rewards_wrong = (rewards.shift or rewards.differ) and not will_move
    is_sound = not (findings or are_rewards_wrong)
    if whole or rewards.rewards:
        findings.append(f"Rewards: {rewards.words}.")
    if will_move:
        findings.append("Loading moves such rewards, unless Offline.align_rewards is False.")
    elif is_sound:
        findings.append("Nothing that was replayed differs from the emulator.")

    game_overs = AGREE if AGREE in endings else UNKNOWN
    fields = {
        "format": source.format,
        "path": str(source.path),
        "game": source.game,
        "episodes": len(replays),
        "episodes_replayed": len(whole),
        "steps": sum(len(each.episode) - (not each.episode.ends) for each in replays),
        "steps_replayed": sum(len(each.trace.steps) for each in replays),
        "frames": DIFFER if lost else AGREE,
        "actions": str(reading) if whole else UNKNOWN,
        "rewards": _rewards_in_a_word(rewards),
        "reward_shift": rewards.shift,
        "rewards_compared": rewards.rewards,
        "game_overs": wrong_endings[0] if wrong_endings else game_overs,
        **_sticky_rate([each.sticky_evidence for each in whole]),
    }
    return Report(fields, findings, is_sound)


def _spread(source: Source, count: int, max_steps: int) -> list[Episode]:
    # The longest episode may be under way when a shard starts.
    lists = episodes.by_shard(source, count, MAX_EPISODE_STEPS + max_steps)
    # Those without a reward come last, since they cannot show a shift.
    lists = [sorted(each, key=lambda e: not e.columns.reward[:max_steps].any()) for each in lists]
    chosen = list(itertools.islice(episodes.in_turn(lists), count))
    require(
        chosen, f"No episode of two or more steps starts in {source.path}: none can be replayed."
    )
    return [episode[: max_steps + 1] for episode in chosen]


def _best_reading(console: Console, chosen: list[Episode], frames: list[np.ndarray]) -> _Reading:
    """The first reading with which the start of every episode replays, or else with which most do."""
    scores = {}
    for reading in (_Reading(), _Reading(is_full_set=True), _Reading(1), _Reading(-1)):
        scores[reading] = 0
        for episode, pictures in zip(chosen, frames, strict=True):
            start, taken = pictures[:_TRIAL_ROWS], reading.joystick(console, episode)
            scores[reading] += console.retrace(start, taken, _TRIAL_PATIENCE).reaches(len(start))
        if scores[reading] == len(chosen):
            break
    return max(scores, key=scores.__getitem__)


def _rewards_in_a_word(found: shifts.RewardCheck) -> str:
    if found.shift is None:
        return DIFFER if found.differ else UNKNOWN
    return shifts.in_words(found.shift) if found.shift else AGREE


def _why_lost(source: Source, console: Console, lost: list[_Replay]) -> list[str]:
    if (opened := games.opened_by([lost[0].first_frame])) and opened != source.game:
        return [f"This is data of another game: it opens as {opened} does, not as {source.game}."]
    findings = []
    for episode, trace, *_ in lost:
        if trace.end is None:
            why = f"no episode of {source.game} opens with its first frame"
        elif console.is_about_to_end(trace):
            why = f"the game is over after step {len(trace.steps):,}, and the log goes on"
        else:
            why = f"the emulator follows it for {len(trace.steps):,} of {len(episode):,} frames"
        findings.append(f"Cannot replay {episode}: {why}.")
    if console.is_other_rom(source.rom_md5):
        cause = f"The likely cause is a wrong ROM: the data's has MD5 {source.rom_md5}. Name that file with --rom."
    else:
        cause = (
            "The data may be damaged, or made with another game, ROM, frame skip or preprocessing. Some games also "
            "carry their random numbers over from the episode before, and then sound data cannot be replayed either."
        )
    return [*findings, cause]


def _ending(console: Console, episode: Episode, trace: Trace) -> str:
    """How the game over that ends a replayed episode compares with the emulator's."""
    last = trace.steps[-1]
    if last.is_over:
        return AGREE if len(trace.steps) == len(episode) else shifts.in_words(-1)
    if len(episode) == MAX_EPISODE_STEPS:  # DQN-Replay stores its time limit as a game over
        return UNKNOWN
    if console.is_about_to_end(trace):
        return shifts.in_words(1)
    if last.lost_life:
        return "stored where only a life is lost"
    return "stored where the emulator plays on"


def _sticky_rate(each_episode: list[np.ndarray]) -> dict[str, Any]:
    """The likeliest rate, and the 95% interval of a likelihood-ratio test."""
    evidence = sum(each_episode, np.zeros(len(retracing.RATES)))
    if np.allclose(evidence, evidence[0]):
        return {"sticky_rate": None, "sticky_interval": None}
    plausible = retracing.RATES[evidence >= evidence.max() - _LOG_LIKELIHOOD_95]
    return {
        "sticky_rate": float(retracing.RATES[evidence.argmax()]),
        "sticky_interval": [float(plausible[0]), float(plausible[-1])],
    }
