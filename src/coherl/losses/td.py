"""Temporal-difference losses. Each is unreduced, so that the caller can weight it and set priorities."""

import jax
import jax.numpy as jnp
import optax
from jax import Array


def scalar(predicted: Array, targets: Array, *, huber: bool) -> Array:
    """[B] DQN losses from values [B]: Huber with delta 1, or the squared error, which is not halved.

    >>> [scalar(jnp.zeros(1), jnp.array([3.0]), huber=huber).item() for huber in (True, False)]
    [2.5, 9.0]
    """
    error = jax.lax.stop_gradient(targets) - predicted
    return jnp.asarray(optax.huber_loss(error)) if huber else error**2


def project(atoms: Array, probabilities: Array, support: Array) -> Array:
    """Moves distributions on `atoms` [B, M] to the evenly spaced `support` [N] (Bellemare et al. 2017, C51).

    Each atom's mass is split between its neighbours by a triangle, which needs no special case for an atom
    that lands exactly on the support.

    >>> project(jnp.array([[0.25, 2.0]]), jnp.array([[0.5, 0.5]]), jnp.arange(3.0)).tolist()
    [[0.375, 0.125, 0.5]]
    """
    spacing = (support[-1] - support[0]) / (len(support) - 1)
    clipped = jnp.clip(atoms, support[0], support[-1])
    shares = jnp.maximum(1 - jnp.abs(clipped[:, None, :] - support[None, :, None]) / spacing, 0)
    return jnp.einsum("bnm,bm->bn", shares, probabilities, precision="highest")


def categorical(logits: Array, targets: Array) -> Array:
    """[B] cross-entropies of `logits` [B, N] against target probabilities [B, N]."""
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
    error = jax.lax.stop_gradient(targets)[:, None, :] - predicted[:, :, None]  # [B, N, M]
    weight = jnp.abs(taus[..., None] - (error < 0))
    return (weight * optax.huber_loss(error, delta=kappa)).sum(axis=1).mean(axis=1) / kappa
