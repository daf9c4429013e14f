"""What a sweep keeps in a run's folder: what to run, how the last attempt went, and the log. No JAX here."""

import dataclasses
import itertools
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

from coherl import upgrade
from coherl.errors import UserError
from coherl.runs import identity
from coherl.runs.folder import RunFolder, child
from coherl.support import files, locks

_RECENT_LINES = 6  # of the metrics, which give a run's rate


@dataclasses.dataclass(frozen=True)
class Description:
    """What to run, as job.json holds it. It travels as a file, so no value meets a shell."""

    config: str  # gin text
    imports: list[list[str]]  # each of the user's modules, and a folder to look for it in
    settings: identity.Bindings
    # By path, as the sweep last checked it.
    data_stamps: dict[str, str] = dataclasses.field(default_factory=dict)
    preset: str | None = None  # that the settings are of, which `config` alone may not tell
    defaults: identity.Bindings = dataclasses.field(default_factory=dict)  # see `Config.defaults`
    code: dict[str, Any] | None = None  # as in run.json
    # For each module of the run's copy, the folder that it is from.
    module_folders: dict[str, str] = dataclasses.field(default_factory=dict)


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
    iteration_seconds: float | None = None  # of late
    is_damaged: bool = False


class Job(RunFolder):
    """The folder of a sweep's run."""

    log_path = child("train.log")
    attempt_path = child("attempt.json")

    def add_to_log(self, text: str) -> None:
        with self.log_path.open("a", errors="backslashreplace") as log:
            print(text, file=log)

    def description(self) -> Description | None:
        found = _read(self.job_path, upgrade.JOB, Description)
        if not (found and identity.is_sound(found.settings)):
            return None
        return found if found.settings.get("Run.iterations", "").isdecimal() else None

    def attempt(self) -> Attempt | None:
        return _read(self.attempt_path, upgrade.ATTEMPT, Attempt)

    def write_attempt(self, attempt: Attempt | None) -> None:
        if attempt:
            upgrade.ATTEMPT.write(self.attempt_path, vars(attempt))
        else:
            self.attempt_path.unlink(missing_ok=True)

    def write_outcome(self, *, failure: str | None = None, is_complete: bool = False) -> None:
        attempt = self.attempt() or Attempt(time.time())
        self.write_attempt(dataclasses.replace(attempt, failure=failure, is_complete=is_complete))

    def is_still(self, attempt: Attempt | None) -> bool:
        """Whether the folder is the one in which `attempt` began, and not deleted or made anew since."""
        now = self.attempt()
        return self.path.is_dir() and (now and now.unix_time) == (attempt and attempt.unix_time)

    def progress(self) -> Progress:
        """Damaged metrics count as none, since resuming rewrites them."""
        try:
            done, recent = self.recent_metrics(_RECENT_LINES) if self.is_run() else (0, [])
        except UserError:
            return Progress(is_damaged=True)
        if not done:
            return Progress()
        times = [line["unix_time"] for line in recent if isinstance(line.get("unix_time"), float)]
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        # A low median, so that a wait in the queue does not count.
        seconds = statistics.median_low(gaps) if gaps else None
        for kind in ("eval", "train"):
            if (latest := recent[-1].get(f"{kind}_return")) is not None:
                return Progress(done, latest, kind, seconds)
        return Progress(done, iteration_seconds=seconds)

    def claim(self) -> locks.Lock | None:
        """Opens the log and locks it for as long as any process has it open. None if the run is taken."""
        return locks.acquire(self.log_path, wait_seconds=0.5)


def _read(path: Path, form: upgrade.Format, kind: type) -> Any:
    """None for a file that is missing or damaged: the next launch writes it again."""
    try:
        content = form.read(path)
        return kind(**{key: content[key] for key in content.keys() & kind.__annotations__})
    except files.NewerFormatError:
        raise
    except (UserError, TypeError):
        return None


def under(base_dir: Path) -> list[Job]:
    return [Job(path) for path in sorted(base_dir.glob("*/"))]
