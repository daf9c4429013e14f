"""Features from any library, or from a stream, as a matrix that can be read again and again in blocks."""

import contextlib
import dataclasses
import errno
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from coherl import dimension
from coherl.batch import AnyArray
from coherl.dimension import BLOCK_ROWS
from coherl.errors import UserError, require

_STRIP_UNITS = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """[N, k] features. The blocks do not depend on how the rows arrived, and so neither does any result."""

    parts: tuple[AnyArray, ...]  # each [B, k], on any device or on disk
    types: frozenset[str]  # the names of the number types that the rows came in
    chosen: np.ndarray | None = None  # [N] ascending rows of the stacked parts; None for all

    def __len__(self) -> int:
        if self.chosen is not None:
            return len(self.chosen)
        return sum(part.shape[0] for part in self.parts)

    @property
    def units(self) -> int:
        return self.parts[0].shape[1]

    def row_numbers(self) -> np.ndarray:
        """[N] where each row stands in the user's input."""
        return np.arange(len(self)) if self.chosen is None else self.chosen

    def take(self, rows: np.ndarray) -> "Matrix":
        """The given rows, in ascending order. Nothing is read yet."""
        return dataclasses.replace(self, chosen=self.row_numbers()[np.sort(rows)])

    def blocks(self) -> Iterator[np.ndarray]:
        """Fresh float64 arrays [B, k] of finite numbers."""
        numbers = self.row_numbers()
        edges = np.cumsum([0, *(part.shape[0] for part in self.parts)])
        for start in range(0, len(numbers), BLOCK_ROWS):
            wanted = numbers[start : start + BLOCK_ROWS]
            block, done = np.empty((len(wanted), self.units)), 0
            # A short stretch at a time, however far apart the wanted rows lie.
            while done < len(wanted):
                index = np.searchsorted(edges, wanted[done], side="right") - 1
                stop = np.searchsorted(wanted, min(wanted[done] + BLOCK_ROWS, edges[index + 1]))
                _copy_rows(self.parts[index], wanted[done:stop] - edges[index], block[done:stop])
                done = int(stop)
            dimension.require_finite(block, wanted)
            yield block


def of(features: Any) -> Matrix:
    """Takes an array, a list of rows, or any iterable of batches."""
    require(
        not isinstance(features, str | bytes | os.PathLike),
        "Features must be an array or batches, not a path. Give a file to `coherl probe`, or open it with "
        "numpy.load(path, mmap_mode='r').",
    )
    if isinstance(features, Mapping):
        raise UserError(
            f"Features must be an array or batches, not a mapping. Pick one of {list(features)[:10]}."
        )
    is_list = isinstance(features, list | tuple)
    if is_list and features and len(getattr(features[0], "shape", ())) >= 2:
        batches = [part for part in _checked_batches(features) if part.shape[0]]
        require(batches, _NO_ROWS)
        return Matrix(tuple(batches), frozenset(map(_type_name, batches)))
    if isinstance(features, Iterable) and not is_list and not hasattr(features, "shape"):
        return _spool(features)
    array = _checked(features, "Features")
    require(
        array.shape[0],
        f"Features must be a non-empty [states, units] array, not of shape {tuple(array.shape)}.",
    )
    return Matrix((array,), frozenset([_type_name(array)]))


@contextlib.contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """A file without a name: a map of it outlives the block, and even a killed process leaves nothing behind."""
    try:
        with tempfile.TemporaryFile(prefix="coherl-") as file:
            yield file
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(no_room()) from error


def no_room() -> str:
    return f"{tempfile.gettempdir()} has no room for a copy of the features. Set TMPDIR to a folder that has."


_NO_ROWS = (
    "The batches of features hold no rows. If they come from a generator, it may have been used up."
)


def _spool(stream: Iterable[Any]) -> Matrix:
    """Even a stream that can start again is read once: shuffling or dropout would change its second pass."""
    places, types, rows = [], set(), 0
    with scratch_file() as file:
        for batch in _checked_batches(stream):
            if not batch.shape[0]:
                continue
            array = _on_host(batch)
            array = np.ascontiguousarray(
                array, np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
            )
            # Checked before the model runs any longer.
            dimension.require_finite(array, range(rows, rows + len(array)))
            places.append((array.shape, array.dtype, file.tell()))
            file.write(array.data)
            types.add(_type_name(batch))
            rows += len(array)
        require(rows, _NO_ROWS)
        file.flush()
        content = np.memmap(file, np.uint8, "r")
    parts = (np.ndarray(shape, dtype, content, offset) for shape, dtype, offset in places)
    return Matrix(tuple(parts), frozenset(types))


def _checked_batches(batches: Iterable[Any]) -> Iterator[AnyArray]:
    units = None
    for index, batch in enumerate(batches):
        first = batch[0] if isinstance(batch, list | tuple) and batch else None
        is_record = len(getattr(first, "shape", ())) >= 2
        require(
            not is_record and not isinstance(batch, Mapping),
            f"Batch {index} is a {type(batch).__name__} of arrays. Yield the [states, units] features alone.",
        )
        array = _checked(batch, f"Batch {index}")
        units = units or array.shape[1]
        require(
            array.shape[1] == units,
            f"Batch {index} has {array.shape[1]} units, and those before it {units}.",
        )
        yield array


def _checked(array: Any, name: str) -> AnyArray:
    """Something [B, k] of real numbers whose rows can be sliced. Large arrays stay where they are."""
    if hasattr(array, "tocsr"):  # not every sparse format can be sliced
        array = array.tocsr()
    elif not (hasattr(array, "shape") and hasattr(array, "__getitem__")):
        try:
            is_list = isinstance(array, list | tuple)
            array = np.asarray([_on_host(row) for row in array] if is_list else array)
        except ValueError as error:
            raise UserError(
                f"{name} must have rows of equal length, one for each state."
            ) from error
    shape = tuple(array.shape)
    fix = " For a single unit, reshape it to [states, 1]." if len(shape) == 1 and shape[0] else ""
    if len(shape) > 2:
        fix = " Flatten or average the other axes."
    require(
        len(shape) == 2 and shape[1],
        f"{name} must be a non-empty [states, units] array, not of shape {shape}.{fix}",
    )
    dtype = _on_host(array[:1]).dtype
    require(
        dtype.kind == "f" or np.can_cast(dtype, np.float64),
        f"{name} must hold real numbers, not {dtype}.",
    )
    require(
        not np.ma.is_masked(array),
        f"{name} must have no masked values. Fill them, or leave their rows out.",
    )
    return array


def _on_host(array: AnyArray) -> np.ndarray:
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


def _copy_rows(part: AnyArray, rows: np.ndarray, out: np.ndarray) -> None:
    stretch = _on_host(part[int(rows[0]) : int(rows[-1]) + 1])
    picked = slice(None) if len(rows) == len(stretch) else rows - rows[0]
    mapping = _shared_mapping(stretch)
    # In column order, the stretch touches pages all over the file.
    is_in_column_order = abs(stretch.strides[1]) > abs(stretch.strides[0])
    step = _STRIP_UNITS if mapping and is_in_column_order else out.shape[1]
    for start in range(0, out.shape[1], step):
        out[:, start : start + step] = stretch[picked, start : start + step]
        if mapping:
            # Pages that were read count as this process's memory until it lets go. The system still caches them.
            with contextlib.suppress(OSError):  # locked pages
                mapping.madvise(mmap.MADV_DONTNEED)


def _shared_mapping(array: Any) -> mmap.mmap | None:
    """The map of a file behind `array`, unless it is copy-on-write: dropping its pages would undo the user's edits."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array.base if array.mode != "c" and hasattr(mmap, "MADV_DONTNEED") else None
        array = array.base
    return None
