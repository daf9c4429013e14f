"""Several runs in one compiled program. Each run is a lane: one index along the first axis of every array."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from coherl.backend import compiling

Tree = Any  # of arrays


@jax.jit
def stack(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jax.jit
def take(tree: Tree, lane: int) -> Tree:
    """A copy, which outlives the donation of `tree`."""
    return jax.tree.map(lambda leaf: leaf[lane], tree)


def each(function: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Calls `function` on each lane of the arguments, as one program. A lone run is spared the batching."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(function)(*arguments)
    # The barriers keep the reshapes out of fused loops, where they would stop arrays from being updated in place.
    results = function(*jax.tree.map(lambda leaf: compiling.cpu_barrier(leaf[0]), arguments))
    return jax.tree.map(lambda leaf: compiling.cpu_barrier(leaf)[None], results)
