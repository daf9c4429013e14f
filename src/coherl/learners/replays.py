"""What the learners with an online replay share: each lane's ring, and the updates that sample it."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coherl.agents import Agent, TrainState, core
from coherl.backend import compiling, lanes
from coherl.batch import AnyArray, Spec
from coherl.data.rows import Window
from coherl.errors import require
from coherl.learners import devices, tuning
from coherl.learners.devices import Device
from coherl.learners.learner import Lane, Learner, Maker
from coherl.learners.sums import LossSums
from coherl.replay import Dataset, compressed, ring, ring_io
from coherl.replay.priorities import Priorities
from coherl.runs import checkpoints
from coherl.runs.checkpoints import Checkpoint
from coherl.settings import Online, Settings

_NOT_DUE = -1  # the tick of a lane that makes no update in a call

Carry = tuple[TrainState, Priorities | None, LossSums]


class ReplayLearner(Learner):
    """A subclass plays, and says when to store and when to learn."""

    @classmethod
    def on_device(
        cls, device: Device, settings: Settings, spec: Spec, dataset: Dataset | None, num_runs: int
    ) -> Maker:
        needed = ring.bytes_needed(size_of_ring(settings.online, spec), spec)
        devices.require_room_for_replays(settings, needed, num_runs, device)
        return functools.partial(cls, device, spec)

    def __init__(self, device: Device, spec: Spec, runs: Sequence[Lane], state: TrainState) -> None:
        super().__init__(device, spec, runs, state)
        settings, online = runs[0].settings, self._online
        iterations = max(run.settings.run.iterations for run in runs)
        size = size_of_ring(online, spec, _most_rows_of_iteration(settings, spec) * iterations)
        # Each environment needs the rows of a transition, and one more.
        fewest = online.num_envs * (spec.stack + settings.agent.n_step + 1)
        require(size.capacity >= fewest, f"Online.replay_frames must be at least {fewest}.")
        self._window = settings.window(spec)
        self._is_on_one_core = tuning.leaves_cores_to_emulators(settings, spec, device.platform)
        self._rings = _empty_rings(size, spec, online.prioritized, self._keys)
        self._compressor = None
        if size.is_compressed:
            folder = runs[0].claim.folder.path
            self._compressor = compressed.Compressor(self._rings.frames, size.capacity, folder)

    def _store(self, stacks: AnyArray, turns: np.ndarray, frames: np.ndarray) -> None:
        """As `store`. `frames` [lanes, E, *frame] are the stacks' newest, on the host."""
        if self._compressor:
            tiled, opens = self._rings.frames, turns[:, ring.Turn._fields.index("opens")] > 0
            for lane, is_given in enumerate(opens.reshape(len(frames), -1)):
                tiled = self._compressor.before_adding(tiled, lane, frames[lane, is_given])
            self._rings = self._rings._replace(frames=tiled)
        self._rings = store(self._rings, stacks, turns)

    def _learn(self, due: Mapping[int, tuple[int, int]], sums: LossSums) -> LossSums:
        """Makes a period's updates in some lanes. `due` has the steps and the updates of each so far."""
        count, period = self._online.updates_per_period, self._online.update_period_steps
        compiled = update.on_one_core if self._is_on_one_core else update
        for done in range(count):
            clocks, numbers = np.full((len(self._runs), 2), _NOT_DUE, np.int32), []
            for lane, (steps, updates) in due.items():
                # Ticks run through the warm-up too, so that target copies fall on Dopamine's steps.
                clocks[lane] = (steps // period - 1) * count + done + 1, updates + done
                numbers.append(range(updates + done, updates + done + 1))
            agent = self._agent.for_updates(*numbers)
            carry = self.state, self._rings.priorities, sums
            rings = self._rings._replace(priorities=None)
            self.state, priorities, sums = compiled(
                agent, self._spec, self._window, carry, rings, self._keys, clocks
            )
            self._rings = rings._replace(priorities=priorities)
        return sums

    def save(self, lane: int, folder: Path) -> dict[str, Any]:
        ring_io.save(self._rings, lane, self._spec, folder / checkpoints.REPLAY)
        return {}

    def restore(self, lane: int, checkpoint: Checkpoint) -> None:
        run = self._runs[lane]
        require(
            checkpoint.has_replay,
            f"{run.claim.folder.path} dropped its replay when it finished (Run.keep_final_replay), so it cannot train "
            f"further.\nSet --iterations to {checkpoint.iteration + 1}, or start a longer run in a new --base_dir.",
        )
        folder = checkpoint.path / checkpoints.REPLAY
        self._rings = ring_io.restore(self._rings, lane, folder, self._compressor)


def size_of_ring(online: Online, spec: Spec, max_added_rows: int | None = None) -> ring.Size:
    capacity = online.replay_frames // online.num_envs * online.num_envs
    suits = online.compress_replay and compressed.suits(spec, capacity, online.num_envs)
    return ring.Size(capacity, online.num_envs, suits, max_added_rows)


def _most_rows_of_iteration(settings: Settings, spec: Spec) -> int:
    """At worst every episode lasts one step, and the last one runs to the cap."""
    online = settings.online
    overshoot = 0 if online.exact_steps else settings.environment.max_episode_steps
    if online.terminal_on_life_loss:
        overshoot *= spec.stack
    # Such an episode takes a stack of rows, and a FINAL one.
    return (spec.stack + 1) * (online.iteration_steps + online.num_envs) + overshoot


@functools.partial(jax.jit, static_argnums=(0, 1, 2), keep_unused=True)
def _empty_rings(size: ring.Size, spec: Spec, prioritized: bool, like: Array) -> ring.Ring:
    """One for each lane of `like`, on its device."""
    return lanes.each(lambda _: ring.empty(size, spec, prioritized=prioritized), like)


@compiling.jit(static=0, donate=0)
def store(rings: ring.Ring, stacks: Array, turns: Array) -> ring.Ring:
    """Adds each lane's turn, from `ring.packed`, with the newest frames of `stacks` [lanes, E, stack, *frame]."""

    def one_lane(replay: ring.Ring, stacks: Array, turn: Array) -> ring.Ring:
        return ring.add(replay, ring.unpacked(turn), stacks[:, -1], stacks.shape[1])

    return lanes.each(one_lane, rings, stacks, turns)


@compiling.jit(static=3, donate=3)
def update(
    agent: Agent,
    spec: Spec,
    window: Window,
    carry: Carry,
    rings: ring.Ring,
    keys: Array,
    clocks: Array,
) -> Carry:
    """`clocks` [lanes, 2] holds each lane's tick, and the number of its updates before this one."""

    def one_lane(carry: Carry, replay: ring.Ring, key: Array, clock: Array) -> Carry:
        state, priorities, sums = carry
        tick, number = clock
        sample_key, update_key = jax.random.split(jax.random.fold_in(key, tick))
        replay = replay._replace(priorities=priorities)
        sample = ring.sample(replay, spec, window, sample_key, agent.batch_size)
        _, batch, sequence, weights, _ = sample
        new_state, losses = core.update(
            agent, spec, state, batch, weights, update_key, tick, number, sequence=sequence
        )
        updated = new_state, sums.add(losses, ~sample.is_whole)
        is_due = len(clocks) == 1 or tick != _NOT_DUE
        state, sums = jax.tree.map(functools.partial(jnp.where, is_due), updated, (state, sums))
        if priorities is not None:
            # The old priorities are then known to be out of use, so they are overwritten in place.
            priorities, td_losses, sums = compiling.cpu_barrier((priorities, losses.td, sums))
            priorities = ring.prioritize(priorities, sample.rows, td_losses, is_due)
        return state, priorities, sums

    return lanes.each(one_lane, carry, rings, keys, clocks)
