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
_MAX_ARRAY = 1000
# What sbatch says at a limit on submitted jobs (of a user, an account or a QOS), and at the cluster's MaxJobCount.
_NO_ROOM = re.compile(r"\w*(?:Max|Grp)SubmitJob\w*|temporarily unable to accept job|job queue full")
_NO_ANSWER = re.compile(r"Socket timed out[\w /]*|Unable to contact slurm controller")


class _NoRoomError(Exception):
    """The queue cannot take this many jobs. Slurm does not say how many it can."""


def require_usable(base_dir: Path) -> None:
    missing = [tool for tool in ("sbatch", "srun", "squeue", "scontrol") if not shutil.which(tool)]
    require(
        not missing,
        f"Cannot find {', '.join(missing)}. Run this on the cluster, or use --executor local.",
    )
    pattern = re.search(r"%[jtAa]|\\|[\x00-\x1f]", str(base_dir))
    if pattern:
        raise UserError(
            f"Slurm cannot keep logs under a path with {pattern[0]!r}. Rename --base_dir."
        )


def submit(
    due: Sequence[Sequence[Status]], request: "Request", workers: int | None, *, expect_room: bool
) -> tuple[int, str]:
    """Submits as many packs as the queue takes, from the first on. Each is one job.

    Slurm takes or refuses an array as a whole, so the room is found by halving what it refused. Without
    `expect_room` the arrays start at one job and double, which makes a full queue cheap to ask.

    Returns:
        How many packs were submitted, and the limit that kept out the rest.
    """
    config = squeue.ask("scontrol", "show", "config")
    array_limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
    max_size = max(1, min([_MAX_ARRAY, *map(int, array_limits)]))
    size = max_size if expect_room else 1
    # At most `room` more jobs fit.
    room, limit = min(len(due), _room_in_cluster(config)), "MaxJobCount"
    submitted, was_refused = 0, False
    while room > 0:
        part = due[submitted : submitted + min(size, room)]
        try:
            job_id = _submit_array(part, request, workers)
        except _NoRoomError as error:
            room, limit, was_refused = len(part) - 1, str(error), True
        except FailedJobError as error:
            left = counted(sum(map(len, due[submitted:])), "run")
            rest = "Nothing was queued."
            if submitted:
                rest = f"The same command submits the other {left}."
            raise UserError(
                f"Slurm refused the jobs: {' '.join(str(error).split())}\n{rest}"
            ) from error
        else:
            log.info(f"Submitted {counted(sum(map(len, part)), 'run')} as Slurm job {job_id}.")
            submitted += len(part)
            room -= len(part)
            # It holds for each array, so many small ones would defeat it.
            if was_refused and workers:
                room = min(room, workers - submitted)
        size = (room + 1) // 2 if was_refused else min(2 * size, max_size)
    return submitted, limit


def _room_in_cluster(config: str) -> int:
    """Counted beforehand, since at this limit sbatch retries for two minutes before it gives up."""
    max_jobs = re.search(r"MaxJobCount\s*= (\d+)", config)
    if not max_jobs:
        return sys.maxsize
    # Slurm refuses the job that would reach the limit.
    return int(max_jobs[1]) - squeue.count_all() - 1


def _submit_array(due: Sequence[Sequence[Status]], request: "Request", workers: int | None) -> str:
    base_dir, name = due[0][0].job.path.parent, f"coherl-{secrets.token_hex(4)}"
    executor = _executor(base_dir, name, len(due), request, workers)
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
        is_clear_refusal = no_room and not no_answer
        # sbatch may time out although Slurm took the jobs.
        if is_clear_refusal or not squeue.entries([name]):
            for status in itertools.chain(*due):
                status.job.write_attempt(status.attempt)
            shutil.rmtree(executor.folder, ignore_errors=True)
        if no_answer:
            raise squeue.NoAnswerError(f"sbatch failed ({no_answer[0]})") from error
        if no_room:
            raise _NoRoomError(no_room[0]) from error
        raise


def _executor(
    base_dir: Path, name: str, jobs: int, request: "Request", workers: int | None
) -> submitit.SlurmExecutor:
    # Without -P, a job imports modules from the working directory.
    python = f"{shlex.quote(sys.executable)} -P"
    executor = submitit.SlurmExecutor(
        squeue.folder(base_dir) / name, max_num_timeout=sys.maxsize, python=python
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
        array_parallelism=workers or jobs,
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
        require(
            stalls < _MAX_STALLS,
            f"{stalls} jobs in a row were stopped before they ended an iteration. Raise --time_minutes.",
        )
        return DelayedSubmission(Task(self.jobs, self.limit_seconds, stalls))
