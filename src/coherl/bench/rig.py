"""The real training code on Breakout, set up to be timed."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from coherl import config
from coherl.bench import arithmetic
from coherl.bench.harness import GAME, Context, seconds_of, window_rate
from coherl.data.rows import Columns
from coherl.data.tiles import Frames
from coherl.learners.learner import Lane
from coherl.replay import Dataset
from coherl.runs.claim import claim
from coherl.training import launch, packs
from coherl.training.inputs import Data
from coherl.training.run import ActiveRun, Request

Values = dict[str, Any]  # of settings, by their gin names

FULL_FRAMES = 2_500_000  # 5% of a replay log
TINY = ("tiny_network.gin",)
# No window fills it; only priorities cost more in a larger one.
SMALL_REPLAY = {"Online.replay_frames": 100_000}
_FILL_STEPS = 2000  # online, before the first update


class _UnwrittenRun(ActiveRun):
    def as_lane(self) -> Lane:
        return super().as_lane()._replace(listener=lambda step, values: None)


def pack(requests: Sequence[Request], data: Data) -> packs.Pack:
    """Learners for new runs that will write nothing."""
    with claim(requests[0].folder) as claimed:
        runs = [_UnwrittenRun(request, claimed, lambda: data) for request in requests]
        return packs.Pack({run: run.state() for run in runs}, data)


class Rig:
    """Runs of one configuration, packed as a sweep would pack them. Nothing is written."""

    def __init__(
        self, context: Context, agent: str, files: Sequence[str], values: Values, seeds: int = 1
    ) -> None:
        start = time.perf_counter()
        values = {
            "Environment.game": GAME, "Probe.states": 0, "Run.iterations": 1, "Online.warmup_steps": _FILL_STEPS,
            "Online.epsilon_decay_steps": 1, "Online.iteration_steps": 10**7, "Offline.iteration_updates": 10**7,
        } | values  # fmt: skip
        requests = []
        for seed in range(seeds):
            loaded = config.load(agent, files, values=values | {"Run.seed": seed})
            silent = dataclasses.replace(loaded, typed=())  # of the values that have no effect
            requests.append(launch.request(silent, context.scratch / "unwritten"))
        data = Data.load(requests[0].inputs)
        if data.dataset is not None:
            data = dataclasses.replace(data, dataset=_at_full_size(data.dataset))
        self.settings, self.spec = requests[0].inputs.settings, requests[0].inputs.spec
        self._pack = pack(requests, data)
        self._iterations, self._seconds = itertools.count(), context.seconds
        self._rate(0, skipped=1 if self.settings.is_offline else seeds * (_FILL_STEPS + 16))
        self.setup_seconds = time.perf_counter() - start

    def rate(self) -> float:
        """Steps or updates a second, summed over the runs."""
        return self._rate(self._seconds, skipped=1)

    def peak_share(self, rate: float) -> float:
        """The share of the machine's matrix-multiply peak that the network's products take at this rate."""
        agent, flops = self.settings.agent, arithmetic.update_flops(self.settings.agent, self.spec)
        if not self.settings.is_offline:
            flops /= self.settings.online.update_period_steps
            flops += arithmetic.action_flops(agent, self.spec)
        return rate * flops / arithmetic.peak_flops(agent.precision)

    def _rate(self, seconds: float, skipped: int) -> float:
        loop = functools.partial(self._pack.iterate, next(self._iterations))
        if self.settings.online.rollouts:  # a window would cut a rollout off from its updates
            work: list[int] = []
            elapsed = seconds_of(loop, work.append)
            return sum(work) / elapsed
        return window_rate(loop, seconds, skipped, self._wait)

    def _wait(self) -> None:
        jax.block_until_ready([learner.state for learner in self._pack.learners])


def _at_full_size(dataset: Dataset) -> Dataset:
    """Copies of the play, each with tiles of its own. A small dataset would be read from the processor's cache."""
    copies = -(-FULL_FRAMES // len(dataset))
    table, index = dataset.frames
    indices = np.concatenate([index + n * len(table) for n in range(copies)])
    frames = Frames(np.tile(table, (copies, 1, 1)), indices)
    columns = Columns(*(np.tile(column, copies) for column in dataset.columns))
    return dataclasses.replace(dataset, frames=frames, columns=columns)
