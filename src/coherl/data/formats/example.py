"""`tf.train.Example` and the PNG frames in it, without TensorFlow. Malformed input raises ValueError."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory, text_format
from PIL import PngImagePlugin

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
