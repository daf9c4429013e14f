"""The process of one run. `python -m coherl.sweep.worker RUN` is how the local executor starts it."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

from coherl import signals
from coherl.errors import UserError
from coherl.sweep.jobs import Job


def train(job: Job) -> int:
    """Starts or resumes a run, notes how it went, and returns an exit status. The caller has claimed the job."""
    print(f"Started on {socket.gethostname()} at {time.strftime('%Y-%m-%d %H:%M:%S')}.", file=sys.stderr)
    try:
        # Only now: importing takes seconds, in which a signal must already find its handler.
        from coherl import config
        from coherl.config import launch, syntax

        if not (order := job.order()):
            raise UserError(f"{job.path} has lost its job.json. Run the sweep again.")
        imports = [syntax.Import(module, module, Path(folder), "the sweep") for module, folder in order.imports]
        launch.train(config.build([*imports, *syntax.read_binding(order.config)]), job.path)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        job.write_outcome(failure=str(error).partition("\n")[0])
        return 2
    except Exception as error:
        traceback.print_exc()
        job.write_outcome(failure=f"{type(error).__name__}: {error}".partition("\n")[0])
        return 1
    job.write_outcome(is_complete=True)
    return 0


def _end_with_the_pool() -> None:
    """Standard input is a pipe from the pool, which closes however the pool ends, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(10)
    os._exit(1)


if __name__ == "__main__":
    try:
        with signals.stopping():
            threading.Thread(target=_end_with_the_pool, daemon=True).start()
            sys.exit(train(Job(Path(sys.argv[1]))))
    except signals.Stopped as stop:
        for number in (signal.SIGINT, signal.SIGTERM):  # Ctrl-C arrives twice, from the terminal and from the pool
            signal.signal(number, signal.SIG_IGN)
        sys.exit(128 + stop.signal_number)
