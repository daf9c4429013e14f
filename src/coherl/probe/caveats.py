"""Two ways in which d_eff and rank describe an accident rather than the representation."""

import math

import numpy as np

from coherl.dimension import Spectrum
from coherl.probe.matrix import Matrix

RARE_STATES = 10  # a unit that fires on fewer states than this is rare
# A share of a unit's peak: below it a smooth activation, which is never 0, does not count as firing.
SILENT_SHARE = 1e-3
_RARE_SHARE = 0.01  # of many states, a unit that fires on more than ten can still set the maximum
_SAMPLE_ROWS = 256
_SIGNIFICANT_BITS = {"float8_e5m2": 3, "float8_e4m3fn": 4, "bfloat16": 8, "float16": 11}


def rare_unit(
    matrix: Matrix, spectrum: Spectrum, cutoff: float, leverage: np.ndarray, firing: np.ndarray
) -> str | None:
    """A warning if a rarely firing unit, alone, gives a state of the largest leverage at least half of it.

    Args:
        leverage: [N].
        firing: [k] the number of states on which each unit fires.
    """
    states, largest = len(matrix), leverage.max()
    norms = _unit_norms(spectrum)
    is_rare = firing <= min(max(RARE_STATES - 1, _RARE_SHARE * states), states / 10)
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
    culprits = np.count_nonzero(alone.max(axis=0) >= largest / 2)
    if not culprits:
        return None
    row, column = np.unravel_index(alone.round(9).argmax(), alone.shape)
    unit = units[column]
    others = f" The same goes for {culprits - 1} more." if culprits > 1 else ""
    return (
        f"One rarely firing unit sets d_eff: unit {unit} fires on {firing[unit]:,} of {states:,} states, and alone "
        f"gives state {matrix.row_numbers()[top[row]]} a leverage of {alone[row, column]:.2g}, where the largest is "
        f"{largest:.2g}.{others} Compare models by leverage_p99 or d_eff_ridge too."
    )


def rounding(matrix: Matrix, spectrum: Spectrum, cutoff: float) -> str | None:
    """A warning if the features were rounded so coarsely that the noise lies above the rank cut-off."""
    if not spectrum.values[0]:
        return None
    declared = min(
        matrix.types & _SIGNIFICANT_BITS.keys(), key=_SIGNIFICANT_BITS.__getitem__, default=None
    )
    if declared:
        name, noise = declared, _float_noise(declared, spectrum)
    else:
        name, noise = _noise_from_values(matrix, spectrum)
    if noise <= cutoff:
        return None
    rank, sure = spectrum.rank(cutoff), spectrum.rank(noise)
    cause = (
        f"The features were rounded to {name}, which adds noise of up to {noise:.1g} of the largest singular value, "
        f"above the rank cut-off of {cutoff:g}."
    )
    if sure == rank:
        return f"{cause} Here all {rank} directions stand clear of it." if declared else None
    step = 10.0 ** math.floor(math.log10(noise))
    higher = (
        f", or raise the cut-off to {math.ceil(noise / step) * step:.1g}" if noise < 0.5 else ""
    )
    return (
        f"{cause} So {rank - sure} of the {rank} directions may be noise, which inflates rank and d_eff. "
        f"Compute and save the features in float32{higher}."
    )


def _noise_from_values(matrix: Matrix, spectrum: Spectrum) -> tuple[str, float]:
    """Features are often converted to float32, or to text, after the harm is done. The values still show it."""
    spread = np.unique(np.linspace(0, len(matrix) - 1, _SAMPLE_ROWS).astype(int))
    sample = next(matrix.take(spread).blocks())
    if np.array_equal(sample, np.rint(sample)):  # counts and codes are exact
        return "", 0.0
    fractions = np.frexp(sample)[0]
    for name in ("bfloat16", "float16"):
        if not (np.ldexp(fractions, _SIGNIFICANT_BITS[name]) % 1).any():
            return name, _float_noise(name, spectrum)
    for decimals in range(1, 9):
        shifted = np.abs(sample) % 1 * 10**decimals
        if np.abs(shifted - np.rint(shifted)).max() < 1e-4 and shifted.max() > 0.5:
            # The norm of an [N, k] matrix of errors that are uniform within one step.
            deviation = 10.0**-decimals / math.sqrt(12)
            norm = deviation * (math.sqrt(len(matrix)) + math.sqrt(matrix.units))
            return f"{decimals} decimal places", 1.2 * norm / spectrum.values[0]
    return "", 0.0


def _float_noise(name: str, spectrum: Spectrum) -> float:
    """Errors are relative and nearly independent, so their norm is about that of the errors in the largest unit."""
    return 2.0 ** -_SIGNIFICANT_BITS[name] * float(_unit_norms(spectrum).max())


def _unit_norms(spectrum: Spectrum) -> np.ndarray:
    """[k] the norm of each column, as a share of the largest singular value."""
    return np.linalg.norm(spectrum.vectors * spectrum.normalized().values, axis=1)
