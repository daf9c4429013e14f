"""`Layers`, with which the parts of a network make their layers and name their activations; and noisy layers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer

from coherl.agents import products
from coherl.agents.products import Precision
from coherl.backend import compiling
from coherl.errors import require
from coherl.support import ranges
from coherl.support.contracts import Contract

INITIALIZERS = {
    "glorot": nn.initializers.xavier_uniform(),
    "fan_in": nn.initializers.variance_scaling(3**-0.5, "fan_in", "uniform"),
    "he": nn.initializers.he_normal(),
    "lecun": nn.initializers.lecun_normal(),
}

Layer = Callable[[Array], Array]
Path = tuple[str, ...]  # of a layer in the parameters, such as ("Conv_0",)

_ACTIVATION = Contract("Agent.activation", "x, layers", "an array of x's shape")
_DENSE = Contract("Agent.dense_layer", "units, layers", "a Flax layer with so many units")
_FEW_ROWS = 8  # for so few, a second product is cheaper than writing out the noisy kernel


@dataclass
class Record:
    """What one pass through the network has met so far."""

    activations: dict[str, Array] = field(default_factory=dict)
    activated: dict[str, Array] = field(default_factory=dict)  # those that `activate` gave
    # Each array that was multiplied unit by unit, as by IQN's embedding, and the product.
    scaled: list[tuple[Array, Array]] = field(default_factory=list)
    # [B, ...] by name: what the pass goes on from, in place of that layer's own activations.
    replacing: dict[str, Array] = field(default_factory=dict)

    def unused(self, name: str) -> str:
        """A name that comes again, as when a torso calls another twice, gets a number."""
        return f"{name}_{len(self.activations) + 1}" if name in self.activations else name


@dataclass(frozen=True)
class Layers:
    """What each part of a network is given, to make its layers and to name its activations.

    A torso's hidden layer is `layers.activate("hidden", layers.dense(64)(x))`. Any Flax layer
    works too, but only those made here follow `Agent.initializer` and `Agent.precision`.

    Attributes:
        training: True for the online network within an update. Give it to BatchNorm and Dropout.
        exploring: False in evaluation and for the probe. It is for noise that belongs to acting.
    """

    kernel_init: Initializer
    precision: Precision = "float32"  # of the products; the weights are float32 either way
    training: bool = False
    exploring: bool = False
    activation: "Activation | None" = None
    dense_layer: "DenseLayer | None" = None
    padding: str = "SAME"
    record: Record = field(default_factory=Record)

    def dense(self, units: int) -> Layer:
        """A layer from [rows, any] to [rows, units], in float32."""

        def product(x: Array, kernel: Array, *_: object, **__: object) -> Array:
            return products.dense(x, kernel, self.precision)

        if (part := self.dense_layer) is None:
            return nn.Dense(units, kernel_init=self.kernel_init, dot_general=product)
        layer, _ = _DENSE.call(part, units, replace(self, dense_layer=None))
        return lambda x: _DENSE.checked(part, _DENSE.run(part, layer, x), (*x.shape[:-1], units))

    def conv(self, channels: int, size: int, stride: int = 1, padding: str = "SAME") -> nn.Conv:
        """A layer from [B, H, W, any] to [B, H / stride, W / stride, channels], rounded up, or less if 'VALID'."""
        window, init = (size, size), self.kernel_init
        return nn.Conv(channels, window, stride, padding, dtype=self.precision, kernel_init=init)

    def small_conv(self, channels: int, size: int) -> nn.Conv:
        """Unpadded, with stride 1. On a few input channels it is several times faster than `conv`."""

        def product(images: Array, kernel: Array, *_: object, **__: object) -> Array:
            return products.convolve(images, kernel, self.precision)

        return nn.Conv(
            channels, (size, size), kernel_init=self.kernel_init, conv_general_dilated=product
        )

    def activate(self, name: str, x: Array) -> Array:
        """Applies the agent's activation to a layer's outputs `x` [rows, ..., units], and keeps the result."""
        name = self.record.unused(name)
        if self.activation is None:
            activated = nn.relu(x)
        else:
            activated, _ = _ACTIVATION.array(self.activation, x, self, shape=x.shape)
        self.record.activated[name] = activated
        return self.keep(name, activated)

    def keep(self, name: str, x: Array) -> Array:
        """Names `x` [rows, ...] as a layer, for losses, the probe and `Run.features`. Returns it."""
        name = self.record.unused(name)
        if (given := self.record.replacing.get(name)) is not None:
            fits = given.shape[1:] == x.shape[1:]
            require(fits, f"A row of {name!r} is {list(x.shape[1:])}, not {list(given.shape[1:])}.")
            x = jnp.repeat(given, len(x) // len(given), axis=0)  # IQN has a row for each level
        self.record.activations[name] = x
        return x


Activation = Callable[[Array, Layers], Array]
DenseLayer = Callable[[int, Layers], Layer]


@dataclass(frozen=True)
class Noisy:
    """Fortunato et al. 2018. Each pass draws factored noise that its rows share. Evaluation and the probe have none."""

    sigma: float = 0.1  # the noise starts at sigma / sqrt(fan-in)

    def __post_init__(self) -> None:
        ranges.at_least(self, sigma=0)

    def __call__(self, units: int, layers: Layers) -> Layer:
        return NoisyDense(units, self.sigma, layers.precision, layers.exploring)


class NoisyDense(nn.Module):
    units: int
    sigma: float
    precision: Precision
    has_noise: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        rows, fan_in = x.shape
        bound = fan_in**-0.5
        uniform = functools.partial(jax.random.uniform, minval=-bound, maxval=bound)
        constant = nn.initializers.constant(self.sigma * bound)
        kernel = self.param("kernel", uniform, (fan_in, self.units))
        bias = self.param("bias", uniform, (self.units,))
        kernel_sigma = self.param("kernel_sigma", constant, kernel.shape)
        bias_sigma = self.param("bias_sigma", constant, bias.shape)
        product = functools.partial(products.dense, precision=self.precision)
        if not self.has_noise:
            return product(x, kernel) + bias

        of_inputs, of_units = factors(self.make_rng("noise"), fan_in, self.units)
        bias = bias + bias_sigma * of_units
        if rows <= _FEW_ROWS:
            return product(x, kernel) + product(x * of_inputs, kernel_sigma) * of_units + bias
        return product(x, kernel + kernel_sigma * jnp.outer(of_inputs, of_units)) + bias


def factors(key: Array, fan_in: int, units: int) -> tuple[Array, Array]:
    """[fan_in] and [units] signed roots of normal draws. A weight's noise is the product of its two."""
    normal = jax.random.normal(key, (fan_in + units,))
    # Without the barrier, a CPU may work a factor out anew for each weight.
    roots = compiling.cpu_barrier(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)))
    return roots[:fan_in], roots[fan_in:]
