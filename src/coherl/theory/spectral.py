"""The top left singular vectors of the successor representation, without forming it.

The successor representation is the inverse of A = I - gamma P. So its top left singular vectors are A's bottom right
ones, and its singular values the reciprocals of A's.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from coherl import dimension
from coherl.errors import UserError
from coherl.theory import bases, checks
from coherl.theory.chains import Chain, suits_dense

# Singular values of A that are closer than this count as equal; rounding moves them by about 1e-14.
TIE = 1e-11
_RESIDUAL = 1e-13  # of the largest eigenvalue of A'A
_SPARE = 32  # vectors beyond k: they speed convergence, and show where a tie ends
_DEGREE = 30
# The gain of one direction over another in a round, so that rounding does not wipe out the weaker.
_MAX_GAIN = 1e7
_TRIAL_ROUNDS = 4  # before the speed of products alone is judged
_PRODUCT_ROUNDS = 60  # the most that they may need
_MAX_ROUNDS = 300

Operator = Callable[[np.ndarray], np.ndarray]


def successor(chain: Chain, k: int | None = None) -> bases.Basis:
    """The top k left singular vectors of (I - gamma P)^-1, and their singular values. All S by default."""
    k = checks.feature_count(k, chain.states)
    system = sparse.csr_array(sparse.eye_array(chain.states) - chain.gamma * chain.transitions)
    if suits_dense(system) or (chain.states <= checks.MAX_DENSE_STATES and 8 * k > chain.states):
        values, vectors = _ascending(system.toarray())
    else:
        values, vectors = bottom_singular_vectors(system, k)
    return bases.from_svd(vectors, 1 / values, _ties(values), k)


def _ascending(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    spectrum = dimension.spectrum([matrix])
    return spectrum.values[::-1], np.ascontiguousarray(spectrum.vectors[:, ::-1])


def _ties(values: np.ndarray) -> np.ndarray:
    return np.append(np.diff(values) <= TIE, False)


def bottom_singular_vectors(system: sparse.csr_array, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The K > k smallest singular values [K] of a sparse A, ascending, and its right singular vectors [S, K].

    This is subspace iteration with a Chebyshev filter. Lanczos methods, such as SciPy's `svds`, follow one vector
    and so can miss copies of a repeated value, which every symmetric room has.

    Lines and rooms get solves with a sparse LU of A. Other chains start with products by A'A, and turn to the LU only
    if those converge slowly: the chains whose LU fills in are those that mix fast, and for them products are enough.
    """
    transposed, ceiling = system.T.tocsr(), _squared_norm_bound(system)
    solve = _inverse_gram(system) if _is_narrow(system) else None
    width = min(k + max(_SPARE, k // 2), system.shape[0])
    block = np.random.default_rng(0).standard_normal((system.shape[0], width))
    for rounds in range(_MAX_ROUNDS):
        block = linalg.qr(block, mode="economic", overwrite_a=True)[0]
        values, rotation = _ascending(system @ block)
        block = block @ rotation
        # The value after the k-th must be known too, to tell a tie, and so must the whole of a tie that k cuts.
        last = min(k + int(_ties(values)[k - 1 :].argmin()), width) - 1
        wanted = min(last + 2, width)
        head = block[:, :wanted]
        errors = transposed @ (system @ head) - head * values[:wanted] ** 2
        residual = np.linalg.norm(errors, axis=0).max()
        if residual <= _RESIDUAL * ceiling:
            return values[:wanted], head

        levels = ceiling - values**2
        if solve is None and rounds >= _TRIAL_ROUNDS:
            gain = _DEGREE * np.arccosh(max(2 * levels[wanted - 1] / levels[-1] - 1, 1))
            if np.log(residual / (_RESIDUAL * ceiling)) > gain * (_PRODUCT_ROUNDS - rounds):
                solve = _inverse_gram(system)
        if solve is None:
            block = _filter(
                lambda x: ceiling * x - transposed @ (system @ x), block, levels, wanted, ceiling
            )
        else:
            block = _filter(solve, block, values**-2, wanted, values[0] ** -2)
    raise UserError(f"The top {k} singular vectors did not converge. Raise k, or lower gamma.")


def _is_narrow(system: sparse.csr_array) -> bool:
    """Whether some order of the states keeps all steps about as near the diagonal as a square grid's."""
    position = np.argsort(reverse_cuthill_mckee(system))
    rows, columns = system.nonzero()
    return bool(np.abs(position[rows] - position[columns]).max() <= 4 * np.sqrt(len(position)))


def _squared_norm_bound(system: sparse.csr_array) -> float:
    """A little above the largest eigenvalue of A'A: the Collatz-Wielandt bound of |A|'|A|."""
    magnitudes, vector = abs(system), np.ones(system.shape[0])
    for _ in range(20):
        previous, vector = vector, magnitudes.T @ (magnitudes @ vector)
        bound = float((vector / previous).max())
        vector = np.maximum(vector / vector.max(), 1e-100)
    return 1.01 * bound


def _inverse_gram(system: sparse.csr_array) -> Operator:
    # A is diagonally dominant, so it needs no pivoting, and an ordering for symmetric patterns keeps its fill low.
    factors = splu(
        system.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
    )
    return lambda block: factors.solve(factors.solve(block, "T"))


def _filter(
    operator: Operator, block: np.ndarray, levels: np.ndarray, wanted: int, top: float
) -> np.ndarray:
    """Applies a polynomial of a positive operator that is small below the block's eigenvalues, and steep above.

    Args:
        levels: [K] the estimates of those eigenvalues, descending, of which the first `wanted` matter.
        top: the largest eigenvalue.
    """
    for degree in range(_DEGREE, 0, -1):
        # Keeps the wanted values clear of the damped range, even when a tie fills the whole block.
        cut = min(levels[-1], levels[wanted - 1] * (1 - 0.5 / degree**2))
        if degree * np.arccosh(2 * top / cut - 1) <= np.log(_MAX_GAIN):
            break
    block = np.ascontiguousarray(block)
    previous, current = block, operator(block) * (2 / cut) - block
    for _ in range(degree - 1):
        following = operator(current)
        following *= 4 / cut
        following -= current
        following -= current
        following -= previous
        previous, current = current, following
    return current
