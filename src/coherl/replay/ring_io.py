"""Moving one run's ring between the device and the host, a chunk at a time so that no second copy is ever held.

The rings of runs that train together are stacked: each array has the run's lane as its first axis.
"""

import functools
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from jax import Array

from coherl.backend import lanes
from coherl.batch import Spec
from coherl.data import store, tiles
from coherl.data.formats.source import CHUNK_ROWS
from coherl.data.rows import Rows
from coherl.replay.compressed import Compressor, Tiled
from coherl.replay.priorities import Priorities
from coherl.replay.ring import Ring
from coherl.support import files

_PRIORITIES = "priorities.safetensors"


def save(rings: Ring, lane: int, spec: Spec, folder: Path) -> None:
    """Writes a lane's rows as they lie, as a dataset."""
    small = jax.device_get(lanes.take(rings._replace(frames=None), lane))
    with store.Writer(folder, spec, game=None) as writer:
        for part in _chunks(np.arange(small.held_rows)):
            frames = _frames(rings.frames, lane, np.resize(part, CHUNK_ROWS))[: len(part)]
            writer.append(Rows(frames.reshape(-1, *spec.frame_shape), small.columns.at(part)))
        writer.commit({"cursor": small.cursor.tolist()})
    if small.priorities is not None:
        files.write_arrays(folder / _PRIORITIES, small.priorities._asdict())


def restore(rings: Ring, lane: int, folder: Path, compressor: Compressor | None = None) -> Ring:
    """Fills an empty lane from what `save` wrote. `rings` is donated."""
    stored = store.read(folder, verify_up_to_bytes=0)  # the checkpoint has checksums of its own
    held_rows, cursor = stored.manifest["rows"], np.ravel(stored.manifest["origin"]["cursor"])
    frames, columns = rings.frames, rings.columns
    for part in _chunks(np.roll(np.arange(held_rows), -cursor[0])):  # the oldest first
        padded = np.resize(part, CHUNK_ROWS)  # to compile once
        columns = _write(columns, (lane, padded), stored.columns.at(padded))
        if compressor:
            frames = compressor.write(frames, lane, part, stored.frames.get(part))
        else:
            pixels = stored.frames.get(padded).reshape(CHUNK_ROWS, -1)
            frames = _write(frames, (lane, padded), pixels)
        jax.block_until_ready(frames)
    ranking = rings.priorities and Priorities(**safetensors.numpy.load_file(folder / _PRIORITIES))
    return Ring(frames, columns, *_write(rings[2:], lane, (ranking, cursor, held_rows)))


def _chunks(numbers: np.ndarray) -> list[np.ndarray]:
    return [numbers[start : start + CHUNK_ROWS] for start in range(0, len(numbers), CHUNK_ROWS)]


def _frames(frames: Array | Tiled, lane: int, rows: np.ndarray) -> np.ndarray:
    if not isinstance(frames, Tiled):
        return np.asarray(_read(frames, lane, rows))
    numbers = _read(frames.index, lane, rows)
    found = np.asarray(_read(frames.table, lane, numbers))
    if frames.overflow:
        beyond = np.asarray(numbers) - frames.table.shape[1]
        found = np.where(beyond[..., None] < 0, found, frames.overflow(beyond))
    return tiles.untiled(found)


@jax.jit
def _read(arrays: Array, lane: int, numbers: Array) -> Array:
    return arrays[lane, numbers]


@functools.partial(jax.jit, donate_argnums=0)
def _write(arrays: lanes.Tree, where: object, values: lanes.Tree) -> lanes.Tree:
    return jax.tree.map(lambda array, value: array.at[where].set(value), arrays, values)
