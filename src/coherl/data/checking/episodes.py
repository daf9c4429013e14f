"""Choosing the episodes to replay. Only those whose start was logged can be."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from coherl.data.formats.source import Source, Span
from coherl.data.rows import FINAL, FIRST, LAST, TERMINAL, Columns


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
