"""The paper's bounds on the excess risk, term by term and for every k, and what they advise."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from coherl.errors import require
from coherl.theory import bases, checks
from coherl.theory.montecarlo import Projection

DELTA = 0.05


@dataclass(frozen=True, eq=False)
class Bound:
    """Theorem 1 or 2, [K] each. Below, c = log(3 / delta), e is the best fit's error, and d = d_eff / (S min nu)."""

    approximation: np.ndarray  # mean e^2
    misfit: np.ndarray  # 384 c d mean(e^2) / n: the features' error, seen only through a sample
    noise: np.ndarray  # 48 sigma^2 (2k + 3c) / n
    worst_state: np.ndarray  # (64 / 3) c^2 d max(e^2) / n^2
    min_samples: np.ndarray  # the sample condition, 8 d log(6k / delta), rounded up
    # Whether n meets it; where it does not, the theorem promises nothing.
    condition_holds: np.ndarray

    @property
    def estimation(self) -> np.ndarray:
        return self.misfit + self.noise + self.worst_state

    @property
    def total(self) -> np.ndarray:
        return self.approximation + self.estimation

    @property
    def best_k(self) -> int | None:
        """The k of the lowest bound among those that meet the sample condition; None if none does."""
        if not self.condition_holds.any():
            return None
        return int(np.where(self.condition_holds, self.total, np.inf).argmin()) + 1


@dataclass(frozen=True, eq=False)
class Heuristic:
    """Section 4.2's sketch of Theorem 1, [K] each. It has no constants and no sigma, and guarantees nothing."""

    approximation: np.ndarray  # mean e^2
    dimension: np.ndarray  # d_eff / n
    worst_state: np.ndarray  # d_eff max(e^2) / n^2

    @property
    def total(self) -> np.ndarray:
        return self.approximation + self.dimension + self.worst_state

    @property
    def best_k(self) -> int:
        return int(self.total.argmin()) + 1


def theorem1(
    representation: Any, values: Any, n: int, *, sigma: float, delta: float = DELTA
) -> Bound:
    """The excess risk that least squares on n uniform samples stays under, with probability 1 - delta.

    Args:
        representation: a `Basis`, or a matrix [S, K].
        values: [S] the true values.
        sigma: the labels' sub-Gaussian noise level. For rollouts, `Chain.return_sigma` is one.
    """
    return theorem2(representation, values, n, sampling=None, sigma=sigma, delta=delta)


def theorem2(
    representation: Any, values: Any, n: int, *, sampling: Any, sigma: float, delta: float = DELTA
) -> Bound:
    """Theorem 1 for states that are drawn from, and errors that are weighed by, the distribution `sampling` [S].

    The sample condition is the one that the proof uses: the printed one lacks the division by S min nu.
    """
    checks.require_count(n, "n")
    checks.require_sigma(sigma)
    require(0 < delta < 1, f"delta must lie between 0 and 1, not {delta}.")
    basis = bases.as_basis(representation)
    best = Projection(basis, values, sampling)
    c = np.log(3) - np.log(delta)  # 3 / delta may overflow
    d = basis.d_eff / (basis.states * best.nu.min())
    min_samples = np.ceil(8 * d * (np.log(2 * basis.k) + c))
    return Bound(
        approximation=best.approximation,
        misfit=384 * c * d * best.approximation / n,
        noise=48 * sigma**2 * (2 * basis.k + 3 * c) / n,
        worst_state=64 / 3 * c**2 * d * best.worst / float(n) ** 2,
        min_samples=min_samples,
        condition_holds=n >= min_samples,
    )


def heuristic(representation: Any, values: Any, n: int) -> Heuristic:
    """The "theoretical excess risk" of Figures 2 and 7."""
    checks.require_count(n, "n")
    basis = bases.as_basis(representation)
    best = Projection(basis, values)
    return Heuristic(best.approximation, basis.d_eff / n, basis.d_eff * best.worst / float(n) ** 2)


def samples_needed(
    representation: Any,
    values: Any,
    error: float,
    *,
    sigma: float,
    delta: float = DELTA,
    sampling: Any = None,
) -> np.ndarray:
    """[K] the least n at which the theorem applies and promises an excess risk of at most `error`.

    It is infinite where the approximation error alone reaches `error`.
    """
    require(0 < error < np.inf, f"The target error must be finite and above 0, not {error}.")
    unit = theorem2(representation, values, 1, sampling=sampling, sigma=sigma, delta=delta)
    # Solves linear / n + quadratic / n^2 = room.
    linear, quadratic, room = unit.misfit + unit.noise, unit.worst_state, error - unit.approximation
    with np.errstate(all="ignore"):
        root = (linear + np.hypot(linear, 2 * np.sqrt(quadratic) * np.sqrt(room))) / 2 / room
    return np.where(room > 0, np.maximum(np.ceil(root), unit.min_samples), np.inf)
