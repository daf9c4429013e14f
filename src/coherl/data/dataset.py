"""A fixed set of play, compressed and memory-mapped, whatever format it came from; or an excerpt of one."""

import base64
import dataclasses
import functools
import hashlib
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coherl import games
from coherl.batch import Batch, Spec
from coherl.data import alignment, cache, copying, formats, rows, steps, store, tiles
from coherl.data.formats.native import Native
from coherl.data.formats.source import Rewards, Source, Span
from coherl.data.rows import Columns, Rows, Window
from coherl.data.selection import Rule, Selection
from coherl.errors import require
from coherl.support import progress

_FINGERPRINT_FRAMES = 256
_SCAN_ROWS = 1 << 20
Draw = Callable[[np.ndarray, int], np.ndarray]  # (rows, how many) -> the chosen rows, ascending


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The selected rows of a source. `len()` is the number of steps: it leaves FINAL rows out."""

    format: str
    path: Path
    game: str | None
    percent: float
    spec: Spec = dataclasses.field(repr=False)
    spans: list[Span] = dataclasses.field(repr=False)
    frames: tiles.Frames = dataclasses.field(repr=False)
    columns: Columns = dataclasses.field(repr=False)
    # The part taken of the original data.
    selection: Selection = dataclasses.field(default_factory=Selection, repr=False)
    rewards: Rewards | None = dataclasses.field(default=None, repr=False)
    # If this is an excerpt: the "frames", "fingerprint", "reward" and "flags" of the dataset that it stands for.
    whole: dict[str, Any] | None = dataclasses.field(default=None, repr=False)

    def __len__(self) -> int:
        return steps.count(self.columns.flags)

    def transitions(
        self,
        n_step: int = 1,
        gamma: float = 0.99,
        *,
        batch_size: int = 256,
        clip_rewards: bool | None = None,
    ) -> Iterator[Batch]:
        """Each valid transition once, in the order played, as NumPy batches of up to `batch_size`.

        `clip_rewards` clips each reward to [-1, 1]. None does so on Atari alone.
        """
        require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}.")
        if clip_rewards is None:
            clip_rewards = bool(games.find(self.game)) if self.game else tiles.suits(self.spec)
        window = Window(self.spec.stack, n_step, gamma, clip_rewards)
        valid = self.transition_rows(window)
        for start in range(0, len(valid), batch_size):
            numbers = valid[start : start + batch_size]
            yield rows.transitions(self.frames.get, self.columns, numbers, window)

    def transition_rows(self, window: Window) -> np.ndarray:
        flags = self.columns.flags
        return _rows_where(len(flags), lambda block: rows.has_transition(flags, block, window))

    def state_rows(self) -> np.ndarray:
        return state_rows(self.columns.flags, self.spec.stack)

    def states(self, state_rows: np.ndarray) -> np.ndarray:
        return rows.states(self.frames.get, self.columns.flags, state_rows, self.spec.stack)

    def episode_returns(self) -> np.ndarray:
        """The sum of stored rewards of each episode that is here from its start to its end."""
        return steps.episode_returns(self.columns.reward, self.columns.flags)

    def discounted_returns(
        self, state_rows: np.ndarray, gamma: float, *, clip: bool, are_early: bool = False
    ) -> np.ndarray:
        """As `steps.discounted_returns`, also of rewards that are a row early. An excerpt takes the whole's rows."""
        _, reward, flags = self.columns
        if self.whole:
            reward = np.frombuffer(_unpacked(self.whole["reward"]), "<f4")
            flags = np.frombuffer(_unpacked(self.whole["flags"]), np.uint8)
        reward = rows.one_row_later(reward, flags) if are_early else reward
        reward = np.clip(reward, -1, 1) if clip else reward
        return steps.discounted_returns(reward, flags, state_rows, gamma)

    @property
    def nbytes(self) -> int:
        return self.frames.nbytes + sum(column.nbytes for column in self.columns)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of every step's action, reward and flags, and of evenly spaced frames. It ignores the encoding."""
        if self.whole:
            return self.whole["fingerprint"]
        return fingerprint(self.columns, self.frames.get(fingerprint_rows(self.columns.flags)))

    def record(self) -> dict[str, Any]:
        """Exactly which rows these are, for a run's folder."""
        return {
            "format": self.format,
            "path": str(self.path.absolute()),
            "percent": self.percent,
            "selection": dataclasses.asdict(self.selection),
            "frames": self.whole["frames"] if self.whole else len(self),
            "rewards": self.rewards,
            "fingerprint": self.fingerprint,
            "rows": [
                {"shard": span.shard, "start": start, "stop": stop}
                for span in self.spans
                for start, stop in span.pieces
            ],
        }


def state_rows(flags: np.ndarray, stack: int) -> np.ndarray:
    return _rows_where(len(flags), lambda block: rows.has_state(flags, block, stack))


def _rows_where(count: int, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    starts = range(0, count, _SCAN_ROWS)
    blocks = (np.arange(start, min(start + _SCAN_ROWS, count), dtype=np.int32) for start in starts)
    return np.concatenate([block[test(block)] for block in blocks])


def fingerprint_rows(flags: np.ndarray) -> np.ndarray:
    spaced = np.linspace(0, steps.count(flags) - 1, _FINGERPRINT_FRAMES).astype(np.int64)
    return steps.row_of(spaced, flags)


def fingerprint(columns: Columns, frames: np.ndarray) -> str:
    """Of the steps' columns, and the frames of `fingerprint_rows`."""
    digest = hashlib.sha256()
    for array in (*steps.only(columns), frames):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def load(
    path: str | os.PathLike[str],
    percent: float = 100,
    *,
    selection: Rule = "rows",
    selection_seed: int = 0,
    align_rewards: bool = True,
    undecided_rewards: alignment.Answer | None = None,
    allow_missing_shards: bool = False,
) -> Dataset:
    """Opens logged play in any known format.

    Args:
        path: a folder, `tfds:NAME` or `minari:ID`.
        percent: how much of the original data to keep; by default, the start of each shard.
        selection: what `percent` counts. See docs/data.md.
        selection_seed: for the selections that draw at random.
        align_rewards: checks RL Unplugged's rewards in the emulator, and moves them if they are one row early.
        undecided_rewards: "move" or "keep", for when that check cannot decide. None stops there.
        allow_missing_shards: accepts an unfinished download or log.
    """
    source = formats.open_source(path)
    formats.require_all_shards(source, "set allow_missing_shards", is_allowed=allow_missing_shards)
    source = alignment.settled(
        source, align=align_rewards, undecided=undecided_rewards, setting="undecided_rewards"
    )
    return from_source(source, percent, selection, selection_seed)


def from_source(source: Source, percent: float, rule: Rule = "rows", seed: int = 0) -> Dataset:
    """With the rewards as `source` gives them."""
    chosen = Selection(percent, rule, seed)
    if isinstance(source, Native):
        spans = chosen.spans(source)
        if sum(span.rows for span in spans) == source.stored.manifest["rows"]:
            return of_stored(source, chosen, source.stored, spans)

    def write(writer: store.Writer) -> None:
        # Selecting may take a pass over all files, which a cached copy saves.
        copying.copy(source, spans if isinstance(source, Native) else chosen.spans(source), writer)

    # The words for a selection round its percentage.
    return of_stored(source, chosen, cache.dataset(source, str(chosen), float(percent), write))


def of_stored(
    source: Source, chosen: Selection, stored: store.Stored, spans: list[Span] | None = None
) -> Dataset:
    """A copy needs no `spans`: it tells which of the source it was made of."""
    spans = spans or [
        Span(**span | {"gaps": tuple(map(tuple, span["gaps"]))})
        for span in stored.manifest["origin"]["rows"]
    ]
    return Dataset(
        format=source.format,
        path=source.path,
        game=source.game,
        percent=chosen.percent,
        spec=source.spec,
        spans=spans,
        frames=stored.frames,
        columns=stored.columns,
        selection=chosen.of_original(source),
        rewards=source.rewards,
    )


class Excerpt(NamedTuple):
    dataset: Dataset  # its `record` is that of the whole
    rows: np.ndarray  # only the states and next states of these may be read
    rows_in_whole: np.ndarray


def excerpt(source: Source, percent: float, count: int, draw: Draw) -> Excerpt:
    """The states that `draw` takes from `from_source(source, percent)`, without storing all the other frames."""
    chosen = Selection(percent)
    if isinstance(source, Native) and percent == 100:  # it is mapped, so nothing is decoded
        whole = from_source(source, percent)
        rows = draw(whole.state_rows(), count)
        return Excerpt(whole, rows, rows)

    write = functools.partial(_write_excerpt, source, chosen, count, draw)
    about = f"{count:,} states to probe and their returns, of {chosen}"
    stored = cache.dataset(source, about, float(percent), write)
    origin = stored.manifest["origin"]
    part = dataclasses.replace(of_stored(source, chosen, stored), whole=origin["whole"])
    return Excerpt(part, np.array(origin["drawn"]), np.array(origin["drawn_in_whole"]))


def _write_excerpt(
    source: Source, chosen: Selection, count: int, draw: Draw, writer: store.Writer
) -> None:
    spans = chosen.spans(source)
    outlines = copying.outlines(source, spans)
    edges = np.cumsum([0, *(len(part.flags) for part in outlines)])
    columns = Columns.joined(outlines)
    drawn = draw(state_rows(columns.flags, source.spec.stack), count)
    sampled = fingerprint_rows(columns.flags)
    around = drawn[:, None] + np.arange(1 - source.spec.stack, 2)  # a state's frames, and the next
    # Reading up to each shard's last row also checks its file's checksum.
    needed = np.concatenate([around.ravel(), sampled, edges[1:] - 1])
    wanted = np.unique(needed.clip(0, edges[-1] - 1))

    sampled_frames: dict[int, np.ndarray] = {}
    with progress.track(f"Reading {source.path.name}", len(wanted), "frames") as advance:
        for span, start, stop in zip(spans, edges, edges[1:], strict=False):
            inside = wanted[(start <= wanted) & (wanted < stop)]
            if not len(inside):
                continue
            numbers = source.outline(span)[0][inside - start]
            for frames in source.frames(span.shard, numbers):
                rows = wanted[writer.rows :][: len(frames)]
                is_sampled = np.isin(rows, sampled)
                sampled_frames |= dict(zip(rows[is_sampled], frames[is_sampled], strict=True))
                writer.append(Rows(frames, columns.at(rows)))
                advance(len(frames))
    digest = fingerprint(columns, np.array([sampled_frames[row] for row in sampled]))
    origin = {
        "rows": [dataclasses.asdict(span) for span in spans],
        "whole": {
            "frames": steps.count(columns.flags),
            "fingerprint": digest,
            "reward": _packed(columns.reward.astype("<f4")),
            "flags": _packed(columns.flags.astype(np.uint8)),
        },
        "drawn": np.searchsorted(wanted, drawn).tolist(),
        "drawn_in_whole": drawn.tolist(),
    }
    writer.commit(origin)


def _packed(column: np.ndarray) -> str:
    """As text for a manifest. Rewards and flags are nearly all zeros, so this is small."""
    return base64.b64encode(zlib.compress(column.tobytes())).decode()


def _unpacked(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))
