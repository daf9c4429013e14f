"""Training while playing, in Dopamine's order: store, update, copy the target, act.

An update never samples the outcome of the action before it, since the frame that follows is not yet stored. So it
starts as soon as that action is sent, and runs while the emulator does.
"""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coherl.agents import Agent, Params, TrainState, core
from coherl.backend import compiling, lanes, seeds
from coherl.batch import Spec
from coherl.data.rows import Window
from coherl.errors import require
from coherl.learners import devices, experience, learner, tuning
from coherl.learners.actor import Actor, Counters
from coherl.learners.devices import Device
from coherl.learners.learner import Lane, Maker, Outcome, Work
from coherl.learners.sums import LossSums, Sums, Watch
from coherl.replay import Dataset, ring, ring_io
from coherl.replay.priorities import Priorities
from coherl.runs import checkpoints
from coherl.runs.checkpoints import Checkpoint
from coherl.settings import Settings

_CHECK_PERIOD_ROUNDS = 1000  # between looks at the loss
_NOT_DUE = -1  # the tick of a lane that makes no update in a call

Carry = tuple[TrainState, Priorities | None, LossSums]


class OnlineLearner:
    """Each iteration plays in a newly made emulator, so no emulator state needs saving."""

    unit, plays = "steps", True

    @classmethod
    def on_device(
        cls, device: Device, settings: Settings, spec: Spec, dataset: Dataset | None, num_runs: int
    ) -> Maker:
        devices.require_room_for_replays(settings, spec, num_runs, device)
        return functools.partial(cls, device, spec)

    def __init__(self, device: Device, spec: Spec, runs: Sequence[Lane], state: TrainState) -> None:
        settings, online = runs[0].settings, runs[0].settings.online
        fewest = spec.stack + settings.agent.n_step  # rows that can hold a transition
        require(online.replay_frames > fewest, f"Online.replay_frames must be above {fewest}.")
        self._device, self._spec, self._runs = device, spec, runs
        self._agent, self._online, self._window = settings.agent, online, settings.window(spec)
        self._warmup_rows = max(online.warmup_steps, fewest)
        self._is_on_one_core = tuning.leaves_cores_to_emulators(settings, spec, device.platform)
        self._keys = learner.keys(runs, seeds.Purpose.UPDATES, device)
        self._counters = [Counters() for _ in runs]
        self.state, self.iteration_length = jax.device_put(state, device), online.iteration_steps
        iterations = max(run.settings.run.iterations for run in runs)
        max_rows = _most_rows_of_iteration(settings, spec) * iterations
        self._rings = _empty_rings(
            online.replay_frames, spec, online.prioritized, max_rows, self._keys
        )

    def iterate(self, iteration: int) -> Work:
        start = time.perf_counter()
        with contextlib.ExitStack() as stack:
            actors = [
                stack.enter_context(contextlib.closing(Actor(run, self._spec, counters, iteration)))
                for run, counters in zip(self._runs, self._counters, strict=True)
            ]
            sums = yield from self._play(actors, iteration)
            seconds = time.perf_counter() - start
            return [_outcome(*lane, seconds) for lane in zip(actors, sums, strict=True)]

    def _play(self, actors: list[Actor], iteration: int) -> Generator[int, None, list[Sums]]:
        """In each round, every run that is still playing takes one step."""
        agent, spec, period = self._agent, self._spec, self._online.update_period_steps
        sums = LossSums.zero(agent, spec, len(actors), self._device)
        watches = [Watch(run.listener) for run in self._runs]
        earlier = np.array([actor.earlier_frames() for actor in actors])
        stacks = jax.device_put(earlier, self._device)
        # Runs end their iterations on different steps. Starting late puts their updates back in the same rounds.
        phases = [actor.counters.steps % period for actor in actors]
        first_rounds = [phase - min(phases) for phase in phases]
        for round_ in itertools.count():
            # Observe the outcome of the last action, and the frame after it.
            turns = [
                ring.Turn() if actor.is_done or round_ < first else actor.observe()
                for actor, first in zip(actors, first_rounds, strict=True)
            ]
            stepping = [lane for lane, turn in enumerate(turns) if turn.opens]

            # Act, at random or as the network says. Each emulator runs as soon as it has its action.
            greedy = [lane for lane in stepping if not actors[lane].explores()]
            frames = np.array([actor.player.observation[-1] for actor in actors])
            cues = np.array([(actor.seed, actor.is_first) for actor in actors], np.uint32)
            params = self.state.params if greedy else None
            stacks, best = look(agent, spec, stacks, params, frames, cues)
            yield len(stepping)
            for lane in greedy:
                actors[lane].player.send(np.asarray(best)[lane])

            # Store what was observed, and learn if the step ends a period.
            turns = self._store_final_frames(actors, turns)
            self._rings = store(self._rings, stacks, ring.packed(turns))
            if due := [lane for lane in stepping if self._is_due(self._counters[lane])]:
                sums = self._learn(due, sums)

            # Now and then, tell the losses, and stop a run whose loss has diverged.
            if (round_ + 1) % _CHECK_PERIOD_ROUNDS == 0 or all(actor.is_done for actor in actors):
                for actor, watch, so_far in zip(actors, watches, sums.fetch(), strict=True):
                    watch.losses(actor.counters.steps, so_far)
                    actor.failure = actor.failure or so_far.failure(iteration)
                    actor.is_done |= actor.failure is not None
                if all(actor.is_done for actor in actors):
                    break
        return sums.fetch()

    def _store_final_frames(self, actors: list[Actor], turns: list[ring.Turn]) -> list[ring.Turn]:
        """Gives the frame after a time limit a row of its own. Returns what is then left of each turn."""
        first, rest, finals = [ring.Turn()] * len(turns), list(turns), {}
        for lane, actor in enumerate(actors):
            if turns[lane].closes and actor.final_frame is not None:
                first[lane], rest[lane] = ring.around_final_frame(turns[lane])
                finals[lane] = actor.final_frame
        if finals:
            stacks = np.array([actor.player.observation for actor in actors])
            stacks[list(finals), -1] = list(finals.values())
            stacks = jax.device_put(stacks, self._device)
            self._rings = store(self._rings, stacks, ring.packed(first))
        return rest

    def _is_due(self, counters: Counters) -> bool:
        ends_a_period = counters.steps % self._online.update_period_steps == 0
        return ends_a_period and counters.added_rows > self._warmup_rows

    def _learn(self, due: list[int], sums: LossSums) -> LossSums:
        """Makes a period's updates in these lanes."""
        count, period = self._online.updates_per_period, self._online.update_period_steps
        compiled = update.on_one_core if self._is_on_one_core else update
        for left in reversed(range(count)):
            clocks, numbers = np.full((len(self._runs), 2), _NOT_DUE, np.int32), []
            for lane in due:
                counters = self._counters[lane]
                # Ticks run through the warm-up too, so that target copies fall on Dopamine's steps.
                clocks[lane] = counters.steps // period * count - left, counters.updates
                numbers.append(range(counters.updates, counters.updates + 1))
                counters.updates += 1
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
        return dataclasses.asdict(self._counters[lane])

    def restore(self, lane: int, checkpoint: Checkpoint) -> None:
        run = self._runs[lane]
        require(
            checkpoint.has_replay,
            f"{run.claim.folder.path} dropped its replay when it finished (Run.keep_final_replay), so it cannot train "
            f"further.\nSet --iterations to {checkpoint.iteration + 1}, or start a longer run in a new --base_dir.",
        )
        self._rings = ring_io.restore(self._rings, lane, checkpoint.path / checkpoints.REPLAY)
        names = [field.name for field in dataclasses.fields(Counters)]
        self._counters[lane] = Counters(**{name: checkpoint.notes[name] for name in names})
        if self._online.log_experience:
            experience.require_resumable(run, self._spec, self._counters[lane].experience)


def _outcome(actor: Actor, sums: Sums, seconds: float) -> Outcome:
    played = actor.failure or actor.finish()
    if isinstance(played, Exception):
        return played
    return sums.means() | played | {"steps_per_second": actor.steps / seconds}


def _most_rows_of_iteration(settings: Settings, spec: Spec) -> int:
    """At worst every episode lasts one step, and the last one runs to the cap."""
    online = settings.online
    overshoot = 0 if online.exact_steps else settings.environment.max_episode_steps
    if online.terminal_on_life_loss:
        overshoot *= spec.stack
    # Such an episode takes a stack of rows, and a FINAL one.
    return (spec.stack + 1) * (online.iteration_steps + 1) + overshoot


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), keep_unused=True)
def _empty_rings(
    capacity: int, spec: Spec, prioritized: bool, max_added_rows: int, like: Array
) -> ring.Ring:
    """One for each lane of `like`, on its device."""
    return lanes.each(
        lambda _: ring.empty(
            capacity, spec, prioritized=prioritized, max_added_rows=max_added_rows
        ),
        like,
    )


@compiling.jit(static=2, donate=2)
def look(
    agent: Agent,
    spec: Spec,
    stacks: Array,
    params: Params | None,
    frames: Array,
    cues: Array,
) -> tuple[Array, Array | None]:
    """Pushes each lane's frame onto its stack [stack, *frame]. Given parameters, also gives its best action."""

    def one_lane(stack: Array, params: Any, frame: Array, cue: Array) -> tuple[Array, Array | None]:
        seed, is_first = cue
        stack = jnp.concatenate(
            [jnp.where(is_first, jnp.zeros_like(frame), stack[1:]), frame[None]]
        )
        if params is None:
            return stack, None
        best = core.greedy.function(agent, spec, params, stack[None], seed, exploring=True)
        return stack, best[0]

    return lanes.each(one_lane, stacks, params, frames, cues)


@compiling.jit(static=0, donate=0)
def store(rings: ring.Ring, stacks: Array, turns: Array) -> ring.Ring:
    """Adds each lane's turn, from `ring.packed`, with the newest frame of its stack."""

    def one_lane(replay: ring.Ring, stack: Array, turn: Array) -> ring.Ring:
        return ring.add(replay, ring.unpacked(turn), stack[-1], len(stack))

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
        sample = ring.sample(
            replay._replace(priorities=priorities), spec, window, sample_key, agent.batch_size
        )
        new_state, losses = core.update(
            agent, spec, state, sample.batch, sample.weights, update_key, tick, number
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
