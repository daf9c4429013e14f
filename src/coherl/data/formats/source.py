"""The one interface that every format of logged play stands behind."""

import abc
import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from coherl import games
from coherl.batch import Spec
from coherl.data import steps
from coherl.data.rows import Columns

CHUNK_ROWS = 512  # readers hold about this many raw frames at a time
BLOCKS = 50  # stand in for DQN-Replay's 50 shards where data has none
FULL_ACTION_SET = 18

# Where RL Unplugged's rewards stand: as stored without a check, as stored after one that could not decide or that
# found them right, or moved one row later. "unknown" is of converted data that may or may not be RL Unplugged.
Rewards = Literal["unchecked", "undecided", "aligned", "moved", "unknown"]


@dataclass(frozen=True)
class Span:
    """Rows `start` to `stop - 1` of a shard, in the format's own numbering."""

    shard: str
    start: int
    stop: int
    joined: bool = False  # play runs on unbroken from the span before, so the two share no edge
    # (start, stop) of rows left out, ascending; an episode starts after each.
    gaps: tuple[tuple[int, int], ...] = ()

    @property
    def pieces(self) -> list[tuple[int, int]]:
        """(start, stop) of each unbroken run of rows."""
        edges = [self.start, *itertools.chain(*self.gaps), self.stop]
        return list(zip(edges[::2], edges[1::2], strict=True))

    @property
    def rows(self) -> int:
        return sum(stop - start for start, stop in self.pieces)

    def numbers(self) -> np.ndarray:
        """[rows] the number of each row."""
        return np.concatenate([np.arange(start, stop) for start, stop in self.pieces])


@dataclass(frozen=True, kw_only=True)
class Source(abc.ABC):
    """Logged play, opened and checked as far as its headers allow, but not yet read.

    Attributes:
        rom_md5: the ROM that made the data.
        protocol: how the data was played, by the fields of `Environment`, as far as it tells. A `sticky` of None
            says that it is unknown, and may not be the usual.
        spaces: its environment's own observations and actions, as `OwnSpaces.record` gives them.
        rewards: None unless the play came from RL Unplugged.
        camera: how Atari's frames were made of the screens: see `checking.pictures.frame`.
        shortfall: how the data is unfinished, as words to follow its path. Whoever trains on it must allow that.
    """

    format: str
    path: Path
    files: list[Path]
    game: str | None
    spec: Spec
    rom_md5: str | None = None
    protocol: dict[str, Any] = field(default_factory=dict)
    spaces: dict[str, Any] | None = None
    rewards: Rewards | None = None
    camera: tuple[str, ...] = ("pooled",)
    shortfall: str | None = None

    @abc.abstractmethod
    def select(self, percent: float | Fraction) -> list[Span]:
        """The leading `percent` of each shard's steps, in the order played. No row is in two spans."""

    @abc.abstractmethod
    def outline(self, span: Span) -> tuple[np.ndarray, Columns]:
        """The numbers and columns of a span's rows, without padding. The caller cuts the last row."""

    @abc.abstractmethod
    def frames(self, shard: str, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """In chunks, the frames of some of the rows that `outline` gave. `numbers` ascend."""

    def verify(self) -> None:
        """Checks every file whole. In a format of episodes, listing them does that."""
        self.select(100)

    def identity(self) -> object:
        """For JSON: what changes whenever the rows may have. It needs no reading."""
        return states_of(self.files)

    def of_game(self, game: str) -> "Source":
        """The same source, taken to be of `game` if the data does not say."""
        return self if self.game else replace(self, **published(games.find(game)))

    def with_rewards(self, rewards: Rewards) -> Self:
        return replace(self, rewards=rewards)

    def sample(self, num_shards: int, shard_rows: int) -> Self:
        """A part with at least so many shards and rows, if that is quicker to read than the whole."""
        return self


def published(game: str | None) -> dict[str, Any]:
    """The fields of a `Source` that follow from its game. A format that does not say holds the public Atari data."""
    return {
        "game": game,
        "spec": games.spec(game) if game else Spec(FULL_ACTION_SET),
        "rom_md5": game and games.public_rom_md5(game),
        "protocol": {"sticky": games.STICKY, "noop_frames": 0},
    }


def stamp(source: Source) -> str:
    """Changes when a file of the source is replaced or touched. Unlike a fingerprint, it needs no reading."""
    described = [state[:3] for state in states_of(source.files)]
    return hashlib.sha256(ascii(described).encode()).hexdigest()[:16]


def states_of(paths: list[Path]) -> list[tuple[str, int, int, int]]:
    """Stricter than `stamp`: the time of the last change also tells of a copy that kept its size and date."""
    stats = {str(path.resolve()): path.stat() for path in paths}
    return [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in sorted(stats.items())]


def leading(rows: int, percent: float | Fraction) -> int:
    """How many of a shard's rows `percent` keeps, rounded up.

    >>> leading(999_999, 5), leading(100, 7)
    (50000, 7)
    """
    return math.ceil(rows * Fraction(str(percent)) / 100)


def equal_blocks(num_steps: int) -> dict[str, int]:
    """The names and lengths in steps of the shards of data that has none of its own."""
    return {
        f"block {block}": num_steps * (block + 1) // BLOCKS - num_steps * block // BLOCKS
        for block in range(BLOCKS)
    }


def leading_spans(
    shard_steps: dict[str, int], percent: float | Fraction, flags: np.ndarray | None = None
) -> list[Span]:
    """`Source.select` for shards that are numbered straight through, and whose flags already cut real edges.

    `flags` are those of all rows, if the format has FINAL rows.
    """
    filled = {shard: count for shard, count in shard_steps.items() if count}
    starts = np.cumsum([0, *filled.values()])[:-1]
    stops = starts + [leading(count, percent) for count in filled.values()]
    if flags is not None:
        starts, stops = steps.row_of(starts, flags), steps.row_of(stops, flags)
    return [
        Span(shard, int(starts[n]), int(stops[n]), joined=bool(n and stops[n - 1] == starts[n]))
        for n, shard in enumerate(filled)
    ]


def by_episode(numbers: np.ndarray, starts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The number of each episode that these rows touch, and which of its rows. `starts` has each one's first row."""
    episodes, firsts = np.unique(np.searchsorted(starts, numbers, "right") - 1, return_index=True)
    for episode, rows in zip(episodes.tolist(), np.split(numbers, firsts[1:]), strict=True):
        yield episode, rows - starts[episode]


def in_chunks(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(CHUNK_ROWS, len(rows), CHUNK_ROWS))
