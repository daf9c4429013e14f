"""The layout of a run's folder, with its one reader and one writer. See docs/runs.md."""

import contextlib
import functools
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from coherl import upgrade
from coherl.errors import UserError, require
from coherl.runs import identity
from coherl.support import files

_RECORD_TYPES: dict[str, Any] = {
    "mode": str, "game": str | None, "spec": dict, "code": dict, "rom_md5": str | None, "dataset": dict | None,
    "probe_dataset": dict | None, "spaces": dict | None, "defaults": dict, "attempts": list,
}  # fmt: skip

Metrics = dict[str, Any]  # one iteration's line of metrics.jsonl
_HEADER = {"file_version": "brain.Event:2"}  # the fields of a file's first event


def child(name: str) -> functools.cached_property[Path]:
    """A folder's attribute for the path of this name in it."""
    return functools.cached_property(lambda folder: folder.path / name)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    config_path = child("config.gin")
    record_path = child("run.json")
    metrics_path = child("metrics.jsonl")
    job_path = child("job.json")  # written by a sweep, before the run starts
    checkpoints = child("checkpoints")
    weights = child("weights")
    probe_states = child("probe_states")
    experience = child("experience")
    saved_code = child("saved_code")  # a copy of the user's modules

    def live_events(self, iteration: int) -> Path:
        """TensorBoard's file for the values within one iteration."""
        return self.path / "live" / f"events.out.tfevents.{iteration:06d}"

    def is_run(self) -> bool:
        return self.record_path.is_file()

    def record(self) -> dict[str, Any]:
        """The content of run.json."""
        require(self.is_run(), f"{self.path} is not a run: it has no run.json.")
        record = upgrade.RUN.read(self.record_path)
        if not identity.is_sound(record.get("settings")):
            raise self._damage("settings")
        return record

    def whole_record(self) -> dict[str, Any]:
        """As `record`, with all that resuming or scoring the run needs."""
        record = self.record()
        for name, kind in _RECORD_TYPES.items():
            if not isinstance(record.get(name, ...), kind):
                raise self._damage(name)
        return record

    def _damage(self, name: str) -> UserError:
        return UserError(f"{self.record_path} is damaged (at {name}). Restore it from a copy.")

    def metrics(self) -> list[Metrics]:
        """A line for each iteration. One that is repeated exactly counts once."""
        if not self.metrics_path.exists():
            return []
        by_iteration: dict[int, Metrics] = {}
        try:
            for number, text in enumerate(self.metrics_path.read_bytes().splitlines(), 1):
                if not text.strip():
                    continue
                line = _parsed(text)
                if not isinstance(line, dict) or type(line.get("iteration")) is not int:
                    raise ValueError(f"line {number} names no iteration")
                if by_iteration.setdefault(line["iteration"], line) != line:
                    raise ValueError(f"line {number} repeats an iteration, with other values")
        except ValueError as error:
            message = f"{self.metrics_path} is damaged ({error}). Resuming the run rewrites it."
            raise UserError(message) from error
        return list(by_iteration.values())

    def recent_metrics(self, count: int) -> tuple[int, list[Metrics]]:
        """How many iterations are logged, and the last `count` lines. Parsing all of a large sweep's takes seconds."""
        texts = self.metrics_path.read_bytes().splitlines() if self.metrics_path.is_file() else []
        # Each line that we write starts so. Anything else gets the full check.
        if all(text.startswith(b'{"iteration": %d,' % number) for number, text in enumerate(texts)):
            with contextlib.suppress(ValueError):
                return len(texts), [json.loads(text) for text in texts[-count:]]
        lines = self.metrics()
        if [line["iteration"] for line in lines] != list(range(len(lines))):
            raise UserError(f"{self.metrics_path} lacks some iterations.")
        return len(lines), lines[-count:]

    def write_start(self, config_text: str, record: dict[str, Any]) -> None:
        upgrade.RUN.write(self.record_path, record)
        files.write_atomic(self.config_path, config_text)

    def write_metrics(self, history: list[Metrics]) -> None:
        """Writes the metrics and curves of the whole history, so that no crash can tear, lose or repeat a line."""
        lines = [json.dumps(line, allow_nan=False) + "\n" for line in history]
        files.write_atomic(self.metrics_path, "".join(lines))
        _write_curves(self.path / "events.out.tfevents.coherl", history)


def _parsed(text: bytes) -> Any:
    try:
        return orjson.loads(text)  # several times faster
    except ValueError:
        return json.loads(text)  # which also takes NaN and Infinity


def _write_curves(path: Path, history: list[dict[str, Any]]) -> None:
    """As TensorBoard's events. A running one keeps its file open, so it sees only what is appended in place."""
    events = _event(**_HEADER)
    for line in history:
        values = {name: line[name] for name in line if name not in ("iteration", "unix_time")}
        events += _point(line["iteration"], line["unix_time"], values)
    with path.open("ab") as file:
        if not events.startswith(path.read_bytes()):
            file.truncate(0)
        file.write(events[path.stat().st_size :])


def begin_curves(path: Path) -> None:
    """Starts a file for `append_point`, in place of any that an interrupted iteration left."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(_event(**_HEADER))


def append_point(path: Path, step: int, values: dict[str, Any]) -> None:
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
