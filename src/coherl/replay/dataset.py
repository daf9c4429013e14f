"""A fixed set of play, compressed and memory-mapped, whatever format it came from."""

import dataclasses
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from coherl import progress
from coherl.batch import Batch, Spec
from coherl.errors import require
from coherl.replay import formats, rows, store
from coherl.replay.formats.native import Native
from coherl.replay.formats.source import Source, Span
from coherl.replay.rows import CUT, FIRST, LAST, TERMINAL, Columns, Rows, Window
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

    def __len__(self) -> int:
        return len(self.columns.flags)

    def transitions(
        self, n_step: int = 1, gamma: float = 0.99, *, batch_size: int = 256, clip_rewards: bool = True
    ) -> Iterator[Batch]:
        """Each valid transition once, in the order played, as NumPy batches of up to `batch_size`."""
        require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}.")
        window = Window(self.spec.stack, n_step, gamma, clip_rewards)
        valid = self.transition_rows(window)
        for start in range(0, len(valid), batch_size):
            yield rows.transitions(self.frames.get, self.columns, valid[start : start + batch_size], window)

    def transition_rows(self, window: Window) -> np.ndarray:
        return self._rows_where(lambda block: rows.has_transition(self.columns.flags, block, window))

    def state_rows(self) -> np.ndarray:
        return self._rows_where(lambda block: rows.has_state(self.columns.flags, block, self.spec.stack))

    def states(self, state_rows: np.ndarray) -> np.ndarray:
        return rows.states(self.frames.get, self.columns.flags, state_rows, self.spec.stack)

    def episode_returns(self) -> np.ndarray:
        """The sum of stored rewards of each episode that is here from its start to its game over."""
        flags = self.columns.flags
        ends = np.flatnonzero(flags & LAST)
        starts = np.concatenate([[0], ends[:-1] + 1])
        whole = (flags[starts] & FIRST > 0) & (flags[ends] & TERMINAL > 0)
        return np.add.reduceat(self.columns.reward, starts, dtype=np.float64)[whole]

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
            "frames": len(self),
            "fingerprint": self.fingerprint,
            "rows": [{"shard": span.shard, "start": span.start, "stop": span.stop} for span in self.spans],
        }

    def _rows_where(self, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        starts = range(0, len(self), _SCAN_ROWS)
        blocks = (np.arange(start, min(start + _SCAN_ROWS, len(self)), dtype=np.int32) for start in starts)
        return np.concatenate([block[test(block)] for block in blocks])


def load(path: str | os.PathLike[str], percent: float = 100) -> Dataset:
    """Opens logged play in any known format, keeping the leading `percent` of each shard."""
    return from_source(formats.open_source(path), percent)


def from_source(source: Source, percent: float) -> Dataset:
    require(0 < percent <= 100, f"percent must be above 0 and at most 100, not {percent}.")
    spans = source.select(percent)
    if isinstance(source, Native) and percent == 100:
        stored = source.stored
    else:
        # A map outlives its file's name, so this leaves nothing behind, and the system can page it out.
        with tempfile.TemporaryDirectory(prefix="coherl-") as scratch:
            write(source, spans, Path(scratch))
            stored = store.read(Path(scratch), verify_up_to_bytes=0)
    return Dataset(source.format, source.path, source.game, percent, source.spec, spans, stored.frames, stored.columns)


def write(source: Source, spans: list[Span], folder: Path) -> None:
    """Copies spans into coherl's format, a chunk at a time."""
    shard_rows = []
    total_rows = sum(span.stop - span.start for span in spans)
    with (
        store.Writer(folder, source.spec, source.game) as writer,
        progress.track(f"Reading {source.path.name}", total_rows, "frames") as advance,
    ):
        for number, span in enumerate(spans):
            rows_before = writer.rows
            runs_on = number + 1 < len(spans) and spans[number + 1].joined
            for chunk in _chunks(source, span, cut=not runs_on):
                writer.append(chunk)
                advance(len(chunk.frames))
            shard_rows.append(writer.rows - rows_before)
        require(writer.rows, f"The selected part of {source.path} holds no frames. Raise --percent.")
        origin = {"converted_from": source.format, "rows": [dataclasses.asdict(span) for span in spans]}
        writer.commit(origin, shard_rows)


def _chunks(source: Source, span: Span, cut: bool) -> Iterator[Rows]:
    """A span's chunks, checked. With `cut`, the very last row is marked as an edge."""
    held = None
    for chunk in source.read(span):
        if len(chunk.frames):
            action, reward, _ = chunk.columns
            where = f"{span.shard} of {source.path}"
            require(np.isfinite(reward).all(), f"A reward in {where} is NaN or infinite: the data is damaged.")
            require(
                action.min() >= 0 and action.max() < source.spec.num_actions,
                f"Actions in {where} run from {action.min()} to {action.max()}, but "
                f"{source.game or 'Atari'} has {source.spec.num_actions}. Is this data of another game?",
            )
            if held is not None:
                yield held
            held = chunk
    if held is not None:
        if cut and not held.columns.flags[-1] & LAST:
            held.columns.flags[-1] |= CUT
        yield held
