"""Batch Monte Carlo policy evaluation (section 2.1): draw labelled states, fit by least squares, measure the risk."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from coherl.errors import require
from coherl.theory import bases, checks
from coherl.theory.chains import Chain, horizon

LABELS = ("rollouts", "gaussian")
SIGMA = 0.1  # the noise in the code behind the paper's figures
MAX_SAMPLES = 10_000_000
MAX_ROLLOUT_STEPS = 10_000_000_000
_TAIL = 1e-3  # the discount at which a rollout ends
# A feature that adds less than this on the sampled states is not determined by them.
_DEPENDENT = 1e-10


@dataclass(frozen=True, eq=False)
class Sample:
    states: np.ndarray  # [n]
    returns: np.ndarray  # [n]


@dataclass(frozen=True, eq=False)
class Risk:
    """Mean squared errors under the sampling distribution, [K] each."""

    approximation: np.ndarray  # of the best fit, against the true values
    estimation: np.ndarray  # of the least-squares fit, against the best fit

    @property
    def excess(self) -> np.ndarray:
        return self.approximation + self.estimation


class Projection:
    """The best fit to a value function for every k, under a sampling distribution nu [S]."""

    def __init__(self, basis: bases.Basis, values: Any, sampling: Any = None) -> None:
        values = checks.per_state(values, basis.states, "values")
        self.nu = checks.distribution(sampling, basis.states)
        root, orthonormal = np.sqrt(self.nu)[:, None], basis.vectors
        if sampling is not None:
            orthonormal = linalg.qr(root * basis.vectors, mode="economic")[0]
        self.vectors = orthonormal / root  # [S, K] the same nested spans, orthonormal under nu
        self.weights = (self.nu * values) @ self.vectors  # [K]; k features use the first k
        errors = np.square(values[:, None] - np.cumsum(self.vectors * self.weights, axis=1))
        self.approximation = self.nu @ errors  # [K] the mean squared error
        self.worst = errors.max(axis=0)  # [K] and the largest

    def risk(self, data: Sample) -> Risk:
        counts = np.bincount(data.states, minlength=len(self.nu))
        seen = np.flatnonzero(counts)
        # A state that was drawn c times acts as its mean label with weight c, so there are at most S rows.
        root = np.sqrt(counts[seen] / len(data.states))
        means = np.bincount(data.states, data.returns)[seen] / counts[seen]
        fitted = _nested_least_squares(root[:, None] * self.vectors[seen], root * means)
        estimation = np.square(np.triu(fitted - self.weights[:, None])).sum(axis=0)
        return Risk(self.approximation, estimation)


def excess_risk(representation: Any, values: Any, data: Sample, *, sampling: Any = None) -> Risk:
    """The risk of the least-squares fit to `data`, for every k.

    Where the sample leaves the fit open, this takes the value function of least norm, so that the result depends on
    the features' span alone.

    Args:
        representation: a `Basis`, or a matrix [S, K].
        values: [S] the true values.
        sampling: [S] the distribution that weighs the errors; uniform by default.
    """
    basis = bases.as_basis(representation)
    states, last = np.asarray(data.states), basis.states - 1
    is_list = states.ndim == 1 and states.size and states.dtype.kind in "iu"
    is_valid = is_list and 0 <= states.min() <= states.max() <= last
    require(is_valid, f"The sample's states must be a list of whole numbers from 0 to {last}.")
    returns = checks.per_state(data.returns, len(states), "sample's returns")
    return Projection(basis, values, sampling).risk(Sample(states.astype(np.int64), returns))


def _nested_least_squares(design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """[K, K] whose column k - 1 is the least-norm solution on the first k columns of `design` [N, K]."""
    span, kept = bases.orthonormalize(design, _DEPENDENT)
    triangle = span.T @ design  # upper triangular in the kept columns
    # [R, K] the directions within each k.
    reached = np.arange(span.shape[1])[:, None] < np.cumsum(kept)
    solutions = np.zeros((len(kept), len(kept)))
    projected = reached * (targets @ span)[:, None]
    solutions[kept] = linalg.solve_triangular(triangle[:, kept], projected)
    if kept.all():
        return solutions
    # Each dependent column adds one direction that the sample cannot see. They nest as the spans do.
    unseen = np.eye(len(kept))[:, ~kept]
    unseen[kept] = -linalg.solve_triangular(triangle[:, kept], (reached * triangle)[:, ~kept])
    unseen = linalg.qr(unseen, mode="economic")[0]
    within = np.arange(unseen.shape[1])[:, None] < np.cumsum(~kept)
    return solutions - unseen @ (within * (unseen.T @ solutions))


def sample(
    chain: Chain,
    n: int,
    *,
    labels: str = "rollouts",
    sigma: float = SIGMA,
    sampling: Any = None,
    seed: Any = 0,
) -> Sample:
    """Draws n states with replacement, and a label for each.

    Args:
        labels: "rollouts" for discounted returns, as in the paper's text; "gaussian" for the true values plus noise
            of deviation `sigma`, as in its authors' code.
        sampling: [S] the distribution of the states; uniform by default.
    """
    require_affordable(chain, n, labels)
    checks.require_sigma(sigma)
    rng = np.random.default_rng(seed)
    nu = None if sampling is None else checks.distribution(sampling, chain.states)
    states = rng.choice(chain.states, n, p=nu)
    if labels == "gaussian":
        return Sample(states, chain.values[states] + sigma * rng.standard_normal(n))
    return Sample(states, _rollouts(chain, states, rng))


def require_affordable(chain: Chain, n: int, labels: str) -> None:
    require(labels in LABELS, f"Unknown labels {labels!r}. Choose from {', '.join(LABELS)}.")
    checks.require_count(n, "The sample size n", MAX_SAMPLES)
    steps = max(n, 300) * horizon(chain.gamma, _TAIL)  # fewer walks side by side are no quicker
    is_quick = labels != "rollouts" or steps <= MAX_ROLLOUT_STEPS
    require(is_quick, f"Rollouts would take {steps:.1e} steps. Use gaussian labels or lower gamma.")


def _rollouts(chain: Chain, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[n] returns. The true value of the last state stands in for the tail, so that cutting it adds no bias."""
    outcomes = chain.outcomes
    cumulative = np.append(0, np.cumsum(outcomes.probability))  # state s owns about [s, s + 1)
    floor, last = cumulative[outcomes.first[:-1]], outcomes.first[1:] - 1
    returns, discount = np.zeros(len(states)), 1.0
    for _ in range(horizon(chain.gamma, _TAIL)):
        drawn = cumulative[1:].searchsorted(floor[states] + rng.random(len(states)), side="right")
        drawn = np.minimum(drawn, last[states])
        returns += discount * outcomes.reward[drawn]
        states, discount = outcomes.next_state[drawn], discount * chain.gamma
    return returns + discount * chain.values[states]
