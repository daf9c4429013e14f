"""`Layers`, with which the parts of a network make their layers and name their activations."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import flax.linen as nn
from jax import Array
from jax.nn.initializers import Initializer

from coherl.agents import products
from coherl.agents.products import Precision
from coherl.support.contracts import Contract

INITIALIZERS = {
    "glorot": nn.initializers.xavier_uniform(),
    "fan_in": nn.initializers.variance_scaling(3**-0.5, "fan_in", "uniform"),
    "lecun": nn.initializers.lecun_normal(),
}

Layer = Callable[[Array], Array]
Path = tuple[str, ...]  # of a layer in the parameters, such as ("Conv_0",)

_ACTIVATION = Contract("Agent.activation", "take (x, layers), and return an array of x's shape")
_DENSE = Contract("Agent.dense_layer", "take (units, layers), and return a Flax layer")


@dataclass
class Record:
    """What one pass through the network has met so far."""

    activations: dict[str, Array] = field(default_factory=dict)
    activated: dict[str, Array] = field(default_factory=dict)  # those that `activate` gave
    # Each array that was multiplied unit by unit, as by IQN's embedding, and the product.
    scaled: list[tuple[Array, Array]] = field(default_factory=list)

    def unused(self, name: str) -> str:
        """A name that comes again, as when a torso calls another twice, gets a number."""
        return f"{name}_{len(self.activations) + 1}" if name in self.activations else name


@dataclass(frozen=True)
class Layers:
    """Makes layers whose products are taken in `precision`. Their parameters are float32 either way."""

    kernel_init: Initializer
    precision: Precision = "float32"
    training: bool = False  # True for the online network within an update
    exploring: bool = False  # False in evaluation and for the probe
    activation: "Activation | None" = None
    dense_layer: "DenseLayer | None" = None
    record: Record = field(default_factory=Record)

    def dense(self, units: int) -> Layer:
        """For inputs [rows, features]. Sums and outputs are float32."""
        if self.dense_layer is not None:
            layer: Layer = _DENSE.call(self.dense_layer, units, replace(self, dense_layer=None))[0]
            return layer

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

    def activate(self, name: str, x: Array) -> Array:
        """Applies the agent's activation to the outputs of the last layer, and keeps the result."""
        name = self.record.unused(name)
        if self.activation is None:
            activated = nn.relu(x)
        else:
            activated, _ = _ACTIVATION.call(self.activation, x, self)
            _ACTIVATION.require_shape(self.activation, activated, x.shape)
        self.record.activated[name] = activated
        return self.keep(name, activated)

    def keep(self, name: str, x: Array) -> Array:
        """Names `x` [rows, ...] as a layer, for losses, the probe and `Run.features`. Returns it."""
        self.record.activations[self.record.unused(name)] = x
        return x


Activation = Callable[[Array, Layers], Array]
DenseLayer = Callable[[int, Layers], Layer]
