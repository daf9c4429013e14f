"""Training on a fixed dataset. Sampling, decoding, the update and the target copy all run compiled."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coherl.agents import Agent, TrainState, core
from coherl.backend import compiling, lanes, seeds
from coherl.batch import Spec
from coherl.data.rows import Window
from coherl.errors import require
from coherl.learners import tuning
from coherl.learners.devices import Device
from coherl.learners.learner import Lane, Learner, Maker, Work
from coherl.learners.sums import LossSums
from coherl.replay import Dataset, feeds
from coherl.settings import Settings

_WATCH_PERIOD_UPDATES = 250


class OfflineLearner(Learner):
    unit, plays = "updates", False

    @classmethod
    def on_device(
        cls, device: Device, settings: Settings, spec: Spec, dataset: Dataset | None, num_runs: int
    ) -> Maker:
        assert dataset is not None
        require(
            dataset.columns.action.max() < spec.num_actions,
            f"{dataset.path} holds actions that {settings.environment.game} lacks. Is this data of another game?",
        )
        feed = feeds.Feed(
            dataset,
            settings.window(spec),
            settings.agent.batch_size,
            device,
            tuning.dispatch_updates(settings, spec, device.platform),
            settings.offline.placement,
            settings.offline.device_bytes,
            settings.offline.holdout,
        )
        return functools.partial(cls, feed, spec)

    def __init__(
        self, feed: feeds.Feed, spec: Spec, runs: Sequence[Lane], state: TrainState
    ) -> None:
        super().__init__(feed.device, spec, runs, state)
        self._feed, self._batch_keys = feed, self._keys_for(seeds.Purpose.BATCHES)
        self.iteration_length = runs[0].settings.offline.iteration_updates

    def iterate(self, iteration: int) -> Work:
        spec, window = self._spec, self._runs[0].settings.window(self._spec)
        updates, num_lanes = self.iteration_length, len(self._runs)
        ticks = range(iteration * updates, (iteration + 1) * updates)
        sums, keys = self._begin_sums(), [self._batch_keys, self._keys]
        tick = jax.device_put(np.int32(ticks.start), self._device)
        start, watched_at = time.perf_counter(), ticks.start
        for part, data in self._feed.dispatches(ticks, self._batch_keys):
            before, due = sums, self._agent.for_updates(part)
            self.state, sums, tick = dispatch(
                due, spec, window, len(part), self.state, before, data, keys, tick
            )
            yield num_lanes * len(part)
            # Looking one dispatch back keeps the device busy, and the queue short enough to stop promptly.
            so_far = before.fetch()
            if all(lane.failure(iteration) for lane in so_far):
                break
            if part.start >= watched_at + _WATCH_PERIOD_UPDATES:
                watched_at = part.start
                self._tell(part.start, so_far)
        fetched = sums.fetch()
        done = {"updates": ticks.stop, "steps_per_second": updates / (time.perf_counter() - start)}
        self._tell(ticks.stop, fetched)
        return [lane.failure(iteration) or lane.means() | done for lane in fetched]


Carry = tuple[TrainState, LossSums]


@compiling.jit(static=4, donate=4)
def dispatch(
    agent: Agent,
    spec: Spec,
    window: Window,
    num_updates: int,
    state: TrainState,
    sums: LossSums,
    data: feeds.Resident | feeds.Streamed,
    keys: list[Array],
    first_tick: Array,
) -> tuple[TrainState, LossSums, Array]:
    """Also gives the next tick. The length is fixed, or a GPU would wait for the host at every turn of the loop."""
    ticks = first_tick + jnp.arange(num_updates)

    def one_lane(carry: Carry, lane: Array, batch_key: Array, update_key: Array) -> Carry:
        # Random numbers are cheaper by the dispatch than by the update.
        batches = data.batches(lane, batch_key, ticks, window, agent.batch_size)
        update_keys = jax.vmap(functools.partial(jax.random.fold_in, update_key))(ticks)

        def one_update(offset: Any, carry: Carry) -> Carry:
            (batch, sequence), key = batches(offset), update_keys[offset]
            state, losses = core.update(
                agent, spec, carry[0], batch, 1.0, key, ticks[offset], sequence=sequence
            )
            return state, carry[1].add(losses)

        if num_updates > tuning.max_unrolled_updates():
            return jax.lax.fori_loop(0, num_updates, one_update, carry)
        for offset in range(num_updates):
            carry = one_update(offset, carry)
        return carry

    state, sums = lanes.each(one_lane, (state, sums), jnp.arange(len(keys[0])), *keys)
    return state, sums, first_tick + num_updates
