"""The hand-written gradients, against NumPy."""

import re

import jax
import numpy as np
import pytest

from coherl.agents import products
from coherl.backend import compiling


@pytest.mark.parametrize(
    ("precision", "is_native"), [("float32", False), ("bfloat16", False), ("bfloat16", True)]
)
@pytest.mark.parametrize(("rows", "features"), [(1, 5), (70, 5), (3, 2**17)])
def test_dense(monkeypatch, rows, features, precision, is_native):
    monkeypatch.setattr(compiling, "cpu_has_bfloat16", lambda: is_native)
    rng, shapes = np.random.default_rng(0), ((rows, features), (features, 9), (rows, 9))
    given = [rng.standard_normal(shape, np.float32) for shape in shapes]

    @compiling.jit(static=0)
    def with_gradients(x, kernel, slopes):
        product, backward = jax.vjp(
            lambda x, kernel: products.dense(x, kernel, precision), x, kernel
        )
        return product, *backward(slopes)

    x, kernel, slopes = (
        array.astype(jax.numpy.dtype(precision)).astype(np.float64) for array in given
    )
    for ours, expected in zip(
        with_gradients(*given), (x @ kernel, slopes @ kernel.T, x.T @ slopes), strict=True
    ):
        assert ours.dtype == np.float32
        # Rounding to bfloat16 gives 2e-3.
        assert np.linalg.norm(ours - expected) < 2e-5 * np.linalg.norm(expected)


@pytest.mark.skipif(not compiling.cpu_has_bfloat16(), reason="needs bfloat16 instructions")
@pytest.mark.parametrize("rows", [32, 2048])
def test_the_cpus_compiler_keeps_all_three_products_in_bfloat16(rows):
    @compiling.jit(static=0)
    def with_gradients(x, kernel, slopes):
        product, backward = jax.vjp(lambda *pair: products.dense(*pair, "bfloat16"), x, kernel)
        return product, *backward(slopes)

    shapes = [
        jax.ShapeDtypeStruct(shape, np.float32)
        for shape in ((rows, 7744), (7744, 512), (rows, 512))
    ]
    with jax.default_device(jax.devices("cpu")[0]):
        text = with_gradients.for_platform("cpu").lower(*shapes).compile().as_text()
    types = dict(re.findall(r"(%\S+) = (\w+)\[", text))
    operands = re.findall(r" dot\((%\S+), (%\S+)\)", text)
    assert [(types[left], types[right]) for left, right in operands] == [("bf16", "bf16")] * 3


@pytest.mark.parametrize(
    ("image", "window"), [((10, 10, 4), (3, 3)), ((5, 7, 1), (2, 4)), ((3, 3, 2), (3, 3))]
)
def test_convolve_is_the_librarys_convolution(image, window):
    rng = np.random.default_rng(0)
    given = [
        rng.integers(-3, 4, shape).astype(np.float32)
        for shape in ((2, *image), (*window, image[2], 5))
    ]
    layout = "NHWC", "HWIO", "NHWC"

    def library(*pair):
        return jax.lax.conv_general_dilated(*pair, (1, 1), "VALID", dimension_numbers=layout)

    def with_gradients(function):
        product, backward = jax.vjp(function, *given)
        return product, *backward(product)

    ours, expected = jax.jit(
        lambda: [*map(with_gradients, (lambda *pair: products.convolve(*pair, "float32"), library))]
    )()
    assert all(map(np.array_equal, ours, expected))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_dense_on_an_accelerator(precision):
    rng = np.random.default_rng(0)
    given = [rng.standard_normal(shape, np.float32) for shape in ((70, 5), (5, 9), (70, 9))]
    with compiling.targeting("gpu"):
        product, backward = jax.vjp(
            lambda x, kernel: products.dense(x, kernel, precision), *given[:2]
        )
    by_x, by_kernel = backward(given[2])
    x, kernel, slopes = (
        array.astype(jax.numpy.dtype(precision)).astype(np.float64) for array in given
    )
    np.testing.assert_allclose(product, x @ kernel, atol=1e-5)
    np.testing.assert_allclose(by_kernel, x.T @ slopes, atol=1e-5)
    np.testing.assert_allclose(
        by_x, slopes @ kernel.T, atol=1e-5, rtol=2**-8 if precision == "bfloat16" else 0
    )


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("rows", [1, 32, 45])
def test_pairwise(rows, backend):
    rng = np.random.default_rng(0)
    x, y, slopes = (
        rng.integers(-3, 4, shape).astype(np.float32) for shape in ((rows, 5), (3, 5), (rows, 3, 5))
    )

    @jax.jit
    def with_gradients(x, y, slopes):
        with compiling.targeting(backend):
            product, backward = jax.vjp(products.pairwise, x, y)
        return product, *backward(slopes)

    expected = (
        np.einsum("bf,nf->bnf", x, y),
        np.einsum("bnf,nf->bf", slopes, y),
        np.einsum("bnf,bf->nf", slopes, x),
    )
    assert all(map(np.array_equal, with_gradients(x, y, slopes), expected))
