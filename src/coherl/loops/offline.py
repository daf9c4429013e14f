"""Training on a fixed dataset. Sampling, decoding, the update and the target copy all run compiled."""

import functools
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from coherl import progress
from coherl.agents import agent as agents
from coherl.batch import Spec
from coherl.errors import require
from coherl.loops import seeds
from coherl.loops.learner import LossSums
from coherl.loops.settings import Settings
from coherl.replay import Dataset, feeds
from coherl.replay.rows import Window
from coherl.runs.checkpoints import Checkpoint
from coherl.runs.folder import Metrics

_DISPATCH_UPDATES = 250

Carry = tuple[agents.TrainState, LossSums]


class OfflineLearner:
    def __init__(self, settings: Settings, spec: Spec, dataset: Dataset) -> None:
        require(
            dataset.columns.action.max() < spec.num_actions,
            f"{dataset.path} holds actions that {settings.environment.game} lacks. Is this data of another game?",
        )
        self._settings, self._spec = settings, spec
        self._key = seeds.key(settings.run.seed, seeds.Purpose.UPDATES)
        self.feed = feeds.Feed(
            dataset,
            settings.window(spec),
            settings.agent.batch_size,
            seeds.key(settings.run.seed, seeds.Purpose.BATCHES),
            settings.offline.dispatch_updates or _dispatch_updates(settings.agent, spec),
            settings.offline.placement,
            settings.offline.device_bytes,
        )

    def iterate(self, state: agents.TrainState, iteration: int) -> tuple[agents.TrainState, Metrics]:
        agent, updates = self._settings.agent, self._settings.offline.iteration_updates
        static = (agent, self._spec, self._settings.window(self._spec), self.feed.dispatch_updates > 1)
        ticks = range(iteration * updates, (iteration + 1) * updates)
        sums, start = LossSums.zero(), time.perf_counter()
        with progress.track(f"Iteration {iteration}", updates, "updates") as advance:
            for part, data in self.feed.dispatches(ticks):
                first_tick, count = np.int32(part.start), np.int32(len(part))
                state, sums = _dispatch(*static, (state, sums), data, self._key, first_tick, count)
                sums.require_finite(iteration)
                advance(len(part))
        seconds = time.perf_counter() - start
        metrics = sums.means(updates, agent.regularizer is not None)
        return state, metrics | {"updates": ticks.stop, "steps_per_second": updates / seconds}

    def save(self, folder: Path) -> dict[str, Any]:
        return {}

    def restore(self, checkpoint: Checkpoint) -> None:
        """The iteration's number says where training stands."""


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), donate_argnums=4)
def _dispatch(
    agent: agents.Agent,
    spec: Spec,
    window: Window,
    looped: bool,
    carry: Carry,
    data: feeds.Resident | feeds.Streamed,
    key: Array,
    first_tick: Array,
    count: Array,
) -> Carry:
    def one_update(offset: Any, carry: Carry) -> Carry:
        (state, sums), tick = carry, first_tick + offset
        # The barrier makes the benchmark's tiny network pay for whole stacks, as a real one does.
        batch = jax.lax.optimization_barrier(data.batch(tick, offset, window, agent.batch_size))
        state, losses = agents.update(agent, spec, state, batch, 1.0, jax.random.fold_in(key, tick), tick)
        return state, sums.add(losses)

    return jax.lax.fori_loop(0, count, one_update, carry) if looped else one_update(0, carry)


def _dispatch_updates(agent: agents.Agent, spec: Spec) -> int:
    """On a CPU, XLA runs the gradient of a convolution about ten times slower inside a loop than outside."""
    params = jax.eval_shape(lambda: agents.init(agent, spec, jax.random.key(0), 0.0)).params
    convolves = any(leaf.ndim > 2 for leaf in jax.tree.leaves(params))
    return 1 if convolves and jax.default_backend() == "cpu" else _DISPATCH_UPDATES
