"""Sampling in proportion to priority (Schaul et al. 2016), as Dopamine's Rainbow did it in 2021."""

import numpy as np

_FAN_OUT = 32  # a wide tree is shallow, and each level costs a few NumPy calls
_EPSILON = 1e-10


class SumTree:
    """Non-negative leaves under float64 sums. Sums are recomputed, never adjusted, so they cannot drift."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._levels: list[np.ndarray] = []  # leaves first; each [groups, fan-out]
        while not self._levels or size > 1:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT)))

    @property
    def leaves(self) -> np.ndarray:
        return self._levels[0].reshape(-1)[: self._size]

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, rows: np.ndarray | int, values: np.ndarray | float) -> None:
        self.leaves[rows] = values
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            rows = rows // _FAN_OUT
            above.reshape(-1)[rows] = below[rows].sum(axis=-1)

    def restore(self, leaves: np.ndarray) -> None:
        self.leaves[:] = leaves
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            above.reshape(-1)[: len(below)] = below.sum(axis=-1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """[B] the leaves at these fractions, in [0, 1], of the running sum. Never one that is zero."""
        mass, rows = fractions * self.total, np.zeros(len(fractions), np.int64)
        for level in reversed(self._levels):
            sums = level[rows].cumsum(axis=1)
            # Rounding may carry the mass past the last child that has any.
            mass = np.minimum(mass, np.nextafter(sums[:, -1], 0))
            child = (sums <= mass[:, None]).sum(axis=1)
            mass = mass - np.where(child > 0, sums[np.arange(len(rows)), child - 1], 0)
            rows = rows * _FAN_OUT + child
        return rows


def from_losses(td_losses: np.ndarray) -> np.ndarray:
    return np.sqrt(td_losses.astype(np.float64) + _EPSILON)


def importance_weights(priorities: np.ndarray) -> np.ndarray:
    """Corrects for the sampling with exponent 1/2, normalized by the batch's largest weight.

    >>> importance_weights(np.array([1.0, 4.0])).tolist()
    [1.0, 0.5]
    """
    weights = 1 / np.sqrt(priorities + _EPSILON)
    return (weights / weights.max()).astype(np.float32)
