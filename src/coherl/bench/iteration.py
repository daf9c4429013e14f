"""Where an iteration's time goes at the paper's settings, and how much of it overlaps."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from coherl import config
from coherl.agents import core, inspecting
from coherl.bench.harness import GAME, Context, Figure
from coherl.bench.rig import TINY, Values
from coherl.learners import offline, tuning
from coherl.runs.folder import Metrics
from coherl.settings import Offline, Online
from coherl.training import launch
from coherl.training.run import ActiveRun

_ONLINE = {
    "Online.iteration_steps": 25_000,
    "Online.warmup_steps": 0,
    "Online.epsilon_decay_steps": None,
}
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

        choose, view = tuning.dispatch_updates, functools.partial(after_the_queue, inspecting.view)
        with (
            mock.patch.object(offline, "dispatch", dispatch),
            mock.patch.object(core, "greedy", functools.partial(after_the_queue, core.greedy)),
            mock.patch.object(inspecting, "view", view),
            mock.patch.object(tuning, "dispatch_updates", lambda a, b, _: choose(a, b, "gpu")),
        ):
            yield


def iteration(context: Context) -> Iterator[Figure]:
    """Of three iterations, the second is finished while the third trains, and the third is finished alone."""
    values: Values = {"Offline.data": str(context.play()), "Run.iterations": 3}
    trained_at: list[float] = []
    finish = ActiveRun.finish

    def noting_the_start(run: ActiveRun, snapshot: Any) -> None:
        trained_at.append(time.perf_counter())
        finish(run, snapshot)

    with _StandInDevice().in_place(), mock.patch.object(ActiveRun, "finish", noting_the_start):
        _, alone = _train(context, "iqn", values)
    training_seconds = Offline().iteration_updates / _STAND_IN_UPDATES_PER_SECOND
    name = "offline iteration with a stand-in device"
    yield Figure(f"{name}: training alone", training_seconds, "s")
    for part, spent in alone.items():
        yield Figure(f"{name}: {part} alone", spent, "s")
    longer = max(training_seconds, alone["evaluation"])
    overlapped = trained_at[2] - trained_at[1]
    yield Figure(name, overlapped, "s", longer, "the longer of training and evaluation")

    # The replay is full only after four iterations, so a short one is scaled up in the two parts that grow.
    values = _ONLINE | {"Probe.data": str(context.play()), "Run.iterations": 1}
    line, after = _train(context, "dqn_adam", values)
    seconds = {"training": Online().iteration_steps / line["steps_per_second"]} | after
    for part in ("snapshot", "checkpoint"):
        seconds[part] *= Online().replay_frames / line["steps"]
    for part, spent in seconds.items():
        yield Figure(f"online iteration, tiny network: {part} alone", spent, "s")


def _train(context: Context, agent: str, values: Values) -> tuple[Metrics, dict[str, float]]:
    """The last iteration's metrics, and the seconds that it spent on each of `_PARTS`."""
    seconds: dict[str, float] = {}

    def timed(name: str) -> Callable[..., Any]:
        method = getattr(ActiveRun, name)

        def call(*arguments: Any) -> Any:
            start, result = time.perf_counter(), method(*arguments)
            seconds[_PARTS[name]] = time.perf_counter() - start
            return result

        return call

    loaded = config.load(agent, TINY, values=values | {"Environment.game": GAME})
    methods: dict[str, Any] = {name: timed(name) for name in _PARTS}
    with mock.patch.multiple(ActiveRun, **methods):
        return launch.train(loaded, context.scratch / f"iteration-{agent}")[-1], seconds
