"""The local executor: a pool of processes over this machine's GPUs or cores."""

import collections
import contextlib
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from coherl.backend import gpus, jax_defaults
from coherl.learners import devices
from coherl.support import cores, memory
from coherl.support.messages import log
from coherl.sweeps import caller
from coherl.sweeps.jobs import Attempt, Job
from coherl.sweeps.resources import Needs
from coherl.sweeps.status import Status

_POLL_SECONDS, _PROGRESS_SECONDS, _STOP_SECONDS = 0.1, 2.0, 5.0


class Slot(NamedTuple):
    """A place in the pool."""

    environment: dict[str, str]
    cores: tuple[int, ...] = ()  # to which its process keeps; without any, it may use all


class _Running(NamedTuple):
    attempts: dict[Job, Attempt]
    slot: Slot
    process: subprocess.Popen[bytes]


def slots(workers: int | None, packs: int, needs: Needs) -> list[Slot]:
    """By default one for each GPU, or else for each core, as far as memory goes."""
    usable, cards = cores.usable(), gpus.usable()
    has_tpu = os.environ.get("JAX_PLATFORMS") != "cpu" and importlib.util.find_spec("libtpu")
    if workers is None:
        # One process takes all of a host's TPUs.
        places = len(cards) or (1 if has_tpu else len(usable))
        needed_bytes = needs.gpu_host_bytes if cards else needs.cpu_host_bytes
        workers = max(1, min(places, memory.available_bytes() // needed_bytes))
    workers = min(workers, packs)
    probe_threads = os.environ.get("OMP_NUM_THREADS", str(max(1, len(usable) // workers)))
    shared = {"OMP_NUM_THREADS": probe_threads}
    if cards:
        dealt = [cards[number % len(cards)] for number in range(workers)]
        shared[devices.POOL_VARIABLE] = "1"
        shares = {card: shared | jax_defaults.card_share(dealt.count(card)) for card in dealt}
        return [Slot(shares[card] | {"CUDA_VISIBLE_DEVICES": card}) for card in dealt]
    if warning := devices.idle_gpu_warning():
        log.warning(warning)
    if sys.platform != "linux" or workers > len(usable):
        return [Slot(shared)] * workers
    # XLA starts a thread for each core that it may use, and those of several processes hinder each other.
    return [Slot(shared, tuple(usable[number::workers])) for number in range(workers)]


def run(due: Sequence[Sequence[Status]], pool: Sequence[Slot]) -> None:
    """Runs each pack to its end. If this is interrupted, no process outlives it."""
    waiting, free = collections.deque(due), list(pool)
    running: list[_Running] = []
    done = {status.job: status.progress.iterations for pack in due for status in pack}
    iterations = sum(status.iterations_left for pack in due for status in pack)
    next_look = 0.0
    try:
        with caller.track(iterations) as advance:
            while waiting or running:
                while waiting and free:
                    if started := _start(waiting.popleft(), free[0]):
                        running.append(started)
                        del free[0]
                time.sleep(_POLL_SECONDS)
                ended = [each for each in running if each.process.poll() is not None]
                if ended or time.monotonic() > next_look:
                    next_look = time.monotonic() + _PROGRESS_SECONDS
                    now = {job: job.progress().iterations for p in running for job in p.attempts}
                    if gained := sum(now[job] - done[job] for job in now):
                        advance(gained)
                    done |= now
                for each in ended:
                    running.remove(each)
                    free.append(each.slot)
                    _finish(each)
    finally:
        _stop([each.process for each in running])


def _start(pack: Sequence[Status], slot: Slot) -> _Running | None:
    with contextlib.ExitStack() as stack:
        logs, attempts = [], {}
        for status in pack:
            job = status.job
            claim = job.claim() if job.path.is_dir() else None
            stack.enter_context(claim or contextlib.nullcontext())
            if claim is None or job.attempt() != status.attempt:
                log.info(f"Skipped  {job.path.name}: it was deleted, or another command took it.")
                continue
            attempts[job] = Attempt(time.time())
            job.write_attempt(attempts[job])
            logs.append(claim)
            log.info(f"{'Resumed' if status.progress.iterations else 'Started'}  {job.path.name}")
        if not attempts:
            return None
        # Without -P, a stray file in the working directory would be imported in place of a library.
        command = [sys.executable, "-P", "-u", "-m", "coherl.sweeps.worker"]
        process = subprocess.Popen(
            [*command, *(job.path for job in attempts)],
            stdin=subprocess.PIPE,
            stdout=logs[0],
            stderr=logs[0],
            pass_fds=[log.fileno() for log in logs],  # an open log is the claim
            env=os.environ | slot.environment,
        )
        if slot.cores:  # long before it has imported JAX
            psutil.Process(process.pid).cpu_affinity(list(slot.cores))
    return _Running(attempts, slot, process)


def _finish(pack: _Running) -> None:
    pack.process.communicate()  # closes the pipe
    code = pack.process.returncode
    how = f"got signal {-code}, perhaps for lack of memory" if code < 0 else f"exited with {code}"
    for job, started in pack.attempts.items():
        if not job.is_still(started):
            log.info(f"Stopped  {job.path.name}: its folder was deleted while it trained.")
            continue
        attempt = job.attempt() or started
        has_failed = bool(code) and not attempt.is_complete
        if has_failed and not attempt.failure:
            job.write_outcome(failure=f"its process {how}")
        log.info(f"{'Failed  ' if has_failed else 'Finished'} {job.path.name}")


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
