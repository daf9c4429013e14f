"""Two passes over the features: one for the spectrum, one for the leverages and the sums over rows."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from coherl import dimension
from coherl.batch import AnyArray
from coherl.errors import require
from coherl.probe import caveats, diagnostics
from coherl.probe import matrix as matrices
from coherl.probe.matrix import Matrix
from coherl.support import memory, progress, rounding
from coherl.support.messages import log

ABSOLUTE_CUTOFF = 1e-5  # the rank rule of the code behind the paper's figures
RIDGE = 1e-3  # of the mean squared singular value
QUANTILES = {"leverage_p50": 0.5, "leverage_p90": 0.9, "leverage_p99": 0.99, "leverage_max": 1.0}

Advance = Callable[[int], object]  # is told each number of rows read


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
    _spectrum: dimension.Spectrum = field(repr=False)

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
            **{
                entry.name: getattr(self, entry.name)
                for entry in dataclasses.fields(self)
                if entry.repr
            },
            # A number, so that it can be plotted.
            "rare_unit_sets_max": int(self.rare_unit_sets_max),
            "states": self.states,
            "units": len(self.singular_values),
            "d_eff_fraction": self.d_eff / self.states,
            **dict(zip(QUANTILES, quantiles, strict=True)),
            "srank_delta": diagnostics.SRANK_DELTA,
            "feature_rank_epsilon": diagnostics.FEATURE_RANK_EPSILON,
            "dormant_tau": diagnostics.DORMANT_TAU,
        }
        return {
            name: None if value is None or not math.isfinite(value) else value
            for name, value in scalars.items()
        }


SUMMARY_NAMES = frozenset({
    *(entry.name for entry in dataclasses.fields(Result) if entry.repr), *QUANTILES,
    "states", "units", "d_eff_fraction", "srank_delta", "feature_rank_epsilon", "dormant_tau",
})  # fmt: skip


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
    _require_memory(units)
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
    if cutoff is None and rounded.noise > dimension.RANK_CUTOFF:
        precision, cutoff = rounded
        # The other ranks would count the noise too.
        signal = spectrum.values * spectrum.leading(spectrum.rank(cutoff))
    cutoff = cutoff or dimension.RANK_CUTOFF
    rank = spectrum.rank(cutoff)
    rank_absolute = int(np.count_nonzero(spectrum.values >= ABSOLUTE_CUTOFF))
    # The second pass works on features whose largest singular value is 1, so that no square can overflow.
    scale, live = float(spectrum.values[0]) or 1.0, np.flatnonzero(peaks)
    normal = dimension.Spectrum(
        spectrum.normalized().values[: len(live)], spectrum.vectors[live, : len(live)]
    )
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
        firing[live] += np.count_nonzero(sizes > caveats.SILENT_SHARE * peaks[live] / scale, axis=0)
        advance(len(block))

    d_eff, d_eff_absolute, d_eff_ridge = dimension.d_eff(leverages).tolist()
    leverage = leverages[:, 0].copy()
    rare_unit = caveats.rare_unit(matrix, spectrum, cutoff, leverage, firing)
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
        rare_units=int(np.count_nonzero(nonzero[live] < caveats.RARE_STATES)),
        rare_unit_sets_max=rare_unit is not None,
        srank=diagnostics.srank(signal),
        feature_rank=diagnostics.feature_rank(signal, states),
        effective_rank=diagnostics.effective_rank(signal),
        dormant_fraction=diagnostics.dormant_fraction(activity),
        feature_norm=scale * float(norms.mean()),
        feature_dot=dot,
        precision=precision,
        warnings=tuple(filter(None, [rare_unit, caveats.noise_in_rank(rounded, spectrum, cutoff)])),
        _spectrum=spectrum,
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
        f"The probe has {states:,} states for {units:,} features. With fewer states than features every "
        f"leverage can be 1, whatever the model: give it at least {units:,} states, one to a row, and ideally many "
        "more.",
    )


def require_paired(matrix: Matrix, successors: Matrix) -> None:
    shape, next_shape = (len(matrix), matrix.units), (len(successors), successors.units)
    require(
        shape == next_shape,
        f"The next states' features have shape {next_shape}, and must have {shape}.",
    )


def _require_memory(units: int) -> None:
    # The SVD's k x k arrays, and a few blocks.
    needed = 8 * units * (8 * units + 4 * dimension.BLOCK_ROWS)
    require(
        needed < 1e9 or needed < memory.available_bytes(),
        f"Probing {units:,} units takes {memory.describe(needed)} of memory, which is more than is free. "
        "Probe a narrower layer.",
    )
