"""What an update minimizes: the head's TD loss, the regularizer at alpha, and any further losses."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from coherl.agents import heads, products
from coherl.agents.definition import LOSS_PARAMS, Agent, Params, TrainState, key_for
from coherl.agents.heads import Apply
from coherl.agents.layers import Record
from coherl.agents.networks import Outputs
from coherl.batch import Batch, Sequences, Spec
from coherl.errors import require, suggest
from coherl.losses import penalties
from coherl.losses.penalties import PenaltyInputs
from coherl.support import contracts
from coherl.support.contracts import Contract, Scalars

_REGULARIZER = "regularizer"  # its name among the losses
_STATISTICS = flax.core.DenyList(["params", LOSS_PARAMS, "intermediates"])
_SCHEDULE = Contract("Agent.alpha_schedule", "updates", "the factor on alpha")
_BOOTSTRAP = Contract("Agent.bootstrap", "head, online, target, key", "a function like `target`")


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
    targets: Array | None = None  # [B] returns to fit, in place of the target network's
    sequence: Sequences | None = None


def loss(
    agent: Agent, spec: Spec, state: TrainState, given: Minibatch
) -> tuple[Losses, TrainState]:
    """The losses, and the state with what the network and the losses remember of this minibatch."""
    online = _bound(agent, spec, state.params, key_for(given.key, "online"), training=True)
    # Given targets, nothing but a hook ever moves the target network.
    is_unused = given.targets is not None and agent.target_period_updates
    target_params = jax.lax.stop_gradient(state.params) if is_unused else state.target_params
    target = _bound(agent, spec, target_params, key_for(given.key, "target"), training=False)
    target = _bootstrapped(agent, online, target, given.key)
    batch = given.batch
    if given.targets is not None:  # to the head, each is the reward of an episode's last step
        batch = batch._replace(reward=given.targets, discount=jnp.zeros_like(batch.discount))
        target = functools.partial(_zeros, target)
    td, outputs, of_head = heads.td_loss(agent.head, online, target, batch, given.key)
    td_loss = jnp.mean(given.weights * td)
    mean_q = heads.q_values(agent.head, outputs.values).mean()
    logged = [{"mean_q": mean_q}, outputs.scalars, of_head]

    total, penalty, memory = td_loss, None, state.regularizer_state
    further, both = _further_losses(agent), (state.params, target_params)
    if further or agent.regularizer is not None:
        inputs = _inputs(agent, spec, state.params, target_params, online, outputs, given)
    if agent.regularizer is not None:
        alpha, of_schedule = _alpha(agent, state.alpha, given.updates)
        regularizer = _Loss(agent.regularizer, _REGULARIZER)
        penalty, memory, scalars = regularizer.value(both, inputs, memory, alpha)
        total = penalties.mix(td_loss, penalty, alpha, agent.penalty_scale)
        logged += [of_schedule, scalars]

    memories = []
    for each, (_, weight), before in zip(further, agent.losses, state.loss_states, strict=True):
        value, after, scalars = each.value(both, inputs, before, weight)
        total = total + weight * value if weight else total
        memories.append(after)
        logged += [{f"loss/{each.label}": value}, scalars]

    remembering = state._replace(
        params=state.params | outputs.statistics,
        regularizer_state=memory,
        loss_states=tuple(memories),
    )
    return Losses(td, td_loss, penalty, total, contracts.merged(*logged), {}), remembering


def td_losses(
    agent: Agent, spec: Spec, params: Params, target_params: Params, batch: Batch, key: Array
) -> Array:
    """[B] the head's own, outside training: with no noise, dropout or augmentation."""
    online, target = (
        _bound(agent, spec, each, key, training=False, exploring=False)
        for each in (params, target_params)
    )
    with products.any_derivatives():
        target = _bootstrapped(agent, online, target, key)
        return heads.td_loss(agent.head, online, target, batch, key)[0]


def initial_losses(
    agent: Agent, spec: Spec, params: Params, key: Array
) -> tuple[Params, penalties.State, tuple[penalties.State, ...]]:
    """The weights of the losses' own layers by name, the regularizer's state, and each further loss's."""
    online = _bound(agent, spec, params, key, training=True)
    batch, sequence = blank_batch(agent, spec), blank_sequence(agent, spec)
    outputs = online(batch.state, heads.taus(agent.head, key))
    given = Minibatch(batch, 1.0, key, jnp.int32(0), sequence=sequence)
    inputs = _inputs(agent, spec, params, params, online, outputs, given)
    first = [] if agent.regularizer is None else [_Loss(agent.regularizer, _REGULARIZER)]
    weights, memories = {}, {}
    for each in (*first, *_further_losses(agent)):
        memories[each.label] = each.first_memory(inputs)
        variables = each.init(key_for(key, each.label), inputs, memories[each.label])
        if variables.keys() - {"params"}:
            each.contract.refuse(each.function, "keeps statistics, which only the network may")
        if variables:
            weights[each.label] = variables["params"]
    return weights, memories.pop(_REGULARIZER, None), tuple(memories.values())


def blank_batch(agent: Agent, spec: Spec) -> Batch:
    states = jnp.zeros((agent.batch_size, *spec.state_shape), spec.dtype)
    zeros = jnp.zeros(agent.batch_size)
    return Batch(states, zeros.astype(jnp.int32), zeros, zeros, states)


def blank_sequence(agent: Agent, spec: Spec) -> Sequences | None:
    if not agent.sequence_steps:
        return None
    states = jnp.zeros((agent.batch_size, agent.sequence_steps + 1, *spec.state_shape), spec.dtype)
    zeros = jnp.zeros((agent.batch_size, agent.sequence_steps))
    return Sequences(states, zeros.astype(jnp.int32), zeros, zeros == 0)


class _Loss(nn.Module):
    """A regularizer or a further loss. Being a module lets it make Flax layers."""

    # The part. If it is a Flax module itself, checkpoints hold its weights under this name.
    function: Any
    label: str  # in the logs and among the weights

    @property
    def contract(self) -> Contract:
        setting = "Agent.regularizer" if self.label == _REGULARIZER else "Agent.losses"
        return Contract(setting, "inputs", "a number, or a number and a dict of named numbers")

    @nn.nowrap
    def value(
        self, both: tuple[Params, Params], inputs: PenaltyInputs, memory: Any, weight: Any
    ) -> Any:
        """The loss, what it remembers, and what it logs. At a weight of 0, no gradient leaves it.

        `both` are the variables of the online and of the target network.
        """
        key = key_for(inputs.key, f"loss/{self.label}")
        own, copied = (params.get(LOSS_PARAMS, {}).get(self.label, {}) for params in both)
        inputs = dataclasses.replace(inputs, key=key, target_of=Partial(_target_of, copied))
        own, inputs = penalties.gated(({"params": own}, inputs), weight != 0)
        return self.apply(own, inputs, memory, rngs=key_for(key, "layers"))

    @nn.nowrap
    def first_memory(self, inputs: PenaltyInputs) -> penalties.State:
        """None for a part that keeps no state, which so adds nothing to a checkpoint."""
        part = self.function
        if isinstance(part, penalties.Anchored):
            weights = jax.tree.map(jnp.copy, inputs.params)  # the update overwrites them in place
            return self.contract.run(part, part.state_from_weights, weights)
        if isinstance(part, penalties.Stateful):
            return self.contract.run(part, part.initial_state, inputs.features.shape[1])
        return None

    @nn.compact
    def __call__(self, inputs: PenaltyInputs, memory: Any) -> tuple[Array, Any, Scalars]:
        part = function = self.function
        if isinstance(part, penalties.Stateful | penalties.Anchored):
            pair = self.contract.run(part, part.advance, *jax.lax.stop_gradient((inputs, memory)))
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                self.contract.refuse(part, "did not return a function and a state from advance")
            function, memory = pair
        value, scalars = self.contract.array(function, inputs, shape=(), part=part)
        return value, memory, scalars


def _target_of(copied: Params | None, layer: nn.Module) -> Any:
    """`copied` are the target's weights of a loss's layers, or None while those are being made."""
    if copied is None:
        return layer
    for name in layer.path:
        copied = copied.get(name, {})
    require(
        copied and layer.path,
        "inputs.target_of takes a Flax layer of the loss with weights of its own. "
        "Give it each layer of an nn.Sequential in turn.",
    )
    return functools.partial(layer.clone(parent=None).apply, {"params": copied})


def _bound(
    agent: Agent,
    spec: Spec,
    params: Params,
    key: Array,
    *,
    training: bool,
    exploring: bool = True,
    replacing: dict[str, Array] | None = None,
) -> Apply:
    """The network with these variables. Each call draws new noise."""
    calls = itertools.count()

    def apply(states: Array, taus: Array | None = None) -> Outputs:
        outputs, statistics = agent.network(spec).apply(
            params,
            states,
            taus,
            training=training,
            exploring=exploring,
            record=Record(replacing=replacing or {}),
            rngs=jax.random.fold_in(key, next(calls)),
            mutable=_STATISTICS if training else [],
        )
        return dataclasses.replace(outputs, statistics=statistics)

    return apply


def _bootstrapped(agent: Agent, online: Apply, target: Apply, key: Array) -> Apply:
    if agent.bootstrap is None:
        return target
    key = key_for(key, "bootstrap")
    made, _ = _BOOTSTRAP.call(agent.bootstrap, agent.head, online, target, key)
    return functools.partial(_BOOTSTRAP.run, agent.bootstrap, made)


def _for_losses(agent: Agent, spec: Spec, *arrays: Any, training: bool) -> Partial:
    """A network as a loss gets it. A `Partial` is a tree of its `arrays`, so gradients to them can be stopped."""

    def run(
        params: Params,
        key: Array,
        taus: Array | None,
        states: Array,
        *,
        replacing: dict[str, Array] | None = None,
        exploring: bool = True,
    ) -> Outputs:
        wanted = ", ".join(map(str, spec.state_shape))
        fits = states.shape[1:] == spec.state_shape
        require(fits, f"A network takes states [rows, {wanted}], not {list(states.shape)}.")
        modes: Any = {"training": training, "exploring": exploring, "replacing": replacing}
        with products.any_derivatives():
            outputs = _bound(agent, spec, params, key, **modes)(states, taus)
        for name, given in (replacing or {}).items():
            hint = suggest(name, outputs.layers)
            require(name in outputs.layers, f"The network has no layer {name!r} to replace.{hint}")
            require(len(given) == len(states), f"Give as many states as rows of {name!r}.")
        return outputs

    return Partial(run, *arrays)


def _zeros(network: Apply, states: Array, taus: Array | None = None) -> Outputs:
    """Outputs of the right shapes, for which the network is not run."""
    return jax.tree.map(jnp.zeros_like, network(states, taus))


def _inputs(
    agent: Agent,
    spec: Spec,
    params: Params,
    target_params: Params,
    online: Apply,
    outputs: Outputs,
    given: Minibatch,
) -> PenaltyInputs:
    key, other_key = jax.random.split(key_for(given.key, "networks of the losses"))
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
        weights=jnp.broadcast_to(given.weights, given.batch.action.shape),
        sequence=given.sequence,
        online=_for_losses(agent, spec, params, key, outputs.taus, training=True),
        target=_for_losses(agent, spec, target_params, other_key, outputs.taus, training=False),
        target_of=Partial(_target_of, None),
    )


def _alpha(agent: Agent, alpha: Array, updates: Array) -> tuple[Array, Scalars]:
    if agent.alpha_schedule is None:
        return alpha, {}
    factor, scalars = _SCHEDULE.array(agent.alpha_schedule, updates, shape=())
    scheduled = jnp.clip(alpha * factor, 0, 1)
    return scheduled, contracts.merged({"scheduled_alpha": scheduled}, scalars)


def _further_losses(agent: Agent) -> list[_Loss]:
    """A name that comes again gets a number."""
    found: dict[str, _Loss] = {}
    for number, (part, _) in enumerate(agent.losses, 1):
        name = contracts.name_of(part)
        label = f"{name}_{number}" if name in (*found, _REGULARIZER) else name
        found[label] = _Loss(part, label)
    return list(found.values())
