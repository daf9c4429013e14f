"""Arrays from the user's files."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from coherl.errors import UserError, require
from coherl.support import tables

MAX_TEXT_BYTES = 100_000_000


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
