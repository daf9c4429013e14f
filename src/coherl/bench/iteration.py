"""Where an offline iteration's time goes at the paper's settings, and how much of it overlaps."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from coherl import config
from coherl.agents import core
from coherl.bench.harness import Context, Figure
from coherl.bench.rig import TINY
from coherl.learners import offline, tuning
from coherl.settings import Offline
from coherl.training import launch
from coherl.training.run import ActiveRun

_STAND_IN_UPDATES_PER_SECOND = 1750  # the paper's offline run would then take two hours
# The methods of a run that follow its training, and their names in the figures.
_PARTS = {
    "snapshot": "snapshot", "_evaluate": "evaluation", "_probe": "probe", "_save": "checkpoint", "_tidy": "logging",
}  # fmt: skip


class _StandInDevice:
    """Takes calls in order, as an accelerator does, and only waits. Evaluation's calls queue behind training's."""

    def __init__(self) -> None:
        self._free_at, self._lock = 0.0, threading.Lock()

    def queue(self, seconds: float) -> None:
        """Returns when the calls before this one have ended."""
        with self._lock:
            starts_at = max(self._free_at, time.perf_counter())
            self._free_at = starts_at + seconds
        if (wait_seconds := starts_at - time.perf_counter()) > 0:
            time.sleep(wait_seconds)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        def dispatch(*arguments: Any) -> tuple[Any, ...]:
            *_, num_updates, state, sums, _, _, tick = arguments
            # This way training looks one call back, as it does.
            self.queue(num_updates / _STAND_IN_UPDATES_PER_SECOND)
            return state, sums, tick

        def after_the_queue(function: Any, *arguments: Any) -> Any:
            self.queue(0)
            return function(*arguments)

        choose, view = tuning.dispatch_updates, functools.partial(after_the_queue, core.view)
        with (
            mock.patch.object(offline, "dispatch", dispatch),
            mock.patch.object(core, "greedy", functools.partial(after_the_queue, core.greedy)),
            mock.patch.object(core, "view", view),
            mock.patch.object(tuning, "dispatch_updates", lambda a, b, _: choose(a, b, "gpu")),
        ):
            yield


def iteration(context: Context) -> Iterator[Figure]:
    """Of three iterations, the second is finished while the third trains, and the third is finished alone."""
    trained_at: list[float] = []
    finish = ActiveRun.finish

    def noting_the_start(run: ActiveRun, snapshot: Any) -> None:
        trained_at.append(time.perf_counter())
        finish(run, snapshot)

    with _StandInDevice().in_place(), mock.patch.object(ActiveRun, "finish", noting_the_start):
        alone = _train(context)
    training_seconds = Offline().iteration_updates / _STAND_IN_UPDATES_PER_SECOND
    name = "offline iteration with a stand-in device"
    yield Figure(f"{name}: training alone", training_seconds, "s")
    for part, spent in alone.items():
        yield Figure(f"{name}: {part} alone", spent, "s")
    longer = max(training_seconds, alone["evaluation"])
    overlapped = trained_at[2] - trained_at[1]
    yield Figure(name, overlapped, "s", longer, "the longer of training and evaluation")


def _train(context: Context) -> dict[str, float]:
    """The seconds that the last iteration spent on each of `_PARTS`."""
    seconds: dict[str, float] = {}

    def timed(name: str) -> Callable[..., Any]:
        method = getattr(ActiveRun, name)

        def call(*arguments: Any) -> Any:
            start, result = time.perf_counter(), method(*arguments)
            seconds[_PARTS[name]] = time.perf_counter() - start
            return result

        return call

    values = {"Offline.data": str(context.play()), "Run.iterations": 3}
    methods: dict[str, Any] = {name: timed(name) for name in _PARTS}
    with mock.patch.multiple(ActiveRun, **methods):
        launch.train(config.load("iqn", TINY, values=values), context.scratch / "iteration")
    return seconds
