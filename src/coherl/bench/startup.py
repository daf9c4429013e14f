"""From the command to the end of the first update: offline DQN with the real network, in a fresh process."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from coherl.bench.harness import Context, Figure, seconds_of
from coherl.bench.rig import GAME, PLAY_STEPS
from coherl.errors import require


def measure(context: Context) -> Iterator[Figure]:
    context.play(GAME, PLAY_STEPS)
    timings = [functools.partial(_ours, context)]
    if context.dopamine:
        timings.append(functools.partial(_dopamines, context))
    cold, *_ = (timing() for timing in timings)  # which fills both programs' caches
    yield Figure("first update, with an empty compilation cache", cold, "s")
    ours, *theirs = context.medians(*timings)
    yield Figure(
        "first update, with a warm compilation cache",
        ours,
        "s",
        theirs[0] if theirs else None,
        "Dopamine",
    )


def _ours(context: Context) -> float:
    """Up to the line that ends an iteration of one update, so a checkpoint is included."""
    flags = [
        "--agent",
        "dqn_adam",
        "--iterations",
        "1",
        "--steps",
        "1",
        "--eval_steps",
        "0",
        "--probe_states",
        "0",
    ]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(context.scratch / "compiled")}
    with tempfile.TemporaryDirectory(dir=context.scratch) as run:
        command = [sys.executable, "-m", "coherl", "train", "--base_dir", run, *flags]
        command += ["--data", str(context.play(GAME, PLAY_STEPS))]
        start = time.perf_counter()
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=os.environ | cache
        ) as process:
            lines = [(line, time.perf_counter() - start) for line in process.stderr or ()]
    require(
        process.returncode == 0, f"Training failed: {''.join(line for line, _ in lines)[-300:]}"
    )
    return next(seconds for line, seconds in lines if line.startswith("Iteration 0 done"))


def _dopamines(context: Context) -> float:
    """It plays 40 steps, and loads no data."""
    with context.dopamine_script(
        "offline", "--agent=dqn_adam", "--fill=40", "--first-update"
    ) as next_result:
        return seconds_of(next_result)
