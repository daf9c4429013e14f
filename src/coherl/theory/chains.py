"""A Markov chain with rewards: an MDP under a fixed policy."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import spsolve

from coherl.errors import UserError, require
from coherl.theory import checks

GAMMA = 0.99
MAX_TRANSITIONS = 20_000_000
REWARDS = ("one_hot", "all_ones", "gaussian")


class Outcomes(NamedTuple):
    """Everything that one step can do. Those of state s are the entries `first[s]` to `first[s + 1]`."""

    first: np.ndarray  # [S + 1]
    probability: np.ndarray  # [M]
    next_state: np.ndarray  # [M]
    reward: np.ndarray  # [M]


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    """Made by `from_matrix`, `graph`, `grid`, `four_rooms`, `toy_text` or `load`, which check their input."""

    transitions: sparse.csr_array  # [S, S]; row s is the distribution of the state after s
    gamma: float = GAMMA
    # [S] expected reward on leaving s.
    rewards: np.ndarray | None = dataclasses.field(default=None, repr=False)
    # Set where the reward depends on the action or the next state, which widens the returns of rollouts.
    random_rewards: Outcomes | None = dataclasses.field(default=None, repr=False)
    # A grid's floor, [rows, columns] bool.
    layout: np.ndarray | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        # Nearer to 1, rounding decides the values.
        require(0 <= self.gamma <= 1 - 1e-12, "gamma must lie between 0 and 1 - 1e-12.")

    @property
    def states(self) -> int:
        return self.transitions.shape[0]

    def with_rewards(self, rewards: Any, *, seed: Any = 0) -> "Chain":
        """This chain with a reward vector [S], or one of appendix C.1's: `one_hot`, `all_ones` or `gaussian`."""
        if isinstance(rewards, str):
            require(rewards in REWARDS, f"Unknown rewards {rewards!r}. Choose from {REWARDS}.")
            draws = np.random.default_rng(seed).standard_normal(self.states)
            one_hot = np.arange(self.states) == self.states - 1
            kinds = (one_hot, np.ones(self.states), draws / np.abs(draws).max())
            rewards = kinds[REWARDS.index(rewards)]
        vector = checks.per_state(rewards, self.states, "rewards")
        return dataclasses.replace(self, rewards=vector, random_rewards=None)

    def required_rewards(self) -> np.ndarray:
        if self.rewards is None:
            raise UserError("This chain has no rewards. Try chain.with_rewards('gaussian').")
        return self.rewards

    @functools.cached_property
    def values(self) -> np.ndarray:
        """[S] the true value function."""
        return discounted_sum(self.transitions, self.required_rewards(), self.gamma)

    @functools.cached_property
    def outcomes(self) -> Outcomes:
        matrix = self.transitions
        rewards = np.repeat(self.required_rewards(), np.diff(matrix.indptr))
        return self.random_rewards or Outcomes(matrix.indptr, matrix.data, matrix.indices, rewards)

    @property
    def return_sigma(self) -> float:
        """A sub-Gaussian sigma that holds for the return of a rollout: half its range (Hoeffding's lemma)."""
        return float(np.ptp(self.outcomes.reward)) / (2 * (1 - self.gamma))


def from_matrix(transitions: Any, *, rewards: Any = None, gamma: float = GAMMA) -> Chain:
    """The chain of a dense or SciPy sparse matrix [S, S] whose rows sum to 1.

    >>> from_matrix([[0, 1], [0, 1]], rewards=[0, 1], gamma=0.5).values.tolist()
    [1.0, 2.0]
    """
    matrix = checks.real_array(transitions, "transition matrix", may_be_sparse=True)
    is_square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1]
    require(is_square, f"The transition matrix must be square, not of shape {matrix.shape}.")
    checks.require_states(matrix.shape[0])
    chain = Chain(stochastic_rows(matrix, "transition matrix"), gamma)
    return chain if rewards is None else chain.with_rewards(rewards)


def stochastic_rows(matrix: Any, what: str) -> sparse.csr_array:
    """A sparse copy of a matrix whose rows are distributions, with their rounding divided out."""
    entries = matrix.nnz if sparse.issparse(matrix) else np.count_nonzero(matrix)
    require(entries <= MAX_TRANSITIONS, f"The {what} has over {MAX_TRANSITIONS:,} non-zeros.")
    rows = sparse.csr_array(matrix, dtype=np.float64, copy=True)  # of the non-zero entries alone
    rows.sum_duplicates()
    rows.eliminate_zeros()
    sums, least = rows.sum(axis=1), rows.min(axis=1).toarray().ravel()
    is_valid = (least >= 0) & (np.abs(sums - 1) <= checks.SUM_TOLERANCE)  # false for NaN too
    row = is_valid.argmin()
    require(
        is_valid.all(),
        f"Row {row} of the {what} (counting from 0) sums to {sums[row]:.9g}, and its least entry is {least[row]:g}. "
        "Each row must hold probabilities that sum to 1; a terminal state has a 1 on the diagonal.",
    )
    rows.data /= np.repeat(sums, np.diff(rows.indptr))
    return rows


def suits_dense(matrix: sparse.csr_array) -> bool:
    """Whether LAPACK is the quicker way with a matrix [S, S]."""
    size = matrix.shape[0]
    return size <= 1024 or (size <= checks.MAX_DENSE_STATES and matrix.nnz > 64 * size)


def horizon(gamma: float, remainder: float) -> int:
    """The steps until the discount has fallen to `remainder`."""
    return math.ceil(math.log(remainder) / math.log(gamma)) if gamma else 1


def discounted_sum(matrix: sparse.csr_array, rewards: np.ndarray, gamma: float) -> np.ndarray:
    """(I - gamma * matrix)^-1 rewards, for a non-negative matrix whose rows sum to at most 1."""
    system = sparse.eye_array(len(rewards)) - gamma * matrix
    if suits_dense(matrix):
        return linalg.solve(system.toarray(), rewards)
    if gamma > 0.999:
        return spsolve(system.tocsc(), rewards)
    total = rewards  # sweeps have a known cost, whereas an LU can fill in until it is dense
    for _ in range(horizon(gamma, 1e-15)):
        total = rewards + gamma * (matrix @ total)
    return total
