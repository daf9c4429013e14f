"""LayerNorm, as an `Agent.activation`."""

from dataclasses import dataclass

import flax.linen as nn
from jax import Array

from coherl.agents.layers import Layers


@dataclass(frozen=True)
class LayerNorm:
    """Normalizes over the units or channels, then applies the ReLU (Gallici et al. 2025, PQN)."""

    def __call__(self, x: Array, layers: Layers) -> Array:
        return nn.relu(nn.LayerNorm()(x))
