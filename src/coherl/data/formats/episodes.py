"""RL Unplugged's Atari episodes (Gulcehre et al. 2020), one to a record, under their raw or TFDS names.

Rows are numbered straight through the episodes, in the order played, whatever order the files hold them in.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coherl import games
from coherl.data.formats import example, records, threads
from coherl.data.formats.source import (
    FULL_ACTION_SET,
    Rewards,
    Source,
    Span,
    by_episode,
    equal_blocks,
    in_chunks,
    leading_spans,
    listed,
    published,
)
from coherl.data.formats.streams import FIX
from coherl.data.rows import CUT, FIRST, TERMINAL, Columns, Rows, one_row_later
from coherl.errors import UserError, require
from coherl.support import progress


class _Keys(NamedTuple):
    format: str
    checkpoint: str
    episode: str
    observation: str
    action: str
    reward: str


_RAW = _Keys(
    "rl-unplugged", "checkpoint_idx", "episode_idx", "observations", "actions", "unclipped_rewards"
)
_OLDER_RAW = _RAW._replace(episode="episode_id")  # atari_episodes/, which has no checkpoints
_PREPARED = _Keys(
    "tfds", "checkpoint_id", "episode_id", "steps/observation", "steps/action", "steps/reward"
)


@dataclasses.dataclass(frozen=True)
class Episode:
    """All but the frames."""

    path: Path
    position: int
    checkpoint: int | None  # atari_episodes/ and rlu_atari before version 1.2.0 do not say
    number: int
    action: np.ndarray  # [T] uint8
    reward: np.ndarray  # [T] float32
    terminal: bool

    def columns(self, steps: np.ndarray, rewards: Rewards | None = None) -> Columns:
        flags = np.zeros(len(self.action), np.uint8)
        flags[0] = FIRST
        flags[-1] |= TERMINAL if self.terminal else CUT
        reward = one_row_later(self.reward, flags) if rewards == "moved" else self.reward
        return Columns(self.action[steps].astype(np.int32), reward[steps], flags[steps])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Episodes(Source):
    counts: dict[Path, int | None]  # how many episodes each file should hold, where that is known
    max_file_rows: float = math.inf  # a sample lists only the start of each file
    # Filled by the one pass over the files, and shared with the copies that `dataclasses.replace` makes.
    listing: list[Episode] = dataclasses.field(default_factory=list, repr=False, compare=False)

    def sample(self, num_shards: int, shard_rows: int) -> "Episodes":
        """The first episodes of evenly spaced files, which takes no pass over all."""
        paths = [path for path, count in self.counts.items() if count != 0]
        chosen = np.linspace(0, len(paths) - 1, min(num_shards, len(paths))).astype(int)
        counts = {paths[n]: self.counts[paths[n]] for n in chosen}
        return dataclasses.replace(self, counts=counts, max_file_rows=shard_rows, listing=[])

    def select(self, percent: float | Fraction) -> list[Span]:
        if self._index[0].checkpoint is None:
            return leading_spans(equal_blocks(int(self._edges[-1])), percent)
        checkpoints = itertools.groupby(self._index, lambda episode: episode.checkpoint)
        rows = {
            f"checkpoint {n}": sum(len(episode.action) for episode in group)
            for n, group in checkpoints
        }
        return leading_spans(rows, percent)

    def outline(self, span: Span) -> tuple[np.ndarray, Columns]:
        parts = [episode.columns(steps, self.rewards) for episode, steps in self._steps(span)]
        return span.numbers(), Columns.joined(parts)

    def read(self, span: Span) -> Iterator[Rows]:
        for path, group in itertools.groupby(self._steps(span), lambda part: part[0].path):
            parts = list(group)
            fetched = records.fetch(path, [episode.position for episode, _ in parts])
            for (episode, steps), record in zip(parts, fetched, strict=True):
                with _parsing(path):
                    features = example.Example(record)
                    pngs = features.strings(_keys(features, path).observation)
                    if len(pngs) != len(episode.action):
                        raise ValueError(
                            f"an episode has {len(episode.action):,} actions but {len(pngs):,} frames"
                        )
                    for chunk in in_chunks(steps):
                        frames = example.frames([pngs[step] for step in chunk])
                        yield Rows(frames, episode.columns(chunk, self.rewards))

    def _steps(self, span: Span) -> list[tuple[Episode, np.ndarray]]:
        return [(self._index[number], steps) for number, steps in by_episode(span, self._edges)]

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        return np.cumsum([0, *(len(episode.action) for episode in self._index)])

    @property
    def _index(self) -> list[Episode]:
        if not self.listing:
            self.listing[:] = self._list()
        return self.listing

    def _list(self) -> list[Episode]:
        """Every episode in the order played. No header gives a checkpoint's length, so this takes a whole pass."""
        with (
            progress.track(f"Listing {self.path.name}", len(self.counts), "files") as advance,
            threads.mapped(self._list_file, self.counts, advance) as lists,
        ):
            index = list(itertools.chain.from_iterable(lists))
        if any(episode.checkpoint is None for episode in index):
            return [dataclasses.replace(episode, checkpoint=None) for episode in index]
        index.sort(key=lambda episode: (episode.checkpoint, episode.number))
        for one, other in itertools.pairwise(index):
            require(
                (one.checkpoint, one.number) != (other.checkpoint, other.number),
                f"{one.path} and {other.path.name} both hold episode {one.number} of checkpoint {one.checkpoint}. "
                "Keep one copy of one run in a folder.",
            )
        return index

    def _list_file(self, path: Path, advance: progress.Advance) -> list[Episode]:
        episodes, rows = [], 0
        for position, record in records.scan(path):
            episodes.append(parse(record, path, position))
            advance(0)  # the chance to be stopped
            if (rows := rows + len(episodes[-1].action)) >= self.max_file_rows:
                advance(1)
                return episodes
        promised = self.counts[path]
        is_whole = bool(episodes) if promised is None else len(episodes) == promised
        of_all = f" of {promised:,}" if promised else ""
        require(is_whole, f"{path} is cut off: it holds {len(episodes):,} episodes{of_all}. {FIX}")
        advance(1)
        return episodes


def open_episodes(
    folder: Path,
    counts: dict[Path, int | None],
    game: str | None = None,
    missing: Iterable[str] = (),
) -> Episodes:
    """Looks at the first record, which tells the format and often the game. Files that are absent count as missing."""
    missing = (*missing, *(path.name for path in counts if not path.exists()))
    counts = {path: count for path, count in counts.items() if path.exists()}
    path = next((path for path, count in counts.items() if count != 0), None)
    if path is None:
        raise UserError(f"{folder} holds no episodes. {FIX}")
    with _parsing(path), contextlib.closing(records.scan(path)) as scanned:
        first = next(scanned, None)
        if first is None:
            raise UserError(f"{path} is cut off: it holds no episodes. {FIX}")
        features = example.Example(first[1])
        keys = _keys(features, path)
        opening = example.frames(features.strings(keys.observation)[:1])
    return Episodes(
        format=keys.format,
        path=folder,
        files=list(counts),
        rewards="unchecked",
        shortfall=f"lacks {listed(missing, 3)}. {FIX}" if missing else None,
        counts=counts,
        **published(games.opened_by(opening) or game or games.named_in(folder)),
    )


def first_episode(path: Path) -> Episode | None:
    """None unless a file of any name is RL Unplugged's. A TensorBoard log, say, is a TFRecord file too."""
    with contextlib.suppress(StopIteration), contextlib.closing(records.scan(path)) as scanned:
        if records.looks_like(path) and _holds_frames(record := next(scanned)[1]):
            return parse(record, path, 0)
    return None


def _holds_frames(record: bytes) -> bool:
    with contextlib.suppress(ValueError):
        features = example.Example(record)
        return any(key in features for key in (_RAW.observation, _PREPARED.observation, "o_tp1"))
    return False


def parse(record: bytes, path: Path, position: int) -> Episode:
    with _parsing(path):
        features = example.Example(record)
        keys = _keys(features, path)
        action, reward = features.integers(keys.action), features.floats(keys.reward)
        ended = _ended(features, keys)
        if not len(action) == len(reward) == len(ended) > 0:
            lengths = listed([len(action), len(reward), len(ended)])
            raise ValueError(f"an episode's lists have {lengths} steps")
        if action.min() < 0 or action.max() >= FULL_ACTION_SET:
            raise ValueError(f"its actions run from {action.min()} to {action.max()}")
        checkpoint = None
        if keys.checkpoint in features:
            checkpoint = features.integers(keys.checkpoint).item()
        number = features.integers(keys.episode).item()
    action, terminal = action.astype(np.uint8), bool(ended[-1])
    return Episode(path, position, checkpoint, number, action, reward, terminal)


def _ended(features: example.Example, keys: _Keys) -> np.ndarray:
    """[T] whether each step ends the game."""
    if keys is _PREPARED:  # TFDS shifts the discounts of an ended episode
        return features.integers("steps/is_terminal") != 0
    return features.floats("discounts") == 0


def _keys(features: example.Example, path: Path) -> _Keys:
    require(
        "o_tp1" not in features,
        f"{path} holds RL Unplugged's unordered single steps, which cannot give n-step returns.\n"
        "Get its episodes instead: the folder atari_episodes_ordered, or tfds:rlu_atari_checkpoints_ordered.",
    )
    keys = _PREPARED
    if _RAW.observation in features:
        keys = _OLDER_RAW if _OLDER_RAW.episode in features else _RAW
    require(
        keys.observation in features,
        f"{path} holds records, but not RL Unplugged's Atari episodes.",
    )
    return keys


@contextlib.contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"{path} is damaged, or is not Atari play: {error}. {FIX}") from error
