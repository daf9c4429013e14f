"""Effective dimension of any model's features. Importing this loads neither JAX nor the emulator."""

from dataclasses import dataclass, field

import numpy as np

from coherl import dimension
from coherl.batch import AnyArray
from coherl.errors import require

__all__ = ["Result", "effective_dimension"]

ABSOLUTE_CUTOFF = 1e-5  # the rank rule of the code behind the paper's figures
RIDGE = 1e-3  # of the mean squared singular value
RARE_STATES = 10  # a unit that fires on fewer states than this is rare
QUANTILES = {"leverage_p50": 0.5, "leverage_p90": 0.9, "leverage_p99": 0.99, "leverage_max": 1.0}


@dataclass(frozen=True)
class Result:
    """What the probe measured on features [N, k]. docs/probe.md explains each value."""

    d_eff: float  # N times the largest leverage
    rank: int
    coherence: float  # d_eff / rank; NaN for all-zero features
    leverage: np.ndarray = field(repr=False)  # [N]
    singular_values: np.ndarray = field(repr=False)  # [k]
    cutoff: float
    d_eff_absolute: float  # under the authors' absolute cut-off
    rank_absolute: int
    d_eff_ridge: float
    dead_units: int
    rare_units: int

    @property
    def states(self) -> int:
        return len(self.leverage)

    def summary(self) -> dict[str, float | None]:
        """Every scalar, and the leverage quantiles, ready for JSON."""
        scalars = {name: value for name, value in vars(self).items() if not isinstance(value, np.ndarray)}
        return {
            **scalars,
            "coherence": self.coherence if self.rank else None,
            "states": self.states,
            "d_eff_fraction": self.d_eff / self.states,
            **{name: float(np.quantile(self.leverage, level)) for name, level in QUANTILES.items()},
        }


def effective_dimension(features: AnyArray, *, cutoff: float = dimension.RANK_CUTOFF) -> Result:
    """Effective dimension, rank and coherence of a representation (Le Lan et al. 2022).

    Args:
        features: [N, k] with one row per state and N >= k, as a NumPy or JAX array. Not centred.
        cutoff: singular values up to this share of the largest count as zero.

    >>> result = effective_dimension(np.array([[1.0, 0.0], [1.0, 0.0], [1.0, 0.0], [0.0, 2.0]]))
    >>> result.rank, round(result.d_eff, 6), result.leverage.round(2).tolist()
    (2, 4.0, [0.33, 0.33, 0.33, 1.0])
    """
    matrix = np.asarray(features)
    require(
        matrix.ndim == 2 and matrix.size and np.can_cast(matrix.dtype, np.float64),
        f"Features must be a non-empty [states, units] array of real numbers, not {matrix.dtype} of shape "
        f"{matrix.shape}.",
    )
    require_enough_states(*matrix.shape)
    require(0 < cutoff < 1, f"The rank cut-off must lie between 0 and 1, not {cutoff}.")

    spectrum = dimension.spectrum(dimension.row_blocks(matrix))
    rank = spectrum.rank(cutoff)
    rank_absolute = int(np.count_nonzero(spectrum.values >= ABSOLUTE_CUTOFF))
    # The ridge follows the features' scale, and is set on the normalized spectrum so that it cannot overflow.
    unit = dimension.Spectrum(spectrum.values / (spectrum.values[0] or 1.0), spectrum.vectors)
    ridge = unit.ridge(RIDGE * float(np.mean(unit.values**2)) or 1.0)
    weights = np.stack([spectrum.leading(rank), spectrum.leading(rank_absolute), ridge], axis=1)

    parts, firing = [], np.zeros(matrix.shape[1], np.int64)
    for block in dimension.row_blocks(matrix):
        parts.append(spectrum.leverages(block, weights))
        firing += np.count_nonzero(block, axis=0)
    leverages = np.minimum(np.concatenate(parts), 1.0)
    d_eff, d_eff_absolute, d_eff_ridge = dimension.d_eff(leverages).tolist()
    return Result(
        d_eff=d_eff,
        rank=rank,
        coherence=d_eff / rank if rank else float("nan"),
        leverage=leverages[:, 0].copy(),
        singular_values=spectrum.values,
        cutoff=cutoff,
        d_eff_absolute=d_eff_absolute,
        rank_absolute=rank_absolute,
        d_eff_ridge=d_eff_ridge,
        dead_units=int(np.count_nonzero(firing == 0)),
        rare_units=int(np.count_nonzero((firing > 0) & (firing < RARE_STATES))),
    )


def require_enough_states(states: int, units: int) -> None:
    require(
        states >= units,
        f"The probe has {states:,} states for {units:,} features. With fewer states than features every "
        f"leverage can be 1, whatever the model: give it at least {units:,} states, and ideally many more.",
    )
