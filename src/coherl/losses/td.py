"""Temporal-difference losses. Each is unreduced, so that the caller can weight it and set priorities."""

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array


def scalar(predicted: Array, targets: Array, *, huber: bool) -> Array:
    """[B] DQN losses from values [B]: Huber with delta 1, or the squared error, which is not halved.

    >>> [scalar(jnp.zeros(1), jnp.array([3.0]), huber=huber).item() for huber in (True, False)]
    [2.5, 9.0]
    """
    chex.assert_rank(predicted, 1)
    chex.assert_equal_shape([predicted, targets])
    error = jax.lax.stop_gradient(targets) - predicted
    return jnp.asarray(optax.huber_loss(error)) if huber else error**2


def project(atoms: Array, probabilities: Array, support: Array) -> Array:
    """Moves distributions on `atoms` [B, M] to the evenly spaced `support` [N] (Bellemare et al. 2017, C51).

    Each atom's mass is split between its neighbours by a triangle, which needs no special case for an atom
    that lands exactly on the support.

    >>> project(jnp.array([[0.25, 2.0]]), jnp.array([[0.5, 0.5]]), jnp.arange(3.0)).tolist()
    [[0.375, 0.125, 0.5]]
    """
    chex.assert_rank([atoms, support], [2, 1])
    chex.assert_equal_shape([atoms, probabilities])
    spacing = (support[-1] - support[0]) / (len(support) - 1)
    distance = jnp.abs(
        jnp.clip(atoms, support[0], support[-1])[:, None, :] - support[None, :, None]
    )
    return jnp.einsum(
        "bnm,bm->bn", jnp.maximum(1 - distance / spacing, 0), probabilities, precision="highest"
    )


def categorical(logits: Array, targets: Array) -> Array:
    """[B] cross-entropies of `logits` [B, N] against target probabilities [B, N]."""
    chex.assert_rank(logits, 2)
    chex.assert_equal_shape([logits, targets])
    return -(jax.lax.stop_gradient(targets) * jax.nn.log_softmax(logits)).sum(axis=1)


def quantile_huber(predicted: Array, taus: Array, targets: Array, *, kappa: float = 1.0) -> Array:
    """[B] quantile-regression losses (Dabney et al. 2018, IQN): summed over N, averaged over M.

    Args:
        predicted: [B, N] return quantiles of the action taken.
        taus: [N] or [B, N] levels of those quantiles.
        targets: [B, M] samples of the Bellman target.
        kappa: the size of error at which the loss turns linear.

    >>> quantile_huber(jnp.zeros((1, 1)), jnp.array([0.75]), jnp.array([[-2.0]])).tolist()
    [0.375]
    """
    chex.assert_rank([predicted, targets], 2)
    chex.assert_equal_shape_prefix([predicted, targets], 1)
    chex.assert_equal_shape_suffix([predicted, taus], 1)
    error = jax.lax.stop_gradient(targets)[:, None, :] - predicted[:, :, None]  # [B, N, M]
    weight = jnp.abs(taus[..., None] - (error < 0))
    return (weight * optax.huber_loss(error, delta=kappa)).sum(axis=1).mean(axis=1) / kappa


def munchausen_targets(
    q_values: Array,
    actions: Array,
    rewards: Array,
    discounts: Array,
    next_q_values: Array,
    next_quantiles: Array,
    *,
    temperature: float,
    bonus_scale: float,
    min_log_policy: float,
) -> Array:
    """[B, M] targets of M-IQN (Vieillard et al. 2020), all from the target network.

    `q_values` and `next_q_values` are [B, A], `next_quantiles` is [B, A, M], and the rest are [B].
    """
    chex.assert_equal_shape([actions, rewards, discounts])
    chex.assert_equal_shape_prefix([q_values, next_q_values, next_quantiles], 2)

    def scaled_log_policy(q: Array) -> Array:
        return temperature * jax.nn.log_softmax((q - q.max(axis=1, keepdims=True)) / temperature)

    taken = jnp.take_along_axis(scaled_log_policy(q_values), actions[:, None], axis=1)[:, 0]
    bonus = bonus_scale * jnp.clip(taken, min_log_policy, 0)
    next_log_policy = scaled_log_policy(next_q_values)[:, :, None]
    soft_value = (jnp.exp(next_log_policy / temperature) * (next_quantiles - next_log_policy)).sum(
        axis=1
    )
    return (rewards + bonus)[:, None] + discounts[:, None] * soft_value
