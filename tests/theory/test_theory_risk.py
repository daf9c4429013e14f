"""Rollouts, least squares and the bounds, against naive versions of each."""

import numpy as np
import pytest

from coherl import theory
from coherl.errors import UserError

ROOM = theory.graph("openroom", 36, gamma=0.9).with_rewards("gaussian")
NU = np.random.default_rng(0).dirichlet(np.full(36, 5.0))
MATRIX = np.random.default_rng(1).standard_normal((36, 6))


def test_rollouts_have_the_mean_and_the_variance_of_the_return():
    transitions, rewards = (
        np.array([[0.1, 0.9, 0], [0, 0.5, 0.5], [0.7, 0, 0.3]]),
        np.array([1, 0, -2]),
    )
    data = theory.sample(theory.from_matrix(transitions, rewards=rewards, gamma=0.8), 60_000)
    values = np.linalg.solve(np.eye(3) - 0.8 * transitions, rewards)
    one_step = 0.8**2 * (transitions @ values**2 - (transitions @ values) ** 2)
    variances = np.linalg.solve(np.eye(3) - 0.8**2 * transitions, one_step)  # Sobel's equation
    for state in range(3):
        returns = data.returns[data.states == state]
        assert returns.mean() == pytest.approx(
            values[state], abs=4 * np.sqrt(variances[state] / len(returns))
        )
        assert returns.var() == pytest.approx(variances[state], rel=0.05)


def test_a_cut_rollout_has_no_bias():
    data = theory.sample(theory.graph("torus1d", 4, gamma=0.9).with_rewards("all_ones"), 5)
    np.testing.assert_allclose(data.returns, 10)


def test_rollouts_draw_the_rewards_of_single_transitions():
    data = theory.sample(theory.toy_text("FrozenLake-v1", gamma=0), 16_000)
    beside_goal = data.returns[data.states == 14]
    assert set(beside_goal) == {0, 1}
    assert beside_goal.mean() == pytest.approx(0.25, abs=0.05)


def test_gaussian_labels_and_sampling():
    data = theory.sample(ROOM, 100_000, labels="gaussian", sigma=0.3, sampling=NU)
    assert (data.returns - ROOM.values[data.states]).std() == pytest.approx(0.3, rel=0.02)
    np.testing.assert_allclose(np.bincount(data.states) / 100_000, NU, atol=0.003)


@pytest.mark.parametrize("n", [1, 12, 60, 500])
@pytest.mark.parametrize("name", ["openroom", "star", "disconnected", "fullyconnected"])
def test_every_k_matches_its_own_least_squares(name, n):
    chain = theory.graph(name, 36, gamma=0.9).with_rewards("gaussian")
    basis, data = theory.successor(chain), theory.sample(chain, n, labels="gaussian")
    risk = theory.excess_risk(basis, chain.values, data)
    for k in basis.k:
        phi = basis.vectors[:, :k]
        fitted = phi @ np.linalg.lstsq(phi[data.states], data.returns, rcond=1e-10)[0]
        best = phi @ (phi.T @ chain.values)
        assert risk.excess[k - 1] == pytest.approx(np.mean((fitted - chain.values) ** 2), rel=1e-6)
        assert risk.estimation[k - 1] == pytest.approx(np.mean((fitted - best) ** 2), rel=1e-6)


def test_risk_under_a_sampling_distribution():
    data = theory.sample(ROOM, 80, sampling=NU)
    fitted = MATRIX @ np.linalg.lstsq(MATRIX[data.states], data.returns)[0]
    risk = theory.excess_risk(MATRIX, ROOM.values, data, sampling=NU)
    assert risk.excess[-1] == pytest.approx(NU @ (fitted - ROOM.values) ** 2)


def test_tabular_features_have_the_classic_rate():
    samples = (
        theory.sample(ROOM, 3600, labels="gaussian", sigma=2, seed=seed) for seed in range(100)
    )
    risks = [
        theory.excess_risk(theory.tabular(36), ROOM.values, data).excess[-1] for data in samples
    ]
    assert np.mean(risks) == pytest.approx(2**2 * 36 / 3600, rel=0.07)


@pytest.mark.parametrize("k", [1, 4, 6])
@pytest.mark.parametrize("sampling", [None, NU], ids=["theorem1", "theorem2"])
def test_the_bounds_are_the_printed_formulas(k, sampling):
    n, sigma, delta, phi = 700, 0.3, 0.1, MATRIX[:, :k]
    nu = np.full(36, 1 / 36) if sampling is None else sampling
    root = np.diag(np.sqrt(nu))
    residual = (np.eye(36) - root @ phi @ np.linalg.pinv(root @ phi)) @ root @ ROOM.values
    mean, worst = residual @ residual, np.abs(np.linalg.solve(root, residual)).max() ** 2
    d_eff, c = 36 * np.diag(phi @ np.linalg.pinv(phi)).max(), np.log(3 / delta)
    terms = {
        "approximation": mean,
        "misfit": 384 * d_eff / (nu.min() * n * 36) * mean * c,
        "noise": 48 * sigma**2 / n * (2 * k + 3 * c),
        "worst_state": 64 / 3 * d_eff / (nu.min() * n**2 * 36) * worst * c**2,
    }
    if sampling is None:
        bound = theory.theorem1(MATRIX, ROOM.values, n, sigma=sigma, delta=delta)
        sketch = theory.heuristic(MATRIX, ROOM.values, n).total[k - 1]
        assert sketch == pytest.approx(mean + d_eff / n + d_eff / n**2 * worst)
    else:
        bound = theory.theorem2(MATRIX, ROOM.values, n, sampling=sampling, sigma=sigma, delta=delta)
    assert {name: getattr(bound, name)[k - 1] for name in terms} == pytest.approx(terms)
    assert bound.total[k - 1] == pytest.approx(sum(terms.values()))
    least = 8 * d_eff / (nu.min() * 36) * np.log(6 * k / delta)
    assert (bound.min_samples[k - 1], bound.condition_holds[k - 1]) == (np.ceil(least), n >= least)


def test_the_printed_condition_of_theorem_2_is_too_weak():
    """A state with a feature of its own is hardly ever drawn, yet the printed condition does not notice."""
    nu, values, n = np.array([1 - 1e-4, 1e-4]), np.array([0.0, 1.0]), 100
    bound = theory.theorem2(np.eye(2), values, n, sampling=nu, sigma=0)
    assert n >= 8 * 2 * np.log(6 * 2 / 0.05)
    assert not bound.condition_holds[-1]
    likely = theory.Sample(np.zeros(n, int), np.zeros(n))  # has probability 0.99
    assert (
        theory.excess_risk(np.eye(2), values, likely, sampling=nu).excess[-1]
        > 1e-5
        > bound.total[-1]
    )


def test_the_favoured_k_grows_with_n_and_meets_the_condition():
    basis = theory.successor(ROOM)
    bounds = [theory.theorem1(basis, ROOM.values, n, sigma=1) for n in (10, 50, 2000, 10**9)]
    assert [bound.best_k for bound in bounds] == [None, 1, bounds[2].total.argmin() + 1, 36]
    # K = 36 would promise 0, without cause.
    assert theory.theorem1(basis, ROOM.values, 50, sigma=0).best_k == 1


@pytest.mark.parametrize("sampling", [None, NU])
def test_samples_needed_is_the_least_n_that_keeps_the_promise(sampling):
    basis, error = theory.successor(ROOM), 0.05
    needed = theory.samples_needed(basis, ROOM.values, error, sigma=0.1, sampling=sampling)
    assert np.isinf(needed[0])
    assert np.isfinite(needed[-1])

    def promises(n, index):
        bound = theory.theorem2(basis, ROOM.values, int(n), sampling=sampling, sigma=0.1)
        return bound.condition_holds[index] and bound.total[index] <= error

    for index, n in enumerate(needed):
        assert not promises(min(n - 1, 1e15), index)
        assert np.isinf(n) or promises(n, index)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.theorem1(MATRIX, ROOM.values, 9, sigma=1, delta=1), "delta must lie"),
        (lambda: theory.theorem1(MATRIX, ROOM.values, 9, sigma=np.nan), "sigma must be finite"),
        (lambda: theory.theorem1(MATRIX, ROOM.values[1:], 9, sigma=1), "each of the 36 states"),
        (lambda: theory.heuristic(MATRIX, ROOM.values, 0), "n must be a whole number"),
        (lambda: theory.samples_needed(MATRIX, ROOM.values, 0, sigma=1), "target error"),
        (lambda: theory.sample(ROOM, 9, sampling=np.eye(36)[0]), "state 1 has 0"),
        (lambda: theory.sample(ROOM, 9, sampling=2 * NU), "sum to 2"),
        (lambda: theory.sample(ROOM, 9, labels="td"), "Unknown labels"),
        (lambda: theory.sample(ROOM, 10**8), "limit is 10,000,000"),
        (lambda: theory.sample(theory.graph("star", gamma=1 - 1e-9), 9), "Use gaussian labels"),
        (
            lambda: theory.excess_risk(MATRIX, ROOM.values, theory.Sample([36], [0.0])),
            "from 0 to 35",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(UserError, match=message):
        call()
