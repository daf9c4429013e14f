"""Learning from rollouts, with no replay and no target network (Gallici et al. 2025, PQN).

All environments play a few steps. The Q(lambda) targets of those steps are computed once, from the values that the
network gave as it acted. A few epochs of updates then fit them, and the rollout is dropped.
"""

import contextlib
import functools
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coherl.agents import Agent, Params, TrainState, core
from coherl.backend import compiling, lanes, seeds
from coherl.batch import Batch, Spec
from coherl.data.rows import CUT, LAST, TERMINAL
from coherl.learners import learner
from coherl.learners.actors import Actors
from coherl.learners.devices import Device
from coherl.learners.learner import Lane, Maker, Work
from coherl.learners.sums import LossSums, Watch
from coherl.play.team import Round
from coherl.replay import Dataset
from coherl.runs.checkpoints import Checkpoint
from coherl.settings import Settings

Carry = tuple[TrainState, LossSums]


class Look(NamedTuple):
    """What the network makes of E observations. Each field starts with [lanes, E]."""

    states: Array
    best: Array  # action
    values: Array  # of that action


class Rollout(NamedTuple):
    """T steps of E environments. Each field starts with [lanes, T * E]."""

    transitions: Batch  # of one step each
    targets: Array


class RolloutLearner:
    unit, plays = "steps", True

    @classmethod
    def on_device(
        cls, device: Device, settings: Settings, spec: Spec, dataset: Dataset | None, num_runs: int
    ) -> Maker:
        return functools.partial(cls, device, spec)

    def __init__(self, device: Device, spec: Spec, runs: Sequence[Lane], state: TrainState) -> None:
        self._device, self._spec, self._runs = device, spec, runs
        self._agent, self._online = runs[0].settings.agent, runs[0].settings.online
        assert self._online.rollouts is not None
        self._rollouts = self._online.rollouts
        self._keys = learner.keys(runs, seeds.Purpose.UPDATES, device)
        self._actors = [Actors(run, spec) for run in runs]
        self._updates = 0
        self.state = jax.device_put(state, device)
        self.iteration_length = self._online.iteration_steps

    def iterate(self, iteration: int) -> Work:
        start, first_step = time.perf_counter(), self._actors[0].steps
        sums = LossSums.zero(self._agent, self._spec, len(self._runs), self._device)
        watches = [Watch(run.listener) for run in self._runs]
        with contextlib.ExitStack() as stack:
            for actors in self._actors:
                stack.enter_context(actors.iteration(iteration))
            while not self._actors[0].is_done:
                steps = self._actors[0].steps
                rollout = yield from self._play()
                # Acting has waited for the last rollout's updates, so looking at their losses costs nothing.
                so_far = sums.fetch()
                for watch, lane in zip(watches, so_far, strict=True):
                    watch.losses(steps, lane)
                if all(lane.failure(iteration) for lane in so_far):
                    break
                sums = yield from self._learn(rollout, sums)
        fetched = sums.fetch()
        rate = (self._actors[0].steps - first_step) / (time.perf_counter() - start)
        done = {"updates": self._updates, "steps_per_second": rate}
        return [
            actors.failure or lane.failure(iteration) or lane.means() | actors.scores() | done
            for actors, lane in zip(self._actors, fetched, strict=True)
        ]

    def _play(self) -> Generator[int, None, Rollout]:
        epsilon = self._online.epsilon_at(self._actors[0].steps)
        now = self._look([actors.team.observations for actors in self._actors])
        states, next_states, next_values, rounds = [], [], [], []
        for _ in range(self._rollouts.steps):
            for actors, best in zip(self._actors, np.asarray(now.best), strict=True):
                actors.send(best, epsilon)
            yield now.best.size
            played = [actors.receive() for actors in self._actors]
            states.append(now.states)
            now = after = self._look([actors.team.observations for actors in self._actors])
            if any(actors.team.is_first.any() for actors in self._actors):
                # Only a time limit needs the value of an episode's last observation.
                needs_values = any((each.flags & CUT).any() for each in played)
                after = self._look([each.next_observations for each in played], needs_values)
            next_states.append(after.states)
            next_values.append(now.values if after.values is None else after.values)
            rounds.append([self._outcome(each) for each in played])
        outcomes = np.array(rounds, np.float32).transpose(1, 2, 0, 3)  # [lanes, 3, T, E]
        discounts = self._agent.gamma, self._rollouts.q_lambda
        return assemble(*discounts, states, next_states, next_values, outcomes)

    def _look(self, observations: list[np.ndarray], needs_values: bool = True) -> Look:
        params = self.state.params if needs_values else None
        steps = np.uint32(self._actors[0].steps)
        together = observations[0][None] if len(observations) == 1 else np.array(observations)
        return look(self._agent, self._spec, params, together, self._keys, steps)

    def _outcome(self, played: Round) -> tuple[np.ndarray, ...]:
        rewards = np.clip(played.rewards, -1, 1) if self._agent.clip_rewards else played.rewards
        return played.actions, rewards, played.flags

    def _learn(self, rollout: Rollout, sums: LossSums) -> Generator[int, None, LossSums]:
        size, batch_size = rollout.targets.shape[1], self._agent.batch_size
        # A last minibatch that falls short is filled with the epoch's first rows.
        shape = -(-size // batch_size), batch_size
        for _ in range(self._rollouts.epochs):
            shuffled = [np.resize(actors.rng.permutation(size), shape) for actors in self._actors]
            for rows in np.stack(shuffled, axis=1).astype(np.int32):
                agent = self._agent.for_updates(range(self._updates, self._updates + 1))
                carry, number = (self.state, sums), np.int32(self._updates)
                self.state, sums = update(
                    agent, self._spec, carry, rollout, rows, self._keys, number
                )
                self._updates += 1
                yield 0
        return sums

    def save(self, lane: int, folder: Path) -> dict[str, Any]:
        return self._actors[lane].save(folder)

    def restore(self, lane: int, checkpoint: Checkpoint) -> None:
        self._updates = checkpoint.notes["updates"]
        self._actors[lane].restore(checkpoint)


def lambda_returns(
    rewards: Array, flags: Array, next_values: Array, gamma: float, q_lambda: float
) -> Array:
    """Q(lambda) targets (Peng and Williams 1996). An exploring action does not cut the trace.

    Args:
        rewards: [T, ...] of consecutive steps.
        flags: [T, ...] TERMINAL where the episode ended, and CUT where a time limit ended it.
        next_values: [T, ...] the highest Q-value of the state after each step, in the same episode.
        gamma: the discount.
        q_lambda: the weight of the next step's target, against that of the next value.

    >>> rewards, values = jnp.array([1.0, 0.0, 2.0, 1.0]), jnp.array([2.0, 3.0, 4.0, 5.0])
    >>> [round(g, 3) for g in lambda_returns(rewards, jnp.zeros(4, int), values, 0.9, 0.5).tolist()]
    [3.778, 4.174, 6.275, 5.5]
    """

    def earlier(later: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reward, flag, value = step
        ahead = jnp.where(flag & LAST, value, q_lambda * later + (1 - q_lambda) * value)
        target = reward + jnp.where(flag & TERMINAL, 0, gamma * ahead)
        return target, target

    return jax.lax.scan(earlier, next_values[-1], (rewards, flags, next_values), reverse=True)[1]


@compiling.jit(static=2)
def look(
    agent: Agent, spec: Spec, params: Params | None, observations: Array, keys: Array, steps: Array
) -> Look:
    """At `observations` [lanes, E, stack, *frame]. Without `params`, it only turns them into states."""

    def one_lane(observations: Array, params: Any, key: Array) -> Any:
        states = compiling.cpu_barrier(jnp.moveaxis(observations, 1, -1))
        if params is None:
            return Look(states, None, None)  # type: ignore[arg-type]
        key = jax.random.fold_in(core.key_for(key, "acting"), steps)
        q_values = agent.head.q_values(core.apply(agent, spec, params, states, key, True).values)
        return Look(states, q_values.argmax(axis=1), q_values.max(axis=1))

    return lanes.each(one_lane, observations, params, keys)


@compiling.jit(static=2)
def assemble(
    gamma: float,
    q_lambda: float,
    states: list[Array],
    next_states: list[Array],
    next_values: list[Array],
    outcomes: Array,
) -> Rollout:
    """Each list has an entry for each of T steps. `outcomes` [lanes, 3, T, E] holds actions, rewards and flags."""

    def one_lane(outcomes: Array, next_values: list[Array]) -> tuple[Array, ...]:
        actions, rewards, flags = outcomes[0].astype(int), outcomes[1], outcomes[2].astype(int)
        targets = lambda_returns(rewards, flags, jnp.stack(next_values), gamma, q_lambda)
        discounts = jnp.where(flags & TERMINAL, 0, jnp.float32(gamma))
        return actions.ravel(), rewards.ravel(), discounts.ravel(), targets.ravel()

    *columns, targets = lanes.each(one_lane, outcomes, next_values)
    before, after = jnp.concatenate(states, axis=1), jnp.concatenate(next_states, axis=1)
    return Rollout(Batch(before, *columns, after), targets)  # type: ignore[call-arg]


@compiling.jit(static=2, donate=2)
def update(
    agent: Agent,
    spec: Spec,
    carry: Carry,
    rollout: Rollout,
    rows: Array,
    keys: Array,
    number: Array,
) -> Carry:
    """Update `number`, on these `rows` [lanes, B] of the rollout."""

    def one_lane(carry: Carry, lane: Array, rows: Array, key: Array) -> Carry:
        state, sums = carry
        batch, targets = jax.tree.map(
            lambda field: compiling.cpu_barrier(field[lane, rows]), rollout
        )
        key = jax.random.fold_in(key, number)
        state, losses = core.update(agent, spec, state, batch, 1.0, key, number, targets=targets)
        return state, sums.add(losses)

    return lanes.each(one_lane, carry, jnp.arange(len(rows)), rows, keys)
