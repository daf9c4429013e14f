"""`value_fit`, against closed forms and against NumPy's least squares."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from coherl import UserError, probe
from coherl.data import steps
from coherl.data.rows import CUT, FINAL, FIRST, TERMINAL


def test_a_table_misses_the_states_that_it_has_not_seen():
    states, sizes = 400, np.array([100, 400, 1000])
    fit = probe.value_fit(np.eye(states), np.full(states, 3.0), sizes, draws=21)
    assert fit.approximation == pytest.approx(0, abs=1e-20)
    np.testing.assert_allclose(fit.estimation, 9 * (1 - 1 / states) ** sizes, rtol=0.08)


def test_a_table_averages_the_noise_of_each_state():
    fit = probe.value_fit(np.eye(200), np.arange(200), 10**9, noise=2.0, draws=21)
    assert fit.estimation[0] == pytest.approx(4 * 200 / 10**9, rel=0.08)


@pytest.mark.parametrize("noise", [0.0, 2.0])
def test_gaussian_features(noise):
    rng, k = np.random.default_rng(0), 20
    features = rng.standard_normal((20_000, k)) @ rng.standard_normal((k, k))
    values = features @ rng.standard_normal(k) + 0.5 * rng.standard_normal(len(features))
    fit = probe.value_fit(features, values, (100, 1000), noise=noise, draws=201)
    assert fit.approximation == pytest.approx(0.25, rel=0.03)
    for n, gap in zip(fit.samples, fit.estimation, strict=True):  # Hotelling's distribution
        median = k / (n - k + 1) * stats.f.median(k, n - k + 1)
        assert gap == pytest.approx((0.25 + noise**2) * median, rel=0.1)


@pytest.mark.parametrize("n", [5, 30, 300, 20_000])
def test_fits_have_the_minimum_norm_whatever_the_rank(n):
    rng = np.random.default_rng(0)
    features = np.maximum(rng.standard_normal((5000, 24)) - np.linspace(0, 3.2, 24), 0)
    features = np.c_[features * np.geomspace(1, 30, 24), features[:, 0], np.zeros(5000)]
    values = rng.standard_normal(5000) + features[:, 1]
    best = features @ np.linalg.lstsq(features, values)[0]
    counts = np.random.default_rng([7, n]).multinomial(n, np.full(5000, 1 / 5000))
    rows = np.repeat(np.arange(5000), counts)
    sampled = features @ np.linalg.lstsq(features[rows], values[rows])[0]
    fit = probe.value_fit(iter(np.split(features, 5)), values, n, draws=1, seed=7)
    assert fit.approximation == pytest.approx(np.mean((best - values) ** 2), rel=1e-9)
    assert fit.estimation[0] == pytest.approx(np.mean((sampled - best) ** 2), rel=1e-6)


def test_features_of_zeros_fit_nothing():
    fit = probe.value_fit(np.zeros((4, 9)), [1, 1, 3, 3])
    assert (fit.approximation, fit.estimation.tolist()) == (5, [0, 0])


@pytest.mark.parametrize(
    ("values", "keywords", "words"),
    [
        ([1, 2], {}, r"need values \[3\]"),
        ([1, np.nan, 2], {}, "Value 1 is NaN"),
        (["a", "b", "c"], {}, "real numbers"),
        ([1, 2, 3], {"samples": (0,)}, "samples must"),
        ([1, 2, 3], {"samples": 2.5}, "samples must"),
        ([1, 2, 3], {"draws": 0}, "draws must"),
        ([1, 2, 3], {"noise": -1}, "noise must"),
    ],
)
def test_bad_input_is_named(values, keywords, words):
    with pytest.raises(UserError, match=words):
        probe.value_fit(np.eye(3), values, **keywords)


def test_it_loads_no_jax():
    code = "import sys; from coherl import probe; probe.value_fit([[1.0]], [1.0]); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("gamma", [0.0, 0.5, 1.0])
def test_returns_are_known_to_an_end_or_far_from_a_cut(gamma):
    rng, flags, rewards, expected = np.random.default_rng(0), [], [], []
    for end in rng.choice([TERMINAL, CUT, CUT | FINAL], 30):
        own = rng.normal(size=rng.integers(2, 20))
        own_flags = [FIRST, *[0] * (len(own) - 2), end]
        earned = own[:-1] if end & FINAL else own
        for t in range(len(earned)):
            is_known = end == TERMINAL or gamma ** (len(earned) - t) <= 0.01
            total = sum(gamma**k * reward for k, reward in enumerate(earned[t:]))
            expected.append((len(flags) + t, total if is_known else np.nan))
        flags, rewards = [*flags, *own_flags], [*rewards, *own]
    rows, returns = map(np.array, zip(*expected[::2], strict=True))
    found = steps.discounted_returns(np.array(rewards), np.uint8(flags), rows, gamma)
    np.testing.assert_allclose(found, returns, atol=1e-12)
