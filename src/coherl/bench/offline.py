"""Offline IQN on Breakout through the real training loop, with the penalty on."""

import functools
import itertools
import time
from collections.abc import Iterator

from coherl import config, replay
from coherl.agents import agent as agents
from coherl.bench.harness import Context, Figure, seconds_of
from coherl.loops import seeds
from coherl.loops.offline import OfflineLearner

PLAY_STEPS = 40_000


def measure(context: Context) -> Iterator[Figure]:
    dataset = replay.load(context.play("Breakout", PLAY_STEPS))
    for name, files, updates in (("tiny network", ["tiny_network.gin"], 2000), ("real network, float32", [], 4)):
        training = _Training(dataset, files, updates)
        yield Figure(f"offline IQN, {name}: first iteration, which compiles", seconds_of(training.iterate), "s")
        rates = [functools.partial(training.rate, context.seconds)]
        if context.dopamine:
            peer_flags = ["offline", "--agent=iqn", *["--tiny-network"] * bool(files)]
            rates.append(functools.partial(context.dopamine_rate, *peer_flags))
        ours, *theirs = context.medians(*rates)
        yield Figure(f"offline IQN, {name}", ours, "updates/s", theirs[0] if theirs else None, "Dopamine")


class _Training:
    def __init__(self, dataset: replay.Dataset, files: list[str], updates: int) -> None:
        settings = config.load("iqn", files, values={"Offline.iteration_updates": updates, "Run.alpha": 0.1}).settings
        self._learner, self._updates = OfflineLearner(settings, dataset.spec, dataset), updates
        self._state = agents.init(settings.agent, dataset.spec, seeds.key(0, seeds.Purpose.INIT), settings.run.alpha)
        self._iterations = itertools.count()

    def iterate(self) -> None:
        """Returns when the device has finished."""
        self._state, _ = self._learner.iterate(self._state, next(self._iterations))

    def rate(self, seconds: float) -> float:
        updates, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            self.iterate()
            updates += self._updates
        return updates / (time.perf_counter() - start)
