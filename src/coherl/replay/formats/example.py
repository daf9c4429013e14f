"""`tf.train.Example` and the PNG frames in it, without TensorFlow. Malformed input raises ValueError."""

import struct
from collections.abc import Iterator

import numpy as np
from PIL import Image

MAX_VALUES = 1 << 17  # in one list; an episode has at most 27,000 steps

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5  # protobuf's wire types
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3  # the fields of a Feature
# The signature, and the header of an 84 x 84 picture in 8-bit grey without interlacing, up to its checksum.
_PNG_START = b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sIIBBBBB", 13, b"IHDR", 84, 84, 8, 0, 0, 0, 0)


class Example:
    """Features by name. Each is decoded only when asked for, since the frames are nearly all of a record.

    >>> Example(bytes.fromhex("0a0e 0a0c 0a0161 1207 1a05 0a03 01ac02")).integers("a").tolist()
    [1, 300]
    """

    def __init__(self, record: bytes) -> None:
        self._features: dict[str, memoryview] = {}
        features = dict(_fields(memoryview(record))).get(1, memoryview(b""))
        for _, entry in _fields(features):
            pair = dict(_fields(entry))
            if 1 in pair and 2 in pair:
                self._features[str(pair[1], "utf-8")] = pair[2]

    def __contains__(self, name: str) -> bool:
        return name in self._features

    def strings(self, name: str) -> list[memoryview]:
        return self._values(name, _BYTES_LIST)

    def floats(self, name: str) -> np.ndarray:
        return np.frombuffer(self._packed(name, _FLOAT_LIST, 4), "<f4")

    def integers(self, name: str) -> np.ndarray:
        packed = self._packed(name, _INT64_LIST, 2)
        if packed.isascii():  # a byte to a number
            return np.frombuffer(packed, np.uint8).astype(np.int64)
        numbers, position = [], 0
        while position < len(packed):
            number, position = _varint(packed, position)
            numbers.append(number % 2**64)
        return np.array(numbers, np.uint64).view(np.int64)

    def _packed(self, name: str, kind: int, bytes_per_value: int) -> bytes:
        """Protobuf may write numbers packed or one to a field. Joined, both read alike."""
        packed = b"".join(self._values(name, kind))
        if len(packed) > MAX_VALUES * bytes_per_value:
            raise ValueError(f"{name} has more than {MAX_VALUES:,} values")
        return packed

    def _values(self, name: str, kind: int) -> list[memoryview]:
        lists = dict(_fields(self._features[name])) if name in self else {}
        if kind not in lists:
            raise ValueError(f"{name} is missing or of another type")
        return [value for field, value in _fields(lists[kind]) if field == 1]


def _varint(content: bytes | memoryview, position: int) -> tuple[int, int]:
    """A number, and the position after it."""
    number = 0
    for index, byte in enumerate(content[position : position + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    raise ValueError("a number does not end")


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and the bytes of each field."""
    position = 0
    for _ in range(MAX_VALUES + 1):
        if position == len(message):
            return
        key, position = _varint(message, position)
        if key & 7 == _BYTES:
            size, position = _varint(message, position)
        elif key & 7 == _VARINT:
            size = _varint(message, position)[1] - position
        elif key & 7 in (_FIXED32, _FIXED64):
            size = 4 if key & 7 == _FIXED32 else 8
        else:
            raise ValueError("a field has an unknown type")
        if position + size > len(message):
            raise ValueError("a field runs past the end")
        yield key >> 3, message[position : position + size]
        position += size
    raise ValueError(f"a list has more than {MAX_VALUES:,} values")


def frames(pngs: list[memoryview]) -> np.ndarray:
    """[N, 84, 84] uint8. The pixels go straight to Pillow's decoder: `Image.open` would double the time."""
    pictures = (Image.frombytes("L", (84, 84), _deflated_pixels(png), "zip", "L").tobytes() for png in pngs)
    return np.frombuffer(b"".join(pictures), np.uint8).reshape(-1, 84, 84)


def _deflated_pixels(png: memoryview) -> bytes:
    if png[: len(_PNG_START)] != _PNG_START:
        raise ValueError("a frame is not an 84 x 84 grey PNG")
    parts, position = [], len(_PNG_START) + 4
    while position + 8 <= len(png):
        size, kind = struct.unpack_from(">I4s", png, position)
        if kind == b"IDAT":
            parts.append(png[position + 8 : position + 8 + size])
        position += size + 12  # the length, the kind and the checksum take 4 bytes each
    return b"".join(parts)
