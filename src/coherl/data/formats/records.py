"""Files of records (TFRecord, gzipped or not, and array_record), and the `tf.train.Example` and PNGs in a record.

It needs no TensorFlow. A malformed example or frame raises ValueError.
"""

import contextlib
import io
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory, text_format
from PIL import PngImagePlugin

from coherl.data.formats import streams
from coherl.data.formats.streams import FIX
from coherl.errors import UserError, require

MAX_RECORD_BYTES = 1 << 28  # 27,000 frames that do not compress at all take 0.2 GB
_ARRAY_RECORD_MAGIC = b"\x83\xaf\x70\xd1"
_HEADER = struct.Struct("<QI")  # the length, and its checksum
MAX_VALUES = 1 << 17  # in one list; an episode has at most 27,000 steps

# TensorFlow's messages, but that a feature stays as bytes until it is asked for: the frames are nearly all of a record.
_SCHEMA = """
name: "coherl/example.proto"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type {
  name: "Entry"
  field { name: "name" number: 1 type: TYPE_BYTES }
  field { name: "feature" number: 2 type: TYPE_BYTES }
}
message_type {
  name: "Feature"
  field { name: "strings" number: 1 type_name: "Strings" }
  field { name: "floats" number: 2 type_name: "Floats" }
  field { name: "integers" number: 3 type_name: "Integers" }
}
message_type { name: "Strings" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
"""
_MESSAGES = message_factory.GetMessages(
    [text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())]
)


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


class Example:
    """Features by name."""

    def __init__(self, record: bytes) -> None:
        self._entries = {entry.name: entry for entry in _parse("Example", record).features.entries}

    def __contains__(self, name: str) -> bool:
        return name.encode() in self._entries

    def floats(self, name: str) -> np.ndarray:
        return np.array(self.values(name, "floats"), np.float32)

    def integers(self, name: str) -> np.ndarray:
        return np.array(self.values(name, "integers"), np.int64)

    def values(self, name: str, kind: str) -> Sequence[Any]:
        feature = _parse("Feature", self._entries[name.encode()].feature if name in self else b"")
        if not feature.HasField(kind):
            raise ValueError(f"{name} is missing or of another type")
        if len(values := getattr(feature, kind).value) > MAX_VALUES:
            raise ValueError(f"{name} has more than {MAX_VALUES:,} values")
        return values


def serialized(features: Mapping[str, tuple[str, Iterable[Any]]]) -> bytes:
    """A record of these features, each given as its kind and its values."""
    example = _MESSAGES["Example"]()
    for name, (kind, values) in features.items():
        feature = _MESSAGES["Feature"](**{kind: {"value": list(values)}})
        example.features.entries.add(name=name.encode(), feature=feature.SerializeToString())
    return example.SerializeToString()


def _parse(kind: str, content: bytes) -> Any:
    # Each entry of a list starts with this byte. Millions of empty ones would take twenty times their size to parse.
    if content.count(b"\n") > max(4 * MAX_VALUES, len(content) // 16):
        raise ValueError(f"a list has more than {MAX_VALUES:,} values")
    try:
        return _MESSAGES[kind].FromString(content)
    except message.DecodeError as error:
        raise ValueError("a record is not a tf.train.Example") from error


def frames(pngs: Sequence[bytes]) -> np.ndarray:
    """[N, 84, 84] uint8."""
    return np.frombuffer(b"".join(map(_pixels, pngs)), np.uint8).reshape(-1, 84, 84)


def _pixels(png: bytes) -> bytes:
    try:
        picture = PngImagePlugin.PngImageFile(io.BytesIO(png))
        if picture.mode == "L" and picture.size == (84, 84):
            return picture.tobytes()
    except (OSError, SyntaxError) as error:  # Pillow's two words for damage
        raise ValueError(f"a frame is not a whole PNG ({error})") from error
    raise ValueError("a frame is not an 84 x 84 grey PNG")
