"""From the command to the end of the first update: offline DQN with the real network, in a fresh process."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator

from coherl.bench.harness import COMMAND, Context, Figure, seconds_of
from coherl.errors import require

_FLAGS = "--agent=dqn_adam --iterations=1 --steps=1 --eval_steps=0 --probe_states=0"


def measure(context: Context) -> Iterator[Figure]:
    timings = [lambda: _ours(context)]
    if context.dopamine:
        timings.append(lambda: _dopamines(context))
    cold, *_ = (timing() for timing in timings)  # which fills both programs' caches
    yield Figure("first update, with an empty compilation cache", cold, "s")
    ours, theirs, *_ = *context.medians(*timings), None
    yield Figure("first update, with a warm compilation cache", ours, "s", theirs, "Dopamine")


def _ours(context: Context) -> float:
    """Up to the line that ends an iteration of one update, so a checkpoint is included."""
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(context.scratch / "compiled")}
    with tempfile.TemporaryDirectory(dir=context.scratch) as run:
        command = [
            *COMMAND,
            "train",
            f"--base_dir={run}",
            f"--data={context.play()}",
            *_FLAGS.split(),
        ]
        start = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
            lines = [(line, time.perf_counter() - start) for line in process.stderr or ()]
    output = "".join(line for line, _ in lines)
    require(process.returncode == 0, f"Training failed: {output[-300:]}")
    return next(seconds for line, seconds in lines if line.startswith("Iteration 0 done"))


def _dopamines(context: Context) -> float:
    """It plays 40 steps, and loads no data."""
    flags = ["offline", "--agent=dqn_adam", "--fill=40", "--first-update"]
    with context.dopamine_script(*flags) as next_result:
        return seconds_of(next_result)
