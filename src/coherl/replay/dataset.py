"""A fixed set of play, compressed and memory-mapped, whatever format it came from."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from coherl.batch import Batch, Spec
from coherl.errors import require
from coherl.replay import copying, formats, rows
from coherl.replay.formats.native import Native
from coherl.replay.formats.source import Source, Span
from coherl.replay.rows import FIRST, LAST, TERMINAL, Columns, Window
from coherl.replay.selection import Rule, Selection
from coherl.replay.tiles import Frames

_FINGERPRINT_FRAMES = 256
_SCAN_ROWS = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The selected rows of a source. `len()` is the number of frames."""

    format: str
    path: Path
    game: str | None
    percent: float
    spec: Spec = dataclasses.field(repr=False)
    spans: list[Span] = dataclasses.field(repr=False)
    frames: Frames = dataclasses.field(repr=False)
    columns: Columns = dataclasses.field(repr=False)
    # The part taken of the original data.
    selection: Selection = dataclasses.field(default_factory=Selection, repr=False)

    def __len__(self) -> int:
        return len(self.columns.flags)

    def transitions(
        self,
        n_step: int = 1,
        gamma: float = 0.99,
        *,
        batch_size: int = 256,
        clip_rewards: bool = True,
    ) -> Iterator[Batch]:
        """Each valid transition once, in the order played, as NumPy batches of up to `batch_size`."""
        require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}.")
        window = Window(self.spec.stack, n_step, gamma, clip_rewards)
        valid = self.transition_rows(window)
        for start in range(0, len(valid), batch_size):
            yield rows.transitions(
                self.frames.get, self.columns, valid[start : start + batch_size], window
            )

    def transition_rows(self, window: Window) -> np.ndarray:
        return self._rows_where(
            lambda block: rows.has_transition(self.columns.flags, block, window)
        )

    def state_rows(self) -> np.ndarray:
        return self._rows_where(
            lambda block: rows.has_state(self.columns.flags, block, self.spec.stack)
        )

    def states(self, state_rows: np.ndarray) -> np.ndarray:
        return rows.states(self.frames.get, self.columns.flags, state_rows, self.spec.stack)

    def episode_returns(self) -> np.ndarray:
        """The sum of stored rewards of each episode that is here from its start to its game over."""
        return episode_returns(self.columns.reward, self.columns.flags)

    @property
    def nbytes(self) -> int:
        return self.frames.nbytes + sum(column.nbytes for column in self.columns)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of every action, reward and flag and of evenly spaced frames. It ignores the encoding."""
        digest = hashlib.sha256()
        sample = np.linspace(0, len(self) - 1, _FINGERPRINT_FRAMES).astype(np.int64)
        for array in (*self.columns, self.frames.get(sample)):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:32]

    def record(self) -> dict[str, Any]:
        """Exactly which rows these are, for a run's folder."""
        return {
            "format": self.format,
            "path": str(self.path.absolute()),
            "percent": self.percent,
            "selection": dataclasses.asdict(self.selection),
            "frames": len(self),
            "fingerprint": self.fingerprint,
            "rows": [
                {"shard": span.shard, "start": start, "stop": stop}
                for span in self.spans
                for start, stop in span.pieces
            ],
        }

    def _rows_where(self, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        starts = range(0, len(self), _SCAN_ROWS)
        blocks = (
            np.arange(start, min(start + _SCAN_ROWS, len(self)), dtype=np.int32) for start in starts
        )
        return np.concatenate([block[test(block)] for block in blocks])


def episode_returns(reward: np.ndarray, flags: np.ndarray) -> np.ndarray:
    ends = np.flatnonzero(flags & LAST)
    starts = np.concatenate([[0], ends[:-1] + 1])
    whole = (flags[starts] & FIRST > 0) & (flags[ends] & TERMINAL > 0)
    return np.add.reduceat(reward, starts, dtype=np.float64)[whole]


def load(
    path: str | os.PathLike[str],
    percent: float = 100,
    *,
    selection: Rule = "rows",
    selection_seed: int = 0,
) -> Dataset:
    """Opens logged play in any known format.

    Args:
        path: a folder, or `tfds:NAME`.
        percent: how much of the original data to keep; by default, the start of each shard.
        selection: what `percent` counts. See docs/data.md.
        selection_seed: for the selections that draw at random.
    """
    return from_source(
        formats.open_source(path), percent, selection=selection, selection_seed=selection_seed
    )


def from_source(
    source: Source, percent: float, *, selection: Rule = "rows", selection_seed: int = 0
) -> Dataset:
    chosen = Selection(percent, selection, selection_seed)
    spans = chosen.spans(source)
    if (
        isinstance(source, Native)
        and sum(span.rows for span in spans) == source.stored.manifest["rows"]
    ):
        stored = source.stored
    else:
        stored = copying.temporary_copy(source, spans)
    return Dataset(
        format=source.format,
        path=source.path,
        game=source.game,
        percent=percent,
        spec=source.spec,
        spans=spans,
        frames=stored.frames,
        columns=stored.columns,
        selection=chosen.of_original(source),
    )
