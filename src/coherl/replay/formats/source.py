"""The one interface that every format of logged play stands behind."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Protocol

from coherl.batch import Spec
from coherl.replay.rows import Rows

CHUNK_ROWS = 2048  # readers hold about this many raw frames at a time


@dataclass(frozen=True)
class Span:
    """Rows `start` to `stop - 1` of a shard, in the format's own numbering."""

    shard: str
    start: int
    stop: int
    joined: bool = False  # play runs on unbroken from the span before, so the two share no edge


class Source(Protocol):
    """Logged play, opened and checked as far as its headers allow, but not yet read."""

    @property
    def format(self) -> str: ...

    @property
    def path(self) -> Path: ...

    @property
    def game(self) -> str | None: ...

    @property
    def spec(self) -> Spec: ...

    def of_game(self, game: str) -> "Source":
        """The same source, taken to be of `game` if the data does not say."""

    def select(self, percent: float) -> list[Span]:
        """The leading `percent` of each shard, in the order played. No row is in two spans."""

    def read(self, span: Span) -> Iterator[Rows]:
        """The span's rows in chunks, without padding. The caller cuts the last row."""


def leading(rows: int, percent: float) -> int:
    """How many of a shard's rows `percent` keeps, rounded up.

    >>> leading(999_999, 5), leading(100, 7)
    (50000, 7)
    """
    return math.ceil(rows * Fraction(str(percent)) / 100)
