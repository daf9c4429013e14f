"""What an update minimizes: the head's TD loss, the regularizer at alpha, and any further losses."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from coherl.agents import heads
from coherl.agents.definition import LOSS_PARAMS, Agent, Params, TrainState, key_for
from coherl.agents.heads import Apply
from coherl.agents.networks import Outputs
from coherl.batch import Batch, Spec
from coherl.losses import penalties
from coherl.losses.penalties import PenaltyInputs
from coherl.support import contracts
from coherl.support.contracts import Contract, Scalars

_REGULARIZER = "regularizer"  # its name among the losses
_STATISTICS = flax.core.DenyList(["params", LOSS_PARAMS, "intermediates"])
_A_NUMBER = "take (inputs), and return a number, or a number and a dict of named numbers"
_REGULARIZER_SEAM = Contract("Agent.regularizer", _A_NUMBER)
_LOSS = Contract("Agent.losses", _A_NUMBER)
_SCHEDULE = Contract("Agent.alpha_schedule", "take (updates), and return the factor on alpha")
_BOOTSTRAP = Contract(
    "Agent.bootstrap", "take (head, online, target, key), and return a function like `target`"
)


class Losses(NamedTuple):
    td: Array  # [B] unweighted, for priorities
    td_loss: Array  # their weighted mean
    penalty: Array | None  # before alpha and the scale; None without a regularizer
    total: Array
    scalars: Scalars  # the other values to log
    measured: Scalars  # for those of them that only some updates have: whether this one does


class Minibatch(NamedTuple):
    """What one update is given."""

    batch: Batch
    weights: Array | float  # [B] importance weights
    key: Array
    updates: Array  # made before this one


def loss(
    agent: Agent, spec: Spec, state: TrainState, given: Minibatch
) -> tuple[Losses, TrainState]:
    """The losses, and the state with what the network and the losses remember of this minibatch."""
    online = _bound(agent, spec, state.params, key_for(given.key, "online"), training=True)
    target = _bound(agent, spec, state.target_params, key_for(given.key, "target"), training=False)
    if agent.bootstrap is not None:
        key = key_for(given.key, "bootstrap")
        target, _ = _BOOTSTRAP.call(agent.bootstrap, agent.head, online, target, key)
    td, outputs, of_head = heads.td_loss(agent.head, online, target, given.batch, given.key)
    td_loss = jnp.mean(given.weights * td)
    mean_q = heads.q_values(agent.head, outputs.values).mean()
    logged = [{"mean_q": mean_q}, outputs.scalars, of_head]

    total, penalty, memory = td_loss, None, state.regularizer_state
    if _parts(agent):
        inputs = _inputs(agent, state.params, online, outputs, given)
    if agent.regularizer is not None:
        alpha, of_schedule = _alpha(agent, state.alpha, given.updates)
        penalty, memory, scalars = _value(agent, _REGULARIZER, state.params, inputs, memory, alpha)
        total = penalties.mix(td_loss, penalty, alpha, agent.penalty_scale)
        logged += [of_schedule, scalars]

    memories = []
    for (name, weight), before in zip(_weights(agent).items(), state.loss_states, strict=True):
        value, after, scalars = _value(agent, name, state.params, inputs, before, weight)
        total = total + weight * value if weight else total
        memories.append(after)
        logged += [{f"loss/{name}": value}, scalars]

    remembering = state._replace(
        params=state.params | outputs.statistics,
        regularizer_state=memory,
        loss_states=tuple(memories),
    )
    return Losses(td, td_loss, penalty, total, contracts.merged(*logged), {}), remembering


def initial_loss_params(agent: Agent, spec: Spec, params: Params, key: Array) -> Params:
    """The weights of the Flax layers that the losses make, by the name of each loss that has any."""
    online = _bound(agent, spec, params, key, training=True)
    batch = blank_batch(agent, spec)
    outputs = online(batch.state, heads.taus(agent.head, key))
    inputs = _inputs(agent, params, online, outputs, Minibatch(batch, 1.0, key, jnp.int32(0)))
    found = {}
    for name, part in _parts(agent).items():
        with _seam(name).blaming(part):
            memory = penalties.initial_state(part, outputs.features.shape[1], inputs.params)
            function, _ = penalties.advance(part, inputs, memory)
            variables = _WithLayers(function).init(key_for(key, name), inputs)
        if variables.keys() - {"params"}:
            _seam(name).refuse(part, "keeps Flax statistics, which only the network's parts may")
        if variables:
            found[name] = variables["params"]
    return found


def blank_batch(agent: Agent, spec: Spec) -> Batch:
    states = jnp.zeros((agent.batch_size, *spec.state_shape), spec.dtype)
    zeros = jnp.zeros(agent.batch_size)
    return Batch(states, zeros.astype(jnp.int32), zeros, zeros, states)


class _WithLayers(nn.Module):
    """Lets a loss make Flax layers."""

    function: Callable[[PenaltyInputs], Any]

    @nn.compact
    def __call__(self, inputs: PenaltyInputs) -> Any:
        return self.function(inputs)


def _bound(agent: Agent, spec: Spec, params: Params, key: Array, *, training: bool) -> Apply:
    """The network with these variables. Each call draws new noise."""
    calls = itertools.count()

    def apply(states: Array, taus: Array | None = None) -> Outputs:
        outputs, statistics = agent.network(spec).apply(
            params,
            states,
            taus,
            training=training,
            exploring=True,
            rngs=jax.random.fold_in(key, next(calls)),
            mutable=_STATISTICS if training else [],
        )
        return dataclasses.replace(outputs, statistics=statistics)

    return apply


def _inputs(
    agent: Agent, params: Params, online: Apply, outputs: Outputs, given: Minibatch
) -> PenaltyInputs:
    return PenaltyInputs(
        features=outputs.features,
        next_features=online(given.batch.next_state, outputs.taus).features,
        q_values=heads.q_values(agent.head, outputs.values),
        actions=given.batch.action,
        params={"params": params["params"]},
        batch=given.batch,
        layers=outputs.layers,
        updates=given.updates,
        key=given.key,
    )


def _alpha(agent: Agent, alpha: Array, updates: Array) -> tuple[Array, Scalars]:
    if agent.alpha_schedule is None:
        return alpha, {}
    factor, scalars = _SCHEDULE.call(agent.alpha_schedule, updates)
    _SCHEDULE.require_shape(agent.alpha_schedule, factor, ())
    scheduled = jnp.clip(alpha * factor, 0, 1)
    return scheduled, contracts.merged({"scheduled_alpha": scheduled}, scalars)


def _value(
    agent: Agent,
    name: str,
    params: Params,
    inputs: PenaltyInputs,
    memory: penalties.State,
    weight: Array | float,
) -> tuple[Array, penalties.State, Scalars]:
    """One loss, what it remembers, and what it logs. At a weight of 0, no gradient leaves it."""
    part, seam, key = _parts(agent)[name], _seam(name), key_for(inputs.key, f"loss/{name}")
    inputs = dataclasses.replace(inputs, key=key)
    with seam.blaming(part):
        function, memory = penalties.advance(part, inputs, memory)
    own = {"params": params.get(LOSS_PARAMS, {}).get(name, {})}
    own, inputs = penalties.gated((own, inputs), weight != 0)
    with_layers = functools.partial(_WithLayers(function).apply, own, rngs=key_for(key, "layers"))
    value, scalars = seam.call(with_layers, inputs, part=part)
    seam.require_shape(part, value, ())
    return value, memory, scalars


def _weights(agent: Agent) -> dict[str, float]:
    """Those of `Agent.losses`, by name. A name that comes again gets a number."""
    found: dict[str, float] = {}
    for number, (part, weight) in enumerate(agent.losses, 1):
        name = contracts.name_of(part)
        found[f"{name}_{number}" if name in (*found, _REGULARIZER) else name] = weight
    return found


def _parts(agent: Agent) -> dict[str, penalties.Regularizer]:
    further = {name: part for name, (part, _) in zip(_weights(agent), agent.losses, strict=True)}
    return further if agent.regularizer is None else {_REGULARIZER: agent.regularizer} | further


def _seam(name: str) -> Contract:
    return _REGULARIZER_SEAM if name == _REGULARIZER else _LOSS
