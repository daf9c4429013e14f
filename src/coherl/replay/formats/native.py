"""coherl's own format as a source."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from coherl import games
from coherl.batch import Spec
from coherl.replay import store
from coherl.replay.formats.source import CHUNK_ROWS, Span, leading
from coherl.replay.rows import Rows

BLOCKS = 50  # stand in for DQN-Replay's 50 shards where data has none


@dataclass(frozen=True)
class Native:
    path: Path
    stored: store.Stored
    format: str = "coherl"

    @property
    def game(self) -> str | None:
        return self.stored.manifest["game"]

    @property
    def spec(self) -> Spec:
        return self.stored.spec

    def of_game(self, game: str) -> "Native":
        if self.game or not games.find(game):
            return self
        spec = replace(self.spec, num_actions=games.spec(game).num_actions)
        return replace(self, stored=replace(self.stored, manifest=self.stored.manifest | {"game": game}, spec=spec))

    def select(self, percent: float) -> list[Span]:
        rows, shard_rows = self.stored.manifest["rows"], self.stored.manifest["shard_rows"]
        if shard_rows:
            kind, edges = "shard", [0, *itertools.accumulate(shard_rows)]
        else:
            kind, edges = "block", [rows * block // BLOCKS for block in range(BLOCKS + 1)]
        spans: list[Span] = []
        for number, (start, stop) in enumerate(itertools.pairwise(edges)):
            if stop > start:
                joined = bool(spans) and spans[-1].stop == start  # real edges are already cut in the flags
                spans.append(Span(f"{kind} {number}", start, start + leading(stop - start, percent), joined))
        return spans

    def read(self, span: Span) -> Iterator[Rows]:
        for start in range(span.start, span.stop, CHUNK_ROWS):
            yield self.stored.rows(start, min(start + CHUNK_ROWS, span.stop))


def recognize(path: Path) -> Native | None:
    return Native(path, store.read(path)) if (path / store.MANIFEST).is_file() else None
