"""Atari frames in the online replay, as the tiles of `data/tiles.py`, in a table of fixed size on the device.

A new frame goes whole into the table's first part. Every few hundred frames, the host replaces those by shared tiles,
so that a step does no more work than with raw frames. Frames share tiles within a block of a sixteenth of the replay.
A block's tiles lie on pages, which are free again once its last frame is overwritten. If frames repeat too little to
fit the table, further pages go to a file. Updates then wait for the host, but nothing is lost.
"""

import dataclasses
import functools
import heapq
import tempfile
from collections import deque
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coherl.batch import AnyArray, Spec
from coherl.data import tiles
from coherl.data.rows import GetFrames, Settle
from coherl.data.tiles import GRID, SIDE, TILE_BYTES, TILES_PER_FRAME
from coherl.replay import decoding
from coherl.support.messages import log

# With the index and the columns, 1,800 bytes a frame. Random play needs 0.1 tiles in Breakout, and 6 in Enduro. A
# default replay's table stays under 2 GiB, since a GPU's allocator rounds it up to a power of two.
_TILES_PER_ROW = 11
_FEWEST_TILES = 2**18  # small blocks share less
_PAGE_TILES, _BLOCKS, _NEW_FRAMES = 1024, 16, 512
_SLOT_BITS = 19  # the encoder's memory on the host is then at most 40 MB


class Overflow:
    """The pages that the table has no room for, in a nameless file. The lanes of a learner share it."""

    def __init__(self, folder: Path, most_pages: int) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  It lasts as long as the replay.
        self._file.truncate(most_pages * _PAGE_TILES * TILE_BYTES)  # which takes no space yet
        self._tiles = np.memmap(self._file, np.uint8, "r").reshape(-1, TILE_BYTES)
        self.free_pages = list(range(most_pages))

    @property
    def is_used(self) -> bool:
        return len(self.free_pages) * _PAGE_TILES < len(self._tiles)

    def write(self, number: int, values: np.ndarray) -> None:
        # Through the map, a full disk would kill the process.
        self._file.seek(number * TILE_BYTES)
        self._file.write(values.tobytes())
        self._file.flush()

    def __call__(self, numbers: AnyArray) -> np.ndarray:
        return np.asarray(self._tiles[np.maximum(np.asarray(numbers), 0)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiled:
    table: Array  # [tiles, 144]: those of the new frames, then the pages
    index: Array  # [rows, 49]; a number past the table is one in the overflow
    new_rows: Array  # [new frames] the row of each
    num_new: Array
    overflow: Overflow | None = dataclasses.field(default=None, metadata={"static": True})

    def with_frames(self, rows: Array, where: Array, frames: Array) -> "Tiled":
        """Puts each of `frames` [E, 84, 84] in the one of its `rows` [E, K] at which `where` holds, if any does."""
        is_given = where.any(axis=1)
        slots = self.num_new + jnp.cumsum(is_given) - 1
        numbers = slots[:, None] * TILES_PER_FRAME + jnp.arange(TILES_PER_FRAME)  # [E, 49]
        cut = frames.reshape(-1, GRID, SIDE, GRID, SIDE).swapaxes(2, 3).reshape(*numbers.shape, -1)
        return dataclasses.replace(
            self,
            table=put(self.table, numbers, is_given[:, None], cut),
            index=put(self.index, rows, where, numbers[:, None]),
            new_rows=put(self.new_rows, slots[:, None], where, rows),
            num_new=self.num_new + is_given.sum(),
        )

    def reader(self) -> tuple[GetFrames, Settle]:
        if self.overflow is None:
            return decoding.reader(tiles.Frames(self.table, self.index))

        def get_tiled(rows: Array) -> Array:
            numbers = self.index[rows]
            near, beyond = self.table[numbers], numbers - len(self.table)
            assert self.overflow is not None
            far = jax.pure_callback(self.overflow, near, beyond, vmap_method="expand_dims")
            return jnp.where(beyond[..., None] < 0, near, far)

        return get_tiled, decoding.in_order


def put(array: Array, places: Array, where: AnyArray, values: AnyArray) -> Array:
    """Sets `array[places]` where `where` holds."""
    values = jnp.asarray(values).astype(array.dtype)
    return array.at[jnp.where(where, places, len(array))].set(values, mode="drop")


def suits(spec: Spec, capacity: int, num_envs: int) -> bool:
    """Only Atari stacks frames. A small replay gains nothing, and could overwrite a frame that is still new."""
    return tiles.suits(spec) and spec.stack > 1 and capacity >= 16 * _most_new(num_envs)


def empty(capacity: int, num_rows: int, num_envs: int) -> Tiled:
    """For a ring that will use only its first `num_rows`."""
    new = _most_new(num_envs)
    shared = min(max(capacity * _TILES_PER_ROW, _FEWEST_TILES), num_rows * TILES_PER_FRAME)
    size = new * TILES_PER_FRAME + (shared // _PAGE_TILES + _BLOCKS) * _PAGE_TILES
    index = jnp.zeros((num_rows, TILES_PER_FRAME), jnp.int32)
    return Tiled(jnp.zeros((size, TILE_BYTES), jnp.uint8), index, jnp.zeros(new, int), jnp.int32(0))


def _most_new(num_envs: int) -> int:
    return max(_NEW_FRAMES, num_envs)


class Compressor:
    """The host's side of the stacked replays of some lanes. It keeps its own copy of the new frames."""

    def __init__(self, frames: Tiled, capacity: int, folder: Path) -> None:
        num_lanes, self._table_tiles, _ = frames.table.shape
        self._capacity, self._folder, self._most_new = capacity, folder, frames.new_rows.shape[1]
        first_page = self._most_new * TILES_PER_FRAME
        self._lanes = [
            _Lane(range(first_page, self._table_tiles, _PAGE_TILES)) for _ in range(num_lanes)
        ]
        self._overflow: Overflow | None = None

    def before_adding(self, frames: Tiled, lane: int, added: np.ndarray) -> Tiled:
        """Makes room for the frames [at most E, 84, 84] that a lane is about to be given. `frames` is donated."""
        own = self._lanes[lane]
        if own.num_new + len(added) > self._most_new:
            frames = self.write(frames, lane, None, np.concatenate(own.new))
            own.new, own.num_new = [], 0
        own.new.append(added)
        own.num_new += len(added)
        return frames

    def write(self, frames: Tiled, lane: int, rows: np.ndarray | None, pixels: np.ndarray) -> Tiled:
        """Gives `rows`, or else the new frames' rows, these `pixels`. They must come oldest first."""
        own = self._lanes[lane]
        if frames.overflow:  # a queued update may read a page that is about to be freed
            jax.block_until_ready(frames)
        self._turn_blocks(own)
        own.num_frames += len(pixels)
        numbers = []
        for start in range(0, len(pixels), own.encoder.max_frames):
            new_tiles, index = own.encoder.encode(pixels[start : start + own.encoder.max_frames])
            frames = self._append(frames, lane, new_tiles)
            numbers.append(np.array(own.pages)[index // _PAGE_TILES] + index % _PAGE_TILES)
        size = max(self._most_new, len(pixels))  # padded, to compile once
        rows = rows if rows is None else np.resize(rows, size)
        index = np.resize(np.concatenate(numbers), (size, TILES_PER_FRAME))
        frames = _set_index(frames, lane, rows, index, len(pixels))
        is_used = self._overflow is not None and self._overflow.is_used
        return dataclasses.replace(frames, overflow=self._overflow if is_used else None)

    def _turn_blocks(self, own: "_Lane") -> None:
        """Starts a new block if one is due, and frees the pages of those that are overwritten."""
        if own.num_frames - own.block_start >= self._capacity // _BLOCKS:
            own.blocks.append((own.num_frames, own.pages))
            own.start_block()
        while own.blocks and own.blocks[0][0] + self._capacity <= own.num_frames:
            for page in own.blocks.popleft()[1]:
                if self._overflow and page >= self._table_tiles:
                    beyond = (page - self._table_tiles) // _PAGE_TILES
                    heapq.heappush(self._overflow.free_pages, beyond)
                else:
                    own.free_pages.append(page)

    def _append(self, frames: Tiled, lane: int, new_tiles: np.ndarray) -> Tiled:
        own = self._lanes[lane]
        while len(new_tiles):
            offset = own.num_tiles % _PAGE_TILES
            if not offset:
                own.pages.append(own.free_pages.pop() if own.free_pages else self._overflow_page())
            part, new_tiles = np.split(new_tiles, [_PAGE_TILES - offset])
            first, own.num_tiles = own.pages[-1] + offset, own.num_tiles + len(part)
            if self._overflow and first >= self._table_tiles:
                self._overflow.write(first - self._table_tiles, part)
            else:
                padded = np.resize(part, (_PAGE_TILES, TILE_BYTES))
                frames = _set_tiles(frames, lane, first, padded, len(part))
        return frames

    def _overflow_page(self) -> int:
        if self._overflow is None:
            # At worst no tile repeats, in the replay and in the block on either side of it.
            most_frames = self._capacity + 2 * (self._capacity // _BLOCKS + self._most_new)
            most_pages = most_frames * TILES_PER_FRAME // _PAGE_TILES + 2 * _BLOCKS
            self._overflow = Overflow(self._folder, len(self._lanes) * most_pages)
            log.warning(
                "these frames compress too little for the replay's table, so the rest goes to disk and training is "
                "slower. With the memory for it, bind Online.compress_replay = False and resume."
            )
        return self._table_tiles + heapq.heappop(self._overflow.free_pages) * _PAGE_TILES


class _Lane:
    def __init__(self, pages: range) -> None:
        self.free_pages = list(reversed(pages))  # each by the number of its first tile
        self.blocks: deque[tuple[int, list[int]]] = deque()  # each one's last frame, and its pages
        self.new: list[np.ndarray] = []
        self.num_new = self.num_frames = 0
        self.start_block()

    def start_block(self) -> None:
        self.encoder, self.block_start = tiles.Encoder(slot_bits=_SLOT_BITS), self.num_frames
        self.pages: list[int] = []
        self.num_tiles = 0


@functools.partial(jax.jit, donate_argnums=0)
def _set_tiles(frames: Tiled, lane: int, first: int, values: Array, count: int) -> Tiled:
    places = jnp.arange(len(values))
    places = jnp.where(places < count, first + places, frames.table.shape[1])
    return dataclasses.replace(frames, table=frames.table.at[lane, places].set(values, mode="drop"))


@functools.partial(jax.jit, donate_argnums=0)
def _set_index(frames: Tiled, lane: int, rows: Array | None, index: Array, count: int) -> Tiled:
    rows = frames.new_rows[lane] if rows is None else rows
    rows = jnp.where(jnp.arange(len(rows)) < count, rows, frames.index.shape[1])
    index = frames.index.at[lane, rows].set(index, mode="drop")
    return dataclasses.replace(frames, index=index, num_new=frames.num_new.at[lane].set(0))
