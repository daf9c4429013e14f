"""How coarsely features were rounded, and how large a singular value that alone can make.

Features are often converted to float32, or to text, after the harm is done, so their type need not
tell. Their values do: they all lie on the grid of the format that rounded them.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import ml_dtypes
import numpy as np

SAMPLE_ROWS = 256
_FLOATS = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16")
_DECIMALS = (
    *(f"{count} decimal places" for count in range(1, 13)),
    *(f"{count} significant digits" for count in range(2, 7)),
)
_TESTED_VALUES = 1024
_LEAST_POINTS = 10  # values on fewer points of a grid, such as 0, 0.1 and 1, are an exact code
_OFF_GRID = 0.1  # of a step: what a later rounding, as to text, may have moved a value
_MARGIN = 2.0  # over the noise of one rounding, since a model may round more than once


class Rounding(NamedTuple):
    name: str  # such as "bfloat16" or "3 decimal places"
    noise: float  # singular values up to this share of the largest may be rounding alone


def sample_rows(states: int) -> np.ndarray:
    return np.unique(np.linspace(0, states - 1, SAMPLE_ROWS).astype(int))


def find(
    sample: np.ndarray, states: int, singular_values: np.ndarray, types: Collection[str]
) -> Rounding:
    """The coarsest rounding that features [N, k] show. Its noise is 0 if they show none.

    Args:
        sample: [n, k] their `sample_rows`, in float64.
        states: N.
        singular_values: [k] of all N rows, descending.
        types: the names of the number types that they came in.
    """
    found, sizes = Rounding("", 0.0), np.sort(np.abs(sample[sample != 0]))
    if not len(sizes):
        return found
    tested = sizes[np.linspace(0, len(sizes) - 1, _TESTED_VALUES).astype(int)]
    for name in (*_FLOATS, *_DECIMALS):
        # If floats were then written as text, only the larger ones still show their grid.
        parts = [tested, tested[len(tested) // 2 :]] if name in _FLOATS else [tested]
        is_declared = name in types and not _are_counts(name, sizes)
        if is_declared or any(_show_grid(name, part) for part in parts):
            noise = _noise(name, sample, states, singular_values)
            found = max(found, Rounding(name, noise), key=lambda each: each.noise)
    return found


def _steps(name: str, sizes: np.ndarray) -> np.ndarray:
    """The gap between neighbouring numbers of a format, at each of `sizes`, which are positive.

    >>> [float(_steps(name, np.array(12.5))) for name in ("bfloat16", "3 decimal places", "3 significant digits")]
    [0.0625, 0.001, 0.1]
    """
    if name in _FLOATS:
        info = ml_dtypes.finfo(name)
        return np.ldexp(1.0, np.maximum(np.frexp(sizes)[1] - 1, info.minexp) - info.nmant)
    count = int(name.split()[0])
    if name.endswith("places"):
        return np.full(sizes.shape, 10.0**-count)
    return 10.0 ** (np.floor(np.log10(sizes)) + 1 - count)


def _are_counts(name: str, sizes: np.ndarray) -> bool:
    """Whether these are whole numbers that the format holds exactly, as in a one-hot code."""
    return not (sizes % 1).any() and _steps(name, sizes).max() <= 1


def _show_grid(name: str, sizes: np.ndarray) -> bool:
    steps = _steps(name, sizes)
    with np.errstate(all="ignore"):  # sizes far outside the format's range
        points = np.rint(sizes / steps) * steps
        fits = (np.abs(sizes - points) <= _OFF_GRID * steps) & (points > 0)
        if name == "float16":  # which NumPy and pandas write in as few digits as identify it
            fits |= sizes.astype(name).astype(str).astype(float) == sizes
    return fits.all() and len(np.unique(points)) >= _LEAST_POINTS and not _are_counts(name, points)


def _noise(name: str, sample: np.ndarray, states: int, singular_values: np.ndarray) -> float:
    """A matrix of independent errors has about the norm of its longest column plus that of its longest row."""
    rows, counts = np.unique(sample, axis=0, return_counts=True)
    largest, is_live = singular_values[0], rows != 0  # a zero, as after a ReLU, is exact
    variances = np.zeros(rows.shape)
    variances[is_live] = (_steps(name, np.abs(rows[is_live])) / largest) ** 2 / 12
    # The rows that one sampled row stands for: more, if the sample has missed the largest.
    by_size = np.sum((singular_values / largest) ** 2) / np.sum((sample / largest) ** 2)
    weight = max(states / len(sample), by_size)
    column = weight * (counts @ variances).max()
    # Copies of a state share their errors, and so act as one longer row.
    row = ((1 + weight * (counts - 1)) * variances.sum(axis=1)).max()
    noise = _MARGIN * (math.sqrt(column) + math.sqrt(row))
    if not noise:
        return 0.0
    exponent = math.floor(math.log10(noise))  # up to one digit, so that a user can type it
    return min(float(f"{math.ceil(noise / 10.0**exponent)}e{exponent}"), 0.5)
