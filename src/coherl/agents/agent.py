"""The agent's settings, its training state, and the one update that online and offline training share."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from coherl.agents.heads import Head, Quantile
from coherl.agents.networks import Network, Outputs, Torso, default_torso
from coherl.agents.optimizers import Adam, RMSProp
from coherl.agents.products import Precision
from coherl.backend import compiling
from coherl.batch import Batch, Spec
from coherl.errors import require
from coherl.losses import penalties

Params = Any  # a Flax variable tree


@dataclass(frozen=True)
class Agent:
    """Everything that is fixed when the update is compiled. The defaults are IQN's."""

    head: Head = field(default_factory=Quantile)
    torso: Torso | None = None  # None suits it to the observations
    initializer: Literal["glorot", "fan_in", "lecun"] = "fan_in"
    optimizer: Adam | RMSProp = field(default_factory=Adam)
    regularizer: penalties.Regularizer | None = field(default_factory=penalties.LogSumExp)
    penalty_scale: float = 1.0
    gamma: float = 0.99
    n_step: int = 3
    clip_rewards: bool = True
    batch_size: int = 32
    target_period_updates: int = 2000
    precision: Precision = "float32"  # of the hidden layers' products

    def __post_init__(self) -> None:
        for name in ("n_step", "batch_size", "target_period_updates"):
            require(
                getattr(self, name) >= 1,
                f"Agent.{name} must be at least 1, not {getattr(self, name)}.",
            )
        require(0 <= self.gamma <= 1, f"Agent.gamma must lie in [0, 1], not {self.gamma}.")
        require(
            self.penalty_scale >= 0,
            f"Agent.penalty_scale must not be negative: {self.penalty_scale}.",
        )
        require(self.torso is None or self.torso.width >= 1, "A torso's width must be at least 1.")

    def network(self, spec: Spec) -> Network:
        torso, head = self.torso or default_torso(spec), self.head
        return Network(
            torso,
            spec.num_actions,
            head.outputs_per_action,
            head.cosines,
            self.initializer,
            self.precision,
        )


class TrainState(NamedTuple):
    params: Params
    target_params: Params
    optimizer_state: optax.OptState
    alpha: Array  # here and not in Agent, so that every alpha shares one compiled update
    regularizer_state: penalties.State = None


class Losses(NamedTuple):
    td: Array  # [B] unweighted, for priorities
    td_loss: Array  # their weighted mean
    penalty: Array  # before alpha and the scale; 0 without a regularizer
    total: Array


@functools.partial(jax.jit, static_argnums=(0, 1))
def init(agent: Agent, spec: Spec, key: Array, alpha: float) -> TrainState:
    params = agent.network(spec).init(
        key, jnp.zeros((1, *spec.state_shape), spec.dtype), agent.head.taus(None)
    )
    memory = penalties.initial_state(agent.regularizer, agent.network(spec).torso.width)
    return TrainState(
        params,
        jax.tree.map(jnp.copy, params),
        agent.optimizer().init(params),
        jnp.float32(alpha),
        memory,
    )


@functools.cache
def shapes(agent: Agent, spec: Spec) -> TrainState:
    """A state's shapes and types, with no arrays behind them."""
    return jax.eval_shape(lambda: init(agent, spec, jax.random.key(0), 0.0))


def num_weights(agent: Agent, spec: Spec) -> int:
    """Quicker than counting in `shapes`, since it traces the network alone."""
    states = jax.ShapeDtypeStruct((1, *spec.state_shape), spec.dtype)
    params = jax.eval_shape(
        lambda x: agent.network(spec).init(jax.random.key(0), x, agent.head.taus(None)), states
    )
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def update(
    agent: Agent,
    spec: Spec,
    state: TrainState,
    batch: Batch,
    weights: Array | float,
    key: Array,
    tick: Array,
) -> tuple[TrainState, Losses]:
    """One gradient step on importance `weights` [B], then a target copy if the update clock `tick` is due."""

    def network(params: Params) -> Any:
        return functools.partial(agent.network(spec).apply, params)

    def loss(params: Params) -> tuple[Array, tuple[Losses, penalties.State]]:
        td, outputs = agent.head.td_loss(network(params), network(state.target_params), batch, key)
        td_loss = jnp.mean(weights * td)
        total, penalty, memory = td_loss, jnp.zeros(()), state.regularizer_state
        if agent.regularizer is not None:
            inputs = penalties.PenaltyInputs(
                features=outputs.features,
                next_features=network(params)(batch.next_state, outputs.taus).features,
                q_values=agent.head.q_values(outputs.values),
                actions=batch.action,
            )
            regularizer, memory = penalties.advance(agent.regularizer, inputs, memory)
            total, penalty = penalties.mix(
                td_loss, regularizer, inputs, state.alpha, agent.penalty_scale
            )
        return total, (Losses(td, td_loss, penalty, total), memory)

    gradients, (losses, memory) = jax.grad(loss, has_aux=True)(state.params)
    # The old parameters are then known to be out of use, so they are overwritten in place.
    gradients = compiling.cpu_barrier(gradients)
    steps, optimizer_state = agent.optimizer().update(gradients, state.optimizer_state)
    params = optax.apply_updates(state.params, steps)
    copy_is_due = tick % agent.target_period_updates == 0
    target_params = jax.tree.map(
        functools.partial(jnp.where, copy_is_due), params, state.target_params
    )
    return TrainState(params, target_params, optimizer_state, state.alpha, memory), losses


def apply(agent: Agent, spec: Spec, params: Params, states: Array, key: Array | None) -> Outputs:
    """The network's outputs for states [B, *frame, stack]. Without a key, IQN's taus are fixed."""
    outputs = agent.network(spec).apply(params, states, agent.head.taus(key))
    assert isinstance(outputs, Outputs)
    return outputs


@compiling.jit(static=2)
def greedy(agent: Agent, spec: Spec, params: Params, observations: Array, seed: Array) -> Array:
    """[E] best actions for an environment's observations [E, stack, *frame]. `seed` draws IQN's taus."""
    outputs = apply(agent, spec, params, jnp.moveaxis(observations, 1, -1), jax.random.key(seed))
    return agent.head.q_values(outputs.values).argmax(axis=1)


@compiling.jit(static=2)
def features(agent: Agent, spec: Spec, params: Params, states: Array) -> Array:
    """[B, D] features for the probe, in true float32: an accelerator's default rounding would add rank."""
    with jax.default_matmul_precision("highest"):
        return apply(replace(agent, precision="float32"), spec, params, states, None).features
