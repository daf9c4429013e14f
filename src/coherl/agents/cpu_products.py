"""The network's large products, written so that they and their gradients reach a CPU's fastest routines."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from coherl.backend import compiling

Precision = Literal["float32", "bfloat16"]

_FEW_ROWS = 64


def multiply(left: Array, right: Array, precision: Precision, axes: str = "ij,jk->ik") -> Array:
    """A product of two matrices that are first rounded to `precision`, summed in float32."""
    # The same numbers, sooner than by emulation.
    if precision == "bfloat16" and not compiling.cpu_has_bfloat16():
        left, right = (jax.lax.reduce_precision(x.astype(jnp.float32), 8, 7) for x in (left, right))
    else:
        left, right = left.astype(precision), right.astype(precision)
    return jnp.einsum(axes, left, right, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def dense(x: Array, kernel: Array, precision: Precision) -> Array:
    """[R, U] from `x` [R, F] and `kernel` [F, U]. The barriers keep the compiler from undoing the transposes."""
    if _streams_kernel(x, kernel, precision):
        return multiply(_transposed(x), kernel, precision, "fr,fu->ru")
    return multiply(x, kernel, precision)


def _dense_backward(
    precision: Precision, operands: tuple[Array, Array], slopes: Array
) -> tuple[Array, Array]:
    x, kernel = operands
    if _streams_kernel(x, kernel, precision):
        by_x = jax.lax.optimization_barrier(multiply(kernel, slopes, precision, "fu,ru->fr")).T
        return by_x, multiply(_transposed(x), slopes, precision)
    by_kernel = jax.lax.optimization_barrier(multiply(_transposed(slopes), x, precision))
    return multiply(slopes, kernel, precision, "ru,fu->rf"), _transposed(by_kernel)


def _streams_kernel(x: Array, kernel: Array, precision: Precision) -> bool:
    """The usual routine repacks the kernel, which a few rows do not repay. But only it has bfloat16 instructions."""
    if precision == "bfloat16" and compiling.cpu_has_bfloat16():
        return False
    return 1 < len(x) <= _FEW_ROWS and kernel.size > 2**20


def _transposed(matrix: Array) -> Array:
    """Flattening writes it out row by row.

    The compiler would otherwise only relabel the axes. The optimizer then reads in strides, and a product in bfloat16
    falls back to float32.
    """
    return jax.lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])


@jax.custom_vjp
def pairwise(x: Array, y: Array) -> Array:
    """[B, N, F] elementwise products of each row of `x` [B, F] with each row of `y` [N, F]."""
    # Otherwise each is computed anew for every row of the other.
    x, y = jax.lax.optimization_barrier((x, y))
    return x[:, None, :] * y


def _pairwise_backward(operands: tuple[Array, Array], slopes: Array) -> tuple[Array, Array]:
    x, y = operands
    return _weighted_sum(slopes, y, axis=1), _weighted_sum(slopes, x, axis=0)


def _weighted_sum(slopes: Array, weights: Array, axis: int) -> Array:
    """The sum over i of slice i of `slopes` along `axis` times `weights[i]` [F]. `sum` takes several times as long."""

    def add(i: Array, total: Array) -> Array:
        return (
            total
            + jax.lax.dynamic_index_in_dim(slopes, i, axis, keepdims=False)
            * jnp.asarray(weights)[i]
        )

    zeros = jnp.zeros((slopes.shape[1 - axis], slopes.shape[2]), slopes.dtype)
    # More slices at once collide in the cache.
    return jax.lax.fori_loop(0, len(weights), add, zeros, unroll=4)


dense.defvjp(
    lambda x, kernel, precision: (dense(x, kernel, precision), (x, kernel)), _dense_backward
)
pairwise.defvjp(lambda x, y: (pairwise(x, y), (x, y)), _pairwise_backward)
