"""The field's other measures of a representation. Each comes from the spectrum or from sums over rows."""

from collections.abc import Iterable

import numpy as np
import scipy

SRANK_DELTA = 0.01
FEATURE_RANK_EPSILON = 0.01
DORMANT_TAU = 0.025

DEFINITIONS = {
    "d_eff": "N times the largest leverage (Le Lan et al. 2022)",
    "d_eff_fraction": "d_eff / N, which the paper plots",
    "rank": "singular values above the cut-off",
    "cutoff": "as a share of the largest singular value",
    "coherence": "d_eff / rank: 1 if all states have the same leverage",
    "d_eff_ridge": "d_eff with a ridge of 0.001 of the mean squared singular value",
    "leverage_p50": "median leverage",
    "leverage_p99": "99th percentile of leverage",
    "d_eff_absolute": "d_eff under the authors' cut-off: singular values of at least 1e-5",
    "rank_absolute": "rank under the authors' cut-off",
    "dead_units": "units that are 0 on every state",
    "rare_units": "units that are non-zero on 1 to 9 states",
    "srank": f"fewest singular values that hold {1 - SRANK_DELTA:.0%} of their sum (Kumar et al. 2021)",
    "feature_rank": f"singular values of features / sqrt(N) above {FEATURE_RANK_EPSILON} (Lyle et al. 2022)",
    "effective_rank": "exp of the entropy of the singular values' shares (Roy and Vetterli 2007)",
    "dormant_fraction": f"share of units with mean |value| at most {DORMANT_TAU} of the layer's (Sokar et al. 2023)",
    "feature_norm": "mean Euclidean norm of a state's features",
    "feature_dot": "mean dot product of a state's features with its successor's (Kumar et al. 2022, DR3)",
    "fit_approximation": "error of the best linear fit of the logged returns, over their variance",
    "fit_estimation": "what a fit on fit_samples samples adds to that error (Le Lan et al. 2022, Theorem 1)",
    "fit_samples": "n, a quarter of N",
    "fit_states": "states whose return the data shows",
}


def srank(values: np.ndarray) -> int:
    """Of singular `values` [k], descending.

    >>> srank(np.array([90.0, 9.5, 0.5])), srank(np.array([90.0, 8.0, 2.0])), srank(np.zeros(3))
    (2, 3, 0)
    """
    if not values.any():
        return 0
    sums = np.cumsum(values / values[0])
    # The slack keeps rounding from deciding a tie, as with 100 equal values.
    return int(np.count_nonzero(sums < (1 - SRANK_DELTA - 1e-12) * sums[-1])) + 1


def effective_rank(values: np.ndarray) -> float:
    """
    >>> round(effective_rank(np.array([3.0, 3.0, 0.0])), 6)
    2.0
    """
    if not values.any():
        return 0.0
    relative = values / values[0]
    return float(np.exp(scipy.special.entr(relative / relative.sum()).sum()))


def dormant_fraction(activity: np.ndarray) -> float:
    """`activity` [k] is each unit's mean absolute activation, on any common scale.

    >>> dormant_fraction(np.array([3.95, 0.03, 0.02, 0.0]))
    0.5
    """
    return float(np.mean(activity <= DORMANT_TAU * activity.mean()))


def dormancy(activity: dict[str, np.ndarray]) -> dict[str, float]:
    """The dormant share of each layer, and of all their units pooled, as in Dopamine's ReDo.

    >>> dormancy({"a": np.array([1.0, 0.0]), "b": np.ones(6)})
    {'a/dormant_fraction': 0.5, 'b/dormant_fraction': 0.0, 'network_dormant_fraction': 0.125}
    """
    shares = {f"{name}/dormant_fraction": dormant_fraction(each) for name, each in activity.items()}
    pooled = np.average(list(shares.values()), weights=[len(each) for each in activity.values()])
    return shares | {"network_dormant_fraction": float(pooled)}


def feature_dot(blocks: Iterable[np.ndarray], next_blocks: Iterable[np.ndarray]) -> float:
    """Row i of a block [B, k] of `next_blocks` is the successor of row i of the same block of `blocks`.

    >>> feature_dot([np.array([[1.0, 2.0], [0.0, 1.0]])], [np.array([[3.0, 1.0], [5.0, 1.0]])])
    3.0
    """
    dots = [
        np.einsum("ij,ij->i", *pair, dtype=np.float64)
        for pair in zip(blocks, next_blocks, strict=True)
    ]
    return float(np.concatenate(dots).mean())


def explained(summary: dict[str, float | None]) -> dict[str, float | str | None]:
    """`summary` for a terminal, with a definition beside each value that has one."""
    shown: dict[str, float | str | None] = dict(summary)
    for name in DEFINITIONS.keys() & summary.keys():
        value = "-" if summary[name] is None else f"{summary[name]:.6g}"
        shown[name] = f"{value:<11} {DEFINITIONS[name]}"
    return shown
