"""What the benchmark suites share: figures, alternating timings, Dopamine, and fresh processes."""

import dataclasses
import functools
import importlib
import json
import multiprocessing
import os
import platform
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from coherl import progress
from coherl.errors import require

_PEER_SCRIPT = Path(__file__).parents[3] / "benchmarks" / "dopamine_speed.py"


@dataclasses.dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    baseline: float | None = None  # in the same unit
    baseline_name: str | None = None

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"ratio": self.value / self.baseline if self.baseline else None}

    def __str__(self) -> str:
        line = f"{self.name}: {self.value:,.2f} {self.unit}"
        if self.baseline:
            line += f" ({self.baseline_name}: {self.baseline:,.2f}; ratio {self.value / self.baseline:.3g})"
        return line


@dataclasses.dataclass(frozen=True)
class Context:
    rounds: int
    seconds: int
    dopamine: Path | None
    scratch: Path  # removed at the end

    def medians(self, *measurements: Callable[[], float]) -> list[float]:
        """Takes the measurements in turn, `rounds` times, so that a slow spell of the machine hits all alike."""
        rounds = [[measure() for measure in measurements] for _ in range(self.rounds)]
        return [statistics.median(values) for values in zip(*rounds, strict=True)]

    def dopamine_rate(self, *arguments: str) -> float:
        import jax

        command = [str(self.dopamine), str(_PEER_SCRIPT), *arguments, f"--seconds={self.seconds}"]
        platforms = {} if jax.default_backend() == "cpu" else {"JAX_PLATFORMS": ""}  # the script defaults to the CPU
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | platforms)
        require(done.returncode == 0, f"Dopamine failed under {self.dopamine}: {done.stderr.strip()[-300:]}")
        result = json.loads(done.stdout.splitlines()[-1])
        require(
            result["backend"] == jax.default_backend(),
            f"Dopamine ran on the {result['backend']}: install JAX's accelerator build beside it.",
        )
        return result["rate"]

    def play(self, game: str, steps: int) -> Path:
        """A dataset of random play, recorded once for all suites."""
        from coherl.loops.collect import collect
        from coherl.loops.settings import Environment

        folder = self.scratch / f"{game}-{steps}"
        if not folder.exists():
            collect(folder, Environment(game), steps, seed=0)
        return folder


def run(suites: Iterable[str], rounds: int, seconds: int, dopamine: Path | None) -> list[Figure]:
    if dopamine:
        require(dopamine.is_file(), f"{dopamine} is not a Python. Run `make .venv-dopamine` and name its bin/python.")
        require(_PEER_SCRIPT.is_file(), "--dopamine needs benchmarks/dopamine_speed.py: run coherl from a checkout.")
    figures = []
    with tempfile.TemporaryDirectory(prefix="coherl-bench-") as scratch:
        for suite in suites:
            for figure in importlib.import_module(f"coherl.bench.{suite}").measure(
                Context(rounds, seconds, dopamine, Path(scratch))
            ):
                progress.say(str(figure))
                figures.append(figure)
    return figures


def hardware() -> dict[str, Any]:
    import jax

    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "cpu": model[1] if model else platform.processor(),
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "device": jax.local_devices()[0].device_kind,
        "jax": jax.__version__,
    }


def seconds_of(function: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def peak_megabytes(function: Callable[..., object], *arguments: Any) -> float:
    """The peak resident memory of a fresh process that calls a module-level function, interpreter included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_after, functools.partial(function, *arguments)).result()


def _peak_after(call: Callable[[], object]) -> float:
    call()
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # Linux's ru_maxrss would include the peak of the process that spawned this one.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
