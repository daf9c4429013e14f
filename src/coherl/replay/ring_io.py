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
from coherl.data import store
from coherl.data.formats.source import CHUNK_ROWS
from coherl.data.rows import Rows
from coherl.replay.priorities import Priorities
from coherl.replay.ring import Ring
from coherl.support import files

_PRIORITIES = "priorities.safetensors"


def save(rings: Ring, lane: int, spec: Spec, folder: Path) -> None:
    """Writes a lane's rows as they lie, compressed."""
    small = jax.device_get(lanes.take(rings._replace(frames=None), lane))
    with store.Writer(folder, spec, game=None) as writer:
        for numbers in _chunks(int(small.held_rows)):
            part = np.unique(numbers)
            frames = np.asarray(_read(rings.frames, lane, numbers)).reshape(-1, *spec.frame_shape)
            writer.append(Rows(frames[: len(part)], small.columns.at(part)))
        writer.commit({"cursor": int(small.cursor)})
    if small.priorities is not None:
        files.write_arrays(folder / _PRIORITIES, small.priorities._asdict())


def restore(rings: Ring, lane: int, folder: Path) -> Ring:
    """Fills an empty lane from what `save` wrote. `rings` is donated."""
    stored = store.read(folder, verify_up_to_bytes=0)  # the checkpoint has checksums of its own
    held_rows = stored.manifest["rows"]
    for numbers in _chunks(held_rows):
        frames, columns = stored.rows(numbers[0], numbers[-1] + 1)
        places = numbers - numbers[0]
        values = frames[places].reshape(len(places), -1), columns.at(places)
        written = _write((rings.frames, rings.columns), (lane, numbers), values)
        frames, columns = jax.block_until_ready(written)
        rings = rings._replace(frames=frames, columns=columns)
    ranking = rings.priorities and Priorities(**safetensors.numpy.load_file(folder / _PRIORITIES))
    rest = ranking, stored.manifest["origin"]["cursor"], held_rows
    return Ring(rings.frames, rings.columns, *_write(rings[2:], lane, rest))


def _chunks(count: int) -> list[np.ndarray]:
    """Row numbers in chunks of one size, to compile once: the last repeats its final row."""
    return [
        np.arange(start, start + CHUNK_ROWS).clip(max=count - 1)
        for start in range(0, count, CHUNK_ROWS)
    ]


@jax.jit
def _read(frames: Array, lane: int, numbers: Array) -> Array:
    return frames[lane, numbers]


@functools.partial(jax.jit, donate_argnums=0)
def _write(arrays: lanes.Tree, where: object, values: lanes.Tree) -> lanes.Tree:
    return jax.tree.map(lambda array, value: array.at[where].set(value), arrays, values)
