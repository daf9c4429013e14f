"""A large report's statistics and figures, on several cores. Both are mostly Python, so threads would not help."""

import gc
import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from coherl.support import cores

_FROM_RUNS = 200
_MOST_WORKERS = 4
_Result = TypeVar("_Result")
_inherited: list[Callable[[], Any]] = []  # a worker's jobs


def results_of(jobs: Sequence[Callable[[], _Result]], num_runs: int) -> Iterator[_Result]:
    """In order. Workers are forked, so they share the runs, and only the results are copied."""
    workers = min(len(cores.usable()), _MOST_WORKERS)
    can_fork = sys.platform == "linux" and "jax" not in sys.modules  # whose threads may hold locks
    if num_runs < _FROM_RUNS or workers == 1 or not can_fork:
        yield from (job() for job in jobs)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (jobs,)) as pool:
        yield from pool.map(_run, range(len(jobs)))


def _start(jobs: Sequence[Callable[[], Any]]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    gc.freeze()  # or each collection would visit, and so copy, all that was inherited
    _inherited.extend(jobs)


def _run(index: int) -> Any:
    return _inherited[index]()
