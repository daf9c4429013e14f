"""Both ends of a `coherl sweep` that Python starts in a process of its own.

Checking a grid starts JAX on the CPU and imports the user's modules. The caller's JAX must keep its accelerator,
and must not take it from the runs. A new process also sees the user's code just as the runs will.
"""

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from coherl.backend import jax_defaults
from coherl.errors import UserError, require
from coherl.support import progress
from coherl.support.messages import log
from coherl.sweeps import worker

_VARIABLE = "COHERL_SWEEP_HAS_CALLER"
# How lines of the command's output start.
_PROGRESS, _RESULT, _ERROR = "Sweep's iterations: ", '{"runs": ', "coherl sweep: error: "
_STOP_SECONDS = 15


def run(arguments: list[str]) -> dict[str, Any]:
    """Runs the command, shows its messages and progress here, and returns what `--json` prints."""
    require(
        _VARIABLE not in os.environ,  # or each process would start another
        "A module that the sweep imports calls coherl.sweep. Put that call under if __name__ == '__main__'.",
    )
    # A script's folder or a notebook's may hold the user's modules.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    variables = os.environ | {_VARIABLE: "1", "PYTHONPATH": path}
    # `coherl.train` sets this for itself, and the workers must share out the cards anew.
    if variables.get("XLA_CLIENT_MEM_FRACTION") == f"{jax_defaults.CARD_SHARE:.3f}":
        del variables["XLA_CLIENT_MEM_FRACTION"]
    with subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "coherl", "sweep", "--json", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=variables,
    ) as command:
        try:
            result = _follow(command.stdout or ())
        finally:
            try:
                command.communicate(timeout=_STOP_SECONDS)  # closes its input, which stops it
            finally:
                command.kill()
    if result is None:
        raise RuntimeError(
            f"The sweep ended with status {command.returncode}. Its output is above."
        )
    return result


def _follow(output: Iterable[str]) -> dict[str, Any] | None:
    lines, result, advance = iter(output), None, None
    with contextlib.ExitStack() as bar:
        for line in lines:
            if _ERROR in line:  # anywhere, since the user's module may have left a line open
                message = "".join([line.partition(_ERROR)[2], *lines])
                raise UserError(message.strip().removesuffix("\nSee `coherl sweep --help`."))
            if _RESULT in line:
                result = json.loads(line[line.index(_RESULT) :])
            elif not line.startswith(_PROGRESS):
                level = logging.WARNING if line.startswith("Warning: ") else logging.INFO
                log.log(level, line.removeprefix("Warning: ").rstrip())
            elif advance:
                advance(int(line.removeprefix(_PROGRESS)))
            else:
                advance = bar.enter_context(_bar(int(line.removeprefix(_PROGRESS))))
    return result


def end_with_caller() -> None:
    """If Python started this command, it stops when that process does, even by SIGKILL."""
    if _VARIABLE in os.environ:
        threading.Thread(target=worker.end_with_parent, daemon=True).start()


@contextlib.contextmanager
def track(iterations: int) -> Iterator[progress.Advance]:
    """Shows a sweep's progress, or tells it to the caller: first the total, then each gain."""
    if _VARIABLE in os.environ:
        print(f"{_PROGRESS}{iterations}")
        yield lambda gained: print(f"{_PROGRESS}{gained}")
    else:
        with _bar(iterations) as advance:
            yield advance


def _bar(iterations: int) -> contextlib.AbstractContextManager[progress.Advance]:
    return progress.track("Sweep", iterations, "iterations", in_bursts=True, in_notebooks=True)
