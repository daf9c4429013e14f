"""Regularizers of the representation, and how one is mixed into the TD loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import chex
import jax
import jax.numpy as jnp
from jax import Array


class PenaltyInputs(NamedTuple):
    """What a regularizer sees of the TD minibatch. What it does not read is never computed."""

    features: Array  # [B, D] of the states
    next_features: Array  # [B, D] of the next states, also from the online network
    q_values: Array  # [B, A]
    actions: Array  # [B]


Stateless = Callable[[PenaltyInputs], Array]  # returns a scalar
State = Any  # a tree of arrays, which is part of the training state and of checkpoints


@runtime_checkable
class Stateful(Protocol):
    """A regularizer that remembers earlier minibatches."""

    def initial_state(self, width: int) -> State:
        """For features [B, width]."""

    def advance(self, inputs: PenaltyInputs, state: State) -> tuple[Stateless, State]:
        """The penalty to call on this minibatch, and the state for the next. No gradient passes through `inputs`."""


Regularizer = Stateless | Stateful


def initial_state(regularizer: Regularizer | None, width: int) -> State:
    """None for a stateless regularizer, which so adds nothing to a checkpoint."""
    return regularizer.initial_state(width) if isinstance(regularizer, Stateful) else None


def advance(
    regularizer: Regularizer, inputs: PenaltyInputs, state: State
) -> tuple[Stateless, State]:
    """The penalty for this minibatch as a plain function, and the state for the next."""
    if not isinstance(regularizer, Stateful):
        return regularizer, state
    return regularizer.advance(*jax.lax.stop_gradient((inputs, state)))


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


def mix(
    td_loss: Array, regularizer: Stateless, inputs: PenaltyInputs, alpha: Array, scale: float
) -> tuple[Array, Array]:
    """The loss (1 - alpha) * TD + alpha * scale * penalty, and the unscaled penalty.

    At alpha = 0 the penalty is still measured, but is cut out of the loss and its gradient. Multiplying by
    zero would not do that, since 0 * NaN is NaN.
    """
    active = alpha > 0
    penalty = regularizer(
        jax.tree.map(lambda x: jnp.where(active, x, jax.lax.stop_gradient(x)), inputs)
    )
    chex.assert_rank(penalty, 0)
    return (1 - alpha) * td_loss + jnp.where(active, alpha * scale * penalty, 0), penalty
