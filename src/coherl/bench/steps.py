"""Training's compiled steps with shapes for arguments, so that they compile at full size without data or a device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from coherl.agents import TrainState
from coherl.backend import compiling, lanes
from coherl.batch import Spec
from coherl.learners import learner, rollouts
from coherl.learners.sums import LossSums
from coherl.settings import Settings


class CompiledStep(NamedTuple):
    program: compiling.Compiled
    static: tuple[Any, ...]
    arrays: tuple[Any, ...]  # the other arguments, as trees of shapes
    updates: int = 1  # in one call
    replay_rows: int = 0  # of the replay among its arguments

    @property
    def name(self) -> str:
        return self.program.function.__name__.strip("_")


def rollout_steps(settings: Settings, spec: Spec, num_lanes: int) -> list[CompiledStep]:
    agent, each = settings.agent, (num_lanes, settings.online.num_envs)
    assert settings.online.rollouts is not None
    length = settings.online.rollouts.steps
    discounts = agent.gamma, settings.online.rollouts.q_lambda

    def arrays() -> tuple[Any, ...]:
        state, sums, keys = for_any_learner(settings, spec, num_lanes)
        shown = jnp.zeros((*each, spec.stack, *spec.frame_shape), spec.dtype)
        states = [jnp.moveaxis(shown, 2, -1)] * length
        outcomes = jnp.zeros((num_lanes, 3, length, each[1]))
        played = states, states, [jnp.zeros(each)] * length, outcomes
        rollout = rollouts.assemble.function(*discounts, *played)
        rows = jnp.zeros((num_lanes, agent.batch_size), int)
        to_act = state.params, shown, keys, jnp.uint32(0)
        return to_act, played, ((state, sums), rollout, rows, keys, jnp.int32(0))

    to_act, played, to_update = jax.eval_shape(arrays)
    return [
        CompiledStep(rollouts.look, (agent, spec), to_act),
        CompiledStep(rollouts.assemble, discounts, played),
        CompiledStep(rollouts.update, (agent, spec), to_update),
    ]


def for_any_learner(
    settings: Settings, spec: Spec, num_lanes: int
) -> tuple[TrainState, LossSums, jax.Array]:
    keys = jax.random.split(jax.random.key(0), num_lanes)
    state = lanes.stack([learner.initial_state(settings, spec)] * num_lanes)
    return state, LossSums.zero(settings.agent, spec, num_lanes, None), keys
