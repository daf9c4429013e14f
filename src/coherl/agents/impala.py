"""The residual torso of Impala (Espeholt et al. 2018), for `Agent.torso`."""

from dataclasses import dataclass, replace

import flax.linen as nn
from jax import Array

from coherl.agents.layers import INITIALIZERS, Layers
from coherl.agents.torsos import as_image
from coherl.errors import require
from coherl.support import ranges


@dataclass(frozen=True)
class ImpalaTorso:
    """Each stack is a convolution, a pooling that halves the image, and residual blocks."""

    width: int = 512
    channels: tuple[int, ...] = (16, 32, 32)  # of each stack
    scale: int = 1  # multiplies the channels
    blocks: int = 2  # in each stack

    def __post_init__(self) -> None:
        require(
            self.channels and min(self.channels) >= 1,
            f"ImpalaTorso.channels must be a list of positive numbers, not {self.channels}.",
        )
        ranges.at_least(self, scale=1, blocks=0)

    def __call__(self, states: Array, layers: Layers) -> Array:
        x = as_image(states)
        for stack, channels in enumerate(self.channels, 1):
            x = layers.conv(channels * self.scale, size=3)(x)
            x = nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
            for block in range(1, self.blocks + 1):
                x = x + _residual(f"stack{stack}_block{block}", x, layers)
        return layers.activate("stacks", x).reshape(len(x), -1)


def _residual(name: str, x: Array, layers: Layers) -> Array:
    # Dopamine leaves these two convolutions at Flax's default initializer.
    layers, channels = replace(layers, kernel_init=INITIALIZERS["lecun"]), x.shape[-1]
    x = layers.activate(f"{name}_input", x)
    x = layers.activate(name, layers.conv(channels, size=3)(x))
    return layers.conv(channels, size=3)(x)
