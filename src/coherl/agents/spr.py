"""Self-predictive representations (Schwarzer et al. 2021), written as a user would write them."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from coherl.agents.layers import Layers
from coherl.errors import require
from coherl.losses import PenaltyInputs


@dataclass(frozen=True)
class SPRFeatures:
    """The usual feature layer, on inputs that are scaled to [0, 1]. It names both of its ends for `SPR`."""

    def __call__(self, x: Array, width: int, layers: Layers) -> Array:
        latent = layers.keep("latent", _rescaled(x))
        return layers.activate("features", layers.keep("projection", layers.dense(width)(latent)))


@dataclass(frozen=True)
class SPR:
    """From a state's latent and the next actions, predicts the target network's projections of the next states."""

    def __call__(self, inputs: PenaltyInputs) -> Array:
        future, layers = inputs.sequence, inputs.layers or {}
        needs = (
            "SPR needs Agent.feature_layer = @SPRFeatures(), and Agent.sequence_steps of 1 or more."
        )
        require(future and "latent" in layers, needs)
        assert future is not None
        latent, (rows, steps) = layers["latent"], future.actions.shape
        # The latent is the torso's last image, flattened. That of a dense torso counts as one pixel.
        images = [x.shape for x in layers.values() if x.ndim == 4 and x.size == latent.size]
        x = latent.reshape(images[-1] if images else (rows, 1, 1, -1))

        window, glorot = (3, 3) if images else (1, 1), nn.initializers.xavier_uniform()
        first, second = (nn.Conv(x.shape[-1], window, kernel_init=glorot) for _ in range(2))
        actions, predicted = nn.one_hot(future.actions, inputs.q_values.shape[1]), []
        for step in range(steps):
            planes = jnp.tile(actions[:, step, None, None], (1, *x.shape[1:3], 1))
            x = _rescaled(nn.relu(second(nn.relu(first(jnp.concatenate([x, planes], axis=3))))))
            predicted.append(x)

        later = future.states[:, 1:].reshape(rows * steps, *future.states.shape[2:])
        latents = {"latent": jnp.stack(predicted, axis=1).reshape(rows * steps, -1)}
        projected = inputs.online(later, replacing=latents, exploring=False).layers["projection"]
        wanted = inputs.target(later, exploring=False).layers["projection"]
        errors = _unit(nn.Dense(projected.shape[1])(projected)) - _unit(wanted)
        losses = jnp.where(future.valid, jnp.square(errors).sum(axis=1).reshape(rows, steps), 0)
        return jnp.mean(inputs.weights * losses.mean(axis=1))


def _rescaled(x: Array) -> Array:
    """Each row of `x` [B, ...], to [0, 1]."""
    axes = tuple(range(1, x.ndim))
    low, high = x.min(axes, keepdims=True), x.max(axes, keepdims=True)
    return (x - low) / (high - low + 1e-5)


def _unit(x: Array) -> Array:
    """Each row of `x` [B, D], to length 1. A row of zeros, as past an episode's end, keeps a finite gradient."""
    return x / jnp.sqrt(jnp.square(x).sum(axis=1, keepdims=True) + 1e-12)
