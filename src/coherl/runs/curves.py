"""A run's metrics as TensorBoard event files."""

import time
from pathlib import Path
from typing import Any

_VERSION = "brain.Event:2"


def write(path: Path, history: list[dict[str, Any]]) -> None:
    """A running TensorBoard keeps its file open, so it sees only what is appended in place."""
    events = _header()
    for line in history:
        values = {name: line[name] for name in line if name not in ("iteration", "unix_time")}
        events += _point(line["iteration"], line["unix_time"], values)
    with path.open("ab") as file:
        if not events.startswith(path.read_bytes()):
            file.truncate(0)
        file.write(events[path.stat().st_size :])


def begin(path: Path) -> None:
    """Starts a file for `append`, in place of any that an interrupted iteration left."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(_header())


def append(path: Path, step: int, values: dict[str, Any]) -> None:
    with path.open("ab") as file:
        file.write(_point(step, time.time(), values))


def _header() -> bytes:
    from tensorboardX.proto.event_pb2 import Event

    return _framed(Event(file_version=_VERSION))


def _point(step: int, wall_time: float, values: dict[str, Any]) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary

    numbers = [
        Summary.Value(tag=name, simple_value=value)
        for name, value in values.items()
        if isinstance(value, int | float)
    ]
    return _framed(Event(step=step, wall_time=wall_time, summary=Summary(value=numbers)))


def _framed(event: Any) -> bytes:
    from tensorboardX.record_writer import masked_crc32c

    payload = event.SerializeToString()
    parts = (len(payload).to_bytes(8, "little"), payload)
    return b"".join(part + masked_crc32c(part).to_bytes(4, "little") for part in parts)
