"""What each regularizer adds to an update of IQN's real network on Atari."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from coherl import config, losses
from coherl.agents import Agent, TrainState, core
from coherl.agents.objective import Losses
from coherl.backend import compiling
from coherl.batch import Batch, Spec
from coherl.bench import window
from coherl.bench.harness import Context, Figure
from coherl.losses import penalties

_SPEC, _ALPHA = Spec(num_actions=4), 0.1
_REGULARIZERS = (losses.LogSumExp, losses.Leverage, losses.FeatureNorm, losses.DR3, losses.CQL)

Timing = Callable[[], float]  # milliseconds per step


def measure(context: Context) -> Iterator[Figure]:
    agent = config.load("iqn").settings.agent
    regularizers = [None, *(kind() for kind in _REGULARIZERS)]
    updates = (_update(dataclasses.replace(agent, regularizer=r), context) for r in regularizers)
    alone, plain, *penalized = context.medians(_leverage_alone(agent, context), *updates)
    for kind, milliseconds in zip(_REGULARIZERS, penalized, strict=True):
        yield Figure(
            f"IQN update with {kind.__name__}", milliseconds, "ms", plain, "no regularizer"
        )
    # On a CPU the difference between two whole updates is smaller than their noise.
    baseline = "IQN update with no regularizer"
    yield Figure("Leverage and its gradient alone", alone, "ms", plain, baseline)


def _update(agent: Agent, context: Context) -> Timing:
    rng, key, size = np.random.default_rng(0), jax.random.key(0), agent.batch_size
    states, next_states = rng.integers(256, size=(2, size, *_SPEC.state_shape), dtype=np.uint8)
    rewards, discounts = rng.random((2, size), np.float32)
    actions = rng.integers(_SPEC.num_actions, size=size)
    batch = Batch(states, actions, rewards, discounts, next_states)

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, Losses]:
        return core.update(agent, _SPEC, state, batch, 1.0, key, jax.numpy.int32(1))

    return _timing(step, core.init(agent, _SPEC, key, _ALPHA), batch, context.seconds)


def _leverage_alone(agent: Agent, context: Context) -> Timing:
    leverage, width = losses.Leverage(), agent.network(_SPEC).torso.width

    def step(state: penalties.State, features: Array) -> tuple[penalties.State, Any]:
        # It reads only the first.
        inputs = penalties.PenaltyInputs(features, features, features, features)
        penalty, state = leverage.advance(inputs, state)
        return state, jax.value_and_grad(
            lambda features: penalty(dataclasses.replace(inputs, features=features))
        )(features)

    features = np.random.default_rng(0).random((agent.batch_size, width), np.float32)
    return _timing(step, leverage.initial_state(width), features, context.seconds)


def _timing(
    step: Callable[[Any, Any], tuple[Any, Any]], state: Any, data: Any, seconds: float
) -> Timing:
    """Compiles `step`, which maps its state and `data` to the next state and a result."""
    compiled, data = compiling.jit(static=0, donate=0)(step), jax.device_put(data)

    def loop(advance: Callable[[int], object]) -> None:
        nonlocal state
        while True:
            state, _ = compiled(state, data)
            advance(1)

    return lambda: 1000 / window.rate(loop, seconds, wait=lambda: jax.block_until_ready(state))
