"""DrQ's augmentation (Kostrikov et al. 2021), for `Agent.augmentation`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from coherl.batch import Batch
from coherl.support import ranges


@dataclass(frozen=True)
class RandomShift:
    """Shifts each state and each next state, and scales its brightness. Vectors are left as they are."""

    pad_pixels: int = 4
    intensity: float = 0.05  # the brightness factor's standard deviation

    def __post_init__(self) -> None:
        ranges.at_least(self, pad_pixels=0, intensity=0)

    def __call__(self, batch: Batch, key: Array) -> Batch:
        if batch.state.ndim < 4 or min(batch.state.shape[1:3]) < 3:
            return batch
        corners, normals = self.draws(key, len(batch.state))
        return batch._replace(
            state=jax.vmap(self._changed)(batch.state, corners[0], normals[0]),
            next_state=jax.vmap(self._changed)(batch.next_state, corners[1], normals[1]),
        )

    def draws(self, key: Array, batch_size: int) -> tuple[Array, Array]:
        """For the states and the next states: each crop's corner [2, B, 2], and normal noise [2, B]."""
        corner_key, normal_key = jax.random.split(key)
        # As in Dopamine, the farthest corner is never drawn: a padding of 4 shifts by -4 to 3.
        corners = jax.random.randint(corner_key, (2, batch_size, 2), 0, 2 * self.pad_pixels)
        return corners, jax.random.normal(normal_key, (2, batch_size))

    def _changed(self, state: Array, corner: Array, normal: Array) -> Array:
        image, pad = state.reshape(*state.shape[:2], -1), (self.pad_pixels, self.pad_pixels)
        padded = jnp.pad(image, (pad, pad, (0, 0)), "edge")
        shifted = jax.lax.dynamic_slice(padded, (corner[0], corner[1], 0), image.shape)
        scaled = shifted * (1 + self.intensity * jnp.clip(normal, -2, 2))
        if state.dtype == jnp.uint8:  # they stay pixels, so any torso reads them as it does in play
            scaled = jnp.clip(jnp.round(scaled), 0, 255)
        return scaled.astype(state.dtype).reshape(state.shape)
