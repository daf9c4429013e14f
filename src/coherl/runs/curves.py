"""A run's metrics as a TensorBoard event file."""

from pathlib import Path
from typing import Any


def write(path: Path, history: list[dict[str, Any]]) -> None:
    """A running TensorBoard keeps its file open, so it sees only what is appended in place."""
    events = _events(history)
    with path.open("ab") as file:
        if not events.startswith(path.read_bytes()):
            file.truncate(0)
        file.write(events[path.stat().st_size :])


def _events(history: list[dict[str, Any]]) -> bytes:
    """The numbers as a TensorBoard event file. A longer history only adds bytes."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import masked_crc32c

    def framed(event: Event) -> bytes:
        payload = event.SerializeToString()
        parts = (len(payload).to_bytes(8, "little"), payload)
        return b"".join(part + masked_crc32c(part).to_bytes(4, "little") for part in parts)

    events = [Event(file_version="brain.Event:2")]
    for line in history:
        numbers = {name: value for name, value in line.items() if isinstance(value, int | float)}
        step, wall_time = numbers.pop("iteration"), numbers.pop("unix_time")
        values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        events.append(Event(step=step, wall_time=wall_time, summary=Summary(value=values)))
    return b"".join(map(framed, events))
