"""Sampling in proportion to priority (Schaul et al. 2016), as Dopamine's Rainbow did it in 2021.

Sums are recomputed from their parts, never adjusted, so they cannot drift.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from coherl.batch import AnyArray

_FAN_OUT = 32
_EPSILON = 1e-10


class Priorities(NamedTuple):
    leaves: AnyArray  # [groups * 32] float32
    sums: AnyArray  # [groups]; the levels above are few enough to be summed for each batch
    largest: AnyArray  # ever set; a new row gets it


def blank(size: int) -> Priorities:
    groups = -(-size // _FAN_OUT)
    return Priorities(jnp.zeros(groups * _FAN_OUT), jnp.zeros(groups), jnp.float32(1))


def put(old: Priorities, rows: Array, values: Array, where: AnyArray = True) -> Priorities:
    """Sets `rows` [B] to non-negative `values` [B] where `where` holds."""
    leaves = old.leaves.at[jnp.where(where, rows, len(old.leaves))].set(values, mode="drop")
    groups = rows // _FAN_OUT
    sums = leaves.reshape(-1, _FAN_OUT)[groups].sum(axis=1)
    largest = jnp.maximum(old.largest, jnp.where(where, values, 0).max())
    all_sums = old.sums.at[jnp.where(where, groups, len(old.sums))].set(sums, mode="drop")
    return Priorities(leaves, all_sums, largest)


def sum_tree(held: Priorities) -> list[Array]:
    """The levels, root first. Each is [nodes, children]."""
    levels, sums = [held.leaves.reshape(-1, _FAN_OUT)], held.sums
    while len(levels[0]) > 1:
        levels.insert(0, jnp.pad(sums, (0, -len(sums) % _FAN_OUT)).reshape(-1, _FAN_OUT))
        sums = levels[0].sum(axis=1)
    return levels


def find(tree: list[Array], fractions: Array) -> Array:
    """[B] the leaves at these fractions, in [0, 1], of the running sum. Never one that is zero."""
    children = jnp.arange(_FAN_OUT)
    mass, nodes = fractions * tree[0].sum(), jnp.zeros(len(fractions), jnp.int32)
    for level in tree:
        weights = level[nodes]  # [B, children]
        before = jnp.matmul(weights, jnp.tri(_FAN_OUT, k=-1).T, precision="highest")
        # Rounding may carry the mass past the last child that has any.
        child = jnp.where((before <= mass[:, None]) & (weights > 0), children, 0).max(axis=1)
        mass = mass - jnp.take_along_axis(before, child[:, None], axis=1)[:, 0]
        nodes = nodes * _FAN_OUT + child
    return nodes


def from_losses(td_losses: Array) -> Array:
    return jnp.sqrt(td_losses + _EPSILON)


def importance_weights(priorities: Array) -> Array:
    """Corrects for the sampling with exponent 1/2, normalized by the batch's largest weight.

    >>> importance_weights(jnp.array([1.0, 4.0])).tolist()
    [1.0, 0.5]
    """
    weights = 1 / jnp.sqrt(priorities + _EPSILON)
    return weights / weights.max()
