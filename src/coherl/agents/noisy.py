"""Noisy layers with factored noise (Fortunato et al. 2018), for `Agent.dense_layer`."""

import functools
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from coherl.agents import products
from coherl.agents.layers import Layer, Layers
from coherl.agents.products import Precision
from coherl.backend import compiling
from coherl.support import ranges

_FEW_ROWS = 8  # for so few, a second product is cheaper than writing out the noisy kernel


@dataclass(frozen=True)
class Noisy:
    """Each pass through the network draws noise that its rows share. Evaluation and the probe have none."""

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
