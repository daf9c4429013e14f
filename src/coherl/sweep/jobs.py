"""What a sweep keeps in a run's folder: what to run, how the last attempt went, and the log. No JAX here."""

import dataclasses
import json
import time
from pathlib import Path
from typing import IO, Any, NamedTuple

from coherl import files
from coherl.errors import UserError
from coherl.runs import sameness
from coherl.runs.folder import RunFolder

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Order:
    """What to run. It travels as a file, so no value meets a shell."""

    config: str  # gin text
    imports: list[list[str]]  # each of the user's modules, and a folder to look for it in
    settings: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Attempt:
    unix_time: float
    slurm_name: str | None = None  # of the job array
    slurm_index: int = 0
    failure: str | None = None
    is_complete: bool = False  # it ran all the iterations that were wanted then


class Progress(NamedTuple):
    iterations: int = 0
    latest_return: float | None = None
    return_kind: str | None = None  # "eval", or "train" for a run without evaluation


@dataclasses.dataclass(frozen=True)
class Job:
    path: Path  # the run's folder

    @property
    def log_path(self) -> Path:
        return self.path / "train.log"

    def add_to_log(self, text: str) -> None:
        with self.log_path.open("a", errors="backslashreplace") as log:
            print(text, file=log)

    def order(self) -> Order | None:
        """With any settings that were added since it was written, at the values that it then meant."""
        order = self._read(RunFolder(self.path).job_path.name, Order)
        if order is None or not sameness.is_sound(order.settings):
            return None
        added = sameness.missing(order.settings)
        return Order(order.config + sameness.as_gin(added), order.imports, order.settings | added)

    def write_order(self, order: Order) -> None:
        self.path.mkdir(exist_ok=True)
        self._write(RunFolder(self.path).job_path.name, order)

    def attempt(self) -> Attempt | None:
        return self._read("attempt.json", Attempt)

    def write_attempt(self, attempt: Attempt | None) -> None:
        if attempt:
            self._write("attempt.json", attempt)
        else:
            (self.path / "attempt.json").unlink(missing_ok=True)

    def write_outcome(self, *, failure: str | None = None, is_complete: bool = False) -> None:
        attempt = self.attempt() or Attempt(time.time())
        self.write_attempt(dataclasses.replace(attempt, failure=failure, is_complete=is_complete))

    def progress(self) -> Progress:
        """Parses only the last line of the metrics: all those of a large sweep would take seconds."""
        path = RunFolder(self.path).metrics_path
        lines = path.read_bytes().splitlines() if path.is_file() else []
        try:
            last = json.loads(lines[-1])
        except (IndexError, ValueError):  # none yet; or damaged, and resuming rewrites them
            return Progress()
        kind = next((kind for kind in ("eval", "train") if last.get(f"{kind}_return") is not None), None)
        return Progress(len(lines), last.get(f"{kind}_return"), kind)

    def claim(self) -> IO[bytes] | None:
        """Opens the log and locks it for as long as any process has it open. None if the run is taken."""
        log = self.log_path.open("ab")
        if lock_within(log, seconds=0.5):  # `is_claimed` holds the lock for an instant
            return log
        log.close()
        return None

    def is_claimed(self) -> bool:
        if not self.log_path.exists():
            return False
        with self.log_path.open("rb") as log:
            return not files.try_lock(log, shared=True)

    def _read(self, name: str, kind: type) -> Any:
        """None for a file that is missing or damaged: the next launch writes it again."""
        try:
            content = files.read_versioned(self.path / name, FORMAT_VERSION)
            return kind(**{field.name: content[field.name] for field in dataclasses.fields(kind)})
        except files.NewerFormatError:
            raise
        except (UserError, KeyError):
            return None

    def _write(self, name: str, value: Order | Attempt) -> None:
        files.write_json(self.path / name, {"format_version": FORMAT_VERSION, **vars(value)})


def under(base_dir: Path) -> list[Job]:
    return [Job(path) for path in sorted(base_dir.iterdir()) if path.is_dir()] if base_dir.is_dir() else []


def lock_within(file: IO[bytes], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not files.try_lock(file):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
