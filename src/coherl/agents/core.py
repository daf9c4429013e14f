"""What is done with an agent: starting it, the one update that all training shares, acting, and looking inside."""

import dataclasses
import functools
import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from coherl.agents import heads, hooks, objective, optimizers, products, wiring
from coherl.agents.definition import LOSS_PARAMS, Agent, Params, TrainState, key_for, trainable
from coherl.agents.networks import Outputs
from coherl.agents.objective import Losses, Minibatch
from coherl.backend import compiling
from coherl.batch import Batch, Sequences, Spec
from coherl.errors import require, suggest
from coherl.support import contracts


@functools.partial(jax.jit, static_argnums=(0, 1))
def init(
    agent: Agent, spec: Spec, key: Array, alpha: float, start: Params | None = None
) -> TrainState:
    """`start` gives the network's variables, in place of random ones."""
    params = _first_pass(agent, spec, key)[1] if start is None else start
    own, *memories = objective.initial_losses(agent, spec, params, key_for(key, "losses"))
    if own:
        params = params | {LOSS_PARAMS: own}
    moments = optimizers.initial_state(agent.optimizer, trainable(params))
    return TrainState(
        params, jax.tree.map(jnp.copy, params), moments, jnp.float32(alpha), *memories
    )


def update(
    agent: Agent,
    spec: Spec,
    state: TrainState,
    batch: Batch,
    weights: Array | float,
    key: Array,
    tick: Array,
    updates: Array | None = None,
    targets: Array | None = None,
    sequence: Sequences | None = None,
) -> tuple[TrainState, Losses]:
    """One gradient step on importance `weights` [B], then the target copy and the hooks that are due.

    `tick` is the target's clock. Online it runs through the warm-up, and so is ahead of `updates`.
    With `targets` [B], the actions' values are fitted to these, and the target network is left alone.
    """
    updates = tick if updates is None else updates
    batch, of_batch = hooks.augmented(agent, batch, key)
    sequence = sequence and hooks.augmented_sequence(agent, batch, sequence, key)
    given = Minibatch(batch, weights, key, updates, targets, sequence)

    def loss(trained: Params) -> tuple[Array, tuple[Losses, TrainState]]:
        losses, seen = objective.loss(
            agent, spec, state._replace(params=state.params | trained), given
        )
        return losses.total, (losses, seen)

    trained = trainable(state.params)
    gradients, (losses, seen) = jax.grad(loss, has_aux=True)(trained)
    # The old parameters are then known to be out of use, so they are overwritten in place.
    gradients = compiling.cpu_barrier(gradients)
    trained, optimizer_state, of_step = optimizers.step(
        agent.optimizer, trained, state.optimizer_state, gradients, losses.total, loss
    )
    new = seen._replace(params=seen.params | trained, optimizer_state=optimizer_state)
    if agent.target_period_updates and targets is None:
        copy_if_due = functools.partial(jnp.where, tick % agent.target_period_updates == 0)
        new = new._replace(target_params=jax.tree.map(copy_if_due, new.params, new.target_params))
    inputs_for = functools.partial(_hook_inputs, agent, spec, batch, updates + 1)
    new, of_hooks, measured = hooks.after_update(agent, new, inputs_for, updates + 1, key)
    scalars = contracts.merged(losses.scalars, of_batch, of_step, of_hooks)
    return new, losses._replace(scalars=scalars, measured=measured)


def apply(
    agent: Agent,
    spec: Spec,
    params: Params,
    states: Array,
    key: Array | None,
    exploring: bool = False,
) -> Outputs:
    """The network's outputs for states [B, *frame, stack]. Without a key, IQN's taus are fixed."""
    noise = key_for(jax.random.key(0) if key is None else key, "layers")
    taus = heads.taus(agent.head, key)
    outputs = agent.network(spec).apply(params, states, taus, exploring=exploring, rngs=noise)
    assert isinstance(outputs, Outputs)
    return outputs


@compiling.jit(static=2)
def greedy(
    agent: Agent,
    spec: Spec,
    params: Params,
    observations: Array,
    seed: Array,
    exploring: bool = False,
) -> tuple[Array, Array]:
    """[E] best actions for observations [E, stack, *frame], and their values [E]. `seed` draws IQN's taus."""
    states = jnp.moveaxis(observations, 1, -1)
    outputs = apply(agent, spec, params, states, jax.random.key(seed), exploring)
    return heads.best(agent.head, outputs.values)


@compiling.jit(static=2)
def td_losses(
    agent: Agent, spec: Spec, params: Params, target_params: Params, batch: Batch, seed: Array
) -> Array:
    """[B] the head's losses, measured as `view` measures. `seed` draws IQN's taus."""
    exact, key = replace(agent, precision="float32"), jax.random.key(seed)
    with jax.default_matmul_precision("highest"):
        return objective.td_losses(exact, spec, params, target_params, batch, key)


@dataclasses.dataclass(frozen=True)
class Shapes:
    """What an agent's network is made of, with no arrays behind it."""

    params: Params
    layers: dict[str, tuple[int, ...]]  # for one state, in the order of the network


@compiling.cache
def network_shapes(agent: Agent, spec: Spec) -> Shapes:
    """Quicker than `shapes`, and calls only the parts that acting needs."""
    layers = {}

    def trace() -> Params:
        outputs, params = _first_pass(agent, spec, jax.random.key(0))
        layers.update({name: array.shape[1:] for name, array in outputs.layers.items()})
        return params

    return Shapes(jax.eval_shape(trace), layers)


@compiling.cache
def shapes(agent: Agent, spec: Spec) -> TrainState:
    """A state's shapes and types, with no arrays behind them."""
    return jax.eval_shape(lambda: init(agent, spec, jax.random.key(0), 0.0))


@compiling.cache
def scalar_names(agent: Agent, spec: Spec) -> tuple[str, ...]:
    """What an update logs beside its losses. This calls every part, and so refuses any that is wrong."""

    def trace(state: TrainState) -> contracts.Scalars:
        batch, key = objective.blank_batch(agent, spec), jax.random.key(0)
        apply(agent, spec, state.params, batch.state, key)
        sequence = objective.blank_sequence(agent, spec)
        _, losses = update(agent, spec, state, batch, 1.0, key, jnp.int32(0), sequence=sequence)
        return losses.scalars

    return tuple(jax.eval_shape(trace, shapes(agent, spec)))


def _first_pass(agent: Agent, spec: Spec, key: Array) -> tuple[Outputs, Params]:
    states = jnp.zeros((1, *spec.state_shape), spec.dtype)
    return agent.network(spec).init_with_output(key, states, heads.taus(agent.head, None))


def _hook_inputs(
    agent: Agent, spec: Spec, batch: Batch, updates: Array, state: TrainState, key: Array
) -> hooks.HookInputs:
    outputs = apply(agent, spec, state.params, batch.state, None)
    fresh = init(agent, spec, key_for(key, "fresh"), state.alpha)
    optimizer = optimizers.transformation(agent.optimizer)
    wired = wiring.find(agent.network(spec), agent.head, spec)
    return hooks.HookInputs(fresh, batch, outputs.layers, wired, optimizer, updates, key)


class View(NamedTuple):
    q_values: Array  # [B, A]
    actions: Array  # [B] greedy
    layers: dict[str, Array]  # [B, units] for each layer asked for, flattened
    # [B, channels] for every layer: absolute activations, averaged over any positions.
    activity: dict[str, Array]


@compiling.jit(static=3)
def view(agent: Agent, spec: Spec, names: tuple[str, ...], params: Params, states: Array) -> View:
    """In true float32, since an accelerator's default rounding would add rank. IQN's taus are fixed."""
    with jax.default_matmul_precision("highest"), products.any_derivatives():
        outputs = apply(replace(agent, precision="float32"), spec, params, states, None)
    count = len(states)
    return View(
        agent.head.q_values(outputs.values),
        heads.best(agent.head, outputs.values)[0],
        {name: outputs.layers[name].reshape(count, -1) for name in names},
        {
            name: jnp.abs(x).reshape(count, -1, x.shape[-1]).mean(axis=1)
            for name, x in outputs.layers.items()
            if x.ndim > 1
        },
    )


def units(agent: Agent, spec: Spec, layer: str) -> int:
    """How many numbers a layer has for one state. Refuses a name that the network lacks."""
    return units_among(network_shapes(agent, spec).layers, layer)


def units_among(layers: dict[str, tuple[int, ...]], layer: str) -> int:
    hint = f"{suggest(str(layer), layers)} It has {', '.join(layers)}."
    require(layer in layers, f"The network has no layer {layer!r}.{hint}")
    return math.prod(layers[layer])
