"""The layout of a run's folder, with its one reader and one writer. See docs/runs.md."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coherl import files
from coherl.errors import UserError, require
from coherl.runs import sameness

FORMAT_VERSION = 1
_LOCK = ".lock"

Metrics = dict[str, Any]  # one iteration's line of metrics.jsonl


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_path(self) -> Path:
        return self.path / "config.gin"

    @property
    def record_path(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def weights(self) -> Path:
        return self.path / "weights"

    @property
    def probe_states(self) -> Path:
        return self.path / "probe_states"

    @property
    def experience(self) -> Path:
        return self.path / "experience"

    @property
    def job_path(self) -> Path:
        """Written by a sweep, before the run starts."""
        return self.path / "job.json"

    def is_run(self) -> bool:
        return self.record_path.is_file()

    def record(self) -> dict[str, Any]:
        """The content of run.json, with any settings that were added since it was written."""
        require(self.is_run(), f"{self.path} is not a run: it has no run.json. Name the --base_dir of a run.")
        record = files.read_versioned(self.record_path, FORMAT_VERSION)
        require(
            sameness.is_sound(record.get("settings")),
            f"{self.record_path} is damaged: it has no settings. Restore it from a copy.",
        )
        return record | {"settings": sameness.completed(record["settings"])}

    def metrics(self) -> list[Metrics]:
        if not self.metrics_path.exists():
            return []
        try:
            return [json.loads(line) for line in self.metrics_path.read_bytes().splitlines() if line.strip()]
        except ValueError as error:
            raise UserError(f"{self.metrics_path} is damaged ({error}). Resuming the run rewrites it.") from error

    def write_start(self, config_text: str, record: dict[str, Any]) -> None:
        files.write_json(self.record_path, {"format_version": FORMAT_VERSION, **record})
        files.write_atomic(self.config_path, config_text)

    def write_metrics(self, history: list[Metrics]) -> None:
        """Writes the metrics and curves of the whole history, so that no crash can tear, lose or repeat a line."""
        files.write_atomic(self.metrics_path, "".join(json.dumps(line, allow_nan=False) + "\n" for line in history))
        # A running TensorBoard keeps its file open, so it sees only what is appended in place.
        curves, events = self.path / "events.out.tfevents.coherl", _events(history)
        with curves.open("ab") as file:
            if not events.startswith(curves.read_bytes()):
                file.truncate(0)
            file.write(events[curves.stat().st_size :])

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Locks the folder for training. If the run never starts, removes whatever this created."""
        require(not self.path.is_file(), f"--base_dir {self.path} is a file. Name a folder.")
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / _LOCK).open("a") as lock:
            require(files.try_lock(lock), f"Another process is training in {self.path}. Wait for it or stop it.")
            try:
                require(
                    self.is_run()
                    or not (self.checkpoints.exists() or self.metrics_path.exists() or self.config_path.exists()),
                    f"{self.path} holds another program's run, or has lost its run.json. Choose a new --base_dir.",
                )
                yield
            finally:
                if not self.is_run():
                    (self.path / _LOCK).unlink(missing_ok=True)
                    with contextlib.suppress(OSError):
                        for folder in created:
                            folder.rmdir()


def _events(history: list[Metrics]) -> bytes:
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
