"""Files that may or may not be gzipped, whatever their names say."""

import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from coherl.errors import UserError

FIX = "Download or copy it again."
_GZIP_MAGIC = b"\x1f\x8b\x08"


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """The inflated content. A cut or damage met while reading it becomes an error that names the file."""
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            yield file
    except EOFError as error:
        raise UserError(f"{path} is cut off. {FIX}") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). {FIX}") from error


def read_exactly(file: io.BufferedIOBase, size_bytes: int) -> bytes:
    content = file.read(size_bytes)
    if len(content) < size_bytes:
        raise EOFError
    return content


def skip_to(file: io.BufferedIOBase, position: float) -> int:
    """Seeks as far towards `position` as the file goes. gzip's own seek inflates only 8 kB a call."""
    if not isinstance(file, gzip.GzipFile):
        return file.seek(int(min(position, os.fstat(file.fileno()).st_size)))
    if position < file.tell():
        file.rewind()
    while file.read(int(min(position - file.tell(), 1 << 22))):
        pass
    return file.tell()


def subfolders(folder: Path) -> list[Path]:
    """Those that can be read, without hidden ones and those that a program is still writing."""
    return [
        child
        for child in sorted(folder.iterdir())
        if not child.name.startswith((".", "incomplete.", "__MACOSX"))
        and not child.name.endswith(".partial")
        and ".incomplete" not in child.name
        and os.access(child, os.R_OK | os.X_OK)
        and child.is_dir()
    ]
