"""Two ways in which d_eff and rank describe an accident rather than the representation."""

import numpy as np

from coherl.dimension import RANK_CUTOFF, Spectrum
from coherl.probe.matrix import Matrix
from coherl.support.rounding import Rounding

RARE_STATES = 10  # a unit that fires on fewer states than this is rare
# A share of a unit's peak: below it a smooth activation, which is never 0, does not count as firing.
SILENT_SHARE = 1e-3
_RARE_SHARE = 0.01  # of many states, a unit that fires on more than ten can still set the maximum


def rare_unit(
    matrix: Matrix, spectrum: Spectrum, cutoff: float, leverage: np.ndarray, firing: np.ndarray
) -> str | None:
    """A warning if a rarely firing unit, alone, gives a state of the largest leverage at least half of it.

    Args:
        leverage: [N].
        firing: [k] the number of states on which each unit fires.
    """
    states, largest = len(matrix), leverage.max()
    # [k] the norm of each column, as a share of the largest singular value.
    norms = np.linalg.norm(spectrum.vectors * spectrum.normalized().values, axis=1)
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


def noise_in_rank(rounded: Rounding, spectrum: Spectrum, cutoff: float) -> str | None:
    """A warning if the user's own cut-off counts directions that rounding could have made."""
    rank, sure = spectrum.rank(cutoff), spectrum.rank(rounded.noise)
    if sure >= rank or rounded.noise <= RANK_CUTOFF:
        return None
    return (
        f"The features were rounded to {rounded.name}, so at your cut-off of {cutoff:g}, {rank - sure} of the {rank} "
        f"directions may be noise. Without one, the probe takes a cut-off above the noise, which is {rounded.noise:g}."
    )
