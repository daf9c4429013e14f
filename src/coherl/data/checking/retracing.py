"""Choosing logged episodes, and playing them again in the emulator. Only those whose start was logged can be.

Atari is deterministic but for sticky actions: where the action changes, the old one may stay for the first 1 to 4
of the step's frames. That delay is not logged, so we search for the delays that give the logged pictures.
"""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import ale_py
import numpy as np

from coherl import games
from coherl.data.checking import pictures
from coherl.data.formats.source import Source, Span
from coherl.data.rows import FINAL, FIRST, LAST, TERMINAL, Columns
from coherl.envs import variants
from coherl.envs.environment import FRAMES_PER_STEP, Environment
from coherl.envs.roms import RomPath

RATES = np.arange(100) / 100  # the sticky rates that we tell apart

_DELAYS = range(FRAMES_PER_STEP + 1)
# [delay, rate] the chance of each delay. After the longest, the old action is still held.
_CHANCES = np.array([RATES**n * (1 - RATES) ** (n < FRAMES_PER_STEP) for n in _DELAYS])
_DELAY_COST = -math.log(games.STICKY)  # for each frame: likelier delays are tried first
# What a step that matches is worth against that. With less, the search turns back sooner.
_STEP_GAIN = 0.5
_MEMORY_STEPS = 300  # how far it can turn back; each step holds on to some 8 kB states
_RESETS = 4  # some games open their first episodes differently from later ones
_ROUNDING = 1  # grey levels by which two libraries may shrink one screen differently
_JPEG_ROUNDING = 4
_HELD_STEPS, _STRETCH_STEPS = 4, 500  # of random play, which gets further if it holds each action


@dataclasses.dataclass(frozen=True)
class Episode:
    """An episode from its start, as far as we mean to replay it."""

    shards: np.ndarray  # [T] the name of each row's shard
    numbers: np.ndarray  # [T] and its number there
    columns: Columns

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> "Episode":
        return Episode(self.shards[rows], self.numbers[rows], self.columns.at(rows))

    def __str__(self) -> str:
        return f"the episode at row {self.numbers[0]:,} ({self.shards[0]})"

    @property
    def ends(self) -> bool:
        return bool(self.columns.flags[-1] & TERMINAL)

    def frames(self, source: Source) -> np.ndarray:
        shards = dict.fromkeys(self.shards.tolist())
        parts = (source.frames(shard, self.numbers[self.shards == shard]) for shard in shards)
        return np.concatenate(list(itertools.chain(*parts)))


def by_shard(source: Source, num_shards: int, max_rows: int) -> list[list[Episode]]:
    """For evenly spaced shards, the episodes that start in about the first `max_rows`."""
    spans = source.select(100)
    chosen = np.linspace(0, len(spans) - 1, min(num_shards, len(spans))).astype(int)
    return [_split(_leading_rows(source, spans[first:], max_rows)) for first in chosen]


def in_turn(lists: Iterable[Iterable[Episode]]) -> Iterator[Episode]:
    """One of each list, then the next of each, without repeats."""
    seen = set()
    for episode in itertools.chain(*itertools.zip_longest(*lists)):
        if episode is not None and str(episode) not in seen:
            seen.add(str(episode))
            yield episode


def _leading_rows(source: Source, spans: list[Span], max_rows: int) -> Episode:
    """From the start of `spans[0]`, and on into the spans that are joined to it."""
    shards: list[str] = []
    numbers, columns = [], []
    for span in [spans[0], *itertools.takewhile(lambda span: span.joined, spans[1:])]:
        head = dataclasses.replace(span, stop=min(span.stop, span.start + max_rows))
        its_numbers, its_columns = source.outline(head)
        shards += [span.shard] * len(its_numbers)
        numbers.append(its_numbers)
        columns.append(its_columns)
        if head != span or len(shards) >= max_rows:
            break
    rows = Episode(np.array(shards), np.concatenate(numbers), Columns.joined(columns))
    return rows[rows.columns.flags & FINAL == 0]  # the FIRST that follows still ends the episode


def _split(rows: Episode) -> list[Episode]:
    flags = rows.columns.flags
    edges = np.flatnonzero((flags[:-1] & LAST) | (flags[1:] & FIRST)) + 1
    pieces = (rows[start:stop] for start, stop in itertools.pairwise([0, *edges, len(rows)]))
    return [piece for piece in pieces if len(piece) > 1 and piece.columns.flags[0] & FIRST]


class Step(NamedTuple):
    """One step that the emulator played, and through `before` all that led to it."""

    before: "Step | None"
    delay: int  # in frames
    reward: int
    is_over: bool
    lost_life: bool


class Trace(NamedTuple):
    """As much of an episode as the emulator could follow."""

    end: "_Point | None"  # None if no episode opens with the first frame
    steps: list[Step]
    tries: int  # steps emulated, which is the work that it took

    @property
    def rewards(self) -> np.ndarray:
        return np.array([step.reward for step in self.steps], np.float32)

    def reaches(self, num_frames: int) -> bool:
        """Whether it leads from the first frame to the last of so many."""
        return len(self.steps) >= num_frames - 1


class _Point(NamedTuple):
    """A moment of play that fits the log so far."""

    state: ale_py.ALEState
    held: int  # the action that a delay would repeat
    num_steps: int = 0
    last: Step | None = None
    start: "_Point | None" = None


class Console:
    """An emulator that is stepped frame by frame. Its actions are the joystick's 18."""

    def __init__(self, game: str, rom: RomPath, camera: tuple[str, ...], **variant: Any) -> None:
        self._camera = camera
        environment = Environment(game, rom=str(rom) if rom else None, **variant)
        variants.require_variant(environment)
        self._ale = ale_py.ALEInterface()
        self._ale.setFloat("repeat_action_probability", 0)
        variants.load(self._ale, environment)
        # The joystick's action for each of the game's own.
        self.minimal_actions = np.array([a.value for a in self._ale.getMinimalActionSet()])
        # Each distinct state in which an episode may start, and its screen.
        self._openings: dict[bytes, tuple[ale_py.ALEState, np.ndarray]] = {}
        for _ in range(_RESETS):
            self._ale.reset_game()
            opening = self._ale.cloneState(), self._screen()
            self._openings.setdefault(self._ale.getRAM().tobytes(), opening)

    def retrace(
        self,
        frames: np.ndarray,
        actions: np.ndarray,
        patience: int,
        *,
        ends: bool = False,
        max_tries: float = math.inf,
        advance: Callable[[int], object] = int,
    ) -> Trace:
        """Follows an episode from its start, as far as it can, trying the likeliest delays first.

        Args:
            frames: [T, 84, 84].
            actions: [T], the one taken on each frame.
            patience: gives up after so many emulated steps that get no further.
            ends: whether the log has a game over after the last action. No frame shows what that action did,
                so only then is it played.
            max_tries: stops after so many emulated steps in all.
            advance: is told of each step gained.
        """
        starts = [
            _Point(state, int(held))
            for held in self.minimal_actions  # a reset does not let go of the last action
            for state, screen in self._openings.values()
            if self._shows(screen, frames[0])
        ]
        if not starts:
            return Trace(None, [], 0)
        self._wipe_screen()
        wanted, order = len(frames) - (not ends), itertools.count()
        queue: list[tuple[float, int, _Point, int]] = []

        def add(point: _Point, cost: float) -> None:
            for delay in _DELAYS if point.held != actions[point.num_steps] else [0]:
                heapq.heappush(queue, (cost + delay * _DELAY_COST, next(order), point, delay))

        for start in starts:
            add(start._replace(start=start), _DELAY_COST * (start.held != 0))
        best, seen = starts[0]._replace(start=starts[0]), set()
        tries = tries_at_best = 0
        while queue and tries < min(max_tries, tries_at_best + patience):
            cost, _, point, delay = heapq.heappop(queue)
            tries += 1
            action = int(actions[point.num_steps])
            step, screen = self._play(point, action, delay)
            count = point.num_steps + 1
            # A game over leaves no picture to compare. It fits only at the log's end, or a row before it.
            if step.is_over and count < len(frames) - 1:
                continue
            is_last = step.is_over or count == len(frames)
            if not is_last and not self._shows(screen, frames[count]):
                continue
            held = point.held if delay == FRAMES_PER_STEP else action
            reached = _Point(self._ale.cloneState(), held, count, step, point.start)
            if count > best.num_steps:
                advance(1)
                best, tries_at_best = reached, tries
                if count % _MEMORY_STEPS == 0:
                    queue[:] = sorted(e for e in queue if e[2].num_steps >= count - _MEMORY_STEPS)
            if count >= wanted and step.is_over == ends:
                best = reached
                break
            # Many delays lead to one state.
            key = hash((count, held, reached.state.serialize()))
            if not is_last and count < wanted and key not in seen:
                seen.add(key)
                add(reached, cost - _STEP_GAIN * (point.held != action))
        steps, last = [], best.last
        while last is not None:
            steps.append(last._replace(before=None))
            last = last.before
        return Trace(best, steps[::-1], tries)

    def sticky_evidence(self, trace: Trace, frames: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """[rates] the log-likelihood of each of `RATES`, from which delays give each step's picture."""
        evidence, point = np.zeros(len(RATES)), trace.end and trace.end.start
        self._wipe_screen()
        for count, (step, frame) in enumerate(zip(trace.steps, frames[1:], strict=False)):
            assert point is not None
            action = int(actions[count])
            # What was held before the first step is unknown, and a game over shows nothing.
            if point.held != action and count and not step.is_over:
                screens = (self._play(point, action, delay)[1] for delay in _DELAYS)
                fits = [self._shows(screen, frame) for screen in screens]
                with np.errstate(divide="ignore"):
                    evidence += np.log(_CHANCES[fits].sum(axis=0))
            self._play(point, action, step.delay)
            held = point.held if step.delay == FRAMES_PER_STEP else action
            point = _Point(self._ale.cloneState(), held)
        return evidence

    def random_play(self, num_steps: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Frames [T, 84, 84] and rewards [T] of stretches of play, each within an episode."""
        rng = np.random.default_rng(0)
        self._ale.reset_game()
        screen, frames, rewards = self._screen(), [], []
        actions = rng.choice(self.minimal_actions, num_steps // _HELD_STEPS)
        for action in actions.repeat(_HELD_STEPS):
            frames.append(pictures.frame(screen, self._camera))
            step, screen = self._play(_Point(self._ale.cloneState(), 0), int(action), 0)
            rewards.append(step.reward)
            if step.is_over or len(frames) == _STRETCH_STEPS:
                yield np.array(frames), np.array(rewards)
                frames, rewards = [], []
            if step.is_over:
                self._ale.reset_game()
                screen = self._screen()

    def is_about_to_end(self, trace: Trace) -> bool:
        """Whether one more step ends the episode."""
        assert trace.end is not None
        return any(self._play(trace.end, int(a), 0)[0].is_over for a in self.minimal_actions)

    def _play(self, point: _Point, action: int, delay: int) -> tuple[Step, np.ndarray]:
        ale = self._ale
        ale.restoreState(point.state)
        reward, lives, screens = 0, ale.lives(), []
        shown_frames = 2 if "pooled" in self._camera else 1
        for frame in range(FRAMES_PER_STEP):
            reward += ale.act(point.held if frame < delay else action)
            if frame >= FRAMES_PER_STEP - shown_frames:
                screens.append(self._screen())
        step = Step(point.last, delay, reward, ale.game_over(), ale.lives() < lives)
        return step, np.maximum(screens[0], screens[-1])

    def _wipe_screen(self) -> None:
        """A saved state lacks the screen, and Qbert's first frames do not draw over all of the old one."""
        self._ale.reset_game()

    def _screen(self) -> np.ndarray:
        return (
            self._ale.getScreenRGB() if "colour" in self._camera else self._ale.getScreenGrayscale()
        )

    def _shows(self, screen: np.ndarray, logged: np.ndarray) -> bool:
        is_lossy = "jpeg_before" in self._camera or "jpeg_after" in self._camera
        errors = np.abs(pictures.frame(screen, self._camera).astype(np.int16) - logged)
        return bool(errors.max() <= (_JPEG_ROUNDING if is_lossy else _ROUNDING))
