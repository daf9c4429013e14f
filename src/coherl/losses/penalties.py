"""Regularizers of the representation, and how one is mixed into the TD loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, runtime_checkable

import chex
import jax
import jax.numpy as jnp
from jax import Array

from coherl.batch import Batch, Sequences

Tree = TypeVar("Tree")  # of arrays


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PenaltyInputs:
    """What a regularizer or a further loss sees of a minibatch of B transitions.

    What it does not read is never computed.

    Attributes:
        features: [B, width] of the states, from the online network.
        next_features: [B, width] of the next states, also from the online network.
        q_values: [B, actions] of the states.
        actions: [B] that were taken.
        params: the online network's weights, as {"params": {layer: ...}}.
        batch: the transitions, after any augmentation.
        layers: [B, ...] activations of the states, by name.
        updates: how many were made before this one.
        key: a JAX key, new at each update.
        weights: [B] importance weights, which are 1 unless the replay draws by priority.
        sequence: the `Agent.sequence_steps` steps after each state, or None if that is 0.
        online: `online(states)` runs the online network on any states [rows, *frame, stack], and
            gives its `Outputs`. With `replacing={"conv3": x}`, it goes on from `x` in place of that
            layer's activations. `exploring=False` turns the noise of noisy layers off.
        target: the same for the target network, which gets no gradient. PQN has none, and gives
            the online network's weights.
        target_of: `target_of(layer)` is the target network's copy of a Flax layer that the loss has made.
    """

    features: Array
    next_features: Array
    q_values: Array
    actions: Array
    params: Any = None
    batch: Batch | None = None
    layers: dict[str, Array] | None = None
    updates: Any = 0
    key: Any = None
    weights: Any = None
    sequence: Sequences | None = None
    online: Any = None
    target: Any = None
    target_of: Any = None


Stateless = Callable[[PenaltyInputs], Array]  # returns a scalar
State = Any  # a tree of arrays, which is part of the training state and of checkpoints


@runtime_checkable
class Stateful(Protocol):
    """A regularizer that remembers earlier minibatches."""

    def initial_state(self, width: int) -> State:
        """For features [B, width]."""

    def advance(self, inputs: PenaltyInputs, state: State) -> tuple[Stateless, State]:
        """The penalty to call on this minibatch, and the state for the next. No gradient passes through `inputs`."""


@runtime_checkable
class Anchored(Protocol):
    """As `Stateful`, with a state that starts from the network's weights."""

    def state_from_weights(self, params: Any) -> State:
        """`params` are the weights before the first update, in the form of `PenaltyInputs.params`."""

    def advance(self, inputs: PenaltyInputs, state: State) -> tuple[Stateless, State]: ...


Regularizer = Stateless | Stateful | Anchored


def feature_penalty(features: Array) -> Array:
    """log sum_i exp |phi_i|^2 over the rows of `features` [B, D] (Le Lan et al. 2022, section 5.2).

    Computed in at least float32. A squared norm too large for the type saturates at its largest number.

    >>> round(float(feature_penalty(jnp.array([[3.0, 4.0], [0.0, 5.0]]))), 3)  # 25 + log 2
    25.693
    """
    features = jnp.asarray(features)
    chex.assert_rank(features, 2)
    features = features.astype(jnp.promote_types(features.dtype, jnp.float32))
    squared_norms = jnp.minimum(jnp.sum(features * features, axis=1), jnp.finfo(features.dtype).max)
    # The barrier stops the compiler from recomputing the norms with another rounding for the maximum: at 1e12
    # the two would differ by thousands, and the exponential of that difference overflows.
    return jax.nn.logsumexp(jax.lax.optimization_barrier(squared_norms))


@dataclass(frozen=True)
class LogSumExp:
    """The paper's regularizer: `feature_penalty` on the minibatch."""

    def __call__(self, inputs: PenaltyInputs) -> Array:
        return feature_penalty(inputs.features)


@dataclass(frozen=True)
class FeatureNorm:
    """The mean of |phi(s)|^2: it shrinks features as `LogSumExp` does, without singling out the largest."""

    def __call__(self, inputs: PenaltyInputs) -> Array:
        return _mean_dot(inputs.features, inputs.features)


@dataclass(frozen=True)
class DR3:
    """The mean of phi(s) . phi(s') (Kumar et al. 2022). The gradient flows through both.

    As in Dopamine's DR3 agent, a pair that ends an episode counts like any other.
    """

    def __call__(self, inputs: PenaltyInputs) -> Array:
        return _mean_dot(inputs.features, inputs.next_features)


@dataclass(frozen=True)
class CQL:
    """Conservative Q-learning: the mean of logsumexp_a Q(s, a) less Q of the action taken.

    >>> inputs = PenaltyInputs(None, None, jnp.array([[7.0, 7.0]]), jnp.array([1]))
    >>> round(float(CQL()(inputs)), 3)  # log 2
    0.693
    """

    def __call__(self, inputs: PenaltyInputs) -> Array:
        # The gradient of a gather is a slow scatter.
        is_taken = jnp.arange(inputs.q_values.shape[1]) == inputs.actions[:, None]
        return -jnp.where(is_taken, jax.nn.log_softmax(inputs.q_values), 0).sum(axis=1).mean()


def _mean_dot(left: Array, right: Array) -> Array:
    """Over the rows of two [B, D]."""
    return (left.astype(jnp.float32) * right.astype(jnp.float32)).sum(axis=1).mean()


def gated(arrays: Tree, is_active: Array | bool) -> Tree:
    """The same values, through which a gradient passes only if `is_active`.

    So at a weight of 0 a loss is still measured, but is cut out of the gradient. Multiplying by zero
    would not do that, since 0 * NaN is NaN.
    """

    def gate(x: Array) -> Array:
        has_gradient = jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)
        return jnp.where(is_active, x, jax.lax.stop_gradient(x)) if has_gradient else x

    return jax.tree.map(gate, arrays)


def mix(td_loss: Array, penalty: Array, alpha: Array, scale: float) -> Array:
    """(1 - alpha) * TD + alpha * scale * penalty. At alpha = 0, even a NaN penalty is left out."""
    return (1 - alpha) * td_loss + jnp.where(alpha > 0, alpha * scale * penalty, 0)
