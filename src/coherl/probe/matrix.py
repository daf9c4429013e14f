"""Features from any library, or from a stream, as a matrix that can be read again and again in blocks."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from coherl import dimension
from coherl.batch import AnyArray
from coherl.dimension import BLOCK_ROWS
from coherl.errors import UserError, require
from coherl.support import files, memory

NO_ROOM = "The temporary folder has no room for a copy of the features. Set TMPDIR to one that has."
_STRIP_UNITS = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """[N, k] features. The blocks do not depend on how the rows arrived, and so neither does any result."""

    array: AnyArray  # on any device or on disk
    types: frozenset[str]  # the names of the number types that the rows came in
    rows: np.ndarray  # [N] those of `array` that count, ascending

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def units(self) -> int:
        return self.array.shape[1]

    def take(self, rows: np.ndarray) -> "Matrix":
        """The given rows, in ascending order. Nothing is read yet."""
        return dataclasses.replace(self, rows=self.rows[np.sort(rows)])

    def blocks(self) -> Iterator[np.ndarray]:
        """Fresh float64 arrays [B, k] of finite numbers."""
        for start in range(0, len(self), BLOCK_ROWS):
            wanted = self.rows[start : start + BLOCK_ROWS]
            block = np.empty((len(wanted), self.units))
            # A short stretch at a time, however far apart the wanted rows lie.
            cuts = np.flatnonzero(np.diff(wanted // BLOCK_ROWS)) + 1
            for rows, out in zip(np.split(wanted, cuts), np.split(block, cuts), strict=True):
                _copy_rows(self.array, rows, out)
            dimension.require_finite(block, wanted)
            yield block


def of(features: Any) -> Matrix:
    """Takes an array, a list of rows, or any iterable of batches."""
    if isinstance(features, str | bytes | os.PathLike | Mapping):
        raise UserError("Features must be an array or batches, not a path or a mapping.")
    is_stream = isinstance(features, Iterable) and not hasattr(features, "shape")
    if isinstance(features, list | tuple):  # of batches, or of rows
        is_stream = bool(features) and len(getattr(features[0], "shape", ())) >= 2
    if is_stream:
        return _spool(features)
    array = _checked(features, "Features")
    require(array.shape[0], "Features must be a non-empty [states, units] array.")
    return Matrix(array, frozenset([_type_name(array)]), np.arange(array.shape[0]))


@contextlib.contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """A file without a name: a map of it outlives the block, and even a killed process leaves nothing behind."""
    try:
        with tempfile.TemporaryFile(prefix="coherl-") as file:
            yield file
    except OSError as error:
        if error.errno not in files.DISK_FULL:
            raise
        raise UserError(NO_ROOM) from error


def _spool(stream: Iterable[Any]) -> Matrix:
    """Even a stream that can start again is read once: shuffling or dropout would change its second pass."""
    types, rows, units, dtype = set(), 0, 0, "f4"
    with scratch_file() as file:
        for index, batch in enumerate(stream):
            name = f"Batch {index}"
            array = on_host(_checked(batch, name))
            units = units if rows else array.shape[1]
            if dtype == "f4" and not np.can_cast(array.dtype, dtype):  # widens the rows so far too
                file.seek(0)
                so_far, dtype = np.frombuffer(file.read(), dtype), "f8"
                file.seek(0)
                file.write(so_far.astype(dtype).data)
            require(array.shape[1] == units, f"{name} has {array.shape[1]} units, not {units}.")
            stored = np.ascontiguousarray(array, dtype)
            # Checked before the model runs any longer.
            dimension.require_finite(stored, range(rows, rows + len(array)))
            file.write(stored.data)
            types.add(_type_name(batch))
            rows += len(array)
        require(rows, "The batches hold no rows. A generator may have been used up.")
        file.flush()
        content = np.memmap(file, dtype, "r", shape=(rows, units))
    return Matrix(content, frozenset(types), np.arange(rows))


def _checked(array: Any, name: str) -> AnyArray:
    """Something [B, k] of real numbers whose rows can be sliced. Large arrays stay where they are."""
    if hasattr(array, "tocsr"):  # not every sparse format can be sliced
        array = array.tocsr()
    elif not (hasattr(array, "shape") and hasattr(array, "__getitem__")):
        try:
            is_list = isinstance(array, list | tuple)
            array = np.asarray([on_host(row) for row in array] if is_list else array)
        except ValueError as error:
            raise UserError(f"{name} must be one array, with rows of equal length.") from error
    shape = tuple(array.shape)
    if len(shape) != 2 or not shape[1]:
        raise UserError(f"{name} must be a non-empty [states, units] array, not of shape {shape}.")
    dtype = on_host(array[:1]).dtype
    is_real = dtype.kind == "f" or np.can_cast(dtype, np.float64)
    require(is_real, f"{name} must hold real numbers, not {dtype}.")
    require(not np.ma.is_masked(array), f"{name} must have no masked values. Leave their rows out.")
    return array


def on_host(array: AnyArray) -> np.ndarray:
    # PyTorch, which converts only outside the graph, on the CPU, and in NumPy's types.
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        if _type_name(array).startswith(("bfloat", "float8")):
            array = array.float()
        return array.numpy()
    return np.asarray(array.toarray() if hasattr(array, "toarray") else array)


def _type_name(array: AnyArray) -> str:
    dtype = getattr(array, "dtype", "")
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def _copy_rows(array: AnyArray, rows: np.ndarray, out: np.ndarray) -> None:
    stretch = on_host(array[int(rows[0]) : int(rows[-1]) + 1])
    picked = slice(None) if len(rows) == len(stretch) else rows - rows[0]
    mapping = memory.shared_mapping(stretch)
    # In column order, the stretch touches pages all over the file.
    is_in_column_order = abs(stretch.strides[1]) > abs(stretch.strides[0])
    step = _STRIP_UNITS if mapping and is_in_column_order else out.shape[1]
    for start in range(0, out.shape[1], step):
        out[:, start : start + step] = stretch[picked, start : start + step]
        memory.release_pages(stretch)
