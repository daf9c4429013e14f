"""Training's compiled steps with shapes for arguments, so that they compile at full size without data or a device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from coherl.agents import TrainState
from coherl.backend import compiling, lanes
from coherl.batch import Spec
from coherl.bench import hlo
from coherl.data import tiles
from coherl.data.rows import Columns
from coherl.learners import learner, offline, online, parallel, replays, rollouts, tuning
from coherl.learners.sums import LossSums
from coherl.replay import feeds, ring
from coherl.settings import Settings

_TILES_PER_FRAME = 4  # distinct ones, about as in Seaquest


class CompiledStep(NamedTuple):
    program: compiling.Compiled
    static: tuple[Any, ...]
    arrays: tuple[Any, ...]  # the other arguments, as trees of shapes
    updates: int = 1  # in one call
    replay_rows: int = 0  # of the replay among its arguments

    @property
    def name(self) -> str:
        return self.program.function.__name__.strip("_")


def offline_step(
    settings: Settings, spec: Spec, num_lanes: int, num_frames: int, platform: str
) -> CompiledStep:
    """From tiles on the device, as for 5% of a replay log."""
    updates = tuning.dispatch_updates(settings, spec, platform)

    def arrays() -> tuple[Any, ...]:
        state, sums, keys = _for_any_learner(settings, spec, num_lanes)
        table = jnp.zeros((num_frames * _TILES_PER_FRAME, tiles.SIDE, tiles.SIDE), jnp.uint8)
        frames = tiles.Frames(table, jnp.zeros((num_frames, tiles.TILES_PER_FRAME), jnp.int32))
        numbers = jnp.zeros(num_frames, jnp.int32)
        columns = Columns(numbers, jnp.zeros(num_frames), jnp.zeros(num_frames, jnp.uint8))
        return state, sums, feeds.Resident(frames, columns, numbers), [keys, keys], jnp.int32(0)

    static = settings.agent, spec, settings.window(spec), updates
    return CompiledStep(offline.dispatch, static, jax.eval_shape(arrays), updates, num_frames)


def online_steps(settings: Settings, spec: Spec, num_lanes: int) -> list[CompiledStep]:
    """Those of a learner with a replay: acting, storing and the update."""
    size, num_envs = replays.size_of_ring(settings.online, spec), settings.online.num_envs

    def arrays() -> tuple[Any, ...]:
        state, sums, keys = _for_any_learner(settings, spec, num_lanes)
        empty = ring.empty(size, spec, prioritized=settings.online.prioritized)
        rings = lanes.stack([empty] * num_lanes)
        stacks = jnp.zeros((num_lanes, num_envs, spec.stack, *spec.frame_shape), spec.dtype)
        turns = jnp.zeros((num_lanes, len(ring.Turn._fields), num_envs))
        carry, clocks = (state, rings.priorities, sums), jnp.zeros((num_lanes, 2), jnp.int32)
        to_update = (carry, rings._replace(priorities=None), keys, clocks)
        if num_envs > 1:
            return (
                (state.params, rings, keys, jnp.uint32(0)),
                (rings, stacks[:, :, :1], turns),
                to_update,
            )
        to_act = (stacks, state.params, stacks[:, :, 0], clocks.astype(jnp.uint32))
        return to_act, (rings, stacks, turns[..., 0]), to_update

    to_act, to_store, to_update = jax.eval_shape(arrays)
    static, rows = (settings.agent, spec, settings.window(spec)), size.capacity
    return [
        CompiledStep(parallel.choose if num_envs > 1 else online.look, static[:2], to_act),
        CompiledStep(replays.store, (), to_store, replay_rows=rows),
        CompiledStep(replays.update, static, to_update, replay_rows=rows),
    ]


def rollout_steps(settings: Settings, spec: Spec, num_lanes: int) -> list[CompiledStep]:
    agent, each = settings.agent, (num_lanes, settings.online.num_envs)
    assert settings.online.rollouts is not None
    length, discounts = (
        settings.online.rollouts.steps,
        (agent.gamma, settings.online.rollouts.q_lambda),
    )

    def arrays() -> tuple[Any, ...]:
        state, sums, keys = _for_any_learner(settings, spec, num_lanes)
        shown = jnp.zeros((*each, spec.stack, *spec.frame_shape), spec.dtype)
        states, outcomes = (
            [jnp.moveaxis(shown, 2, -1)] * length,
            jnp.zeros((num_lanes, 3, length, each[1])),
        )
        played = states, states, [jnp.zeros(each)] * length, outcomes
        rollout, rows = (
            rollouts.assemble.function(*discounts, *played),
            jnp.zeros((num_lanes, agent.batch_size), int),
        )
        return (
            (state.params, shown, keys, jnp.uint32(0)),
            played,
            ((state, sums), rollout, rows, keys, jnp.int32(0)),
        )

    to_act, played, to_update = jax.eval_shape(arrays)
    return [
        CompiledStep(rollouts.look, (agent, spec), to_act),
        CompiledStep(rollouts.assemble, discounts, played),
        CompiledStep(rollouts.update, (agent, spec), to_update),
    ]


def copies_of_the_replay(step: CompiledStep, kernels: list[hlo.Kernel]) -> list[str]:
    """The kernels that write out an array with a value for each row of the replay, even its smallest column."""
    return [
        kernel.name
        for kernel in kernels
        if step.replay_rows
        and kernel.written_bytes >= step.replay_rows
        and any(size % step.replay_rows == 0 for size in hlo.sizes_bytes(kernel.output) if size)
    ]


def _for_any_learner(
    settings: Settings, spec: Spec, num_lanes: int
) -> tuple[TrainState, LossSums, jax.Array]:
    keys = jax.random.split(jax.random.key(0), num_lanes)
    state = lanes.stack([learner.initial_state(settings, spec)] * num_lanes)
    return state, LossSums.zero(settings.agent, spec, num_lanes, None), keys
