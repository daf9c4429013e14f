"""A run's metrics as TensorBoard event files."""

import time
from pathlib import Path
from typing import Any

_HEADER = {"file_version": "brain.Event:2"}  # the fields of a file's first event


def write(path: Path, history: list[dict[str, Any]]) -> None:
    """A running TensorBoard keeps its file open, so it sees only what is appended in place."""
    events = _event(**_HEADER)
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
    path.write_bytes(_event(**_HEADER))


def append(path: Path, step: int, values: dict[str, Any]) -> None:
    with path.open("ab") as file:
        file.write(_point(step, time.time(), values))


def _point(step: int, wall_time: float, values: dict[str, Any]) -> bytes:
    numbers = [
        {"tag": name, "simple_value": value}
        for name, value in values.items()
        if isinstance(value, int | float)
    ]
    return _event(step=step, wall_time=wall_time, summary={"value": numbers})


def _event(**fields: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    payload = Event(**fields).SerializeToString()
    parts = (len(payload).to_bytes(8, "little"), payload)
    return b"".join(part + masked_crc32c(part).to_bytes(4, "little") for part in parts)
