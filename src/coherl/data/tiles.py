"""Lossless compression of Atari frames that a device can decode with one gather.

A frame is cut into 49 tiles of 12 x 12. Each distinct tile is kept once, and a frame is 49 tile numbers.
"""

from typing import NamedTuple

import numpy as np

from coherl.batch import AnyArray, Spec

SIDE, GRID = 12, 7
TILES_PER_FRAME, TILE_BYTES = GRID * GRID, SIDE * SIDE
SLOT_BITS = 23  # an encoder remembers up to 2^22 tiles, which take 0.6 GB
MAX_TILES = 2**31 - 1  # tile numbers are int32
_WORDS = TILE_BYTES // 8
_MULTIPLIERS = np.random.default_rng(0).integers(2**63, size=_WORDS, dtype=np.uint64) * 2 + 1


class Frames(NamedTuple):
    """N frames, on the host or the device."""

    table: AnyArray  # [T, 12, 12] tiles; without an index, the [N, *frame] frames themselves
    index: AnyArray = None  # [N, 49] int32

    def get(self, rows: AnyArray) -> AnyArray:
        """[B, *frame] frames of `rows` [B]."""
        if self.index is None:
            return self.table[rows]
        tiles = self.table[self.index[rows]].reshape(-1, GRID, GRID, SIDE, SIDE)
        return _regroup(tiles).reshape(-1, GRID * SIDE, GRID * SIDE)

    def get_tiled(self, rows: AnyArray) -> AnyArray:
        """[B, 49, 144] frames with their pixels in the order of the tiles, which `untiled` restores. For JAX only."""
        numbers = self.index[rows].ravel()
        table = self.table.reshape(-1, TILE_BYTES)
        tiles = table.at[numbers].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return tiles.reshape(len(rows), TILES_PER_FRAME, TILE_BYTES)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)


def suits(spec: Spec) -> bool:
    return spec.frame_shape == (GRID * SIDE, GRID * SIDE) and spec.dtype == "uint8"


def untiled(pixels: AnyArray) -> AnyArray:
    """[B, 84, 84, ...] from [B, 49, 144, ...]."""
    rest = pixels.shape[3:]
    lines = pixels.reshape(-1, GRID, GRID, SIDE, SIDE, *rest).swapaxes(2, 3)
    return lines.reshape(-1, GRID * SIDE, GRID * SIDE, *rest)


def _regroup(pixels: AnyArray) -> AnyArray:
    """Swaps axes 2 and 3 of [B, 7, m, n, 12], which turns a frame's lines into tiles or back."""
    # NumPy moves a 12-byte line as one item several times faster.
    if isinstance(pixels, np.ndarray):
        return np.ascontiguousarray(pixels.view(f"V{SIDE}").swapaxes(2, 3)).view(np.uint8)
    return pixels.swapaxes(2, 3)


def _changed(pixels: np.ndarray) -> np.ndarray:
    """For frames [B, 7, 12, 7, 12]: [B, 49] whether each tile differs from the frame before. The first frame's do."""
    words = pixels.view(np.uint32)  # three to a tile's line
    differs = (words[1:] != words[:-1]).reshape(-1, SIDE, 3 * GRID)
    # 12 lines fold into 6, 3 and 1, and then 3 words into 1. `any` is several times slower along such short axes.
    differs = differs[:, :6] | differs[:, 6:]
    differs = differs[:, :3] | differs[:, 3:]
    differs = (differs[:, 0] | differs[:, 1] | differs[:, 2]).reshape(-1, TILES_PER_FRAME, 3)
    changed = np.ones((len(pixels), TILES_PER_FRAME), bool)
    changed[1:] = differs[..., 0] | differs[..., 1] | differs[..., 2]
    return changed


class Encoder:
    """Numbers tiles through an open-addressing hash table that compares tiles, not only their hashes.

    A half-full table is forgotten. Tiles that return are then stored again, which costs space but bounds the
    encoder's memory: data that never repeats ends up 3% larger than raw.
    """

    def __init__(self, stored_tiles: int = 0, slot_bits: int = SLOT_BITS) -> None:
        self._slot_bits = slot_bits
        self._base, self._count = stored_tiles, 0
        self._forget()

    def encode(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For frames [B, 84, 84]: the new tiles [T, 144] to append to the table, and the index [B, 49]."""
        pixels = np.ascontiguousarray(frames).reshape(-1, GRID, SIDE, GRID, SIDE)
        # Most tiles equal the one in their place a frame earlier, and need no look-up.
        changed = _changed(pixels)
        frame, row, column = np.nonzero(changed.reshape(-1, GRID, GRID))
        tiles = pixels.view(f"V{SIDE}")[frame, row, :, column].view(np.uint8)
        index = np.zeros(changed.shape, np.int32)
        new_tiles, index[changed] = self.number(tiles)
        changed_at = np.maximum.accumulate(changed * np.arange(len(pixels))[:, None], axis=0)
        return new_tiles, np.take_along_axis(index, changed_at, axis=0)

    def number(self, tiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For N tiles, at most as many as `max_frames` hold: the new ones [T, 144], and the number of each [N]."""
        if self._count + len(tiles) > len(self._known):
            self._forget()
        known_before = self._count
        numbers = self._base + self._intern(tiles.reshape(-1, TILE_BYTES).view(np.uint64))
        return self._known[known_before : self._count].view(np.uint8), numbers

    @property
    def max_frames(self) -> int:
        """The most frames that one call to `encode` takes."""
        return min(512, len(self._known) // TILES_PER_FRAME)

    def _forget(self) -> None:
        self._base, self._count = self._base + self._count, 0
        # Untouched pages of these cost no memory.
        self._slots = np.zeros(1 << self._slot_bits, np.int32)  # 1 + position in _known; 0 is free
        self._known = np.empty((len(self._slots) // 2, _WORDS), np.uint64)

    def _intern(self, tiles: np.ndarray) -> np.ndarray:
        if self._base + self._count + len(tiles) > MAX_TILES:
            raise OverflowError(f"A dataset holds at most {MAX_TILES:,} distinct tiles.")
        hashes = (tiles ^ (tiles >> 29)) @ _MULTIPLIERS
        slot = (hashes >> (64 - self._slot_bits)).astype(np.int64)
        positions, pending = np.empty(len(tiles), np.int64), np.arange(len(tiles))
        while len(pending):
            free = np.flatnonzero(self._slots[slot[pending]] == 0)
            claimed, claimant = np.unique(slot[pending[free]], return_index=True)
            self._known[self._count : self._count + len(claimed)] = tiles[free[claimant]]
            self._slots[claimed] = self._count + 1 + np.arange(len(claimed))
            self._count += len(claimed)
            positions[pending] = self._slots[slot[pending]] - 1
            in_slots = self._known.take(positions[pending], axis=0)
            differing = np.flatnonzero(in_slots != tiles) // _WORDS
            unlike = np.zeros(len(pending), bool)
            unlike[differing] = True
            pending, tiles = pending[unlike], tiles[unlike]
            slot[pending] = (slot[pending] + 1) % len(self._slots)
        return positions
