"""Rows of a .npy file, gzipped or not, read without inflating more than the rows asked for."""

import contextlib
import gzip
import io
import math
import os
import tokenize
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coherl.errors import UserError, require
from coherl.replay.formats.source import CHUNK_ROWS

_MAX_GZIP_RATIO = 1032  # deflate cannot shrink anything further
_FIX = "Download or copy it again."


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    gzipped: bool
    dtype: np.dtype
    shape: tuple[int, ...]
    header_bytes: int

    def chunks(self, start: int, stop: int, *, verify: bool = False) -> Iterator[np.ndarray]:
        """Rows `start` to `stop - 1`. `verify` reads on to the end, where gzip keeps its checksum."""
        row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        chunk_rows = CHUNK_ROWS if len(self.shape) > 1 else stop - start
        with _open(self.path, self.gzipped) as file:
            file.seek(self.header_bytes + start * row_bytes)
            for first in range(start, stop, chunk_rows):
                rows = min(chunk_rows, stop - first)
                content = file.read(rows * row_bytes)
                require(len(content) == rows * row_bytes, f"{self.path} is cut off. {_FIX}")
                yield np.frombuffer(content, self.dtype).reshape(rows, *self.shape[1:])
            if verify:
                file.seek(0, os.SEEK_END)

    def whole(self) -> np.ndarray:
        return np.concatenate(list(self.chunks(0, self.shape[0] if self.shape else 1, verify=True)))


def open_array(path: Path) -> ArrayFile:
    """Reads the header, and checks that the file is as long as the header says."""
    with path.open("rb") as raw:
        gzipped = raw.read(2) == b"\x1f\x8b"
        file_bytes = raw.seek(0, os.SEEK_END)
        raw.seek(max(file_bytes - 4, 0))
        trailer = int.from_bytes(raw.read(), "little")
    with _open(path, gzipped) as file:
        try:
            read_header = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}
            shape, fortran_order, dtype = read_header[np.lib.format.read_magic(file)[0]](file)
        except (ValueError, KeyError, SyntaxError, TypeError, tokenize.TokenError) as error:
            raise UserError(f"{path} is cut off or is not a NumPy array. {_FIX}") from error
        require(
            dtype.kind in "buif" and min(shape, default=1) > 0 and not (fortran_order and len(shape) > 1),
            f"{path} holds {dtype} of shape {shape}, where plain numbers in row order belong.",
        )
        header_bytes = file.tell()
        needed = header_bytes + dtype.itemsize * math.prod(shape)
        complete = needed <= file_bytes * (_MAX_GZIP_RATIO if gzipped else 1)
        # gzip ends with the inflated size modulo 2^32, so a cut shows even when only a prefix is read. A file
        # of several gzip members also fails that test, and is inflated to make sure.
        if complete and gzipped and trailer != needed % 2**32:
            complete = file.seek(0, os.SEEK_END) >= needed
    require(complete, f"{path} is cut off: its header promises {needed:,} bytes. {_FIX}")
    return ArrayFile(path, gzipped, dtype, shape, header_bytes)


@contextlib.contextmanager
def _open(path: Path, gzipped: bool) -> Iterator[io.BufferedIOBase]:
    try:
        with gzip.open(path) if gzipped else path.open("rb") as file:
            yield file
    except EOFError as error:
        raise UserError(f"{path} is cut off. {_FIX}") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). {_FIX}") from error
