"""Holding logged play against the emulator: do its frames, actions, rewards and game overs fit together?"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from coherl import envs, games
from coherl.envs import retracing
from coherl.envs.pictures import Camera
from coherl.envs.retracing import Console, Trace
from coherl.envs.roms import RomPath
from coherl.errors import require
from coherl.replay.formats.source import FULL_ACTION_SET, Source, Span
from coherl.replay.rows import FIRST, LAST, TERMINAL, Columns
from coherl.support import progress

AGREE, DIFFER, UNKNOWN = "agree", "differ", "unknown"

_SHIFTS = range(-3, 4)  # by how many rows a column may be early; below 0 it is late
_MIN_REWARDS = 2  # on fewer, we name no shift
_PATIENCE = 10_000  # emulated steps that get no further, before we give an episode up
_TRIAL_STEPS = 100  # enough to tell which reading of the actions fits

# The short check is bounded by work, not by the clock, so that every machine comes to the same answer.
_SHORT_TRIES = 3500
_SHORT_PATIENCE = 500
_SHORT_SHARDS, _SHORT_ROWS = 5, 10_000  # where it looks for episodes with early rewards
_SHORT_EPISODES = 12
_SHORT_REWARDS_EACH, _SHORT_REWARDS = 3, 9


@dataclasses.dataclass(frozen=True)
class _Episode:
    """An episode from its start, as far as we mean to replay it."""

    shards: np.ndarray  # [T] the name of each row's shard
    numbers: np.ndarray  # [T] and its number there
    columns: Columns

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> "_Episode":
        columns = Columns(*(column[rows] for column in self.columns))
        return _Episode(self.shards[rows], self.numbers[rows], columns)

    def __str__(self) -> str:
        return f"the episode at row {self.numbers[0]:,} ({self.shards[0]})"

    @property
    def ends(self) -> bool:
        return bool(self.columns.flags[-1] & TERMINAL)

    def frames(self, source: Source) -> np.ndarray:
        shards = dict.fromkeys(self.shards.tolist())
        spans = (Span.of(shard, self.numbers[self.shards == shard]) for shard in shards)
        return np.concatenate([chunk.frames for span in spans for chunk in source.read(span)])


@dataclasses.dataclass(frozen=True)
class RewardCheck:
    shift: int | None  # rows by which the rewards are stored early; None if that is not known
    rewards: int  # how many the emulator paid
    words: str  # the finding, as the end of a sentence


@dataclasses.dataclass(frozen=True)
class Report:
    fields: dict[str, Any]
    findings: list[str]  # sentences
    is_sound: bool  # nothing differs, or only what loading mends


def check_rewards(source: Source, rom: RomPath = None) -> RewardCheck:
    """The short check: replays the starts of a few episodes, up to their first rewards."""
    if not source.game:
        return RewardCheck(None, 0, "the data does not tell its game (add --game)")
    console, tries_left = Console(source.game, rom, _camera(source)), _SHORT_TRIES
    compared: list[tuple[np.ndarray, np.ndarray]] = []
    is_lost = False
    for episode in itertools.islice(_with_early_rewards(source), _SHORT_EPISODES):
        if episode.columns.action.max() >= len(console.minimal_actions):
            return RewardCheck(None, 0, f"the data holds actions that {source.game} lacks")
        actions = console.minimal_actions[episode.columns.action]
        trace = console.retrace(
            episode.frames(source), actions, _SHORT_PATIENCE, max_tries=tries_left
        )
        compared.append((trace.rewards, episode.columns.reward))
        tries_left -= trace.tries
        is_lost |= len(trace.steps) < len(episode) - 1 and tries_left > 0
        if tries_left <= 0 or _paid(compared) >= _SHORT_REWARDS:
            break
    found = _compare_rewards(compared)
    if is_lost and found.rewards < _MIN_REWARDS:
        why = "the emulator cannot replay its episodes"
        if _has_other_rom(source, rom):
            why += ", perhaps because it was made with another ROM (add --rom FILE)"
        return dataclasses.replace(found, words=why)
    return found


def check(source: Source, num_episodes: int, max_steps: int, rom: RomPath = None) -> Report:
    """Replays up to `max_steps` of each of some episodes, spread over the data."""
    game = source.game and games.find(source.game)
    require(source.game, f"The data in {source.path} does not tell its game. Add --game.")
    require(
        game and source.spec.frame_shape == (84, 84),
        f"The data in {source.path} is from {source.game}, and only Atari can be replayed.",
    )
    assert game
    console = Console(game, rom, _camera(source))
    episodes = _spread(source, num_episodes, max_steps)
    require(
        episodes,
        f"No episode of two or more steps starts in {source.path}, so none can be replayed.",
    )
    frames = [episode.frames(source) for episode in episodes]
    reading = _best_reading(console, episodes, frames)
    actions = [reading.joystick(console, episode.columns.action) for episode in episodes]

    traces, evidence = [], np.zeros(len(retracing.RATES))
    with progress.track(f"Replaying {game}", sum(map(len, episodes)), "steps") as advance:
        for episode, pictures, taken in zip(episodes, frames, actions, strict=True):
            trace = console.retrace(pictures, taken, _PATIENCE, ends=episode.ends, advance=advance)
            evidence += console.sticky_evidence(trace, pictures, taken)
            traces.append(trace)

    findings = []
    pairs = list(zip(episodes, traces, strict=True))
    lost = [(episode, trace) for episode, trace in pairs if not _is_followed(episode, trace)]
    if lost:
        findings += _why_lost(source, console, lost, frames[0][0], rom)
    is_replayed = len(lost) < len(episodes)
    if is_replayed and reading != _Reading():
        findings.append(
            f"The actions are {reading}. Training would pair states with wrong actions."
        )
    rewards = _compare_rewards(
        [(trace.rewards, episode.columns.reward) for episode, trace in pairs]
    )
    rewards_word = _rewards_in_a_word(rewards, pairs)
    is_mended = rewards.shift == 1 and source.rewards in ("unchecked", "undecided")
    are_rewards_wrong = rewards_word not in (AGREE, UNKNOWN) and not is_mended
    endings = [_ending(console, *pair) for pair in pairs if _is_followed(*pair) and pair[0].ends]
    faults = sorted(set(endings) - {AGREE, UNKNOWN})
    findings += [f"Game overs are {fault}." for fault in faults]
    is_sound = not (findings or are_rewards_wrong)
    if is_replayed:
        findings.append(f"Rewards: {rewards.words}.")
    if is_mended:
        findings.append(
            "Loading RL Unplugged moves such rewards, unless Offline.align_rewards is False."
        )
    elif is_sound:
        findings.append("Nothing that was replayed differs from the emulator.")

    fields = {
        "format": source.format,
        "path": str(source.path),
        "game": game,
        "episodes": len(episodes),
        "episodes_replayed": len(episodes) - len(lost),
        "steps": sum(len(episode) - (not episode.ends) for episode in episodes),
        "steps_replayed": sum(len(trace.steps) for trace in traces),
        "frames": DIFFER if lost else AGREE,
        "actions": str(reading) if is_replayed else UNKNOWN,
        "rewards": rewards_word,
        "reward_shift": rewards.shift,
        "rewards_compared": rewards.rewards,
        "game_overs": faults[0] if faults else AGREE if AGREE in endings else UNKNOWN,
        **_sticky_rate(evidence if is_replayed else np.zeros(1)),
    }
    return Report(fields, findings, is_sound)


# Choosing episodes


def _episodes_from(source: Source, spans: list[Span], max_rows: int) -> list[_Episode]:
    """The episodes that start in the first rows of `spans[0]`. They run on into spans that are joined to it."""
    shards, numbers, columns = [], [], []
    for span in [spans[0], *itertools.takewhile(lambda span: span.joined, spans[1:])]:
        if len(shards) >= max_rows:
            break
        head = dataclasses.replace(span, stop=min(span.stop, span.start + max_rows))
        found = source.outline(head)
        shards += [span.shard] * len(found[0])
        numbers.append(found[0])
        columns.append(found[1])
        if head != span:
            break
    rows = _Episode(
        np.array(shards),
        np.concatenate(numbers),
        Columns(*map(np.concatenate, zip(*columns, strict=True))),
    )
    flags = rows.columns.flags
    edges = np.flatnonzero((flags[:-1] & LAST) | (flags[1:] & FIRST)) + 1
    pieces = (rows[start:stop] for start, stop in itertools.pairwise([0, *edges, len(rows)]))
    return [piece for piece in pieces if len(piece) > 1 and piece.columns.flags[0] & FIRST]


def _by_shard(source: Source, num_shards: int, max_rows: int) -> list[list[_Episode]]:
    """The leading episodes of evenly spaced shards."""
    spans = source.select(100)
    chosen = np.unique(np.linspace(0, len(spans) - 1, min(num_shards, len(spans))).astype(int))
    return [_episodes_from(source, spans[first:], max_rows) for first in chosen]


def _in_turn(lists: Iterable[list[_Episode]]) -> Iterator[_Episode]:
    """One of each list, then the next of each, without repeats."""
    seen = set()
    for episode in itertools.chain(*itertools.zip_longest(*lists)):
        if episode is not None and str(episode) not in seen:
            seen.add(str(episode))
            yield episode


def _spread(source: Source, count: int, max_steps: int) -> list[_Episode]:
    # The longest episode may be under way when a shard starts.
    found = _by_shard(source, count, envs.MAX_EPISODE_STEPS + max_steps)
    return [episode[:max_steps] for episode in itertools.islice(_in_turn(found), count)]


def _with_early_rewards(source: Source) -> Iterator[_Episode]:
    """Episodes up to just after their first rewards, those with the fewest steps to a reward first."""

    def opening(episode: _Episode) -> _Episode:
        rewarded = np.flatnonzero(episode.columns.reward)[:_SHORT_REWARDS_EACH]
        return episode[: rewarded[-1] + max(_SHIFTS) + 2]

    def steps_per_reward(episode: _Episode) -> float:
        return len(episode) / int(np.count_nonzero(episode.columns.reward))

    lists = [
        sorted((opening(e) for e in episodes if e.columns.reward.any()), key=steps_per_reward)
        for episodes in _by_shard(source, _SHORT_SHARDS, _SHORT_ROWS)
    ]
    return _in_turn(sorted(filter(None, lists), key=lambda found: steps_per_reward(found[0])))


# Actions


@dataclasses.dataclass(frozen=True)
class _Reading:
    """A way to understand the stored actions. The default is how training does."""

    shift: int = 0
    is_full_set: bool = False

    def __str__(self) -> str:
        if self.is_full_set:
            return "numbered by the full set of 18, not by the game's minimal set"
        return _shifted(self.shift) if self.shift else AGREE

    def joystick(self, console: Console, stored: np.ndarray) -> np.ndarray:
        rows = np.clip(np.arange(len(stored)) - self.shift, 0, len(stored) - 1)
        known = np.arange(FULL_ACTION_SET) if self.is_full_set else console.minimal_actions
        return known.take(stored[rows], mode="clip")


def _best_reading(console: Console, episodes: list[_Episode], frames: list[np.ndarray]) -> _Reading:
    """The first reading with which the start of every episode replays, or else the one that gets furthest."""
    scores = {}
    for reading in (_Reading(), _Reading(is_full_set=True), _Reading(1), _Reading(-1)):
        scores[reading] = 0
        for episode, pictures in zip(episodes, frames, strict=True):
            actions = reading.joystick(console, episode.columns.action)
            trace = console.retrace(pictures[:_TRIAL_STEPS], actions, _SHORT_PATIENCE)
            scores[reading] += _is_followed(episode[:_TRIAL_STEPS], trace)
        if scores[reading] == len(episodes):
            break
    return max(scores, key=scores.__getitem__)


# Rewards


def _paid(compared: list[tuple[np.ndarray, np.ndarray]]) -> int:
    return sum(int(np.count_nonzero(paid)) for paid, _ in compared)


def _fits(paid: np.ndarray, stored: np.ndarray, shift: int) -> bool:
    """Whether row t - `shift` holds what step t paid, as it is or clipped."""
    steps = np.arange(max(shift, 0), min(len(paid), len(stored) + shift))
    paid, stored = paid[steps], stored[steps - shift]
    return bool((stored == paid).all() or (stored == paid.clip(-1, 1)).all())


def _fitting_shifts(compared: list[tuple[np.ndarray, np.ndarray]]) -> list[int]:
    return [shift for shift in _SHIFTS if all(_fits(*pair, shift) for pair in compared)]


def _compare_rewards(compared: list[tuple[np.ndarray, np.ndarray]]) -> RewardCheck:
    """Each pair holds what the emulator paid for an episode's steps, and what its rows store."""
    count, shifts = _paid(compared), _fitting_shifts(compared)
    if not shifts:
        return RewardCheck(None, count, "they differ from the emulator's, and no shift explains it")
    if len(shifts) > 1 or count < _MIN_REWARDS:
        return RewardCheck(None, count, "the steps replayed hold too few distinct rewards to tell")
    (shift,) = shifts
    where = _shifted(shift) if shift else "stored on the steps that earn them"
    return RewardCheck(shift, count, f"all {count:,} that the emulator paid are {where}")


def _rewards_in_a_word(found: RewardCheck, pairs: list[tuple[_Episode, Trace]]) -> str:
    if found.shift is not None:
        return _shifted(found.shift) if found.shift else AGREE
    compared = [(trace.rewards, episode.columns.reward) for episode, trace in pairs]
    return UNKNOWN if _fitting_shifts(compared) else DIFFER


def _shifted(shift: int) -> str:
    """
    >>> _shifted(1), _shifted(-2)
    ('stored one row early', 'stored 2 rows late')
    """
    rows = "one row" if abs(shift) == 1 else f"{abs(shift)} rows"
    return f"stored {rows} {'early' if shift > 0 else 'late'}"


# Frames, game overs and sticky actions


def _is_followed(episode: _Episode, trace: Trace) -> bool:
    return len(trace.steps) >= len(episode) - 1


def _why_lost(
    source: Source,
    console: Console,
    lost: list[tuple[_Episode, Trace]],
    first_frame: np.ndarray,
    rom: RomPath,
) -> list[str]:
    if (opened := games.opened_by([first_frame])) and opened != source.game:
        return [f"This is data of another game: it opens as {opened} does, not as {source.game}."]
    findings = []
    for episode, trace in lost:
        if trace.end is None:
            why = f"no episode of {source.game} opens with its first frame"
        elif console.is_about_to_end(trace):
            why = f"the game is over after step {len(trace.steps):,}, and the log goes on"
        else:
            why = f"the emulator follows it for {len(trace.steps):,} of {len(episode):,} frames"
        findings.append(f"Cannot replay {episode}: {why}.")
    if _has_other_rom(source, rom):
        return [
            *findings,
            f"The likely cause is a wrong ROM: the data's has MD5 {source.rom_md5}. Name that file with --rom.",
        ]
    return [
        *findings,
        "The data may be damaged, or made with another game, ROM, frame skip or preprocessing. Some games also "
        "carry their random numbers over from the episode before, and then sound data cannot be replayed either.",
    ]


def _has_other_rom(source: Source, rom: RomPath) -> bool:
    return bool(source.rom_md5) and source.rom_md5 != envs.rom_md5(str(source.game), rom)


def _ending(console: Console, episode: _Episode, trace: Trace) -> str:
    """How the game over that ends a replayed episode compares with the emulator's."""
    last = trace.steps[-1]
    if last.is_over:
        return AGREE if len(trace.steps) == len(episode) else _shifted(-1)
    if len(episode) == envs.MAX_EPISODE_STEPS:  # DQN-Replay stores its time limit as a game over
        return UNKNOWN
    if console.is_about_to_end(trace):
        return _shifted(1)
    if last.lost_life:
        return "stored where only a life is lost"
    return "stored where the emulator plays on"


def _sticky_rate(evidence: np.ndarray) -> dict[str, Any]:
    """The likeliest rate, and the 95% interval of a likelihood-ratio test."""
    if np.allclose(evidence, evidence[0]):
        return {"sticky_rate": None, "sticky_interval": None}
    plausible = retracing.RATES[evidence >= evidence.max() - 1.92]
    return {
        "sticky_rate": float(retracing.RATES[evidence.argmax()]),
        "sticky_interval": [float(plausible[0]), float(plausible[-1])],
    }


def _camera(source: Source) -> Camera:
    known = {field.name for field in dataclasses.fields(Camera)}
    return Camera(**dict.fromkeys(known, False) | dict.fromkeys(known & set(source.camera), True))
