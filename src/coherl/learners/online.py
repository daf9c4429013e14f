"""Training while playing, in Dopamine's order: store, update, copy the target, act.

An update never samples the outcome of the action before it, since the frame that follows is not yet stored. So it
starts as soon as that action is sent, and runs while the emulator does.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coherl.agents import core
from coherl.backend import compiling, lanes, seeds
from coherl.batch import Spec
from coherl.data.rows import Window
from coherl.data.store import Writer
from coherl.errors import UserError, require
from coherl.learners import learner, tuning
from coherl.learners.actor import Actor, Counters, Update, min_rows
from coherl.learners.devices import Device
from coherl.learners.experience import ExperienceLog
from coherl.learners.learner import Work
from coherl.learners.sums import Listener, LossSums, Sums, Watch
from coherl.play import acting
from coherl.replay import ring, ring_io
from coherl.replay.priorities import Priorities
from coherl.runs import checkpoints
from coherl.runs.checkpoints import Checkpoint
from coherl.runs.folder import Metrics
from coherl.settings import Settings

_CHECK_PERIOD_ROUNDS = 1000  # between looks at the loss
_NOT_DUE = Update(tick=-1, number=0)

Carry = tuple[core.TrainState, Priorities | None, LossSums]


class OnlineLearner:
    """Each iteration plays in a newly made emulator, so no emulator state needs saving."""

    def __init__(
        self,
        runs: Sequence[Settings],
        spec: Spec,
        state: core.TrainState,
        logs: Sequence[ExperienceLog | None],
        device: Device,
    ) -> None:
        settings, online = runs[0], runs[0].online
        fewest = min_rows(settings, spec)
        require(online.replay_frames > fewest, f"Online.replay_frames must be above {fewest}.")
        self._runs, self._spec, self._logs, self._device = runs, spec, logs, device
        self._static = settings.agent, spec, settings.window(spec)
        self._is_on_one_core = tuning.leaves_cores_to_emulators(settings, spec, device.platform)
        self._keys = learner.keys(runs, seeds.Purpose.UPDATES, device)
        self._counters = [Counters() for _ in runs]
        self.state = jax.device_put(state, device)
        self.listeners: dict[int, Listener] = {}
        max_rows = _most_rows_of_iteration(settings, spec) * max(run.run.iterations for run in runs)
        self._rings = _empty_rings(
            online.replay_frames, spec, online.prioritized, max_rows, self._keys
        )

    def iterate(self, iteration: int) -> Work:
        rngs = [seeds.generator(run.run.seed, seeds.Purpose.PLAY, iteration) for run in self._runs]
        start = time.perf_counter()
        with contextlib.ExitStack() as stack:
            players = stack.enter_context(acting.players(self._runs[0].environment, rngs))
            actors, writers, failures = [], {}, {}
            for lane, (counters, log) in enumerate(zip(self._counters, self._logs, strict=True)):
                try:
                    if log:
                        writers[lane] = stack.enter_context(log.open(counters.experience))
                except (UserError, OSError) as error:
                    failures[lane] = error
                actors.append(
                    Actor(
                        self._runs[0],
                        self._spec,
                        counters,
                        players[lane],
                        rngs[lane],
                        writers.get(lane),
                        self.listeners.get(lane),
                    )
                )
                actors[lane].is_done = lane in failures
            sums = yield from self._play(actors, iteration)
            seconds = time.perf_counter() - start
            return [
                failures.get(lane)
                or sums[lane].failure(iteration)
                or self._commit(lane, writers.get(lane))
                or self._metrics(actor, sums[lane], seconds)
                for lane, actor in enumerate(actors)
            ]

    def replay(self, lane: int) -> ring_io.RingView:
        return ring_io.RingView(self._rings, lane, self._spec)

    def save(self, lane: int, folder: Path) -> dict[str, Any]:
        self.replay(lane).save(folder / checkpoints.REPLAY)
        return dataclasses.asdict(self._counters[lane])

    def restore(self, lane: int, checkpoint: Checkpoint) -> None:
        self._rings = ring_io.restore(self._rings, lane, checkpoint.path / checkpoints.REPLAY)
        # The first release kept no tape.
        notes: dict[str, Any] = {"tape_seed": None, "tape": []} | checkpoint.notes
        self._counters[lane] = Counters(
            *(notes[field.name] for field in dataclasses.fields(Counters))
        )
        if log := self._logs[lane]:
            log.require_sound(self._counters[lane].experience)

    def _play(self, actors: list[Actor], iteration: int) -> Generator[int, None, list[Sums]]:
        """In a round, each actor takes one step."""
        agent, rounds = self._runs[0].agent, 0
        sums = LossSums.zero(agent, self._spec, len(actors), self._device)
        watches = [Watch(self.listeners.get(lane)) for lane in range(len(actors))]
        stacks = jax.device_put(
            np.array([actor.earlier_frames() for actor in actors]), self._device
        )
        while not all(actor.is_done for actor in actors):
            turns = [actor.observe() for actor in actors]
            frames = np.array([actor.player.observation[-1] for actor in actors])
            cues = np.array([(actor.seed, actor.is_first) for actor in actors], np.uint32)
            params = self.state.params if any(actor.needs_network for actor in actors) else None
            stacks, greedy = act(agent, self._spec, stacks, params, frames, cues)
            yield sum(turn.opens for turn in turns)
            actions = [0] * len(actors) if greedy is None else np.asarray(greedy).tolist()
            for actor, action in zip(actors, actions, strict=True):
                actor.act(action)
            # The emulators are now running. The turns go as one array, since each transfer has a fixed cost.
            self._rings = store(self._rings, stacks, np.array(turns, np.float32))
            while any(due := [actor.claim_update() for actor in actors]):
                sums = self._learn(sums, due)
            rounds += 1
            if rounds % _CHECK_PERIOD_ROUNDS == 0 or all(actor.is_done for actor in actors):
                for actor, watch, so_far in zip(actors, watches, sums.fetch(), strict=True):
                    watch.losses(actor.counters.steps, so_far)
                    actor.is_done |= so_far.failure(iteration) is not None
        return sums.fetch()

    def _learn(self, sums: LossSums, due: list[Update | None]) -> LossSums:
        agent, spec, window = self._static
        agent = agent.for_updates(*(range(each.number, each.number + 1) for each in due if each))
        clocks = np.array([each or _NOT_DUE for each in due], np.int32)
        carry = self.state, self._rings.priorities, sums
        rings = self._rings._replace(priorities=None)
        compiled = update.on_one_core if self._is_on_one_core else update
        self.state, priorities, sums = compiled(
            agent, spec, window, carry, rings, self._keys, clocks
        )
        self._rings = rings._replace(priorities=priorities)
        return sums

    def _commit(self, lane: int, writer: Writer | None) -> Exception | None:
        log = self._logs[lane]
        try:
            if log and writer:
                self._counters[lane].experience = log.commit(writer)
        except (UserError, OSError) as error:
            return error
        return None

    def _metrics(self, actor: Actor, sums: Sums, seconds: float) -> Metrics:
        now, before = actor.counters, actor.at_start
        return sums.means() | {
            "train_return": float(np.mean(actor.returns)) if actor.returns else None,
            "train_episodes": len(actor.returns),
            "train_capped_episodes": actor.capped_episodes,
            "steps": now.steps,
            "updates": now.updates,
            "steps_per_second": (now.steps - before.steps) / seconds,
        }


def _most_rows_of_iteration(settings: Settings, spec: Spec) -> int:
    """At worst every episode lasts one step, and the last game runs to the cap."""
    online = settings.online
    overshoot = 0 if online.exact_steps else settings.environment.max_episode_steps
    if online.terminal_on_life_loss:
        overshoot *= spec.stack
    return spec.stack * (online.iteration_steps + 1) + overshoot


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
def act(
    agent: core.Agent,
    spec: Spec,
    stacks: Array,
    params: core.Params | None,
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
    def one_lane(replay: ring.Ring, stack: Array, turn: Array) -> ring.Ring:
        closes, action, reward, flags, opens, is_first = turn
        typed = ring.Turn(closes > 0, action, reward, flags, opens > 0, is_first > 0)
        return ring.add(replay, typed, stack[-1], len(stack))

    return lanes.each(one_lane, rings, stacks, turns)


@compiling.jit(static=3, donate=3)
def update(
    agent: core.Agent,
    spec: Spec,
    window: Window,
    carry: Carry,
    rings: ring.Ring,
    keys: Array,
    clocks: Array,
) -> Carry:
    """`clocks` [lanes, 2] holds each lane's `Update`."""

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
        is_due = len(clocks) == 1 or tick != _NOT_DUE.tick
        state, sums = jax.tree.map(functools.partial(jnp.where, is_due), updated, (state, sums))
        if priorities is not None:
            # The old priorities are then known to be out of use, so they are overwritten in place.
            priorities, td_losses, sums = compiling.cpu_barrier((priorities, losses.td, sums))
            priorities = ring.prioritize(priorities, sample.rows, td_losses, is_due)
        return state, priorities, sums

    return lanes.each(one_lane, carry, rings, keys, clocks)
