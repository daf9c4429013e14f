"""How d_eff would change under another rank cut-off or with fewer states. These passes run only for a page."""

from typing import NamedTuple

import numpy as np

from coherl import dimension
from coherl.probe import measuring
from coherl.probe.matrix import Matrix
from coherl.probe.measuring import Advance, Result

LOWEST_CUTOFF = 1e-10
_HALVINGS = 8
_DRAWS = 3


class Subset(NamedTuple):
    states: int
    d_eff: float
    d_eff_ridge: float
    rank: int


def d_eff_by_rank(matrix: Matrix, result: Result, advance: Advance = int) -> np.ndarray:
    """[r] d_eff under the leading 1, 2, ..., r directions: every value that a cut-off can give, in one pass."""
    spectrum = result._spectrum
    rank = spectrum.rank(min(LOWEST_CUTOFF, result.cutoff))
    largest = np.zeros(rank)
    for block in matrix.blocks():
        basis = block @ spectrum.vectors[:, :rank] / spectrum.values[:rank]
        largest = np.maximum(largest, dimension.prefix_leverages(basis).max(axis=0))
        advance(len(block))
    return len(matrix) * np.minimum(largest, 1.0)


def draws(states: int, units: int) -> list[np.ndarray]:
    """Random subsets of N/2, N/4, ... rows, down to k. Those of one size are disjoint.

    >>> [len(rows) for rows in draws(100, 20)]
    [50, 50, 25, 25, 25]
    """
    order = np.random.default_rng(0).permutation(states)
    sizes = [size for halvings in range(1, _HALVINGS + 1) if (size := states >> halvings) >= units]
    return [
        order[draw * size : (draw + 1) * size]
        for size in sizes
        for draw in range(min(_DRAWS, states // size))
    ]


def d_eff_by_states(matrix: Matrix, result: Result, advance: Advance = int) -> list[Subset]:
    """The whole matrix, then each of `draws` probed on its own."""
    cutoff = None if result.precision else result.cutoff  # fewer states have more noise
    found = [result] + [
        measuring.measure(matrix.take(rows), cutoff, advance=advance)
        for rows in draws(len(matrix), matrix.units)
    ]
    return [Subset(each.states, each.d_eff, each.d_eff_ridge, each.rank) for each in found]


def rows_read(states: int, units: int) -> int:
    """By both functions together, for a progress bar."""
    return states + 2 * sum(map(len, draws(states, units)))
