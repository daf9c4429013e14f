"""What the benchmark suites share: figures, alternating timings, Dopamine, and fresh processes."""

import contextlib
import dataclasses
import importlib
import itertools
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
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from coherl import bench
from coherl.errors import require
from coherl.support import cores
from coherl.support.messages import log
from coherl.support.progress import Advance

_PEER_SCRIPT = Path(__file__).parents[3] / "benchmarks" / "dopamine_speed.py"
GAME = "Breakout"
COMMAND = [sys.executable, "-m", "coherl"]
_SETTLE_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    baseline: float | None = None  # in the same unit
    baseline_name: str | None = None
    peak_share: float | None = None  # of the machine's matrix-multiply rate

    def as_json(self) -> dict[str, Any]:
        ratio = self.value / self.baseline if self.baseline else None
        return dataclasses.asdict(self) | {"ratio": ratio}

    def __str__(self) -> str:
        line = f"{self.name}: {self.value:,.2f} {self.unit}"
        if self.baseline:
            line += f" ({self.baseline_name}: {self.baseline:,.2f}; ratio {self.value / self.baseline:.3g})"
        if self.peak_share:
            line += f", {self.peak_share:.0%} of the matrix-multiply peak"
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

    def median_seconds(self, function: Callable[..., object], *arguments: Any) -> float:
        return self.medians(lambda: seconds_of(function, *arguments))[0]

    def beside_dopamine(self, arguments: Sequence[str], *ours: Callable[[], float]) -> list[Any]:
        """The medians of our rates, and last that of Dopamine's script with these arguments, or None."""
        if not self.dopamine:
            return [*self.medians(*ours), None]
        flags = [*arguments, f"--seconds={self.seconds}", "--serve"]
        with self.dopamine_script(*flags) as next_result:
            next_result()  # it starts up, and must be idle before ours are timed
            return self.medians(*ours, lambda: next_result()["rate"])

    @contextlib.contextmanager
    def dopamine_script(self, *arguments: str) -> Iterator[Callable[[], dict[str, Any]]]:
        """Starts it, and yields a function that has it give its next result."""
        import jax

        backend, results = jax.default_backend(), itertools.count()
        # The script defaults to the CPU.
        platforms = {} if backend == "cpu" else {"JAX_PLATFORMS": ""}
        command = [str(self.dopamine), str(_PEER_SCRIPT), *arguments]
        log_path = self.scratch / "dopamine.log"

        def next_result() -> dict[str, Any]:
            assert peer.stdout
            if next(results):
                print(file=peer.stdin, flush=True)
            line = next((line for line in peer.stdout if line.startswith("{")), "")
            require(line, f"Dopamine failed: {log_path.read_text().strip()[-300:]}")
            result = json.loads(line)
            ran_on = result.get("backend", backend)
            require(ran_on == backend, f"Dopamine ran on the {ran_on}: install JAX for {backend}.")
            return result

        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            log_path.open("w") as log,
            subprocess.Popen(command, **pipes, stderr=log, env=os.environ | platforms) as peer,
        ):
            yield next_result

    def play(self, game: str = GAME, steps: int = 40_000) -> Path:
        """A dataset of random play, recorded once for all suites."""
        from coherl.play.collect import collect
        from coherl.settings import Environment

        folder = self.scratch / f"{game}-{steps}"
        if not folder.exists():
            collect(folder, Environment(game), steps, seed=0)
        return folder


def run(suites: Iterable[str], rounds: int, seconds: int, dopamine: Path | None) -> list[Figure]:
    require(
        not dopamine or (dopamine.is_file() and _PEER_SCRIPT.is_file()),
        "--dopamine needs a checkout of coherl, and the bin/python that `make .venv-dopamine` makes there.",
    )
    figures = []
    with (
        tempfile.TemporaryDirectory(prefix="coherl-bench-") as scratch,
        # Imports are timed in full, and nothing is left in the user's cache.
        mock.patch.dict(os.environ, {"COHERL_DATA_CACHE_GB": "0"}),
    ):
        context = Context(rounds, seconds, dopamine, Path(scratch))
        for suite in suites:
            module = importlib.import_module(f"coherl.bench.{bench.SUITES[suite]}")
            for figure in getattr(module, suite)(context):
                log.info(str(figure))
                figures.append(figure)
    return figures


def hardware() -> dict[str, Any]:
    import jax

    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "cpu": model[1] if model else platform.processor(),
        "cores": len(cores.usable()),
        "device": jax.local_devices()[0].device_kind,
        "jax": jax.__version__,
    }


def seconds_of(
    function: Callable[..., object], *arguments: Any, clock: Callable[[], float] = time.perf_counter
) -> float:
    start = clock()
    function(*arguments)
    return clock() - start


class _TimeIsUpError(Exception):
    """Leaves a loop half done."""


def window_rate(
    loop: Callable[[Advance], object],
    seconds: float,
    skipped: int = 1,
    wait: Callable[[], object] = lambda: None,
) -> float:
    """The work a second that `loop` reports, timed as `benchmarks/dopamine_speed.py` times Dopamine's.

    Args:
        loop: calls its argument with each amount of work started. It must outlast the window.
        seconds: the least length of the window.
        skipped: the least work before the window opens.
        wait: returns when the work started has been done.
    """
    done, first_call, opened = 0, 0.0, 0.0

    def advance(amount: int) -> None:
        nonlocal done, first_call, opened
        done, now = done + amount, time.perf_counter()
        first_call = first_call or now
        if opened and now - opened >= seconds:
            wait()
            raise _TimeIsUpError(done / (time.perf_counter() - opened))
        if not opened and done >= skipped and now - first_call >= min(seconds, _SETTLE_SECONDS):
            wait()
            done, opened = 0, time.perf_counter()

    try:
        result = loop(advance)
    except _TimeIsUpError as measured:
        return measured.args[0]
    raise RuntimeError(f"The loop ended before its window did, with {result}.")


def output_of(*arguments: object) -> str:
    """Runs a coherl command in a fresh process."""
    return subprocess.check_output([*COMMAND, *map(str, arguments)], text=True)


def in_fresh_process(function: Callable[..., object], *arguments: Any) -> tuple[float, float]:
    """Of a module-level function: its seconds, and the peak resident megabytes, interpreter included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(seconds_of, function, *arguments).result(), pool.submit(_peak).result()


def _peak() -> float:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # Linux's ru_maxrss would include the peak of the process that spawned this one.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
