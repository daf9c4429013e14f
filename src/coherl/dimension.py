"""Leverage scores and effective dimension of a matrix, in float64 on the host.

A row's leverage is the squared norm of its row in an orthonormal basis of the column space. Two passes over
blocks of rows give them all: the first finds the spectrum, the second projects each row. The Gram matrix
would be quicker, but it squares the condition number and so invents directions near the rank cut-off.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from coherl.errors import require

RANK_CUTOFF = 1e-5  # of the largest singular value: just above the rounding of float32 features
BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Spectrum:
    """The right half of a thin SVD."""

    values: np.ndarray  # [r] singular values, descending, r = min(N, k)
    vectors: np.ndarray  # [k, r] right singular vectors

    def rank(self, cutoff: float = RANK_CUTOFF) -> int:
        """The number of singular values above `cutoff` times the largest."""
        return int(np.count_nonzero(self.values > cutoff * self.values[0]))

    def leading(self, rank: int) -> np.ndarray:
        """[r] weights for `leverages` that keep the first `rank` directions."""
        return (np.arange(len(self.values)) < rank).astype(np.float64)

    def ridge(self, strength: float) -> np.ndarray:
        """[r] weights for `leverages` that give x' (X'X + strength I)^-1 x, for x in the row space."""
        return (self.values / np.hypot(self.values, np.sqrt(strength))) ** 2

    def leverages(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Leverages of rows [B, k]: [B] for weights [r], or [B, W] for W kinds at once, weights [r, W]."""
        used = weights.reshape(len(weights), -1).any(axis=1) & (self.values > 0)
        return np.square(rows @ (self.vectors[:, used] / self.values[used])) @ weights[used]

    def ridge_leverages(self, rows: np.ndarray, strength: float) -> np.ndarray:
        """[B] values of x' (X'X + strength I)^-1 x for any rows [B, k], also those outside the row space.

        >>> spectrum([np.array([[3.0, 0.0]])]).ridge_leverages(np.eye(2), 1.0).round(6).tolist()
        [0.1, 1.0]
        """
        weights = self.ridge(strength)
        seen = self.vectors[:, weights > 0]
        unseen = rows - rows @ seen @ seen.T
        return self.leverages(rows, weights) + np.square(unseen).sum(axis=1) / strength


def row_blocks(matrix: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of [N, k] as float64, a block at a time, so that a memory map is never read whole."""
    for start in range(0, len(matrix), BLOCK_ROWS):
        block = np.asarray(matrix[start : start + BLOCK_ROWS], dtype=np.float64)
        finite = np.isfinite(block).all(axis=1)
        require(finite.all(), f"Row {start + finite.argmin()} of the features holds NaN or an infinity.")
        yield block


def spectrum(blocks: Iterable[np.ndarray]) -> Spectrum:
    """The spectrum of the matrix whose rows come in `blocks`, each [B, k] float64, by a running QR."""
    triangle = None
    for block in blocks:
        above = block[:0] if triangle is None else triangle
        stacked = np.empty((len(above) + len(block), block.shape[1]), order="F")
        stacked[: len(above)], stacked[len(above) :] = above, block
        # geqrt's recursive panels are much faster on tall blocks than the geqrf behind `linalg.qr`.
        factored, _, _ = linalg.lapack.dgeqrt(min(64, *stacked.shape), stacked, overwrite_a=True)
        triangle = np.triu(factored[: block.shape[1]])
    require(triangle is not None, "The features have no rows.")
    try:
        _, values, vectors = linalg.svd(triangle, full_matrices=False)
    except linalg.LinAlgError:  # divide and conquer fails to converge on rare inputs
        _, values, vectors = linalg.svd(triangle, full_matrices=False, lapack_driver="gesvd")
    return Spectrum(values, vectors.T)


def d_eff(leverage: np.ndarray) -> np.ndarray:
    """Effective dimension (Le Lan et al. 2022, Definition 2) from the leverages [N, ...] of all N rows.

    >>> float(d_eff(np.array([0.5, 0.25, 0.125, 0.125])))
    2.0
    """
    return len(leverage) * np.minimum(leverage.max(axis=0), 1.0)  # rounding can pass 1


def prefix_leverages(basis: np.ndarray) -> np.ndarray:
    """Leverages [N, k] under the first 1, 2, ..., k columns of an orthonormal `basis` [N, k].

    >>> d_eff(prefix_leverages(np.array([[0.5, 0.5], [0.5, -0.5], [0.5, 0.5], [0.5, -0.5]]))).tolist()
    [1.0, 2.0]
    """
    return np.cumsum(np.square(basis), axis=1)
