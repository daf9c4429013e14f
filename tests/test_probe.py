import json
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from coherl import probe
from coherl.errors import UserError


def relu(rows, units, seed=0):
    return np.maximum(np.random.default_rng(seed).normal(size=(rows, units)), 0)


def low_rank():
    rng = np.random.default_rng(1)
    return (rng.normal(size=(9000, 30)) @ rng.normal(size=(30, 64)) * 100).astype(np.float32)


def rare_unit():
    features = relu(2048, 64).astype(np.float32)
    features[:, 7] = 0
    features[5, 7] = 0.01
    return features


CASES = {
    "relu": (relu(9000, 64), 64),  # several blocks, the last one short
    "rank-deficient": (low_rank(), 30),
    "repeated and dead units": (np.hstack([relu(500, 8), relu(500, 8), np.zeros((500, 4))]), 8),
    "badly scaled": (relu(5000, 6) * [1e4, 1e2, 1, 0.5, 1e-3, 1e-9], 4),
    "one-hot": (np.eye(10)[np.arange(4100) % 10], 10),
    "square": (np.eye(12), 12),
    "one rare unit": (rare_unit(), 64),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_an_svd(case):
    features, rank = CASES[case]
    left, values, _ = np.linalg.svd(features.astype(np.float64), full_matrices=False)
    leverage = (left[:, :rank] ** 2).sum(axis=1)
    result = probe.effective_dimension(features)
    assert result.rank == rank
    np.testing.assert_allclose(result.leverage, leverage, rtol=1e-7, atol=1e-12)
    assert result.d_eff == pytest.approx(len(features) * leverage.max(), rel=1e-7)
    assert result.coherence == pytest.approx(result.d_eff / rank)
    absolute = values >= 1e-5
    assert result.rank_absolute == absolute.sum()
    assert result.d_eff_absolute == pytest.approx(len(features) * (left[:, absolute] ** 2).sum(axis=1).max(), rel=1e-4)


def test_closed_forms():
    assert probe.effective_dimension(np.ones((50, 1))).d_eff == pytest.approx(1)
    assert probe.effective_dimension(np.eye(50)[:, :1]).d_eff == pytest.approx(50)
    assert probe.effective_dimension(CASES["one-hot"][0]).coherence == pytest.approx(1)


def test_a_rare_unit_sets_the_maximum_but_not_the_sturdier_values():
    summary = probe.effective_dimension(rare_unit()).summary()
    assert summary["d_eff_fraction"] == pytest.approx(1)
    assert (summary["rare_units"], summary["dead_units"]) == (1, 0)
    assert summary["leverage_p99"] < 0.1
    assert summary["d_eff_ridge"] < 200


def test_the_ridge_value_matches_its_formula():
    features = relu(300, 8) * np.logspace(0, -3, 8)
    gram = features.T @ features
    hat = features @ np.linalg.solve(gram + 1e-3 * np.trace(gram) / 8 * np.eye(8), features.T)
    assert probe.effective_dimension(features).d_eff_ridge == pytest.approx(300 * hat.diagonal().max())


@pytest.mark.parametrize("scale", [1e-200, 1e-12, 1e12, 1e200])
def test_scale_changes_nothing_but_the_absolute_rank(scale):
    plain, scaled = (probe.effective_dimension(relu(200, 8) * factor) for factor in (1, scale))
    assert (scaled.rank, scaled.d_eff, scaled.d_eff_ridge) == pytest.approx((8, plain.d_eff, plain.d_eff_ridge))
    assert scaled.rank_absolute == (8 if scale > 1 else 0)


def test_the_cutoff_is_a_setting():
    assert probe.effective_dimension(CASES["badly scaled"][0], cutoff=1e-8).rank == 5


def test_collapsed_features_have_rank_zero():
    summary = probe.effective_dimension(np.zeros((20, 4))).summary()
    assert (summary["rank"], summary["d_eff"], summary["coherence"], summary["dead_units"]) == (0, 0, None, 4)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_takes_jax_arrays(dtype):
    features = jnp.asarray(relu(100, 5), dtype)
    assert probe.effective_dimension(features).d_eff == probe.effective_dimension(np.float64(features)).d_eff


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (np.ones((3, 8)), "3 states for 8 features"),
        (np.ones(8), "shape"),
        (np.ones((0, 8)), "non-empty"),
        (np.ones((8, 2), complex), "real numbers"),
        (np.array([[1.0], [np.nan]]), "Row 1 .* NaN"),
        (np.array([[np.inf], [1.0]]), "Row 0 .* infinity"),
    ],
)
def test_bad_features(features, message):
    with pytest.raises(UserError, match=message):
        probe.effective_dimension(features)


def test_importing_loads_neither_jax_nor_the_emulator():
    code = "import sys; from coherl import probe; print({'jax', 'ale_py', 'gymnasium'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_command_on_a_file(coherl, tmp_path):
    np.save(tmp_path / "features.npy", CASES["one-hot"][0])
    result = json.loads(coherl("probe", tmp_path / "features.npy", "--json").out)
    assert [result[name] for name in ("d_eff", "rank", "coherence", "states")] == pytest.approx([10, 10, 1, 4100])
    assert json.loads(coherl("probe", tmp_path / "features.npy", "--json", "--states", 99).out)["states"] == 99
    (tmp_path / "cut.npy").write_bytes((tmp_path / "features.npy").read_bytes()[:999])
    assert "not a whole .npy" in coherl("probe", tmp_path / "cut.npy", status=2).err
