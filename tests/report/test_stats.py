import json

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from coherl.report import stats

from support import FIXTURES

RLIABLE = json.loads((FIXTURES / "rliable" / "expected.json").read_text())


def flat(scores):
    """rliable's [runs, games, ...] as rows and their games."""
    scores = np.array(scores)
    return scores.reshape(-1, *scores.shape[2:]), np.tile(np.arange(scores.shape[1]), len(scores))


@pytest.mark.parametrize("case", RLIABLE["cases"], ids=lambda case: f"{len(case['x'][0])} games")
@pytest.mark.parametrize("statistic", ["iqm", "profile", "improvement"])
def test_agrees_with_rliable(case, statistic):
    x, games = flat(case["x"])
    ours, grain = {
        "iqm": lambda: (stats.iqm(x, games), 0),
        "profile": lambda: (
            stats.profile(x[:, -1], games, np.array(RLIABLE["thresholds"])),
            1 / len(x),
        ),
        "improvement": lambda: (stats.improvement(x[:, -1], games, *flat(case["y"])), 0),
    }[statistic]()
    value, low, high = (np.array(case[statistic][part]) for part in ("value", "low", "high"))
    np.testing.assert_allclose(ours.value, value, rtol=1e-12, atol=1e-12)
    # Bounds differ by the noise of resampling, and a share moves in steps of one run.
    tolerance = np.maximum(0.05 * (high - low), grain) + 1e-9
    assert (abs(ours.low - low) <= tolerance).all()
    assert (abs(ours.high - high) <= tolerance).all()


@settings(max_examples=40)
@given(st.integers(1, 4), st.integers(1, 6), st.data())
def test_iqm_is_scipys_trimmed_mean_when_seeds_are_equal(games, seeds, data):
    values = np.array(
        data.draw(st.lists(st.floats(-1e3, 1e3), min_size=games * seeds, max_size=games * seeds))
    )
    estimate = stats.iqm(values[:, None], np.arange(len(values)) % games)
    assert estimate.value[0] == pytest.approx(scipy.stats.trim_mean(values, 0.25), abs=1e-8)
    assert np.isnan(estimate.low[0]) == (seeds == 1)


def test_a_game_with_more_seeds_does_not_weigh_more():
    games, values = np.array(["a"] * 6 + ["b"] * 2), np.array([0.0] * 6 + [1.0] * 2)
    assert stats.iqm(values[:, None], games).value == pytest.approx([0.5])
    assert stats.profile(values, games, np.array([0.5])).value == pytest.approx([0.5])
    assert stats.improvement(
        values, games, np.array([0.5, 0.5]), np.array(["a", "b"])
    ).value == pytest.approx(0.5)


def test_interval_with_unequal_seeds_matches_a_naive_bootstrap():
    rng = np.random.default_rng(1)
    a, b = rng.normal(0, 1, 8), rng.normal(1, 2, 4)
    # Counting each of b's runs twice gives both games the same weight.
    naive = np.hstack([rng.choice(a, (20_000, 8)), np.tile(rng.choice(b, (20_000, 4)), 2)])
    expected = np.percentile(np.sort(naive)[:, 4:-4].mean(axis=1), [2.5, 97.5])
    estimate = stats.iqm(np.r_[a, b][:, None], np.array(["a"] * 8 + ["b"] * 4))
    assert estimate.value == pytest.approx([scipy.stats.trim_mean(np.r_[a, b, b], 0.25)])
    assert np.r_[estimate.low, estimate.high] == pytest.approx(
        expected, abs=0.05 * np.ptp(expected)
    )


def test_an_outlier_costs_the_interval_no_precision():
    values = np.r_[np.full(39, 0.25), 1e9]
    assert np.ravel(stats.iqm(values[:, None], np.zeros(40))) == pytest.approx([0.25] * 3)


def test_a_curve_loses_its_interval_and_then_ends_as_a_games_runs_stop():
    values = np.array([[1, 1, 1], [3, 3, 3], [5, 5, np.nan], [7, np.nan, np.nan]])
    estimate = stats.iqm(values, np.array(["a", "a", "b", "b"]))
    np.testing.assert_allclose(estimate.value, [4, 3.5, np.nan])
    assert np.isfinite(estimate.low).tolist() == [True, False, False]


def test_spearman_is_scipys_with_ties():
    x, y = np.random.default_rng(0).integers(0, 5, (2, 30))
    assert stats.spearman(x, y) == pytest.approx(scipy.stats.spearmanr(x, y).statistic)
    assert np.isnan([stats.spearman(x, y * 0), stats.spearman(x[:2], y[:2])]).all()


def test_the_correlations_interval_matches_a_naive_bootstrap():
    rng = np.random.default_rng(0)
    x = rng.normal(size=24)
    y, games, groups = rng.normal(size=24) - x, np.arange(24) // 12, np.arange(24) // 6 % 2
    picks = (np.arange(24) // 6 * 6 + rng.integers(0, 6, (4000, 24))).reshape(4000, 2, 12)
    ranks = (scipy.stats.rankdata(side[picks], axis=-1) for side in (x, y))
    expected = np.percentile(
        scipy.stats.pearsonr(*ranks, axis=-1).statistic.mean(axis=1), [2.5, 97.5]
    )
    estimate, _ = stats.correlation_within_games(x, y, games, groups)
    assert [estimate.low, estimate.high] == pytest.approx(expected, abs=0.04)
