"""Files of records: TFRecord, gzipped or not, and array_record."""

import contextlib
import io
import struct
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import google_crc32c

from coherl.data.formats import streams
from coherl.data.formats.streams import FIX
from coherl.errors import UserError, require

MAX_RECORD_BYTES = 1 << 28  # 27,000 frames that do not compress at all take 0.2 GB
_ARRAY_RECORD_MAGIC = b"\x83\xaf\x70\xd1"
_HEADER = struct.Struct("<QI")  # the length, and its checksum


def looks_like(path: Path) -> bool:
    with contextlib.suppress(UserError, OSError), streams.opened(path) as file:
        header = streams.read_exactly(file, _HEADER.size)
        _, checksum = _HEADER.unpack(header)
        return header.startswith(_ARRAY_RECORD_MAGIC) or checksum == _checksum(header[:8])
    return False


def scan(path: Path) -> Generator[tuple[int, bytes], None, None]:
    """Every record, checked, with the position at which `fetch` finds it again."""
    if _is_array_record(path):
        with _array_reader(path) as reader:
            for position in range(reader.num_records()):
                yield position, reader.read([position])[0]
        return
    with streams.opened(path) as file:
        position = 0
        while (record := _next_record(file, path)) is not None:
            yield position, record
            position = file.tell()


def fetch(path: Path, positions: Iterable[int]) -> Iterator[bytes]:
    if _is_array_record(path):
        with _array_reader(path) as reader:
            yield from (reader.read([position])[0] for position in positions)
        return
    with streams.opened(path) as file:
        for position in positions:
            streams.skip_to(file, position)
            if (record := _next_record(file, path)) is None:
                raise EOFError
            yield record


def _checksum(content: bytes) -> int:
    """TFRecord's masked CRC-32C.

    >>> hex(_checksum(b""))
    '0xa282ead8'
    """
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def _next_record(file: io.BufferedIOBase, path: Path) -> bytes | None:
    if not (header := file.read(1)):
        return None
    header += streams.read_exactly(file, _HEADER.size - 1)
    size_bytes, checksum = _HEADER.unpack(header)
    damaged = f"{path} is damaged: a record's checksum is wrong. {FIX}"
    require(checksum == _checksum(header[:8]), damaged)
    require(
        size_bytes <= MAX_RECORD_BYTES,
        f"{path} claims a record of {size_bytes:,} bytes, and the limit is {MAX_RECORD_BYTES:,}. {FIX}",
    )
    record = streams.read_exactly(file, size_bytes)
    require(int.from_bytes(streams.read_exactly(file, 4), "little") == _checksum(record), damaged)
    return record


def _is_array_record(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_ARRAY_RECORD_MAGIC)) == _ARRAY_RECORD_MAGIC


@contextlib.contextmanager
def _array_reader(path: Path) -> Iterator[Any]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError as error:
        raise UserError(
            f"{path} is an array_record file. Install the extra: pip install '.[tfds]'."
        ) from error
    try:
        options = "readahead_buffer_size:0,max_parallelism:0"
        reader = ArrayRecordReader(str(path.absolute()), options)
        try:
            # It opens all the same, as if empty.
            require(reader.ok(), f"{path} is cut off or damaged. {FIX}")
            yield reader
        finally:
            with contextlib.suppress(RuntimeError):  # repeats the error that reading raised
                reader.close()
    except (RuntimeError, IndexError) as error:
        raise UserError(f"{path} is damaged ({str(error).splitlines()[0]}). {FIX}") from error
