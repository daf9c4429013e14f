import warnings

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coherl import dimension, probe, theory
from coherl.errors import UserError
from coherl.probe import matrix, measuring

pytestmark = pytest.mark.filterwarnings(
    "ignore::coherl.probe.ProbeWarning", "error::RuntimeWarning"
)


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


def late_unit():
    features = relu(9000, 12)
    features[:5000, [0, 4]] = features[:, 9] = features[4000:, 6] = 0
    return features


CASES = {
    "units that wake up or die in a later block": (late_unit(), 11),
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
    assert result.d_eff_absolute == pytest.approx(
        len(features) * (left[:, absolute] ** 2).sum(axis=1).max(), rel=1e-4
    )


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
    assert probe.effective_dimension(features).d_eff_ridge == pytest.approx(
        300 * hat.diagonal().max()
    )


@pytest.mark.parametrize("scale", [1e-200, 1e-12, 1e12, 1e200])
def test_scale_changes_nothing_but_the_absolute_values(scale):
    plain, scaled = (probe.effective_dimension(relu(200, 8) * factor) for factor in (1, scale))
    assert (scaled.rank, scaled.d_eff, scaled.d_eff_ridge) == pytest.approx(
        (8, plain.d_eff, plain.d_eff_ridge)
    )
    assert (
        scaled.srank,
        scaled.effective_rank,
        scaled.feature_norm / scale,
        len(scaled.warnings),
    ) == pytest.approx((plain.srank, plain.effective_rank, plain.feature_norm, 0))
    assert scaled.rank_absolute == (8 if scale > 1 else 0)


def test_the_cutoff_is_a_setting():
    assert probe.effective_dimension(CASES["badly scaled"][0], cutoff=1e-8).rank == 5


def test_collapsed_features_have_rank_zero():
    summary = probe.effective_dimension(np.zeros((20, 4))).summary()
    assert (summary["rank"], summary["d_eff"], summary["coherence"], summary["dead_units"]) == (
        0,
        0,
        None,
        4,
    )
    assert [
        summary[name] for name in ("srank", "effective_rank", "feature_norm", "dormant_fraction")
    ] == [0, 0, 0, 1]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_takes_jax_arrays(dtype):
    features = jnp.asarray(relu(100, 5), dtype)
    assert (
        probe.effective_dimension(features).d_eff
        == probe.effective_dimension(np.float64(features)).d_eff
    )


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (np.ones((3, 8)), "3 states for 8 features"),
        (np.ones(8), r"shape \(8,\)"),
        (np.ones((8, 2, 2)), r"shape \(8, 2, 2\)"),
        (None, r"shape \(\)"),
        ([], "non-empty"),
        ([[1.0, 2.0], [1.0]], "equal length"),
        ([["a"], ["b"]], "real numbers"),
        (np.ones((8, 0)), "non-empty"),
        (np.ma.masked_equal(np.eye(3), 0), "masked"),
        (np.full((9, 2), 1e308), "overflow"),
        (np.broadcast_to(1.0, (10**7, 10**6)), "1,000,000 units takes"),
        ("features.npy", "not a path"),
        ({"features": np.eye(2)}, "or a mapping"),
        (np.ones((0, 8)), "non-empty"),
        (np.ones((8, 2), complex), "real numbers"),
        (np.array([[1.0], [np.nan]]), "Row 1 .* NaN, in column 0"),
        (np.array([[np.inf], [1.0]]), "Row 0 .* infinity"),
    ],
)
def test_bad_features(features, message):
    with pytest.raises(UserError, match=message):
        probe.effective_dimension(features)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 12), st.integers(0, 99))
def test_the_spectrum_does_not_depend_on_the_blocks(sizes, units, seed):
    rows = np.maximum(np.random.default_rng(seed).normal(size=(sum(sizes), units)) - 1, 0)
    before = rows.copy()
    found = dimension.spectrum(np.split(rows, np.cumsum(sizes)[:-1]))
    np.testing.assert_array_equal(rows, before)
    np.testing.assert_allclose(found.values, np.linalg.svd(rows, compute_uv=False), atol=1e-12)
    np.testing.assert_allclose(
        found.vectors * found.values**2 @ found.vectors.T, rows.T @ rows, atol=1e-12
    )


def test_directions_far_below_the_cutoff_keep_their_size():
    rng, values = np.random.default_rng(0), np.logspace(0, -11, 12)
    left, right = (np.linalg.qr(rng.normal(size=(rows, 12)))[0] for rows in (9000, 12))
    np.testing.assert_allclose(
        probe.effective_dimension(left * values @ right).singular_values, values, rtol=1e-4
    )


def test_the_other_diagnostics_by_hand():
    # Each unit has 2,000 states to itself, so the singular values are sqrt(2000) times these sizes.
    sizes = np.array([6.0, -3.0, 0.93, 0.04, 0.02, 0.0])
    features = np.tile(np.diag(sizes), (2000, 1))
    summary = probe.effective_dimension(features, next_features=2 * features).summary()
    shares = np.abs(sizes[:5]) / 9.99
    assert summary["srank"] == 3  # 9.93 of 9.99
    assert summary["feature_rank"] == 4  # 0.04 / sqrt(6) is above 0.01, and 0.02 / sqrt(6) is not
    assert summary["effective_rank"] == pytest.approx(np.prod(shares**-shares))
    assert summary["dormant_fraction"] == 3 / 6  # 0.04 is just under 0.025 * 9.99 / 6
    assert summary["feature_norm"] == pytest.approx(9.99 / 6)
    assert summary["feature_dot"] == pytest.approx(2 * np.mean(sizes**2))
    assert probe.effective_dimension(features).summary()["feature_dot"] is None
    assert probe.effective_dimension(np.eye(100)).srank == 99
    with pytest.raises(UserError, match=r"shape \(11999, 6\)"):
        probe.effective_dimension(features, next_features=features[1:])


def test_the_ranks_match_their_definitions_on_a_plain_svd():
    features = np.float32(relu(500, 40) * np.logspace(0, -3, 40))
    values = np.linalg.svd(np.float64(features), compute_uv=False)  # neither centred nor squared
    shares, result = values / values.sum(), probe.effective_dimension(features)
    assert result.srank == next(k for k in range(41) if shares[:k].sum() >= 0.99)
    assert result.feature_rank == np.linalg.matrix_rank(features / np.sqrt(500), tol=0.01)
    assert result.effective_rank == pytest.approx(np.exp(-shares @ np.log(shares)))
    assert len({result.srank, result.feature_rank, result.rank}) == 3


def with_unit(values, rows=2048):
    features = relu(rows, 16)
    features[:, 7] = 0
    features[100 : 100 + len(values), 7] = values
    return features


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (
            with_unit([0.01]),
            "unit 7 fires on 1 of 2,048 states, and alone gives state 100 a leverage of 1,",
        ),
        (
            with_unit([1, 2, 1]),
            "fires on 3 of 2,048 states, and alone gives state 101 a leverage of 0.67",
        ),
        (with_unit([1] * 30, rows=20_000), "fires on 30 of 20,000"),
        # Never exactly 0, as after a GELU.
        (with_unit([1]) + 1e-5 * relu(2048, 16, seed=1), "unit 7 fires on 1 of"),
        (np.hstack([with_unit([1]), np.eye(2048, 2)]), "fires on 1 of 2,048"),
    ],
)
def test_warns_when_a_rare_unit_sets_the_maximum(features, message):
    with pytest.warns(probe.ProbeWarning, match=message):
        assert probe.effective_dimension(features).summary()["rare_unit_sets_max"] == 1


def outlier():
    features = with_unit([1] * 5)
    features[0] *= 100
    return features


@pytest.mark.parametrize(
    "features",
    [
        relu(2048, 16),
        np.eye(200)[np.arange(1000) % 200],  # every unit is rare
        with_unit([1e-7]),  # under the cut-off
        outlier(),  # a rare unit is there, but another state has the maximum
        low_rank(),
        -1e-12 * np.float64(low_rank()),
        np.random.default_rng(0).integers(0, 4, (500, 3))
        @ np.random.default_rng(1).integers(0, 9, (3, 20)),
    ],
)
def test_no_false_alarm(features):
    with warnings.catch_warnings(action="error"):
        assert not probe.effective_dimension(features).rare_unit_sets_max


def of_rank(rank, states=2000, units=64):
    rng = np.random.default_rng(rank)
    return rng.normal(size=(states, rank)) @ rng.normal(size=(rank, units))


KNOWN_RANKS = {
    "plain": (of_rank(30), 30),
    "square": (of_rank(20, states=64), 20),
    "positive": (relu(2000, 10) @ relu(10, 64, seed=1), 10),
    "few distinct states": (
        of_rank(4, 16, 256)[np.random.default_rng(0).integers(16, size=2000)],
        4,
    ),
    "heavy tails": (of_rank(8) * np.random.default_rng(0).lognormal(0, 1.5, (2000, 1)), 8),
    "whole numbers in bfloat16": (of_rank(8) * 3000, 8),
    "a faint direction": (of_rank(8) + 0.1 * of_rank(1), 9),
    "full": (relu(2000, 64), 64),
}
ROUNDINGS = {
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "float16": np.float16,
    "bfloat16 as float32": lambda x: np.float32(x.astype(ml_dtypes.bfloat16)),
    "bfloat16 in six places": lambda x: np.float64(x.astype(ml_dtypes.bfloat16)).round(6),
    "a stream of float16": lambda x: iter(np.split(np.float16(x), 8)),
    "one batch of float16": lambda x: iter([x[:8], np.float16(x[8:40]), x[40:]]),
    "two places as float32": lambda x: np.float32(x.round(2)),
}


@pytest.mark.parametrize("case", KNOWN_RANKS)
def test_rounding_is_not_counted_as_rank(case):
    features, rank = KNOWN_RANKS[case]
    exact = probe.effective_dimension(features)
    assert (exact.rank, exact.cutoff, exact.precision) == (rank, 1e-5, None)
    for name, rounded in ROUNDINGS.items():
        result = probe.effective_dimension(rounded(features))
        assert result.rank == rank, name
        assert max(result.srank, result.feature_rank, result.effective_rank) <= rank, name
        assert result.d_eff == pytest.approx(exact.d_eff, rel=0.05), name


def test_the_theory_leaves_rounding_out_too():
    assert len(theory.features(np.float16(of_rank(8, states=200))).k) == 8


def test_float16_near_its_smallest_number():
    assert probe.effective_dimension(np.float16(of_rank(8) * 1e-6)).rank == 8


def test_a_given_cutoff_stands_and_the_chosen_one_is_reported():
    features = np.float16(of_rank(30))
    with pytest.warns(probe.ProbeWarning, match="rounded to float16,.* 34 of the 64 directions"):
        given = probe.effective_dimension(features, cutoff=1e-5)
    assert (given.rank, given.cutoff, given.precision) == (64, 1e-5, None)
    chosen = probe.effective_dimension(features)
    assert (chosen.precision, chosen.warnings) == ("float16", ())
    assert (
        chosen.singular_values[30] / chosen.singular_values[0] < chosen.summary()["cutoff"] < 2**-11
    )


@pytest.mark.parametrize(
    "features",
    [
        np.float16(np.eye(3)[np.minimum(np.arange(9000), 2)]),
        0.1 * np.eye(8)[np.arange(800) % 8],  # a code that looks like one decimal place
        np.hstack(
            [np.rint(40 * relu(500, 8)), 1e-2 * relu(500, 1, seed=1)]
        ),  # counts, and a fine unit
    ],
)
def test_exact_values_are_not_taken_for_rounded_ones(features):
    result = probe.effective_dimension(features)
    assert (result.rank, result.cutoff) == (features.shape[1], 1e-5)


def test_the_curves_of_the_page_match_an_svd():
    features = relu(5000, 6) * [1e4, 1e2, 1, 0.5, 1e-3, 0]
    whole, result = matrix.of(features), probe.effective_dimension(features)

    def d_eff(rows, rank):
        return (
            len(rows)
            * np.square(np.linalg.svd(rows, full_matrices=False)[0][:, :rank]).sum(axis=1).max()
        )

    read = []
    assert measuring.d_eff_by_rank(whole, result, read.append) == pytest.approx(
        [d_eff(features, rank) for rank in range(1, 6)]
    )
    subsets = measuring.d_eff_by_states(whole, result, read.append)
    for subset, rows in zip(subsets, [np.arange(5000), *measuring.draws(5000, 6)], strict=True):
        assert (subset.states, subset.d_eff) == pytest.approx(
            (len(rows), d_eff(features[rows], subset.rank))
        )
    assert sum(read) == measuring.rows_read(5000, 6)
