"""One checkpoint of Dopamine's legacy circular buffer: a snapshot of a ring, an array to a file.

Its `add_count` gives each row an absolute number. Row r lies at r mod capacity in the arrays.
"""

import dataclasses
import pickletools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from coherl.data.formats import npy, streams
from coherl.data.formats.streams import FIX
from coherl.data.rows import LAST, Columns, flag
from coherl.errors import UserError, require

PADDING_ROWS = 3  # all-zero rows before each episode
ARRAYS = ("observation", "action", "reward", "terminal")
EPISODE_ENDS = "episode_end_indices"  # newer Dopamine's record of time limits; DQN-Replay has none
_MAX_PICKLE_BYTES = 1 << 24
_CHANCE_REPEATS = 16  # so many rows of actions can equal the lap before by chance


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
