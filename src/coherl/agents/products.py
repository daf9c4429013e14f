"""The network's large products. An accelerator takes them as written here, and a CPU from `cpu_products`."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from coherl.agents import cpu_products
from coherl.agents.cpu_products import Precision
from coherl.backend import compiling


def dense(x: Array, kernel: Array, precision: Precision) -> Array:
    """[R, U] from `x` [R, F] and `kernel` [F, U], which are first rounded to `precision`. Sums are float32."""
    if compiling.for_cpu():
        return cpu_products.dense(x, kernel, precision)
    return x @ kernel if precision == "float32" else _in_bfloat16(x.astype(jnp.bfloat16), kernel)


def pairwise(x: Array, y: Array) -> Array:
    """[B, N, F] elementwise products of each row of `x` [B, F] with each row of `y` [N, F]."""
    return cpu_products.pairwise(x, y) if compiling.for_cpu() else _pairwise(x, y)


def norm(arrays: Any) -> Array:
    """Of all the numbers in a tree of arrays."""
    leaves = jax.tree.leaves(arrays)
    if not compiling.for_cpu():  # a sum for each array would be a launch for each
        leaves = [jnp.concatenate([x.ravel() for x in leaves])]
    # Without the barrier, a CPU writes the squares out to share them with Adam.
    return jnp.sqrt(sum(jnp.sum(x * compiling.cpu_barrier(x)) for x in leaves))


def convolve(images: Array, kernel: Array, precision: Precision) -> Array:
    """[B, H', W', U] from `images` [B, H, W, C] and `kernel` [h, w, C, U], unpadded, as one product over patches."""
    height, width = (images.shape[axis + 1] - kernel.shape[axis] + 1 for axis in (0, 1))
    shifts = itertools.product(*map(range, kernel.shape[:2]))
    patches = jnp.concatenate([images[:, i : i + height, j : j + width] for i, j in shifts], axis=3)
    product = dense(
        patches.reshape(-1, patches.shape[3]), kernel.reshape(-1, kernel.shape[3]), precision
    )
    return product.reshape(len(images), height, width, -1)


@jax.custom_vjp
def _in_bfloat16(x: Array, kernel: Array) -> Array:
    """JAX's own gradient would leave the slopes in float32, and so take two of the three products in it."""
    return jnp.matmul(x, kernel.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


def _in_bfloat16_backward(operands: tuple[Array, Array], slopes: Array) -> tuple[Array, Array]:
    x, kernel, slopes = (array.astype(jnp.bfloat16) for array in (*operands, slopes))
    return slopes @ kernel.T, jnp.matmul(x.T, slopes, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _pairwise(x: Array, y: Array) -> Array:
    """For JAX's own gradient, a GPU first writes out the slopes transposed, which is 63 MB in IQN's update."""
    return x[:, None, :] * y


def _pairwise_backward(operands: tuple[Array, Array], slopes: Array) -> tuple[Array, Array]:
    x, y = operands
    by_x = functools.reduce(jnp.add, (slopes[:, n] * y[n] for n in range(len(y))))
    by_y = functools.reduce(jnp.add, (slopes[b] * x[b] for b in range(len(x))))
    return by_x, by_y


_in_bfloat16.defvjp(lambda x, kernel: (_in_bfloat16(x, kernel), (x, kernel)), _in_bfloat16_backward)
_pairwise.defvjp(lambda x, y: (_pairwise(x, y), (x, y)), _pairwise_backward)
