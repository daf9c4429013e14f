"""The regularizers that the paper's penalty and the leverage penalty are compared with."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
from jax import Array

from coherl.losses.penalties import PenaltyInputs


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
        q_values, actions = inputs.q_values, inputs.actions
        chex.assert_rank([q_values, actions], [2, 1])
        chex.assert_equal_shape_prefix([q_values, actions], 1)
        # The gradient of a gather is a slow scatter.
        is_taken = jnp.arange(q_values.shape[1]) == actions[:, None]
        return -jnp.where(is_taken, jax.nn.log_softmax(q_values), 0).sum(axis=1).mean()


def _mean_dot(left: Array, right: Array) -> Array:
    """Over the rows of two [B, D]."""
    chex.assert_rank(left, 2)
    chex.assert_equal_shape([left, right])
    return (left.astype(jnp.float32) * right.astype(jnp.float32)).sum(axis=1).mean()
