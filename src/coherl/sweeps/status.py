"""Where each run of a sweep stands. Its folder tells what is finished; Slurm and a lock, what is under way."""

import collections
import dataclasses
import datetime
import re
import shutil
import statistics
import time
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from coherl.errors import require
from coherl.support import locks, messages
from coherl.support.messages import log
from coherl.sweeps import jobs, squeue
from coherl.sweeps.jobs import Attempt, Job, Progress

State = Literal["finished", "running", "queued", "stopped", "waiting", "failed"]
_MAX_POLL_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class Status:
    job: Job
    state: State
    progress: Progress
    iterations: int  # that are wanted
    note: str = ""
    attempt: Attempt | None = None
    entry: squeue.Entry | None = None  # of its job, while Slurm knows that

    @property
    def iterations_left(self) -> int:
        return max(self.iterations - self.progress.iterations, 0)

    @property
    def seconds_left(self) -> float | None:
        seconds = self.progress.iteration_seconds
        return seconds and self.iterations_left * seconds

    @property
    def is_active(self) -> bool:
        return self.state in ("running", "queued")

    @property
    def is_due(self) -> bool:
        return self.state != "finished" and not self.is_active

    @property
    def log_path(self) -> Path:
        """The run's log, or Slurm's for a job that ended before it could say why."""
        attempt = self.attempt
        if self.state == "failed" and attempt and attempt.slurm_name and not attempt.failure:
            slurms = squeue.log_path(self.job.path.parent, attempt.slurm_name, attempt.slurm_index)
            if slurms.exists():
                return slurms
        return self.job.log_path

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.job.path.name,
            "state": self.state,
            "iterations_done": self.progress.iterations,
            "iterations": self.iterations,
            "latest_return": self.progress.latest_return,
            "return_kind": self.progress.return_kind,
            "seconds_left": self.seconds_left,
            "note": self.note,
            "log": str(self.log_path),
        }


def of_folder(base_dir: Path) -> list[Status]:
    """Every run that any sweep has planned in `base_dir`."""
    found = {job: described for job in jobs.under(base_dir) if (described := job.description())}
    wanted = {job: int(each.settings["Run.iterations"]) for job, each in found.items()}
    require(wanted, f"{base_dir} holds no sweep. Name the --base_dir of one that has been started.")
    return sorted(look(wanted), key=lambda status: _natural_order(status.job.path.name))


def look(iterations: dict[Job, int]) -> list[Status]:
    """The status of runs that are to have so many iterations."""
    attempts = {job: job.attempt() for job in iterations}
    # Before the folders are read, or a job that finishes in between would seem to have ended early.
    unended = [each for each in attempts.values() if each and not each.is_complete]
    queue = squeue.entries({each.slurm_name for each in unended if each.slurm_name})
    return [_status(job, iterations[job], attempt, queue) for job, attempt in attempts.items()]


def again(statuses: Sequence[Status]) -> list[Status]:
    return look({status.job: status.iterations for status in statuses})


def wait(statuses: list[Status], top_up: Callable[[], bool] | None) -> list[Status]:
    """Until no run is queued or running. `top_up` submits more runs, and tells whether any are still left.

    It asks ever more rarely, to spare Slurm's controller.
    """
    start = time.monotonic()
    with messages.each_once():
        while True:
            try:
                has_backlog = top_up and top_up()
                statuses = again(statuses)
                if not (has_backlog or any(each.is_active for each in statuses)):
                    return statuses
                log.info(count(statuses))
                queued = [each.entry for each in statuses if each.entry and each.state == "queued"]
                for entry in {e.obstacle: e for e in queued if e.obstacle}.values():
                    log.warning(f"Slurm job {entry.job_id} {entry.obstacle}.")
            except squeue.NoAnswerError as error:
                log.info(f"Still waiting. {error}")
            time.sleep(min(1 + (time.monotonic() - start) / 20, _MAX_POLL_SECONDS))


def _status(
    job: Job, iterations: int, attempt: Attempt | None, queue: dict[tuple[str, int], squeue.Entry]
) -> Status:
    is_claimed, done = locks.is_taken(job.log_path), job.progress()
    entry = None
    if attempt and attempt.slurm_name:
        entry = queue.get((attempt.slurm_name, attempt.slurm_index))
    state: State
    if done.iterations >= iterations:
        state, note = "finished", ""
    elif entry and entry.is_queued:
        state, note = "queued", f"job {entry.job_id} ({entry.reason})".removesuffix(" (None)")
    elif entry and entry.state not in squeue.ENDED:
        state, note = "running", f"job {entry.job_id} ({entry.state})".removesuffix(" (RUNNING)")
    elif is_claimed:
        state, note = "running", ""
    elif attempt and attempt.failure:
        state, note = "failed", attempt.failure
    elif attempt and attempt.slurm_name and not attempt.is_complete:
        how = entry.state if entry else "cancelled or killed"
        state, note = "failed", f"its Slurm job ended early ({how})"
        if not shutil.which("squeue"):
            state, note = "stopped", "or still in Slurm's queue, which this machine cannot see"
    elif done.is_damaged:
        state, note = "stopped", "metrics.jsonl is damaged, and resuming rewrites it"
    elif attempt or done.iterations:
        state, note = "stopped", ""
    else:
        state, note = "waiting", ""
    return Status(job, state, done, iterations, note, attempt, entry)


def table(statuses: Sequence[Status]) -> list[str]:
    rows = [("run", "state", "iterations", "latest return", "time left", "")]
    for status in statuses:
        progress, latest = status.progress, "-"
        if progress.latest_return is not None:
            latest = f"{progress.latest_return:,.2f} ({progress.return_kind})"
        done = f"{progress.iterations}/{status.iterations}"
        left = _duration(status.seconds_left) if status.seconds_left else "-"
        # Failures are listed below the table.
        note = "" if status.state == "failed" else status.note
        rows.append((status.job.path.name, status.state, done, latest, left, note))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def failures(statuses: Sequence[Status]) -> Iterator[str]:
    for status in statuses:
        if status.state == "failed":
            yield f"{status.job.path.name} failed: {status.note}\n  Log: {status.log_path}"


def count(statuses: Sequence[Status]) -> str:
    """Such as "100 runs: 20 finished, 80 waiting", or "100 runs" before any has started."""
    states = collections.Counter(status.state for status in statuses)
    parts = [f"{states[state]} {state}" for state in typing.get_args(State) if states[state]]
    total = counted(len(statuses), "run")
    return total if set(states) == {"waiting"} else f"{total}: {', '.join(parts)}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def seconds_left(statuses: Sequence[Status]) -> float | None:
    """For all runs, one after the other. One that has no rate yet is taken to be as fast as the median run."""
    measured = [seconds for each in statuses if (seconds := each.progress.iteration_seconds)]
    if not measured:
        return None
    usual = statistics.median(measured)
    return sum(status.seconds_left or status.iterations_left * usual for status in statuses)


def time_left(statuses: Sequence[Status]) -> str | None:
    if not (seconds := seconds_left(statuses)):
        return None
    line = f"At the measured rates, {_duration(seconds)} of training remain"
    running = [status.seconds_left or 0 for status in statuses if status.state == "running"]
    if len(running) < 2:
        return f"{line}."
    return f"{line}: {_duration(max(seconds / len(running), *running))} with {len(running):,} runs at a time."


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _natural_order(name: str) -> list[Any]:
    """Seed 2 before seed 10."""
    pieces = re.split(r"(\d+(?:\.\d+)?)", name)
    return [float(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
