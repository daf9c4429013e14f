"""Torsos: the part of a network between the states and the feature layer.

They are plain callables that create their layers inside `Network`, so parameters get the names that
Dopamine's have (Conv_0, ..., Dense_0, ...).
"""

from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from coherl.agents.layers import INITIALIZERS, Layers
from coherl.batch import Spec
from coherl.errors import require
from coherl.support import ranges


@runtime_checkable
class Torso(Protocol):
    @property
    def width(self) -> int:
        """D, the units of the feature layer that follows the torso."""

    def __call__(self, states: Array, layers: Layers) -> Array:
        """[B, F] from states [B, *frame, stack]. Flax layers that `layers` did not make ignore `Agent.precision`."""


@dataclass(frozen=True)
class NatureTorso:
    """Mnih et al. 2015. On Atari it has 7,744 outputs with Dopamine's `Agent.padding`, and 3,136 with 'VALID'."""

    width: int = 512

    def __call__(self, states: Array, layers: Layers) -> Array:
        x = as_image(states)
        x = layers.activate("conv1", layers.conv(32, size=8, stride=4, padding=layers.padding)(x))
        x = layers.activate("conv2", layers.conv(64, size=4, stride=2, padding=layers.padding)(x))
        x = layers.activate("conv3", layers.conv(64, size=3, stride=1, padding=layers.padding)(x))
        return x.reshape(len(x), -1)


@dataclass(frozen=True)
class ImpalaTorso:
    """Espeholt et al. 2018. Each stack is a convolution, a pooling that halves the image, and residual blocks."""

    width: int = 512
    channels: tuple[int, ...] = (16, 32, 32)  # of each stack
    scale: int = 1  # multiplies the channels
    blocks: int = 2  # in each stack

    def __post_init__(self) -> None:
        require(min(self.channels, default=0) >= 1, "ImpalaTorso.channels must be positive.")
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


@dataclass(frozen=True)
class GridTorso:
    """One convolution, for small grids (Young and Tian 2019, MinAtar)."""

    width: int = 128

    def __call__(self, states: Array, layers: Layers) -> Array:
        x = as_image(states)
        require(min(x.shape[1:3]) >= 3, "GridTorso needs a grid of at least 3 x 3. Use MlpTorso.")
        x = layers.activate("conv1", layers.small_conv(16, size=3)(x))
        return x.reshape(len(x), -1)


@dataclass(frozen=True)
class MlpTorso:
    """Dense layers, for vectors."""

    width: int = 512
    hidden: tuple[int, ...] = (512,)

    def __post_init__(self) -> None:
        require(
            all(1 <= units <= ranges.MAX_SIZE for units in self.hidden),
            f"Each layer in MlpTorso.hidden must have 1 to {ranges.MAX_SIZE:,} units, not {self.hidden}.",
        )

    def __call__(self, states: Array, layers: Layers) -> Array:
        x = as_floats(states).reshape(len(states), -1)
        for number, units in enumerate(self.hidden, 1):
            x = layers.activate(f"hidden{number}", layers.dense(units)(x))
        return x


@dataclass(frozen=True)
class TinyTorso:
    """Sixteen pixels of each frame. With next to no arithmetic, a benchmark shows the host's overhead."""

    width: int = 16

    def __call__(self, states: Array, layers: Layers) -> Array:
        require(states.ndim >= 4, "TinyTorso needs images. For vectors, use MlpTorso.")
        return as_floats(states[:, ::21, ::21]).reshape(len(states), -1)


def default_torso(spec: Spec) -> Torso:
    if len(spec.frame_shape) not in (2, 3) or min(spec.frame_shape[:2]) < 3:
        return MlpTorso()
    return NatureTorso() if min(spec.frame_shape[:2]) >= 36 else GridTorso()


def as_floats(states: Array) -> Array:
    """Pixels are brought to [0, 1]."""
    floats = states.astype(jnp.float32)
    return floats / 255 if states.dtype == jnp.uint8 else floats


def as_image(states: Array) -> Array:
    """[B, H, W, C], with any channels of the frames folded in with the stack."""
    require(states.ndim >= 4, "A convolutional torso needs images. For vectors, use MlpTorso.")
    return as_floats(states).reshape(*states.shape[:3], -1)
