"""Leverage scores and effective dimension of a matrix, in float64 on the host.

A row's leverage is the squared norm of its row in an orthonormal basis of the column space. Two passes over
blocks of rows give them all: the first finds the spectrum, the second projects each row. The Gram matrix
would be quicker, but it squares the condition number and so invents directions near the rank cut-off.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import scipy  # which loads its parts on first use, so training starts sooner

from coherl.errors import UserError, require

RANK_CUTOFF = 1e-5  # of the largest singular value: just above the rounding of float32 features
BLOCK_ROWS = 4096
_TILE_ROWS = 64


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
        require_finite(block, range(start, start + len(block)))
        yield block


def require_finite(block: np.ndarray, rows: range | np.ndarray) -> None:
    """`rows` [B] are the numbers by which the user knows the rows of `block` [B, k]."""
    finite = np.isfinite(block)
    if not finite.all():
        row, unit = np.unravel_index(finite.argmin(), block.shape)
        found = "NaN" if np.isnan(block[row, unit]) else "an infinity"
        raise UserError(
            f"Row {rows[row]} of the features holds {found}, in column {unit} (both count from 0). "
            "Leave such rows out, or check whether the model has diverged."
        )


def require_cutoff(cutoff: float | None) -> None:
    is_valid = cutoff is None or 0 < cutoff < 1
    require(is_valid, f"The rank cut-off must lie between 0 and 1, not {cutoff}.")


def spectrum(blocks: Iterable[np.ndarray]) -> Spectrum:
    """The spectrum of the matrix whose rows come in `blocks`, each [B, k] float64, by a running QR."""
    # This has the spectrum of all rows so far: those rows while there are fewer than k, then a triangle.
    reduced = None
    for block in blocks:
        units = block.shape[1]
        if reduced is not None and len(reduced) == units:
            _absorb(reduced, block)
            continue
        rows = block if reduced is None else np.concatenate([reduced, block])
        if len(rows) < units:
            reduced = rows.astype(np.float64)
        else:
            reduced = np.zeros((units, units))
            _absorb(reduced, rows)
    if reduced is None:
        raise UserError("The features have no rows.")
    limit = np.finfo(np.float64).max / reduced.shape[1]
    require(np.abs(reduced).max() < limit, "The features overflow float64. Scale them down.")
    try:
        _, values, vectors = scipy.linalg.svd(reduced, full_matrices=False)
    except scipy.linalg.LinAlgError:  # divide and conquer fails to converge on rare inputs
        _, values, vectors = scipy.linalg.svd(reduced, full_matrices=False, lapack_driver="gesvd")
    return Spectrum(values, vectors.T)


def _absorb(triangle: np.ndarray, block: np.ndarray) -> None:
    """Overwrites the upper `triangle` [k, k] with the R of a QR of it stacked on `block` [B, k]."""
    # A trained ReLU layer has many dead units, and the cost goes with the square of the number of columns.
    live = np.flatnonzero(triangle.any(axis=0) | block.any(axis=0))
    if not len(live):
        return
    below = np.empty((len(block), len(live)), order="F")
    # NumPy's transpose of a whole block misses the cache.
    for start in range(0, len(block), _TILE_ROWS):
        below[start : start + _TILE_ROWS] = block[start : start + _TILE_ROWS].take(live, axis=1)
    square = np.ix_(live, live)
    triangle[square] = scipy.linalg.lapack.dtpqrt(
        0, min(32, len(live)), triangle[square], below, overwrite_b=True
    )[0]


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
