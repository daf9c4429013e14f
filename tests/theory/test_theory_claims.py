"""The paper's own statements, against closed forms and values that were computed elsewhere."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coherl import probe, theory

S, GAMMA = 400, 0.99
seeds = st.integers(0, 2**32)


@functools.cache
def successor(name):
    return theory.successor(theory.graph(name))


def test_the_star_has_the_spectrum_of_appendix_b():
    eta, ratio = GAMMA / (1 - GAMMA**2), (S - 1) + 1 / (S - 1)
    root = np.sqrt(
        eta**4 * ratio**2 + 4 * (eta + eta**2 * GAMMA) ** 2 * S**2 / (S - 1) - 4 * eta**4
    )
    extremes = np.sqrt(
        (eta**2 * ratio + np.array([root, -root])) / 2 + 2 * eta * GAMMA + eta**2 * GAMMA**2 + 1
    )
    values = successor("star").singular_values
    np.testing.assert_allclose(values[[0, -1]], extremes, rtol=1e-6)
    np.testing.assert_allclose(values[1:-1], 1)
    assert (round(values[0]), round(values[-1], 2)) == (996, 0.05)


def test_the_ring_has_the_spectrum_and_the_ideal_dimension_of_section_4_3():
    basis = successor("torus1d")
    k = basis.k
    np.testing.assert_allclose(
        basis.singular_values, 1 / (1 - GAMMA * np.cos(2 * np.pi / S * np.ceil((k - 1) / 2)))
    )
    assert k[basis.tied].tolist() == list(range(2, S, 2))
    np.testing.assert_allclose(basis.d_eff[~basis.tied], k[~basis.tied])


@pytest.mark.parametrize(
    ("name", "values", "dimensions"),
    [
        ("star", [996.271], {1: 1.02}),
        ("chain", [100.065], {1: 1.295, 2: 3.578, 3: 5.525}),
        ("torus2d", [100, 29.2167], {1: 1, 5: 5, 9: 9, 13: 13, 21: 21}),
        ("openroom", [100.542, 60.767], {1: 1.024, 3: 4.51}),
        ("fullyconnected", [100, 0.99752], {1: 1}),
        ("disconnected", [100] * S, {S: S}),
    ],
)
def test_known_values(name, values, dimensions):
    basis = successor(name)
    np.testing.assert_allclose(basis.singular_values[: len(values)], values, rtol=1e-5)
    for k, expected in dimensions.items():
        assert not basis.tied[k - 1]
        assert basis.d_eff[k - 1] == pytest.approx(expected, abs=6e-4)


@settings(max_examples=30)
@given(seeds, st.integers(1, 12), st.floats(0, 0.999))
def test_lemma_1_on_symmetric_chains(seed, states, gamma):
    rng = np.random.default_rng(seed)
    mixture = sum(weight * rng.permutation(np.eye(states)) for weight in rng.dirichlet(np.ones(3)))
    values = theory.successor(
        theory.from_matrix((mixture + mixture.T) / 2, gamma=gamma)
    ).singular_values
    assert values[0] == pytest.approx(1 / (1 - gamma))
    assert values[-1] >= 1 / (1 + gamma) - 1e-12


@settings(max_examples=30)
@given(seeds, st.integers(1, 6), st.integers(0, 3))
def test_effective_dimension_lies_between_rank_and_size_whatever_the_basis(seed, rank, redundant):
    rng = np.random.default_rng(seed)
    matrix = rng.standard_t(2, (20, rank))
    basis = theory.features(matrix)
    assert np.all((basis.k - 1e-9 <= basis.d_eff) & (basis.d_eff <= 20))
    by_definition = 20 * np.diag(matrix @ np.linalg.pinv(matrix)).max()
    mixed = matrix @ rng.standard_normal((rank, rank + redundant))
    assert len(theory.features(mixed).k) == rank
    for d_eff in (
        basis.d_eff[-1],
        theory.features(mixed).d_eff[-1],
        probe.effective_dimension(mixed).d_eff,
    ):
        assert d_eff == pytest.approx(by_definition)


def test_the_torus_generalizes_better_than_the_open_room():
    ks = np.array([5, 13, 21, 45])
    risks, heuristics = {}, {}
    for name in ("torus2d", "openroom"):
        basis, walk = successor(name).top(ks[-1]), theory.graph(name)
        chains = [walk.with_rewards("gaussian", seed=run) for run in range(30)]
        samples = [
            theory.sample(chain, 300, labels="gaussian", seed=100 + run)
            for run, chain in enumerate(chains)
        ]
        excess = [
            theory.excess_risk(basis, c.values, data).excess
            for c, data in zip(chains, samples, strict=True)
        ]
        risks[name] = np.median(excess, axis=0)[ks - 1]
        heuristics[name] = np.median(
            [theory.heuristic(basis, c.values, 300).total for c in chains], axis=0
        )[ks - 1]
    assert np.all(risks["torus2d"] < risks["openroom"])
    assert np.all(heuristics["torus2d"] < heuristics["openroom"])
    assert np.all(successor("torus2d").d_eff[ks - 1] < successor("openroom").d_eff[ks - 1])


def test_the_variance_of_returns_can_pass_a_quarter_of_vmax_squared():
    fork = theory.from_matrix([[0, 0.5, 0.5], [0, 1, 0], [0, 0, 1]], rewards=[0, 1, -1], gamma=0.9)
    data = theory.sample(fork, 3000)
    assert data.returns[data.states == 0].std() == pytest.approx(9, rel=0.01)  # V_max / 2 is 5
    assert fork.return_sigma == pytest.approx(10)


def test_the_approximation_errors_of_section_4_1():
    states, k = 12, 4
    chain = theory.from_matrix(np.random.default_rng(0).dirichlet(np.full(states, 0.3), states))
    _, values, right = np.linalg.svd(
        np.linalg.inv(np.eye(states) - GAMMA * chain.transitions.toarray())
    )
    basis = theory.successor(chain, k)

    def error(rewards):
        return theory.heuristic(basis, chain.with_rewards(rewards).values, 1).approximation[-1]

    peak = np.abs(right[k]).max()
    assert error(right[k] / peak) == pytest.approx(values[k] ** 2 / (states * peak**2))
    one_hot = np.array([error(rewards) for rewards in np.eye(states)])
    assert np.all(one_hot <= values[k] ** 2 * theory.features(right[k:].T).d_eff[-1] / states**2)
    printed_as_equal = np.sum(values[k:] ** 2) * np.square(right[k:]).sum(axis=0) / states
    assert np.all(one_hot < printed_as_equal / 2)
