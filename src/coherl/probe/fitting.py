"""How well values can be fitted on features: the two errors of Le Lan et al. 2022, Theorem 1."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from coherl import dimension
from coherl.batch import AnyArray
from coherl.dimension import RANK_CUTOFF
from coherl.errors import UserError, require
from coherl.probe import matrix as matrices
from coherl.probe.matrix import Matrix
from coherl.probe.measuring import Result
from coherl.support import memory

DRAWS = 9
SUMMARY_NAMES = ("fit_approximation", "fit_estimation", "fit_samples", "fit_states")
# A sample misses a direction if it holds less than this share of its strongest one's energy.
_MISSED = 1e-12


@dataclass(frozen=True)
class ValueFit:
    """Mean squared errors over all N states, in the values' own units."""

    approximation: float  # of the best linear fit on all of them
    samples: tuple[int, ...]
    # For each of `samples`, the median over the draws of the gap between that fit and one on so many samples.
    estimation: np.ndarray


class _Draw(NamedTuple):
    rows: np.ndarray  # the states that were drawn, ascending
    counts: np.ndarray  # how often each was
    labels: np.ndarray  # the mean of each one's noisy values


def value_fit(
    features: AnyArray | Iterable[AnyArray],
    values: AnyArray,
    samples: int | Iterable[int] = (1024, 8192),
    *,
    noise: float = 0.0,
    draws: int = DRAWS,
    seed: int = 0,
    cutoff: float | None = None,
) -> ValueFit:
    """Splits the error of least squares on a representation into approximation and estimation.

    Their sum is the error of a fit on n samples. Fits have the minimum norm, and no intercept.

    Args:
        features: [N, k], in any form that `effective_dimension` takes.
        values: [N] to fit, such as each state's return.
        samples: each n. They are drawn uniformly and with replacement, so n may exceed N.
        noise: the standard deviation of Gaussian noise on each sample's value.
        draws: how many sets of samples each median is over.
        seed: of the draws.
        cutoff: singular values up to this share of the largest count as zero; by default 1e-5.

    >>> fit = value_fit(np.ones((4, 1)), [1.0, 1.0, 3.0, 3.0], samples=1)  # the mean, and one value
    >>> round(fit.approximation, 9), fit.estimation.round(9).tolist()
    (1.0, [1.0])
    """
    sizes = tuple(samples) if isinstance(samples, Iterable) else (samples,)
    counts = [("samples", n, 1) for n in sizes] + [("draws", draws, 1), ("seed", seed, 0)]
    for name, count, least in counts:
        is_valid = isinstance(count, numbers.Integral) and least <= int(count) < 2**63
        require(is_valid, f"{name} must be a whole number of at least {least}, not {count!r}.")
    require(0 <= noise < math.inf, f"noise must be finite and at least 0, not {noise}.")
    dimension.require_cutoff(cutoff)
    matrix = matrices.of(features)
    labels = _checked(values, len(matrix))
    spectrum = dimension.spectrum(matrix.blocks())
    sizes = tuple(map(int, sizes))
    return _fit(matrix, spectrum, cutoff or RANK_CUTOFF, labels, sizes, noise, draws, seed)


def of_returns(
    matrix: Matrix, result: Result, returns: np.ndarray, samples: tuple[int, ...]
) -> ValueFit | None:
    """On the probed states whose `returns` [N] are not NaN, in units of their variance.

    None if those are all equal, or fewer than the features, which could then fit anything.
    """
    known = np.flatnonzero(np.isfinite(returns))
    values = returns[known]
    if len(known) < matrix.units or values.std() <= 1e-9 * np.abs(values).max():
        return None
    return _fit(matrix.take(known), result.spectrum, result.cutoff, values / values.std(), samples)


def summary(matrix: Matrix, result: Result, returns: np.ndarray) -> dict[str, float | None]:
    """What a run logs. Its fits are on a quarter as many samples as the probe has states."""
    n = max(len(matrix) // 4, 1)
    found = of_returns(matrix, result, returns, (n,))
    errors = (found.approximation, float(found.estimation[0])) if found else (None, None)
    return dict(zip(SUMMARY_NAMES, (*errors, n, int(np.isfinite(returns).sum())), strict=True))


def _fit(
    matrix: Matrix,
    spectrum: dimension.Spectrum,
    cutoff: float,
    values: np.ndarray,
    samples: tuple[int, ...],
    noise: float = 0.0,
    draws: int = DRAWS,
    seed: int = 0,
) -> ValueFit:
    """As `value_fit`. `spectrum` is that of these features, or of more states that include them."""
    states, rank = len(matrix), spectrum.rank(cutoff)
    needed = 8 * rank**2 * len(samples) * draws
    require(
        needed < 1e9 or needed < memory.available_bytes(),
        f"These fits take {memory.describe(needed)}, which is more than is free. Lower the draws.",
    )
    sets = [_Draw(np.arange(states), np.ones(states), values)]
    for n in samples:
        rng = np.random.default_rng([seed, n])  # so that no n changes another's result
        sets += [_draw(values, n, noise, rng) for _ in range(draws)]

    # In this basis the features are about orthonormal, so normal equations lose no precision.
    scales = spectrum.values[:rank]
    basis = spectrum.vectors[:, :rank] / scales
    grams, moments, done = np.zeros((len(sets), rank, rank)), np.zeros((len(sets), rank)), 0
    for block in matrix.blocks():
        rows = block @ basis
        for draw, gram, moment in zip(sets, grams, moments, strict=True):
            here = slice(*np.searchsorted(draw.rows, [done, done + len(rows)]))
            roots, weighted = np.sqrt(draw.counts[here]), rows[draw.rows[here] - done]
            weighted *= roots[:, None]
            gram += weighted.T @ weighted
            moment += (roots * draw.labels[here]) @ weighted
        done += len(rows)

    best, *sampled = (_solved(*each, scales) for each in zip(grams, moments, strict=True))
    gaps = [max((each - best) @ grams[0] @ (each - best), 0) / states for each in sampled]
    fitted = np.concatenate([block @ (basis @ best) for block in matrix.blocks()])
    estimation = np.median(np.reshape(gaps, (len(samples), draws)), axis=1)
    return ValueFit(float(np.mean((fitted - values) ** 2)), samples, estimation)


def _draw(values: np.ndarray, n: int, noise: float, rng: np.random.Generator) -> _Draw:
    counts = rng.multinomial(n, np.full(len(values), 1 / len(values)))
    rows = np.flatnonzero(counts)
    errors = noise * rng.standard_normal(len(rows)) / np.sqrt(counts[rows])
    return _Draw(rows, counts[rows], values[rows] + errors)


def _solved(gram: np.ndarray, moment: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """[r] least-squares coefficients. Of several, those whose weights, coefficients / `scales`, are shortest."""
    if not gram.any():
        return np.zeros(len(gram))
    # Pivoting puts the directions that the sample has seen first.
    factor, order, seen, _ = scipy.linalg.lapack.dpstrf(gram, _MISSED * gram.diagonal().max())
    order, triangle = order - 1, np.triu(factor[:seen, :seen])
    found, free = np.zeros(len(gram)), np.zeros((len(gram), len(gram) - seen))
    found[order[:seen]] = scipy.linalg.cho_solve((triangle, False), moment[order[:seen]])
    # Moving along a column of `free` changes no sampled state's value.
    free[order[:seen]] = -scipy.linalg.solve_triangular(triangle, factor[:seen, seen:])
    free[order[seen:]] = np.eye(len(gram) - seen)
    return found - free @ np.linalg.lstsq(free / scales[:, None], found / scales)[0]


def _checked(values: AnyArray, states: int) -> np.ndarray:
    try:
        array = matrices.on_host(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise UserError("The values must be one array of real numbers.") from error
    is_column = array.shape in ((states,), (states, 1))
    require(is_column, f"The {states:,} states need values [{states}], not {list(array.shape)}.")
    bad = np.flatnonzero(~np.isfinite(array))
    require(not len(bad), f"Value {bad[:1].sum()} is NaN or infinite. Leave such states out.")
    return array.ravel()
