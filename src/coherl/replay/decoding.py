"""Reading frames inside a compiled step."""

from jax import Array

from coherl.backend import compiling
from coherl.data import tiles
from coherl.data.rows import GetFrames, Settle


def reader(frames: tiles.Frames) -> tuple[GetFrames, Settle]:
    """The two functions that `rows.states` and `rows.transitions` take."""
    if frames.index is None or not compiling.for_cpu():
        return frames.get, compiling.cpu_barrier
    # A CPU stacks whole tiles several times faster than lines of 12 pixels, and then orders each stack only once.
    return frames.get_tiled, in_order


def in_order(stacks: Array) -> Array:
    return compiling.cpu_barrier(tiles.untiled(compiling.cpu_barrier(stacks)))
