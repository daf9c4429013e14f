import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from coherl import losses

value_and_gradient = jax.jit(jax.value_and_grad(losses.feature_penalty))
FEATURES = np.random.default_rng(0).random((32, 512), np.float32)


@pytest.mark.parametrize("scale", [0.0, 0.01, 1.0, 1e3, 1e6, 1e15])
def test_value_and_gradient_match_the_formula(scale):
    features = FEATURES * np.float32(scale)
    norms = (np.float64(features) ** 2).sum(axis=1)
    value, gradient = value_and_gradient(features)
    assert value == pytest.approx(special.logsumexp(norms), rel=1e-5)
    np.testing.assert_allclose(
        gradient, 2 * features * special.softmax(norms)[:, None], rtol=1e-3, atol=1e-6
    )


@pytest.mark.parametrize("features", [FEATURES * 1e30, jnp.asarray(FEATURES * 1000, jnp.float16)])
def test_finite_even_where_the_squares_overflow(features):
    assert all(np.isfinite(part).all() for part in value_and_gradient(features))
