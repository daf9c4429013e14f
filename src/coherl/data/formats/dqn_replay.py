"""DQN-Replay (Agarwal et al. 2020), also as d4rl-atari renames it, and other checkpoints of Dopamine's buffer.

Each is a snapshot of a ring, an array to a file. Its `add_count` numbers the rows: row r lies at r mod capacity.
"""

import dataclasses
import functools
import pickletools
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from coherl import games
from coherl.data.formats import npy, streams
from coherl.data.formats.source import Source, Span, leading, published, states_of
from coherl.data.formats.streams import FIX
from coherl.data.rows import FIRST, LAST, Columns, flag
from coherl.errors import UserError, listed, require
from coherl.support import progress
from coherl.support.messages import log

PADDING_ROWS = 3  # all-zero rows before each episode
ARRAYS = ("observation", "action", "reward", "terminal")
EPISODE_ENDS = "episode_end_indices"  # newer Dopamine's record of time limits; DQN-Replay has none
_MAX_PICKLE_BYTES = 1 << 24
_CHANCE_REPEATS = 16  # so many rows of actions can equal the lap before by chance
_PUBLIC_CAPACITY, _PUBLIC_SHARDS = 1_000_000, 50
_D4RL_SHARDS = {1, 10, 50}  # d4rl-atari's mixed, medium and expert
_MAX_NAMED_SHARDS = 1000
_OPENING_ROWS = 4096  # how far into a file we look for the start of an episode

_NAMES = "|".join((*ARRAYS, "add_count", "invalid_range", EPISODE_ENDS))
_FILE_NAME = re.compile(rf"(?:\$?store\$?_)?({_NAMES})_ckpt\.([0-9]{{1,9}})(?:\.npy)?(?:\.gz)?")
_D4RL_FILE_NAME = re.compile(rf"({'|'.join(ARRAYS)})(?:\.npy)?(?:\.gz)?")

# Shard -> array -> file. Of two copies, the gzipped one wins, since an interrupted gunzip leaves a short one beside it.
_Paths = dict[int, dict[str, Path]]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    arrays: dict[str, npy.ArrayFile]
    add_count: int
    episode_ends: Path | None = None

    @property
    def capacity(self) -> int:
        return self.arrays["observation"].shape[0]

    @property
    def oldest(self) -> int:
        """Absolute number of the oldest row. Like Dopamine's sampler, we leave out the one at the cursor."""
        return max(self.add_count - self.capacity + 1, 0)

    def frames(self, start: int, stop: int, *, verify: bool = False) -> Iterator[np.ndarray]:
        """Frames by absolute number, across the array's end if need be."""
        while start < stop:
            row = start % self.capacity
            count = min(stop - start, self.capacity - row)
            yield from self.arrays["observation"].chunks(row, row + count, verify=verify)
            start, verify = start + count, False

    def columns(self) -> tuple[Columns, np.ndarray]:
        """The rows from `oldest` on, and which of them are padding."""
        action, reward, terminal = (self.arrays[name].whole() for name in ARRAYS[1:])
        cut = np.zeros(self.capacity, bool)
        if self.episode_ends:
            cut[read_episode_ends(self.episode_ends, self.capacity)] = True
        flags = flag(False, terminal != 0, cut)
        order = np.arange(self.oldest, self.add_count) % self.capacity
        # The row at the cursor still tells whether an episode ended on it.
        at_cursor = flags[self.add_count % self.capacity] if self.oldest > 0 else 0
        ended = np.append(at_cursor, flags[order]) & LAST > 0
        padding = np.zeros(len(ended), bool)
        for lag in range(1, PADDING_ROWS + 1):
            padding[lag:] |= ended[:-lag]
        padding = padding[1:]
        # The very first shard opens with padding; a closing one, in mid-episode.
        if self.oldest % self.capacity == 0:
            padding[:PADDING_ROWS] |= not any(chunk.any() for chunk in self.frames(0, PADDING_ROWS))
        first = np.zeros(len(order), bool)
        first[1:] = padding[:-1] & ~padding[1:]
        flags = flags[order] | flag(first, False, False)
        return Columns(action[order], reward[order], flags), padding

    def agrees_with(self, other: "Snapshot") -> np.ndarray:
        """[capacity] where the two hold the same action, reward and terminal."""
        if other.capacity != self.capacity:
            return np.zeros(self.capacity, bool)
        same = [self.arrays[name].whole() == other.arrays[name].whole() for name in ARRAYS[1:]]
        return np.all(same, axis=0)

    def cursor_after(self, before: "Snapshot") -> int | None:
        """The row from which this snapshot only repeats the lap `before`, if it does."""
        last = self.capacity - 1  # a full lap ends before this row
        cursor = int(np.flatnonzero(~self.agrees_with(before)[:last]).max(initial=-1)) + 1
        if last - cursor < _CHANCE_REPEATS:
            return None
        row = cursor  # new rows can follow that differ in their frames alone
        for ours, theirs in zip(self.frames(row, last), before.frames(row, last), strict=True):
            differs = np.flatnonzero((ours != theirs).any(axis=(1, 2)))
            if not len(differs):
                break
            cursor, row = row + int(differs[-1]) + 1, row + len(ours)
        return cursor if cursor < last else None


def open_snapshot(where: str, paths: dict[str, Path], lap: int | None = None) -> Snapshot:
    """Checks the headers. One that comes without add_count needs `lap`: which of the ring's laps it ends."""
    for name in ARRAYS if lap is not None else (*ARRAYS, "add_count"):
        require(name in paths, f"{where} lacks its {name} file. {FIX}")
    arrays = {name: npy.open_array(paths[name]) for name in ARRAYS}
    frames, action, *others = arrays.values()
    require(
        frames.shape[1:] == (84, 84) and frames.dtype == "u1" and frames.shape[0] > PADDING_ROWS,
        f"{where} holds {frames.dtype} observations of shape {frames.shape}, not 84 x 84 uint8 frames.",
    )
    capacity = frames.shape[0]
    for path, _, shape, _ in (action, *others):
        require(shape == (capacity,), f"{path} has shape {shape}, for {capacity:,} frames. {FIX}")
    require(action.dtype.kind in "iu", f"{action.path} holds actions that are not whole numbers.")
    if lap is not None:
        return Snapshot(arrays, (lap + 1) * capacity - 1)
    counter = npy.open_array(paths["add_count"])
    count = int(counter.whole()[0]) if counter.shape == () and counter.dtype.kind in "iu" else -1
    require(0 <= count < 2**62, f"{counter.path} is not a number of rows. {FIX}")
    return Snapshot(arrays, count, paths.get(EPISODE_ENDS))


def read_episode_ends(path: Path, capacity: int) -> list[int]:
    """The rows in a pickled set of integers. The pickle's instructions are only listed, never carried out."""
    with streams.opened(path) as file:
        content = file.read(_MAX_PICKLE_BYTES)
    problem = f"{path} is damaged, or is not a set of row numbers in at most {_MAX_PICKLE_BYTES:,} bytes. {FIX}"
    values: list[tuple[str, Any]]
    try:
        values = [(code.name, value) for code, value, _ in pickletools.genops(content)]
    except ValueError as error:
        raise UserError(problem) from error
    # A NumPy integer is pickled as its bytes, and brings plain integers along that only describe its type.
    rows = [int.from_bytes(value, "little") for code, value in values if code == "SHORT_BINBYTES"]
    rows = rows or [value for code, value in values if code.startswith("BININT")]
    require(all(isinstance(row, int) and 0 <= row < capacity for row in rows), problem)
    return rows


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
