"""Size limits, and reading a user's files and arrays as checked float64."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from coherl.errors import UserError, require
from coherl.support import tables

MAX_STATES = 100_000
MAX_DENSE_STATES = 4096  # for anything that holds an S x S array
MAX_FEATURE_ENTRIES = 10_000_000  # S x k, above MAX_DENSE_STATES
MAX_SIZE = 1e150  # of noise and values, whose squares must fit in float64
SUM_TOLERANCE = 1e-5  # admits float32, and probabilities typed to six places
MAX_TEXT_BYTES = 100_000_000


def real_array(values: Any, what: str, *, may_be_sparse: bool = False) -> Any:
    """`values` as an array of real numbers, not copied and not yet checked for NaN."""
    try:
        array = values if may_be_sparse and sparse.issparse(values) else np.asarray(values)
    except ValueError as error:
        raise UserError(f"The rows of the {what} differ in length.") from error
    require(np.can_cast(array.dtype, np.float64), f"The {what} must be real numbers.")
    return array


def per_state(values: Any, states: int, what: str) -> np.ndarray:
    """A finite float64 copy [S] of a row or a column."""
    array = real_array(values, what)
    shapes = (states,), (states, 1), (1, states)
    require(array.shape in shapes, f"The {what} need a number for each of the {states:,} states.")
    vector = array.astype(np.float64).ravel()
    finite = np.isfinite(vector)
    require(finite.all(), f"The {what} hold NaN or an infinity at state {finite.argmin()}.")
    return vector


def distribution(sampling: Any, states: int) -> np.ndarray:
    """The sampling distribution nu [S]: uniform for None, and otherwise positive (the paper's Assumption 1)."""
    if sampling is None:
        return np.full(states, 1 / states)
    nu = per_state(sampling, states, "sampling probabilities")
    require(nu.min() > 0, f"Every state must be sampled, but state {nu.argmin()} has {nu.min()}.")
    require(abs(nu.sum() - 1) <= SUM_TOLERANCE, f"The probabilities sum to {nu.sum():.9g}, not 1.")
    return nu / nu.sum()


def require_count(count: Any, name: str, most: float = np.inf) -> None:
    is_count = isinstance(count, int | np.integer) and count >= 1
    require(is_count, f"{name} must be a whole number of at least 1, not {count}.")
    require(count <= most, f"{name} is {count:,}, and the limit is {most:,}.")


def require_states(states: int) -> None:
    require_count(states, "The number of states", MAX_STATES)


def require_sigma(sigma: float) -> None:
    require(0 <= sigma <= MAX_SIZE, f"sigma must be finite, from 0 to {MAX_SIZE:g}, not {sigma}.")


def most_features(states: int) -> int:
    return states if states <= MAX_DENSE_STATES else MAX_FEATURE_ENTRIES // states


def feature_count(k: int | None, states: int) -> int:
    """`k`, or S for None, once both are known to be within the limits."""
    k = states if k is None else k
    require_states(states)
    require_count(k, f"With {states:,} states, k", most_features(states))
    return k


def read_array(name: str | Path, states: int | None = None, *, vector: bool = False) -> Any:
    """The array in a .npy, sparse .npz or delimited text file. `states` and `vector` are a `tables.Shape`."""
    path = Path(name).expanduser()
    require(path.is_file(), f"{path} is not a file.")
    if path.suffix.lower() not in (".npy", ".npz"):
        require(path.stat().st_size <= MAX_TEXT_BYTES, f"{path} is over 100 MB. Save it as .npy.")
        return tables.read(path, tables.Shape(states, vector))
    try:
        if path.suffix.lower() == ".npy":
            return np.lib.format.open_memmap(path, mode="r")
        matrix = sparse.load_npz(path)
        if hasattr(matrix, "check_format"):  # indices out of range would crash SciPy
            matrix.check_format(full_check=True)
        return matrix
    except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is not a whole array from numpy.save or save_npz.") from error
