"""Two passes over the features: one for the spectrum, one for the leverages and the sums over rows.

For a page, further passes show how d_eff would change under another rank cut-off or with fewer states.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from coherl import dimension
from coherl.batch import AnyArray
from coherl.dimension import RANK_CUTOFF, Spectrum
from coherl.errors import require
from coherl.probe import diagnostics
from coherl.probe import matrix as matrices
from coherl.probe.matrix import Matrix
from coherl.support import memory, progress, rounding
from coherl.support.messages import log

ABSOLUTE_CUTOFF = 1e-5  # the rank rule of the code behind the paper's figures
RIDGE = 1e-3  # of the mean squared singular value
QUANTILES = {"leverage_p50": 0.5, "leverage_p90": 0.9, "leverage_p99": 0.99, "leverage_max": 1.0}
_THRESHOLDS = {
    "srank_delta": diagnostics.SRANK_DELTA,
    "feature_rank_epsilon": diagnostics.FEATURE_RANK_EPSILON,
    "dormant_tau": diagnostics.DORMANT_TAU,
}
_RARE_STATES = 10  # a unit that fires on fewer states than this is rare
_RARE_SHARE = 0.01  # of many states, a unit that fires on more than ten can still set the maximum
_SILENT_SHARE = 1e-3  # of a unit's peak: a smooth activation, which is never 0, is silent below it

Advance = Callable[[int], object]  # is told each number of rows read
LOWEST_CUTOFF = 1e-10
_HALVINGS = 8
_DRAWS = 3


class ProbeWarning(UserWarning):
    """The result is computed correctly, but may not mean what it seems to."""


@dataclass(frozen=True)
class Result:
    """What the probe measured on features [N, k]. docs/probe.md explains each value."""

    d_eff: float  # N times the largest leverage
    rank: int
    coherence: float  # d_eff / rank; NaN for all-zero features
    leverage: np.ndarray = field(repr=False)  # [N]
    singular_values: np.ndarray = field(repr=False)  # [k]
    cutoff: float  # the one in use
    d_eff_absolute: float  # under the authors' absolute cut-off
    rank_absolute: int
    d_eff_ridge: float
    dead_units: int
    rare_units: int
    rare_unit_sets_max: bool
    srank: int
    feature_rank: int
    effective_rank: float
    dormant_fraction: float
    feature_norm: float
    feature_dot: float | None  # None without successor states
    # The rounding that chose `cutoff`, such as "bfloat16". None if none did.
    precision: str | None = field(repr=False)
    warnings: tuple[str, ...] = field(repr=False)
    spectrum: Spectrum = field(repr=False)

    @property
    def states(self) -> int:
        return len(self.leverage)

    @property
    def cutoff_note(self) -> str | None:
        """A sentence for the user, if the features' precision chose the cut-off."""
        return self.precision and (
            f"The features were rounded to {self.precision}, so the rank cut-off is {self.cutoff:g}, above their "
            "noise. To compare them with finer features, give those the same cut-off."
        )

    def summary(self) -> dict[str, float | None]:
        """Every scalar, the leverage quantiles and the thresholds, ready for JSON."""
        quantiles = np.quantile(self.leverage, list(QUANTILES.values())).tolist()
        scalars = {
            **{name: getattr(self, name) for name in _SCALARS},
            "rare_unit_sets_max": int(self.rare_unit_sets_max),  # so that it can be plotted
            "states": self.states,
            "units": len(self.singular_values),
            "d_eff_fraction": self.d_eff / self.states,
            **dict(zip(QUANTILES, quantiles, strict=True)),
            **_THRESHOLDS,
        }
        return {name: x if math.isfinite(x or 0) else None for name, x in scalars.items()}


_SCALARS = [entry.name for entry in dataclasses.fields(Result) if entry.repr]
SUMMARY_NAMES = {*_SCALARS, *QUANTILES, *_THRESHOLDS, "states", "units", "d_eff_fraction"}


def effective_dimension(
    features: AnyArray | Iterable[AnyArray],
    *,
    cutoff: float | None = None,
    next_features: AnyArray | Iterable[AnyArray] | None = None,
) -> Result:
    """Effective dimension, rank and coherence of a representation (Le Lan et al. 2022), and other diagnostics.

    Issues each of the result's `warnings` as a `ProbeWarning`.

    Args:
        features: [N, k] with one row per state and N >= k, as a NumPy, JAX or PyTorch array, or an iterable of
            batches [B, k], which is read once and kept in a temporary file. Not centred.
        cutoff: singular values up to this share of the largest count as zero. By default it is 1e-5 or, for
            features that were rounded to float16, bfloat16 or a few digits, just above their noise.
        next_features: as `features`, for the state that follows each. Only `feature_dot` needs them.

    >>> result = effective_dimension(np.array([[1.0, 0.0], [1.0, 0.0], [1.0, 0.0], [0.0, 2.0]]))
    >>> result.rank, round(result.d_eff, 6), result.leverage.round(2).tolist()
    (2, 4.0, [0.33, 0.33, 0.33, 1.0])
    >>> effective_dimension(np.eye(3) for _ in range(5)).states
    15
    """
    dimension.require_cutoff(cutoff)  # before a stream is used up
    matrix = matrices.of(features)
    result = measure(matrix, cutoff, None if next_features is None else matrices.of(next_features))
    if result.cutoff_note:
        log.info(result.cutoff_note)
    for message in result.warnings:
        warnings.warn(message, ProbeWarning, stacklevel=2)
    return result


def measure(
    matrix: Matrix, cutoff: float | None, successors: Matrix | None = None, advance: Advance = int
) -> Result:
    """Reads `matrix` twice, and leaves it to the caller to show the warnings."""
    states, units = len(matrix), matrix.units
    dimension.require_cutoff(cutoff)
    require_enough_states(states, units)
    needed = 8 * units * (8 * units + 4 * dimension.BLOCK_ROWS)  # the SVD's arrays, and blocks
    require(
        needed < 1e9 or needed < memory.available_bytes(),
        f"Probing {units:,} units takes {memory.describe(needed)}, which is more than is free. Probe a narrower layer.",
    )
    dot = None
    if successors is not None:
        require_paired(matrix, successors)
        dot = diagnostics.feature_dot(matrix.blocks(), successors.blocks())

    peaks = np.zeros(units)

    def first_pass() -> Iterator[np.ndarray]:
        for block in matrix.blocks():
            np.maximum(peaks, np.abs(block).max(axis=0), out=peaks)
            yield block
            advance(len(block))

    spectrum = dimension.spectrum(first_pass())
    sample = next(matrix.take(rounding.sample_rows(states)).blocks())
    rounded = rounding.find(sample, states, spectrum.values, matrix.types)
    precision, signal = None, spectrum.values
    if cutoff is None and rounded.noise > RANK_CUTOFF:
        precision, cutoff = rounded
        # The other ranks would count the noise too.
        signal = spectrum.values * spectrum.leading(spectrum.rank(cutoff))
    cutoff = cutoff or RANK_CUTOFF
    rank = spectrum.rank(cutoff)
    noisy = None
    if rounded.noise > RANK_CUTOFF and (doubtful := rank - spectrum.rank(rounded.noise)) > 0:
        noisy = (
            f"The features were rounded to {rounded.name}, so at your cut-off, {doubtful} of the {rank} directions "
            f"may be noise. Without one, the probe takes {rounded.noise:g}."
        )
    rank_absolute = int(np.count_nonzero(spectrum.values >= ABSOLUTE_CUTOFF))
    # The second pass works on features whose largest singular value is 1, so that no square can overflow.
    scale, live = float(spectrum.values[0]) or 1.0, np.flatnonzero(peaks)
    normal = Spectrum(spectrum.values[: len(live)] / scale, spectrum.vectors[live, : len(live)])
    ridge = normal.ridge(RIDGE * float(np.sum(normal.values**2)) / units)
    weights = np.stack([normal.leading(rank), normal.leading(rank_absolute), ridge], axis=1)

    leverages, norms, done = np.zeros((states, 3)), np.zeros(states), 0
    nonzero, firing = np.zeros(units, np.int64), np.zeros(units, np.int64)
    activity = np.zeros(units)
    for block in matrix.blocks() if len(live) else ():
        here, done = slice(done, done + len(block)), done + len(block)
        rows = block if len(live) == units else block.take(live, axis=1)
        nonzero[live] += np.count_nonzero(rows, axis=0)
        rows /= scale
        leverages[here] = np.minimum(normal.leverages(rows, weights), 1.0)
        norms[here] = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        sizes = np.abs(rows, out=rows)
        activity[live] += sizes.sum(axis=0)
        firing[live] += np.count_nonzero(sizes > _SILENT_SHARE * peaks[live] / scale, axis=0)
        advance(len(block))

    d_eff, d_eff_absolute, d_eff_ridge = dimension.d_eff(leverages).tolist()
    leverage = leverages[:, 0].copy()
    rare_unit = _rare_unit(matrix, spectrum, cutoff, leverage, firing)
    return Result(
        d_eff=d_eff,
        rank=rank,
        coherence=d_eff / rank if rank else float("nan"),
        leverage=leverage,
        singular_values=spectrum.values,
        cutoff=float(cutoff),
        d_eff_absolute=d_eff_absolute,
        rank_absolute=rank_absolute,
        d_eff_ridge=d_eff_ridge,
        dead_units=units - len(live),
        rare_units=int(np.count_nonzero(nonzero[live] < _RARE_STATES)),
        rare_unit_sets_max=rare_unit is not None,
        srank=diagnostics.srank(signal),
        feature_rank=int(np.sum(signal / np.sqrt(states) > diagnostics.FEATURE_RANK_EPSILON)),
        effective_rank=diagnostics.effective_rank(signal),
        dormant_fraction=diagnostics.dormant_fraction(activity),
        feature_norm=scale * float(norms.mean()),
        feature_dot=dot,
        precision=precision,
        warnings=tuple(filter(None, [rare_unit, noisy])),
        spectrum=spectrum,
    )


def measure_sample(
    matrix: Matrix, successors: Matrix | None, states: int | None, cutoff: float | None
) -> tuple[Matrix, Result]:
    """A fixed random sample of `states` rows, or all for None, and what the probe finds in it. Shows its progress."""
    if successors is not None:
        require_paired(matrix, successors)
    if states and states > len(matrix):
        log.info(f"The features have only {len(matrix):,} states: using them all.")
    elif states:
        rows = np.random.default_rng(0).choice(len(matrix), states, replace=False)
        matrix, successors = matrix.take(rows), successors and successors.take(rows)
    with progress.track("Probing, in two passes", 2 * len(matrix), "rows") as advance:
        return matrix, measure(matrix, cutoff, successors, advance)


def require_enough_states(states: int, units: int) -> None:
    require(
        states >= units,
        f"The probe has {states:,} states for {units:,} features, so every leverage can be 1, whatever the model: "
        f"give it at least {units:,} states, one to a row, and ideally many more.",
    )


def require_paired(matrix: Matrix, successors: Matrix) -> None:
    shape, later = (len(matrix), matrix.units), (len(successors), successors.units)
    require(shape == later, f"The next states' features have shape {later}, and must have {shape}.")


def _rare_unit(
    matrix: Matrix, spectrum: Spectrum, cutoff: float, leverage: np.ndarray, firing: np.ndarray
) -> str | None:
    """A warning if a rarely firing unit, alone, gives a state of the largest leverage at least half of it.

    Args:
        leverage: [N].
        firing: [k] the number of states on which each unit fires.
    """
    states, largest = len(matrix), leverage.max()
    # [k] the norm of each column, as a share of the largest singular value.
    norms = np.linalg.norm(spectrum.vectors * (spectrum.values / (spectrum.values[0] or 1)), axis=1)
    is_rare = firing <= min(max(_RARE_STATES - 1, _RARE_SHARE * states), states / 10)
    units = np.flatnonzero(is_rare & (norms > cutoff))
    # In a one-hot code every unit is rare, and none stands out.
    if not len(units) or largest < 1.5 * leverage.mean():
        return None
    top = np.sort(np.argsort(-leverage)[: matrix.units])
    top = top[leverage[top] >= 0.99 * largest]  # several states are often tied at 1
    rows = np.concatenate([block[:, units] for block in matrix.take(top).blocks()])
    # A state's leverage under one unit alone is a lower bound of its leverage under all.
    alone = np.square(rows / spectrum.values[0] / norms[units])
    # Where it exceeds the leverage, the cut-off has discarded that unit's direction.
    alone[alone > 1.01 * leverage[top, None]] = 0
    if alone.max() < largest / 2:
        return None
    row, column = np.unravel_index(alone.round(9).argmax(), alone.shape)
    unit = units[column]
    return (
        f"One rarely firing unit sets d_eff: unit {unit} fires on {firing[unit]:,} of {states:,} states, and alone "
        f"gives state {matrix.rows[top[row]]} a leverage of {alone[row, column]:.2g}, where the largest is "
        f"{largest:.2g}. Compare models by leverage_p99 or d_eff_ridge too."
    )


class Subset(NamedTuple):
    states: int
    d_eff: float
    d_eff_ridge: float
    rank: int


def d_eff_by_rank(matrix: Matrix, result: Result, advance: Advance = int) -> np.ndarray:
    """[r] d_eff under the leading 1, 2, ..., r directions: every value that a cut-off can give, in one pass."""
    spectrum = result.spectrum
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
        measure(matrix.take(rows), cutoff, advance=advance)
        for rows in draws(len(matrix), matrix.units)
    ]
    return [Subset(each.states, each.d_eff, each.d_eff_ridge, each.rank) for each in found]


def rows_read(states: int, units: int) -> int:
    """By both functions together, for a progress bar."""
    return states + 2 * sum(map(len, draws(states, units)))
