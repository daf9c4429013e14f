"""Files of records: TFRecord, gzipped or not, and array_record."""

import contextlib
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import google_crc32c

from coherl.data.formats import streams
from coherl.data.formats.streams import FIX
from coherl.errors import UserError, require

MAX_RECORD_BYTES = 1 << 28  # 27,000 frames that do not compress at all take 0.2 GB
_ARRAY_RECORD_MAGIC = b"\x83\xaf\x70\xd1"
_HEADER = struct.Struct("<QI")  # the length, and its checksum


def looks_like(path: Path) -> bool:
    with contextlib.suppress(UserError, OSError), streams.opened(path) as file:
        header = file.read(_HEADER.size)
        return header.startswith(_ARRAY_RECORD_MAGIC) or header[8:] == _checksum(header[:8])
    return False


def scan(path: Path, positions: Iterable[int] | None = None) -> Iterator[tuple[int, bytes]]:
    """The position and the checked content of every record, or of those at `positions`."""
    if streams.starts_with(path, _ARRAY_RECORD_MAGIC):
        yield from _scan_array_record(path, positions)
        return
    damaged = f"{path} is damaged: a record's checksum is wrong. {FIX}"
    with streams.opened(path) as file:
        for position in positions or iter(file.tell, None):
            streams.skip_to(file, position)
            if not (header := file.read(1)):
                return
            header += streams.read_exactly(file, _HEADER.size - 1)
            require(header[8:] == _checksum(header[:8]), damaged)
            size, _ = _HEADER.unpack(header)
            require(size <= MAX_RECORD_BYTES, f"{path} claims a record of {size:,} bytes. {FIX}")
            record = streams.read_exactly(file, size)
            require(streams.read_exactly(file, 4) == _checksum(record), damaged)
            yield position, record


def _checksum(content: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(content)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def _scan_array_record(path: Path, positions: Iterable[int] | None) -> Iterator[tuple[int, bytes]]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError as error:
        raise UserError(f"{path} is an array_record file: pip install '.[tfds]'.") from error
    try:
        options = "readahead_buffer_size:0,max_parallelism:0"
        reader = ArrayRecordReader(str(path.absolute()), options)  # it closes when it is freed
        require(reader.ok(), f"{path} is cut off or damaged. {FIX}")  # it opens then, as if empty
        for position in positions or range(reader.num_records()):
            yield position, reader.read([position])[0]
    except (RuntimeError, IndexError) as error:
        raise UserError(f"{path} is damaged ({streams.first_line(error)}). {FIX}") from error
