"""What `coherl data check` shows: do a log's frames, actions, rewards and game overs fit together?"""

import itertools
from typing import Any

import numpy as np

from coherl import games
from coherl.data.checking import retracing, rewards
from coherl.data.checking.retracing import Console, Episode, Trace
from coherl.data.formats.source import FULL_ACTION_SET, Source
from coherl.envs import roms
from coherl.envs.environment import MAX_EPISODE_STEPS, VARIANT
from coherl.errors import require
from coherl.support import progress

AGREE, DIFFER, UNKNOWN = "agree", "differ", "unknown"

_PATIENCE = 10_000  # emulated steps that get no further, before we give an episode up
_TRIAL_ROWS, _TRIAL_PATIENCE = 100, 500  # enough to tell which reading of the actions fits
_LOG_LIKELIHOOD_95 = 1.92  # half the 95th percentile of chi-squared with one degree of freedom
_FULL_SET = "numbered by the full set of 18, not by the game's minimal set"
# The ways to read the stored actions, and by how many rows each has them early. Training takes the first.
_READINGS = {AGREE: 0, _FULL_SET: 0, rewards.in_words(1): 1, rewards.in_words(-1): -1}


def check(source: Source, count: int, max_steps: int, rom: roms.RomPath = None) -> dict[str, Any]:
    """Replays up to `max_steps` of each of `count` episodes, spread over the data.

    Returns the fields of docs/data.md, `findings` as sentences, and `is_sound`: only what loading corrects differs.
    """
    require(source.game, f"The data in {source.path} does not tell its game. Add --game.")
    game = games.find(str(source.game))
    is_atari = game and source.spec.frame_shape == (84, 84)
    require(is_atari, f"{source.path} is data of {source.game}, and only Atari can be replayed.")
    variant = {name: source.protocol.get(name) for name in VARIANT}
    console = Console(str(game), rom, source.camera, **variant)
    chosen = _spread(source, count, max_steps)
    frames = [episode.frames(source) for episode in chosen]
    reading = _best_reading(console, chosen, frames)
    pairs, endings, findings, evidence = [], set(), [], []
    with progress.track(f"Replaying {game}", sum(map(len, chosen)), "steps") as advance:
        for episode, pictures in zip(chosen, frames, strict=True):
            taken = _joystick(console, episode, reading)
            trace = console.retrace(pictures, taken, _PATIENCE, ends=episode.ends, advance=advance)
            pairs.append((trace.rewards, episode.columns.reward))
            if trace.reaches(len(episode)):
                evidence.append(console.sticky_evidence(trace, pictures, taken))
                endings.add(_ending(console, episode, trace) if episode.ends else UNKNOWN)
            else:
                why = f"the emulator follows it for {len(trace.steps):,} of {len(episode):,} frames"
                if (opened := games.opened_by(pictures[:1])) and opened != game:
                    why = f"it opens as {opened} does, not as {game}"
                findings.append(f"Cannot replay {episode}: {why}.")
    if is_lost := bool(findings):
        cause = "damage, another ROM or protocol, or a game whose episodes depend on the one before"
        if source.rom_md5 not in (None, roms.md5(str(game), rom)):
            cause = f"a wrong ROM. Give --rom the file with MD5 {source.rom_md5}"
        findings.append(f"The likely cause is {cause}.")
    if evidence and reading != AGREE:
        findings.append(f"The actions are {reading}. Training would learn from wrong actions.")
    wrong_endings = sorted(endings - {AGREE, UNKNOWN})
    findings += [f"Game overs are {ending}." for ending in wrong_endings]
    found = rewards.compare(pairs)
    will_move = found.shift == 1 and source.rewards in ("unchecked", "undecided", "unknown")
    is_sound = not findings and (will_move or not (found.shift or found.differ))
    findings.append(f"Rewards: {found.words}.")
    if will_move:
        findings.append("Loading moves such rewards, unless Offline.align_rewards is False.")
    return {
        "format": source.format,
        "path": str(source.path),
        "game": source.game,
        "episodes": len(chosen),
        "episodes_replayed": len(evidence),
        "steps": sum(len(episode) - (not episode.ends) for episode in chosen),
        "steps_replayed": sum(len(paid) for paid, _ in pairs),
        "frames": DIFFER if is_lost else AGREE,
        "actions": reading if evidence else UNKNOWN,
        "rewards": _rewards_in_a_word(found),
        "reward_shift": found.shift,
        "rewards_compared": found.rewards,
        "game_overs": wrong_endings[0] if wrong_endings else AGREE if AGREE in endings else UNKNOWN,
        **_sticky_rate(sum(evidence, np.zeros(len(retracing.RATES)))),
        "is_sound": is_sound,
        "findings": findings,
    }


def _spread(source: Source, count: int, max_steps: int) -> list[Episode]:
    # The longest episode may be under way when a shard starts.
    lists = retracing.by_shard(source, count, MAX_EPISODE_STEPS + max_steps)
    # Those without a reward come last, since they cannot show a shift.
    lists = [sorted(each, key=lambda e: not e.columns.reward[:max_steps].any()) for each in lists]
    chosen = list(itertools.islice(retracing.in_turn(lists), count))
    require(chosen, f"No episode of two or more steps starts in {source.path}.")
    return [episode[: max_steps + 1] for episode in chosen]


def _joystick(console: Console, episode: Episode, reading: str) -> np.ndarray:
    rows = np.clip(np.arange(len(episode)) - _READINGS[reading], 0, len(episode) - 1)
    known = np.arange(FULL_ACTION_SET) if reading == _FULL_SET else console.minimal_actions
    return known.take(episode.columns.action[rows], mode="clip")


def _best_reading(console: Console, chosen: list[Episode], frames: list[np.ndarray]) -> str:
    """The first reading with which the start of every episode replays, or else with which most do."""
    scores = dict.fromkeys(_READINGS, 0)
    for reading in _READINGS:
        for episode, pictures in zip(chosen, frames, strict=True):
            start, taken = pictures[:_TRIAL_ROWS], _joystick(console, episode, reading)
            scores[reading] += console.retrace(start, taken, _TRIAL_PATIENCE).reaches(len(start))
        if scores[reading] == len(chosen):
            break
    return max(scores, key=scores.__getitem__)


def _rewards_in_a_word(found: rewards.RewardCheck) -> str:
    if found.shift is None:
        return DIFFER if found.differ else UNKNOWN
    return rewards.in_words(found.shift) if found.shift else AGREE


def _ending(console: Console, episode: Episode, trace: Trace) -> str:
    """How the game over that ends a replayed episode compares with the emulator's."""
    last = trace.steps[-1]
    if last.is_over:
        return AGREE if len(trace.steps) == len(episode) else rewards.in_words(-1)
    if len(episode) == MAX_EPISODE_STEPS:  # DQN-Replay stores its time limit as a game over
        return UNKNOWN
    if console.is_about_to_end(trace):
        return rewards.in_words(1)
    return f"stored where {'only a life is lost' if last.lost_life else 'the emulator plays on'}"


def _sticky_rate(evidence: np.ndarray) -> dict[str, Any]:
    """The likeliest rate, and the 95% interval of a likelihood-ratio test."""
    if np.allclose(evidence, evidence[0]):
        return {"sticky_rate": None, "sticky_interval": None}
    plausible = retracing.RATES[evidence >= evidence.max() - _LOG_LIKELIHOOD_95]
    return {
        "sticky_rate": float(retracing.RATES[evidence.argmax()]),
        "sticky_interval": [float(plausible[0]), float(plausible[-1])],
    }
