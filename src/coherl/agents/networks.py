"""The one network: a torso, the feature layer, and a linear output layer.

Torsos are plain callables that create their layers inside `Network`, so parameters get the names that
Dopamine's have (Conv_0, ..., Dense_0, ...).
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer

from coherl.agents import products
from coherl.agents.products import Precision
from coherl.batch import Spec
from coherl.errors import require

INITIALIZERS = {
    "glorot": nn.initializers.xavier_uniform(),
    "fan_in": nn.initializers.variance_scaling(3**-0.5, "fan_in", "uniform"),
    "lecun": nn.initializers.lecun_normal(),
}


@dataclass(frozen=True)
class Layers:
    """Makes layers whose products are taken in `precision`. Their parameters are float32 either way."""

    kernel_init: Initializer
    precision: Precision = "float32"

    def dense(self, units: int) -> nn.Dense:
        """For inputs [rows, features]. Sums and outputs are float32."""

        def product(x: Array, kernel: Array, *_: object, **__: object) -> Array:
            return products.dense(x, kernel, self.precision)

        return nn.Dense(units, kernel_init=self.kernel_init, dot_general=product)

    def conv(self, channels: int, size: int, stride: int = 1) -> nn.Conv:
        return nn.Conv(
            channels,
            (size, size),
            stride,
            "SAME",
            dtype=self.precision,
            kernel_init=self.kernel_init,
        )

    def small_conv(self, channels: int, size: int) -> nn.Conv:
        """Unpadded, with stride 1. On a few input channels it is several times faster than `conv`."""

        def product(images: Array, kernel: Array, *_: object, **__: object) -> Array:
            return products.convolve(images, kernel, self.precision)

        return nn.Conv(
            channels, (size, size), kernel_init=self.kernel_init, conv_general_dilated=product
        )


class Outputs(NamedTuple):
    values: Array  # [B, A, N]: per action, one value, the logits of N atoms, or N quantiles
    # [B, D]: the last hidden layer after its ReLU; the mean over taus if there are any.
    features: Array
    taus: Array | None  # [N] as given


@runtime_checkable
class Torso(Protocol):
    @property
    def width(self) -> int:
        """D, the units of the feature layer that follows the torso."""

    def __call__(self, states: Array, layers: Layers) -> Array:
        """[B, F] from states [B, *frame, stack]. Flax layers that `layers` did not make ignore `Agent.precision`."""


@dataclass(frozen=True)
class NatureTorso:
    """Mnih et al. 2015 with Dopamine's SAME padding: 7,744 outputs on Atari, not 3,136."""

    width: int = 512

    def __call__(self, states: Array, layers: Layers) -> Array:
        x = _image(states)
        for channels, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            x = nn.relu(layers.conv(channels, size, stride)(x))
        return x.reshape(len(x), -1)


@dataclass(frozen=True)
class GridTorso:
    """One convolution, for small grids (Young and Tian 2019, MinAtar)."""

    width: int = 128

    def __call__(self, states: Array, layers: Layers) -> Array:
        x = nn.relu(layers.small_conv(16, 3)(_image(states)))
        return x.reshape(len(x), -1)


@dataclass(frozen=True)
class MlpTorso:
    """Dense layers, for vectors."""

    width: int = 512
    hidden: tuple[int, ...] = (512,)

    def __call__(self, states: Array, layers: Layers) -> Array:
        x = _floats(states).reshape(len(states), -1)
        for units in self.hidden:
            x = nn.relu(layers.dense(units)(x))
        return x


@dataclass(frozen=True)
class TinyTorso:
    """Sixteen pixels of each frame. With next to no arithmetic, a benchmark shows the host's overhead."""

    width: int = 16

    def __call__(self, states: Array, layers: Layers) -> Array:
        require(states.ndim >= 4, "TinyTorso needs images. For vectors, use MlpTorso.")
        return _floats(states[:, ::21, ::21]).reshape(len(states), -1)


def default_torso(spec: Spec) -> Torso:
    if len(spec.frame_shape) not in (2, 3) or min(spec.frame_shape[:2]) < 3:
        return MlpTorso()
    return NatureTorso() if min(spec.frame_shape[:2]) >= 36 else GridTorso()


class Network(nn.Module):
    torso: Torso
    num_actions: int
    outputs_per_action: int
    cosines: int  # size of IQN's embedding of tau; 0 for networks that take no taus
    initializer: str
    precision: Precision

    @nn.compact
    def __call__(self, states: Array, taus: Array | None = None) -> Outputs:
        layers = Layers(INITIALIZERS[self.initializer], self.precision)
        x = self.torso(states, layers).astype(jnp.float32)
        if taus is None:
            x = x[:, None, :]
        else:  # one embedding serves the whole batch, which shares its taus
            cosines = jnp.cos(jnp.pi * jnp.arange(1, self.cosines + 1) * taus[:, None])
            x = products.pairwise(x, nn.relu(layers.dense(x.shape[-1])(cosines)))  # [B, N, F]
        hidden = nn.relu(layers.dense(self.torso.width)(x.reshape(-1, x.shape[-1])))
        # Always float32: the gaps between actions are small beside the values.
        values = Layers(layers.kernel_init).dense(self.num_actions * self.outputs_per_action)(
            hidden
        )
        values = values.reshape(*x.shape[:2], self.num_actions, -1).swapaxes(1, 2)
        features = hidden.reshape(*x.shape[:2], -1).mean(axis=1)
        return Outputs(values.reshape(len(states), self.num_actions, -1), features, taus)


def _floats(states: Array) -> Array:
    return (
        states.astype(jnp.float32) / 255
        if states.dtype == jnp.uint8
        else states.astype(jnp.float32)
    )


def _image(states: Array) -> Array:
    """[B, H, W, C], with any channels of the frames folded in with the stack."""
    require(states.ndim >= 4, "A convolutional torso needs images. For vectors, use MlpTorso.")
    return _floats(states).reshape(*states.shape[:3], -1)
