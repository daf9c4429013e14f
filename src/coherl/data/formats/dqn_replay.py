"""DQN-Replay (Agarwal et al. 2020), also as d4rl-atari renames it, and other checkpoints of Dopamine's buffer."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from coherl import games
from coherl.data.formats import npy, streams
from coherl.data.formats.snapshot import ARRAYS, EPISODE_ENDS, PADDING_ROWS, Snapshot, open_snapshot
from coherl.data.formats.source import Source, Span, leading, listed, published, states_of
from coherl.data.rows import FIRST, Columns
from coherl.support import progress
from coherl.support.messages import log

_PUBLIC_CAPACITY, _PUBLIC_SHARDS = 1_000_000, 50
_D4RL_SHARDS = {1, 10, 50}  # d4rl-atari's mixed, medium and expert
_MAX_NAMED_SHARDS = 1000
_OPENING_ROWS = 4096  # how far into a file we look for the start of an episode

_NAMES = "|".join((*ARRAYS, "add_count", "invalid_range", EPISODE_ENDS))
_FILE_NAME = re.compile(rf"(?:\$?store\$?_)?({_NAMES})_ckpt\.([0-9]{{1,9}})(?:\.npy)?(?:\.gz)?")
_D4RL_FILE_NAME = re.compile(rf"({'|'.join(ARRAYS)})(?:\.npy)?(?:\.gz)?")

# Shard -> array -> file. Of two copies, the gzipped one wins, since an interrupted gunzip leaves a short one beside it.
_Paths = dict[int, dict[str, Path]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DqnReplay(Source):
    found: dict[int, Snapshot]
    counted: bool  # whether the shards come with add_count

    def identity(self) -> object:
        ends = [shard.episode_ends for shard in self.found.values() if shard.episode_ends]
        counts = {number: shard.add_count for number, shard in self.found.items()}
        return [states_of([*self.files, *ends]), counts, self.counted]

    @functools.cached_property
    def shards(self) -> dict[str, Snapshot]:
        found = self.found if self.counted else _with_closing_cursor(self.found)
        return {f"shard {number}": shard for number, shard in found.items()}

    def select(self, percent: float | Fraction) -> list[Span]:
        """Spans count rows from the buffer's start: row r is at r mod capacity in the shard's arrays."""
        spans, before = [], None
        for name, shard in self.shards.items():
            start = _first_new_row(shard, before) if before else shard.oldest
            joined = percent == 100 and start > shard.oldest
            if percent < 100 and (start + 1) % shard.capacity == 0:
                start += 1  # the array's last row is not worth inflating the whole file for
            if start < shard.add_count:
                stop = start + leading(shard.add_count - start, percent)
                spans.append(Span(name, start, stop, joined))
            before = shard
        return spans

    def outline(self, span: Span) -> tuple[np.ndarray, Columns]:
        shard, numbers = self.shards[span.shard], span.numbers()
        columns, padding = shard.columns()
        numbers = numbers[~padding[numbers - shard.oldest]]
        return numbers, columns.at(numbers - shard.oldest)

    def frames(self, shard: str, numbers: np.ndarray) -> Iterator[np.ndarray]:
        if not len(numbers):  # a span may hold only padding
            return
        snapshot, row, stop = self.shards[shard], int(numbers[0]), int(numbers[-1]) + 1
        for frames in snapshot.frames(row, stop, verify=stop + PADDING_ROWS >= snapshot.add_count):
            kept = numbers[slice(*np.searchsorted(numbers, [row, row + len(frames)]))]
            if len(kept):
                yield frames if len(kept) == len(frames) else frames[kept - row]
            row += len(frames)

    def verify(self) -> None:
        def inflate(array: npy.ArrayFile, advance: progress.Advance) -> None:
            for chunk in array.chunks(0, array.shape[0], verify=True):
                advance(chunk.nbytes)

        arrays = [array for shard in self.found.values() for array in shard.arrays.values()]
        total = sum(array.dtype.itemsize * int(np.prod(array.shape)) for array in arrays)
        bar = progress.track("Verifying", total, "bytes")
        with streams.in_threads(inflate, arrays, bar) as done:
            list(done)


def _with_closing_cursor(shards: dict[int, Snapshot]) -> dict[int, Snapshot]:
    """Shards without add_count are taken for whole laps, but the last may be the closing one."""
    if len(shards) < 2:
        return shards
    *_, (_, before), (number, last) = shards.items()
    if last.oldest != before.add_count + 1 or (cursor := last.cursor_after(before)) is None:
        return shards
    return shards | {number: dataclasses.replace(last, add_count=cursor)}


def _first_new_row(shard: Snapshot, before: Snapshot) -> int:
    """Rows that two snapshots of one buffer share are kept once."""
    if shard.add_count < before.add_count:
        # DQN-Replay's closing shard stores its cursor as add_count. It is new unless no row was added.
        is_same_row = shard.add_count == before.add_count % before.capacity
        return shard.add_count if is_same_row and shard.agrees_with(before).all() else shard.oldest
    shared = np.arange(shard.oldest, max(before.add_count, shard.oldest)) % shard.capacity
    # With less overlap than this, the later snapshot cannot tell its padding.
    same_play = len(shared) >= PADDING_ROWS and shard.agrees_with(before)[shared].all()
    return before.add_count if same_play else shard.oldest


def holds(folder: Path) -> bool:
    return bool(_checkpoint_paths(folder) or _d4rl_paths(folder))


def recognize(folder: Path) -> DqnReplay | None:
    paths = _checkpoint_paths(folder)
    counted = bool(paths)
    paths = paths or _d4rl_paths(folder)
    if not paths:
        return None
    shards = {
        n: open_snapshot(f"Shard {n} in {folder}", paths[n], None if counted else n)
        for n in sorted(paths)
    }
    if not counted and max(shards) == _PUBLIC_SHARDS and _PUBLIC_SHARDS - 1 not in shards:
        log.warning("Shard 50 ends with older rows, which only shard 49 can tell from its own.")
    # Any file counts, even a temporary one.
    matches = (_FILE_NAME.search(file.name) for file in folder.iterdir())
    begun = {int(match[2]) for match in matches if match}
    return DqnReplay(
        format="dqn-replay",
        path=folder,
        files=[array.path for shard in shards.values() for array in shard.arrays.values()],
        shortfall=_shortfall(shards, begun, counted),
        found=shards,
        counted=counted,
        **published(games.opened_by(_opening(shards[min(shards)])) or games.named_in(folder)),
    )


def _shortfall(shards: dict[int, Snapshot], begun: set[int], counted: bool) -> str | None:
    """DQN-Replay's logger saves each full lap of its buffer, and closes with a partial one.

    Dopamine itself saves at any row, and keeps only its last few checkpoints.
    """
    if not counted and (len(shards) == 1 or shards.keys() <= _D4RL_SHARDS):
        return None
    first, last = min(shards), max(shards)
    if any((shard.add_count + 1) % _PUBLIC_CAPACITY == 0 for shard in shards.values()):
        first = min(first, 1)  # d4rl-atari has no shard 0
    expected = begun.union(range(first, min(last, first + _MAX_NAMED_SHARDS)))
    if missing := sorted(expected - shards.keys()):
        return f"lacks shard {listed(missing)}. {streams.FIX}"
    if last >= _PUBLIC_SHARDS - 1:
        return None
    shard = (shards if counted else _with_closing_cursor(shards))[last]
    laps, rest = divmod(shard.add_count + 1, shard.capacity)
    if laps > last and not rest:
        return f"ends at shard {last}, before its closing shard. Finish the download or logging."
    return None


def _checkpoint_paths(folder: Path) -> _Paths:
    paths: _Paths = {}
    for file in sorted(folder.iterdir()):
        if match := _FILE_NAME.fullmatch(file.name):
            paths.setdefault(int(match[2]), {})[match[1]] = file
    return paths


def _d4rl_paths(folder: Path) -> _Paths:
    """A folder to a shard, named by its number. `folder` may itself be one."""
    paths: _Paths = {}
    numbered = [child for child in streams.subfolders(folder) if child.name.isdecimal()]
    shards = numbered or [folder.absolute()]
    for shard in shards:
        for file in sorted(shard.iterdir()):
            if match := _D4RL_FILE_NAME.fullmatch(file.name):
                number = int(shard.name) if shard.name.isdecimal() and len(shard.name) < 10 else 1
                paths.setdefault(number, {})[match[1]] = file
    if paths and len(shards) > 1:  # an empty folder is a shard that lacks its files
        return {int(shard.name): {} for shard in shards if len(shard.name) < 3} | paths
    return paths


def _opening(shard: Snapshot) -> Iterator[np.ndarray]:
    """The first frame of an episode, if one starts early in the file."""
    starts = (shard.oldest + np.flatnonzero(shard.columns()[0].flags & FIRST)) % shard.capacity
    if (row := int(starts.min(initial=_OPENING_ROWS))) < _OPENING_ROWS:
        yield next(shard.frames(row, row + 1))[0]
