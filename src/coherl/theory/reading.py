"""Arrays and drawings from the user's files."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from coherl.errors import UserError, require
from coherl.support import tables

MAX_TEXT_BYTES = 100_000_000


def read_array(path: Path, states: int | None = None, *, vector: bool = False) -> Any:
    """The array in a .npy, sparse .npz or delimited text file. `states` and `vector` are a `tables.Shape`."""
    if path.suffix.lower() not in (".npy", ".npz"):
        read_text(path)  # for its limit
        return tables.read(path, tables.Shape(states, vector))
    _require_file(path)
    try:
        if path.suffix.lower() == ".npy":
            return np.lib.format.open_memmap(path, mode="r")
        matrix = sparse.load_npz(path)
        # Indices out of range would crash SciPy's compiled code.
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        return matrix
    except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is not a whole array of numbers. Write a .npy with numpy.save, or a .npz with "
            "scipy.sparse.save_npz."
        ) from error


def read_text(path: Path) -> str:
    _require_file(path)
    with tables.open_text(path) as file:
        text = file.read(MAX_TEXT_BYTES + 1)
    require(
        len(text) <= MAX_TEXT_BYTES,
        f"{path} passes the limit of {MAX_TEXT_BYTES // 10**6} MB for text. Save it as .npy or a sparse .npz.",
    )
    require("\0" not in text, f"{path} is not text. Save it as CSV or .npy.")
    return text.strip("\ufeff\x1a")


def _require_file(path: Path) -> None:
    require(
        path.is_file(), f"{path} is not a file." if path.exists() else f"{path} does not exist."
    )
