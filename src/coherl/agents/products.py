"""The network's large products, written so that they and their gradients reach a device's fastest routines."""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from coherl.backend import compiling

Precision = Literal["float32", "bfloat16"]
Pair = tuple[Array, Array]  # two operands, or the gradients by them

_FEW_ROWS = 64
_is_plain = contextvars.ContextVar("is_plain", default=False)


@contextlib.contextmanager
def any_derivatives() -> Iterator[None]:
    """What is traced in the block has JAX's own derivatives. Ours are faster, but allow no `jvp` and no Hessian."""
    token = _is_plain.set(True)
    try:
        yield
    finally:
        _is_plain.reset(token)


def _chosen(product: jax.custom_vjp) -> Any:
    return product.fun if _is_plain.get() else product


def dense(x: Array, kernel: Array, precision: Precision) -> Array:
    """[R, U] from `x` [R, F] and `kernel` [F, U], which are first rounded to `precision`. Sums are float32."""
    if compiling.for_cpu():
        return _chosen(_cpu_dense)(x, kernel, precision)
    if precision == "float32":
        return x @ kernel
    return _chosen(_in_bfloat16)(x.astype(jnp.bfloat16), kernel)


def pairwise(x: Array, y: Array) -> Array:
    """[B, N, F] elementwise products of each row of `x` [B, F] with each row of `y` [N, F]."""
    return _chosen(_cpu_pairwise if compiling.for_cpu() else _pairwise)(x, y)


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


def _in_bfloat16_backward(operands: Pair, slopes: Array) -> Pair:
    x, kernel, slopes = (array.astype(jnp.bfloat16) for array in (*operands, slopes))
    return slopes @ kernel.T, jnp.matmul(x.T, slopes, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _pairwise(x: Array, y: Array) -> Array:
    """For JAX's own gradient, a GPU first writes out the slopes transposed, which is 63 MB in IQN's update."""
    return x[:, None, :] * y


def _pairwise_backward(operands: Pair, slopes: Array) -> Pair:
    x, y = operands
    by_x = functools.reduce(jnp.add, (slopes[:, n] * y[n] for n in range(len(y))))
    by_y = functools.reduce(jnp.add, (slopes[b] * x[b] for b in range(len(x))))
    return by_x, by_y


def _multiply(left: Array, right: Array, precision: Precision, axes: str = "ij,jk->ik") -> Array:
    """A product of two matrices that are first rounded to `precision`, summed in float32."""
    # The same numbers, sooner than by emulation.
    if precision == "bfloat16" and not compiling.cpu_has_bfloat16():
        left, right = (jax.lax.reduce_precision(x.astype(jnp.float32), 8, 7) for x in (left, right))
    else:
        left, right = left.astype(precision), right.astype(precision)
    return jnp.einsum(axes, left, right, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _cpu_dense(x: Array, kernel: Array, precision: Precision) -> Array:
    """The barriers keep the compiler from undoing the transposes."""
    if _streams_kernel(x, kernel, precision):
        return _multiply(_transposed(x), kernel, precision, "fr,fu->ru")
    return _multiply(x, kernel, precision)


def _cpu_dense_backward(precision: Precision, operands: Pair, slopes: Array) -> Pair:
    x, kernel = operands
    if _streams_kernel(x, kernel, precision):
        by_x = jax.lax.optimization_barrier(_multiply(kernel, slopes, precision, "fu,ru->fr")).T
        return by_x, _multiply(_transposed(x), slopes, precision)
    by_kernel = jax.lax.optimization_barrier(_multiply(_transposed(slopes), x, precision))
    return _multiply(slopes, kernel, precision, "ru,fu->rf"), _transposed(by_kernel)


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
def _cpu_pairwise(x: Array, y: Array) -> Array:
    """Without the barrier, each is computed anew for every row of the other."""
    x, y = jax.lax.optimization_barrier((x, y))
    return x[:, None, :] * y


def _cpu_pairwise_backward(operands: Pair, slopes: Array) -> Pair:
    x, y = operands
    return _weighted_sum(slopes, y, axis=1), _weighted_sum(slopes, x, axis=0)


def _weighted_sum(slopes: Array, weights: Array, axis: int) -> Array:
    """The sum over i of slice i of `slopes` along `axis` times `weights[i]` [F]. `sum` takes several times as long."""

    def add(i: Array, total: Array) -> Array:
        one = jax.lax.dynamic_index_in_dim(slopes, i, axis, keepdims=False)
        return total + one * jnp.asarray(weights)[i]

    zeros = jnp.zeros((slopes.shape[1 - axis], slopes.shape[2]), slopes.dtype)
    # More slices at once collide in the cache.
    return jax.lax.fori_loop(0, len(weights), add, zeros, unroll=4)


def _define_gradient(product: jax.custom_vjp, backward: Any) -> None:
    product.defvjp(lambda x, y, *static: (product(x, y, *static), (x, y)), backward)


_define_gradient(_in_bfloat16, _in_bfloat16_backward)
_define_gradient(_pairwise, _pairwise_backward)
_define_gradient(_cpu_dense, _cpu_dense_backward)
_define_gradient(_cpu_pairwise, _cpu_pairwise_backward)
