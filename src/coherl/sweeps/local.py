"""The local executor: a pool of processes over this machine's GPUs or cores."""

import collections
import contextlib
import dataclasses
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

import psutil

from coherl.backend import jax_defaults
from coherl.learners.devices import POOL_VARIABLE
from coherl.support import cores, memory, progress
from coherl.support.messages import log
from coherl.sweeps.jobs import Attempt, Job
from coherl.sweeps.status import Status

_PROCESS_BYTES = 1_500_000_000  # allowed for a process, apart from its replays
_POLL_SECONDS, _PROGRESS_SECONDS, _STOP_SECONDS = 0.1, 2.0, 5.0


@dataclasses.dataclass(frozen=True)
class Slot:
    """A place in the pool."""

    environment: dict[str, str]
    cores: tuple[int, ...] = ()  # to which its process keeps; without any, it may use all


@dataclasses.dataclass
class _Running:
    attempts: dict[Job, Attempt]
    slot: Slot
    process: subprocess.Popen[bytes]
    iterations_done: int


def slots(workers: int | None, packs: int, replay_bytes: int) -> list[Slot]:
    """By default one for each GPU, or else for each core, as far as memory goes."""
    num_cores = len(cores.usable())
    gpus = _gpus()
    if workers is None:
        places = 1 if _may_use("libtpu") else num_cores  # one process takes all of a host's TPUs
        on_host = 0 if gpus else replay_bytes
        workers = max(
            1, min(len(gpus) or places, memory.available_bytes() // (_PROCESS_BYTES + on_host))
        )
    workers = min(workers, packs)
    # The threads of the probe.
    threads = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, num_cores // workers)))
    }
    if not gpus:
        return [Slot(threads, own) for own in _shares_of_cores(workers)]
    dealt = [gpus[number % len(gpus)] for number in range(workers)]
    return [
        Slot(
            threads
            | jax_defaults.card_share(dealt.count(gpu))
            | {"CUDA_VISIBLE_DEVICES": gpu, POOL_VARIABLE: "1"}
        )
        for gpu in dealt
    ]


def _shares_of_cores(workers: int) -> list[tuple[int, ...]]:
    """XLA starts a thread for each core that it may use, and those of several processes hinder each other."""
    usable = cores.usable()
    if sys.platform != "linux" or workers > len(usable):
        return [()] * workers
    return [tuple(usable[number::workers]) for number in range(workers)]


def _may_use(plugin: str) -> bool:
    return os.environ.get("JAX_PLATFORMS") != "cpu" and importlib.util.find_spec(plugin) is not None


def _gpus() -> list[str]:
    """Those that JAX would use. Asking JAX would leave this process holding memory on each."""
    if not _may_use("jax_plugins"):
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        done = subprocess.run(
            ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"],
            capture_output=True,
            text=True,
        )
        listed = done.stdout if done.returncode == 0 else None
    return [gpu for gpu in (listed or "").replace(",", " ").split() if gpu != "-1"]


def run(due: Sequence[Sequence[Status]], pool: Sequence[Slot]) -> None:
    """Runs each pack to its end. If this is interrupted, no process outlives it."""
    waiting, free = collections.deque(due), list(pool)
    running: list[_Running] = []
    iterations = sum(status.iterations - status.iterations_done for pack in due for status in pack)
    next_look = 0.0
    try:
        with progress.track("Sweep", iterations, "iterations", in_bursts=True) as advance:
            while waiting or running:
                while waiting and free:
                    if started := _start(waiting.popleft(), free[0]):
                        running.append(started)
                        del free[0]
                time.sleep(_POLL_SECONDS)
                ended = [each for each in running if each.process.poll() is not None]
                if ended or time.monotonic() > next_look:
                    next_look = time.monotonic() + _PROGRESS_SECONDS
                    if gained := sum(map(_new_iterations, running)):
                        advance(gained)
                for each in ended:
                    running.remove(each)
                    free.append(each.slot)
                    _finish(each)
    finally:
        _stop([each.process for each in running])


def _start(pack: Sequence[Status], slot: Slot) -> _Running | None:
    with contextlib.ExitStack() as stack:
        taken, logs, attempts = [], [], {}
        for status in pack:
            if not status.job.path.is_dir():
                log.info(f"Skipped  {status.job.path.name}: its folder has been deleted.")
                continue
            claim = stack.enter_context(status.job.claim() or contextlib.nullcontext())
            if claim is None or status.job.attempt() != status.attempt:
                log.info(f"Skipped  {status.job.path.name}: another command has taken it.")
                continue
            attempts[status.job] = Attempt(time.time())
            status.job.write_attempt(attempts[status.job])
            taken.append(status)
            logs.append(claim)
        if not taken:
            return None
        process = subprocess.Popen(
            # Without -P, a stray file in the working directory would be imported in place of a library.
            [
                sys.executable,
                "-P",
                "-u",
                "-m",
                "coherl.sweeps.worker",
                *(str(status.job.path) for status in taken),
            ],
            stdin=subprocess.PIPE,
            stdout=logs[0],
            stderr=logs[0],
            pass_fds=[log.fileno() for log in logs],  # an open log is the claim
            env=os.environ | slot.environment,
        )
        if slot.cores:  # long before it has imported JAX
            psutil.Process(process.pid).cpu_affinity(list(slot.cores))
    for status in taken:
        log.info(f"{'Resumed' if status.iterations_done else 'Started'}  {status.job.path.name}")
    return _Running(attempts, slot, process, sum(status.iterations_done for status in taken))


def _new_iterations(pack: _Running) -> int:
    before = pack.iterations_done
    pack.iterations_done = sum(job.progress().iterations for job in pack.attempts)
    return pack.iterations_done - before


def _finish(pack: _Running) -> None:
    pack.process.communicate()  # closes the pipe
    code = pack.process.returncode
    for job, started in pack.attempts.items():
        if not job.is_still(started):
            log.info(f"Stopped  {job.path.name}: its folder was deleted while it trained.")
            continue
        attempt = job.attempt() or started
        has_failed = bool(code) and not attempt.is_complete
        if has_failed and not attempt.failure:
            job.write_outcome(failure=_how_it_ended(code))
        log.info(f"{'Failed  ' if has_failed else 'Finished'} {job.path.name}")


def _how_it_ended(code: int) -> str:
    if code == -signal.SIGKILL:
        return f"its process got signal {-code}, perhaps for lack of memory"
    return (
        f"its process ended with status {code}" if code > 0 else f"its process got signal {-code}"
    )


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """Asks first. What is left after a few seconds, or after a second Ctrl-C, is killed."""
    family = [psutil.Process(process.pid) for process in processes if process.poll() is None]
    try:
        for member in list(family):
            with contextlib.suppress(psutil.NoSuchProcess):
                family += member.children(recursive=True)
                member.terminate()
        psutil.wait_procs(family, _STOP_SECONDS)
    finally:
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        for process in processes:
            process.communicate()
