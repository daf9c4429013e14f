"""Learning from rollouts, with no replay and no target network (Gallici et al. 2025, PQN).

All environments play a few steps. The Q(lambda) targets of those steps are computed once, from the values that the
network gave as it acted. A few epochs of updates then fit them, and the rollout is dropped.
"""

from collections.abc import Generator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coherl.agents import Agent, Params, TrainState, core, heads
from coherl.backend import compiling, lanes
from coherl.batch import Batch, Spec
from coherl.data.rows import CUT, LAST, TERMINAL
from coherl.learners.lockstep import LockstepLearner
from coherl.learners.sums import LossSums
from coherl.play.team import Round
from coherl.settings import Rollouts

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


class RolloutLearner(LockstepLearner):
    def _train(self, last_step: int, sums: LossSums) -> Generator[int, None, LossSums]:
        rollouts = self._online.rollouts
        assert rollouts is not None
        while (steps := self._steps) < last_step:
            rollout = yield from self._play(rollouts)
            # Acting has waited for the last rollout's updates, so looking at their losses costs nothing.
            if self._have_all_failed(steps, sums):
                break
            for _ in range(rollouts.epochs):
                sums = yield from self._epoch(rollout, sums)
        return sums

    def _play(self, rollouts: Rollouts) -> Generator[int, None, Rollout]:
        epsilon = self._online.epsilon_at(self._steps)
        now = self._look([actor.team.observations for actor in self._actors])
        states, next_states, next_values, rounds = [], [], [], []
        for _ in range(rollouts.steps):
            self._send(now.best, epsilon)
            yield now.best.size
            played = self._receive()
            states.append(now.states)
            now = after = self._look([actor.team.observations for actor in self._actors])
            if any(actor.team.is_first.any() for actor in self._actors):
                # Only a time limit needs the value of an episode's last observation.
                needs_values = any((each.flags & CUT).any() for each in played)
                after = self._look([each.next_observations for each in played], needs_values)
            next_states.append(after.states)
            next_values.append(now.values if after.values is None else after.values)
            rounds.append([self._outcome(each) for each in played])
        outcomes = np.array(rounds, np.float32).transpose(1, 2, 0, 3)  # [lanes, 3, T, E]
        return assemble(
            self._agent.gamma, rollouts.q_lambda, states, next_states, next_values, outcomes
        )

    def _look(self, observations: list[np.ndarray], needs_values: bool = True) -> Look:
        params = self.state.params if needs_values else None
        together = observations[0][None] if len(observations) == 1 else np.array(observations)
        return look(self._agent, self._spec, params, together, self._keys, np.uint32(self._steps))

    def _outcome(self, played: Round) -> tuple[np.ndarray, ...]:
        rewards = np.clip(played.rewards, -1, 1) if self._agent.clip_rewards else played.rewards
        return played.actions, rewards, played.flags

    def _epoch(self, rollout: Rollout, sums: LossSums) -> Generator[int, None, LossSums]:
        size, batch_size = rollout.targets.shape[1], self._agent.batch_size
        # A last minibatch that falls short is filled with the epoch's first rows.
        shape = -(-size // batch_size), batch_size
        shuffled = [np.resize(actor.rng.permutation(size), shape) for actor in self._actors]
        for rows in np.stack(shuffled, axis=1).astype(np.int32):
            agent = self._agent.for_updates(range(self._updates, self._updates + 1))
            carry, number = (self.state, sums), np.int32(self._updates)
            self.state, sums = update(agent, self._spec, carry, rollout, rows, self._keys, number)
            self._updates += 1
            yield 0
        return sums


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
        outputs = core.apply(agent, spec, params, states, key, True)
        return Look(states, *heads.best(agent.head, outputs.values))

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
