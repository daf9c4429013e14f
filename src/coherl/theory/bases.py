"""Representations as orthonormal bases, so that one decomposition serves every k."""

import dataclasses
import functools
from typing import Any

import numpy as np
from scipy import linalg, sparse

from coherl import dimension
from coherl.errors import require
from coherl.support import rounding
from coherl.theory import checks
from coherl.theory.chains import Chain

_BREAKDOWN = 1e-10  # what is left of a new Krylov direction when it is only rounding


@dataclasses.dataclass(frozen=True, eq=False)
class Basis:
    """A nested family of representations: the one with k features spans the first k columns.

    Every array that the library derives from a basis has an entry for each k, at index k - 1.
    """

    vectors: np.ndarray  # [S, K], orthonormal
    # [K] whether k cuts through equal singular values, so that the span is a matter of choice.
    tied: np.ndarray
    singular_values: np.ndarray | None = None  # [K], for the bases that come from an SVD

    @property
    def states(self) -> int:
        return len(self.vectors)

    @property
    def k(self) -> np.ndarray:
        """[K] 1, 2, ..., K."""
        return np.arange(1, self.vectors.shape[1] + 1)

    @functools.cached_property
    def d_eff(self) -> np.ndarray:
        """[K] effective dimensions."""
        return dimension.d_eff(dimension.prefix_leverages(self.vectors))

    def top(self, k: int) -> "Basis":
        """The first k features, or all if there are fewer."""
        checks.feature_count(k, self.states)
        values = self.singular_values
        return Basis(self.vectors[:, :k], self.tied[:k], None if values is None else values[:k])


def _untied(vectors: np.ndarray) -> Basis:
    return Basis(vectors, np.zeros(vectors.shape[1], bool))


def tabular(states: int) -> Basis:
    """One feature for each state. At k < S, only the first k states have one."""
    checks.require_count(states, "The number of tabular features", checks.MAX_DENSE_STATES)
    return _untied(np.eye(states))


def random_features(states: int, k: int | None = None, *, seed: Any = 0) -> Basis:
    """Independent Gaussian features. A larger k extends those of a smaller one."""
    draws = np.random.default_rng(seed).standard_normal((checks.feature_count(k, states), states))
    return _untied(linalg.qr(draws.T, mode="economic")[0])


def krylov(chain: Chain, k: int | None = None) -> Basis:
    """The span of r, Pr, P^2 r, ... (Petrik 2007), by Arnoldi's method: the powers themselves soon coincide.

    It has fewer than k columns if the span stops growing. By then it holds the value function exactly.
    """
    rows = np.empty((checks.feature_count(k, chain.states), chain.states))
    rewards = chain.required_rewards()
    require(rewards.any(), "The Krylov basis is empty, since every reward is 0.")
    candidate, found = rewards / np.abs(rewards).max(), 0
    while found < len(rows) and _extend(rows, found, candidate, _BREAKDOWN):
        candidate = chain.transitions @ rows[found]
        found += 1
    return _untied(rows[:found].T)


def features(matrix: Any, *, cutoff: float | None = None) -> Basis:
    """Your own features [S, K], in their order. A column that adds nothing to those before it is left out.

    The rank, and the effective dimension at full rank, are the probe's at the same `cutoff`, and by default.

    >>> features([[1, 2, 0], [1, 2, 0], [1, 2, 1]]).d_eff.round(6).tolist()
    [1.0, 3.0]
    """
    array = checks.real_array(matrix, "features", may_be_sparse=True)
    require(array.ndim == 2, f"Features must be a [states, k] matrix, not of shape {array.shape}.")
    dimension.require_cutoff(cutoff)
    checks.feature_count(array.shape[1], array.shape[0])
    array = array.toarray() if sparse.issparse(array) else array
    spectrum = dimension.spectrum(dimension.row_blocks(array))
    if cutoff is None:
        sample = array[rounding.sample_rows(len(array))].astype(np.float64)
        noise = rounding.find(sample, len(array), spectrum.values, [array.dtype.name]).noise
        cutoff = max(noise, dimension.RANK_CUTOFF)
    rank = spectrum.rank(cutoff)
    require(rank, "The features are all 0.")
    values, right = spectrum.values[:rank] / spectrum.values[0], spectrum.vectors[:, :rank]
    # Were every column left out below this tolerance, together they would still be under the cut-off.
    order, _ = orthonormalize((right * values).T, cutoff / np.sqrt(len(right)))
    return _untied(linalg.qr(array @ (right / spectrum.values[:rank]) @ order, mode="economic")[0])


def as_basis(representation: Any) -> Basis:
    return representation if isinstance(representation, Basis) else features(representation)


def from_svd(vectors: np.ndarray, values: np.ndarray, tied: np.ndarray, k: int) -> Basis:
    """The first k of the singular vectors [S, K], free of the solver's choice of signs and of bases within ties.

    A tied subspace gets the projections of states 0, 1, 2, ... onto it, orthonormalized in that order.
    """
    k = min(k, len(values))
    chosen = np.empty((len(vectors), k))
    # A unit vector has an entry 100 times as large, so none is missed.
    tolerance = 0.01 / np.sqrt(len(vectors))
    for members in np.split(np.arange(len(values)), np.flatnonzero(~tied[:-1]) + 1):
        if wanted := np.count_nonzero(members < k):
            subspace = vectors[:, members[0] : members[-1] + 1]
            rotation, _ = orthonormalize(subspace.T, tolerance, int(wanted))
            chosen[:, members[:wanted]] = subspace @ rotation
    return Basis(chosen, tied[:k], values[:k])


def orthonormalize(columns: np.ndarray, tolerance: float, limit: int = 0) -> tuple[np.ndarray, ...]:
    """Gram-Schmidt on [N, K] from the left, skipping each column within `tolerance` of the span so far.

    Returns the basis [N, R], with R at most `limit` if one is given, and [K] whether each column was kept.
    """
    rows = np.empty((limit or min(columns.shape), len(columns)))
    kept, found = np.zeros(columns.shape[1], bool), 0
    for index in np.flatnonzero(np.linalg.norm(columns, axis=0) > tolerance):
        kept[index] = _extend(rows, found, columns[:, index], tolerance)
        found += kept[index]
        if found == len(rows):
            break
    return rows[:found].T, kept


def _extend(rows: np.ndarray, found: int, vector: np.ndarray, tolerance: float) -> bool:
    """Writes the direction that `vector` adds to the orthonormal `rows[:found]` into the next row, if it adds one."""
    for _ in range(2):  # the second pass removes what rounding left in the first
        vector = vector - (rows[:found] @ vector) @ rows[:found]
    length = np.sqrt(vector @ vector)
    if length > tolerance:
        rows[found] = vector / length
    return length > tolerance
