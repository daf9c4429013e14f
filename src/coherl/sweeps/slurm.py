"""The Slurm executor: job arrays through submitit, whose jobs requeue themselves."""

import contextlib
import dataclasses
import io
import itertools
import os
import re
import secrets
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import submitit
from submitit.core.utils import DelayedSubmission, FailedJobError

from coherl.errors import UserError, require
from coherl.support.messages import log
from coherl.sweeps import squeue, worker
from coherl.sweeps.jobs import Attempt, Job
from coherl.sweeps.status import Status, counted

if TYPE_CHECKING:  # a job loads this module before it can handle signals, so JAX must wait
    from coherl.sweeps.resources import Request

_WARNING_SECONDS = 120  # before the time limit
_MAX_STALLS = 3
# What sbatch says at a limit on submitted jobs (of a user, an account or a QOS), and at the cluster's MaxJobCount.
_NO_ROOM = re.compile(r"\w*(?:Max|Grp)SubmitJob\w*|temporarily unable to accept job|job queue full")
_NO_ANSWER = re.compile(r"Socket timed out[\w /]*|Unable to contact slurm controller")


class _NoRoomError(Exception):
    """The queue cannot take this many jobs. Slurm does not say how many it can."""


def require_usable(base_dir: Path) -> None:
    for tool in ("sbatch", "srun", "squeue", "scontrol"):
        require(shutil.which(tool), f"Cannot find {tool}. Off the cluster, use --executor local.")
    if pattern := re.search(r"%[jtAa]|\\|[\x00-\x1f]", str(base_dir)):
        raise UserError(f"Slurm cannot log under a path with {pattern[0]!r}. Rename --base_dir.")


def submit(
    due: Sequence[Sequence[Status]], request: "Request", max_array: int = 1000
) -> tuple[int, str]:
    """Submits as many packs as the queue takes, from the first on. Each is one job.

    Slurm takes or refuses an array as a whole, so the room is found by halving what it refused.

    Returns:
        How many packs were submitted, and the limit that kept out the rest.
    """
    config = squeue.ask("scontrol", "show", "config")
    array_limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
    size = max(1, min([max_array, *map(int, array_limits)]))
    submitted, stop, limit = 0, len(due), None
    # Counted beforehand, since sbatch retries for two minutes at the job that would reach this limit.
    if max_jobs := re.search(r"MaxJobCount\s*= (\d+)", config):
        stop = min(stop, int(max_jobs[1]) - squeue.count_all() - 1)
    while size and submitted < stop:
        part = due[submitted : min(submitted + size, stop)]
        try:
            job_id = _submit_array(part, request)
        except _NoRoomError as error:
            size, limit = len(part) // 2, str(error)
        else:
            log.info(f"Submitted {counted(sum(map(len, part)), 'run')} as Slurm job {job_id}.")
            submitted += len(part)
            if limit and request.workers:  # which many small arrays would defeat
                stop = min(stop, request.workers)
    return submitted, limit or "MaxJobCount"


def _submit_array(due: Sequence[Sequence[Status]], request: "Request") -> str:
    base_dir, name = due[0][0].job.path.parent, f"coherl-{secrets.token_hex(4)}"
    executor = _executor(base_dir, name, len(due), request)
    # The name is noted first, and not the id after: whenever this process dies, no queued run is unaccounted for.
    for index, pack in enumerate(due):
        for status in pack:
            status.job.write_attempt(Attempt(time.time(), name, index))
    tasks = [Task([status.job for status in pack], request.minutes * 60) for pack in due]
    try:
        # submitit prints what it then raises.
        with _environment(request), contextlib.redirect_stderr(io.StringIO()):
            return executor.submit_array(tasks)[0].job_id.partition("_")[0]
    except FailedJobError as error:
        no_room, no_answer = _NO_ROOM.search(str(error)), _NO_ANSWER.search(str(error))
        # sbatch may time out although Slurm took the jobs.
        if (no_room and not no_answer) or not squeue.entries([name]):
            for status in itertools.chain(*due):
                status.job.write_attempt(status.attempt)
            shutil.rmtree(executor.folder, ignore_errors=True)
        if no_answer:
            raise squeue.NoAnswerError(f"sbatch failed ({no_answer[0]}).") from error
        if no_room:
            raise _NoRoomError(no_room[0]) from error
        raise UserError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from error


def _executor(base_dir: Path, name: str, jobs: int, request: "Request") -> submitit.SlurmExecutor:
    # Without -P, a job imports modules from the working directory.
    python = f"{shlex.quote(sys.executable)} -P"
    executor = submitit.SlurmExecutor(
        base_dir / squeue.FOLDER / name, max_num_timeout=sys.maxsize, python=python
    )
    # submitit makes no array of a single job. To Slurm, %a is the index and %% a percent sign.
    index = "%a" if jobs > 1 else 0
    log = str(squeue.log_path(Path(str(base_dir).replace("%", "%%")), name, index))
    # From Slurm 22.05 on, srun does not inherit the job's cores; nor its environment under SBATCH_EXPORT=NONE.
    srun_args = ["--output", log, "--export=ALL"]
    if cores := request.options.get("cpus-per-task"):
        srun_args.append(f"--cpus-per-task={cores}")
    executor.update_parameters(
        job_name=name,
        time=request.minutes,
        signal_delay_s=min(_WARNING_SECONDS, request.minutes * 60 // 4),
        array_parallelism=request.workers or jobs,
        ntasks_per_node=1,
        wckey=None,
        stderr_to_stdout=True,
        additional_parameters={"requeue": True, "output": log, **request.options},
        srun_args=srun_args,
    )
    return executor


@contextlib.contextmanager
def _environment(request: "Request") -> Iterator[None]:
    """A sweep may be started inside a job, whose resources and id its own jobs must not inherit."""
    wanted = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_HINT")
    kept = {name: value for name, value in os.environ.items() if name.startswith(wanted)}
    with submitit.helpers.clean_env():
        os.environ.update(kept | request.variables)
        yield


@dataclasses.dataclass
class Task:
    """A pack as a job. submitit calls `checkpoint` when Slurm warns of the time limit or of preemption."""

    jobs: list[Job]
    limit_seconds: int
    stalls: int = 0  # time limits in a row within which no iteration ended
    _start: tuple[float, int] | None = None  # the time, and the iterations done

    def __call__(self) -> None:
        self._start = time.monotonic(), self._iterations_done()
        logs = {job: log for job in self.jobs if (log := job.claim())}
        if not logs:
            sys.exit(f"Another process is training in {self.jobs[0].path}.")
        for stream in (sys.stdout, sys.stderr):
            os.dup2(next(iter(logs.values())).fileno(), stream.fileno())
        for job in logs:
            job.write_outcome()  # forgets how it ended before it was requeued
        if status := worker.train(list(logs)):
            sys.exit(status)

    def _iterations_done(self) -> int:
        return sum(job.progress().iterations for job in self.jobs)

    def checkpoint(self) -> DelayedSubmission:
        """There is nothing to save: the run resumes after its last whole iteration."""
        stalls = self.stalls
        if self._start and self._iterations_done() > self._start[1]:
            stalls = 0
        elif self._start and time.monotonic() - self._start[0] > self.limit_seconds / 4:
            stalls += 1
        require(stalls < _MAX_STALLS, f"{stalls} jobs ended no iteration. Raise --time_minutes.")
        return DelayedSubmission(Task(self.jobs, self.limit_seconds, stalls))
