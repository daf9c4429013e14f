"""Rows of a .npy file, gzipped or not, read without inflating more than the rows asked for."""

import io
import math
import os
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coherl.data.formats import streams
from coherl.data.formats.source import CHUNK_ROWS
from coherl.data.formats.streams import FIX
from coherl.errors import UserError, require

MAX_ROWS = 100_000_000
_MAX_HEADER_BYTES = 4096  # NumPy would read as long a header as the file claims to have
# A header is a Python literal, and NumPy lets the errors of Python's parser through.
_PARSER_ERRORS = (SyntaxError, RecursionError, MemoryError, tokenize.TokenError)
_MAX_GZIP_RATIO = 1032  # deflate cannot shrink anything further
_HEADER_READERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


class ArrayFile(NamedTuple):
    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    header_bytes: int

    def chunks(self, start: int, stop: int, *, verify: bool = False) -> Iterator[np.ndarray]:
        """Rows `start` to `stop - 1`. `verify` reads on to the end, where gzip keeps its checksum."""
        row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        chunk_rows = CHUNK_ROWS if len(self.shape) > 1 else stop - start
        with streams.opened(self.path) as file:
            streams.skip_to(file, self.header_bytes + start * row_bytes)
            for first in range(start, stop, chunk_rows):
                rows = min(chunk_rows, stop - first)
                content = streams.read_exactly(file, rows * row_bytes)
                yield np.frombuffer(content, self.dtype).reshape(rows, *self.shape[1:])
            if verify:
                streams.skip_to(file, math.inf)

    def whole(self) -> np.ndarray:
        return np.concatenate(list(self.chunks(0, self.shape[0] if self.shape else 1, verify=True)))


def open_array(path: Path) -> ArrayFile:
    """Reads the header, and checks that the file is as long as the header says."""
    gzipped = streams.starts_with(path, streams.GZIP_MAGIC)
    with path.open("rb") as raw:
        file_bytes = raw.seek(0, os.SEEK_END)
        raw.seek(max(file_bytes - 4, 0))
        trailer = int.from_bytes(raw.read(), "little")
    with streams.opened(path) as file:
        array = _from_header(path, file.read(_MAX_HEADER_BYTES))
        needed = array.header_bytes + array.dtype.itemsize * math.prod(array.shape)
        complete = needed <= file_bytes * (_MAX_GZIP_RATIO if gzipped else 1)
        # gzip ends with the inflated size modulo 2^32, so a cut shows even when only a prefix is read. A file
        # of several gzip members also fails that test, and is inflated to make sure.
        if complete and gzipped and trailer != needed % 2**32:
            complete = streams.skip_to(file, math.inf) >= needed
    require(complete, f"{path} is cut off: its header promises {needed:,} bytes. {FIX}")
    return array


def _from_header(path: Path, content: bytes) -> ArrayFile:
    # Python 2 wrote 84L for 84, as DQN-Replay's headers may have it, and NumPy would warn of that.
    header = io.BytesIO(re.sub(rb"(?<=[0-9])L", b" ", content))
    try:
        version, _ = np.lib.format.read_magic(header)
        shape, fortran_order, dtype = _HEADER_READERS[version](header)
    except (ValueError, LookupError, TypeError, *_PARSER_ERRORS) as error:
        raise UserError(f"{path} is cut off or is not a NumPy array. {FIX}") from error
    has_sizes = all(0 < size <= MAX_ROWS for size in shape)
    require(
        dtype.kind in "buif" and has_sizes and not (fortran_order and len(shape) > 1),
        f"{path} holds {dtype} {shape}, where plain numbers in row order belong, limited to {MAX_ROWS:,} rows.",
    )
    return ArrayFile(path, dtype, shape, header.tell())
