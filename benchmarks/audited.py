"""The offline and online steps that the GPU audit compiles. `coherl.bench.steps` has those of rollouts."""

from typing import Any

import jax
import jax.numpy as jnp

from coherl.backend import lanes
from coherl.batch import Spec
from coherl.bench.steps import CompiledStep, for_any_learner
from coherl.data import tiles
from coherl.data.rows import Columns
from coherl.learners import offline, online, parallel, replays, tuning
from coherl.replay import feeds, ring
from coherl.settings import Settings

_TILES_PER_FRAME = 4  # distinct ones, about as in Seaquest


def offline_step(
    settings: Settings, spec: Spec, num_lanes: int, num_frames: int, platform: str
) -> CompiledStep:
    """From tiles on the device, as for 5% of a replay log."""
    updates = tuning.dispatch_updates(settings, spec, platform)

    def arrays() -> tuple[Any, ...]:
        state, sums, keys = for_any_learner(settings, spec, num_lanes)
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
        state, sums, keys = for_any_learner(settings, spec, num_lanes)
        empty = ring.empty(size, spec, prioritized=settings.online.prioritized)
        rings = lanes.stack([empty] * num_lanes)
        stacks = jnp.zeros((num_lanes, num_envs, spec.stack, *spec.frame_shape), spec.dtype)
        turns = jnp.zeros((num_lanes, len(ring.Turn._fields), num_envs))
        carry, clocks = (state, rings.priorities, sums), jnp.zeros((num_lanes, 2), jnp.int32)
        to_update = (carry, rings._replace(priorities=None), keys, clocks)
        if num_envs > 1:
            return (
                (state.params, stacks, turns[:, 0].astype(int), keys, jnp.uint32(0)),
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
