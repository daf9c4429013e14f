"""The process of one pack of runs. The local executor starts it as `python -m coherl.sweeps.worker RUN ...`."""

import dataclasses
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from coherl.backend import jax_defaults
from coherl.errors import UserError
from coherl.support import signals, user_code
from coherl.sweeps.jobs import Job

if TYPE_CHECKING:
    from coherl.config.building import Config


def train(jobs: Sequence[Job]) -> int:
    """Starts or resumes the runs, notes how each went, and returns an exit status.

    The caller has claimed the jobs, and has sent this process's output to the first one's log.
    """
    started = f"Started on {socket.gethostname()} at {time.strftime('%Y-%m-%d %H:%M:%S')}."
    print(started, file=sys.stderr)
    for job in jobs[1:]:
        job.add_to_log(f"{started} It is in a pack, whose output is in {jobs[0].log_path}.")
    attempts = {job: job.attempt() for job in jobs}
    jax_defaults.apply()
    os.environ.update(jax_defaults.card_share())
    with user_code.scope():
        failures = _train(jobs)
    for job in jobs:
        if job.is_still(attempts[job]):
            _note_outcome(job, failures.get(job))
    return 1 if failures else 0


def _note_outcome(job: Job, failure: Exception | None) -> None:
    if failure is None:
        job.write_outcome(is_complete=True)
    elif isinstance(failure, UserError | OSError):
        job.add_to_log(f"error: {failure}")
        job.write_outcome(failure=str(failure).partition("\n")[0])
    else:
        job.add_to_log("".join(traceback.format_exception(failure)))
        job.write_outcome(failure=f"{type(failure).__name__}: {failure}".partition("\n")[0])


def _train(jobs: Sequence[Job]) -> dict[Job, Exception]:
    configs, failures = {}, {}
    for job in jobs:
        try:
            configs[job] = _config(job, jobs[0])
        except Exception as error:
            failures[job] = error
    if not configs:
        return failures

    from coherl.training import launch

    try:
        outcomes = launch.train_together([(config, job.path) for job, config in configs.items()])
    except Exception as error:
        outcomes = [error] * len(configs)
    ended = zip(configs, outcomes, strict=True)
    return failures | {job: each for job, each in ended if isinstance(each, Exception)}


def _config(job: Job, first: Job) -> "Config":
    # Only now: importing takes seconds, in which a signal must already find its handler.
    from coherl import config
    from coherl.data import formats
    from coherl.data.formats.source import stamp
    from coherl.gin_text import syntax

    if not (description := job.description()):
        raise UserError(f"{job.path} has lost its job.json. Sweep again.")
    if not job.progress().iterations:  # or else the run itself compares its data's fingerprint
        prefers_first = description.settings["Run.prefer_first_run"] == "True"
        for path, checked in description.data_stamps.items():
            if stamp(formats.open_source(path, prefer_first_run=prefers_first)) != checked:
                raise UserError(f"{path} has changed since the sweep checked it. Sweep again.")
    if description.code != (first.description() or description).code:
        raise UserError(f"{job.path} has other code than the rest of its pack. Sweep again.")
    user_code.use_copy(user_code.read_copy(job.saved_code, description.module_folders))
    imports = [
        syntax.Import(module, module, Path(folder), "the sweep")
        for module, folder in description.imports
    ]
    built = config.build([*imports, *syntax.read_binding(description.config)])
    return dataclasses.replace(
        built, started_from=description.preset, defaults=description.defaults
    )


def end_with_parent() -> None:
    """Standard input is a pipe from the parent, which closes however that ends, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(10)
    os._exit(1)


if __name__ == "__main__":
    try:
        with signals.stopping():
            threading.Thread(target=end_with_parent, daemon=True).start()
            sys.exit(train([Job(Path(path)) for path in sys.argv[1:]]))
    except signals.Stopped as stop:
        # Ctrl-C arrives twice, from the terminal and from the pool.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        sys.exit(128 + stop.signal_number)
