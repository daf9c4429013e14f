"""Each representation, against a naive or an exact computation."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from scipy import sparse, stats

from coherl import probe, theory
from coherl.errors import UserError
from coherl.theory import bases, metric, spectral


def random_chain(states, successors, gamma=0.99):
    rng = np.random.default_rng(0)
    places = (
        np.repeat(np.arange(states), successors),
        rng.integers(states, size=states * successors),
    )
    matrix = sparse.coo_array(
        (rng.dirichlet(np.ones(successors), states).ravel(), places), shape=(states, states)
    )
    return theory.from_matrix(matrix, rewards=rng.standard_normal(states), gamma=gamma)


def assert_same_columns(ours, theirs, tolerance=1e-8):
    np.testing.assert_allclose(np.abs(ours.T @ theirs), np.eye(ours.shape[1]), atol=tolerance)


def test_successor_features_are_the_left_singular_vectors_of_the_inverse():
    chain = random_chain(30, 3)
    left, values, _ = np.linalg.svd(np.linalg.inv(np.eye(30) - 0.99 * chain.transitions.toarray()))
    basis = theory.successor(chain, 12)
    np.testing.assert_allclose(basis.singular_values, values[:12])
    assert_same_columns(basis.vectors, left[:, :12])


def test_the_basis_within_a_tie_does_not_depend_on_the_solver():
    basis = theory.successor(theory.graph("torus2d", 36))
    assert basis.tied[:5].tolist() == [False, True, True, True, False]
    turned = -basis.vectors
    turned[:, 1:5] = turned[:, 1:5] @ stats.ortho_group.rvs(4, random_state=0)
    for k in (3, 36):
        again = bases.from_svd(turned, basis.singular_values, basis.tied, k)
        np.testing.assert_allclose(again.vectors, basis.vectors[:, :k], atol=1e-12)
    np.testing.assert_allclose(
        theory.successor(theory.graph("disconnected", 5)).vectors, np.eye(5), atol=1e-12
    )


@pytest.mark.parametrize("name", ["torus2d", "openroom", "chain", "random", "star", "disconnected"])
def test_the_sparse_solver_agrees_with_the_dense_one(name, monkeypatch):
    chain = random_chain(324, 4) if name == "random" else theory.graph(name, 324)
    dense = theory.successor(chain, 11)
    monkeypatch.setattr(spectral, "suits_dense", lambda _: False)
    iterated = theory.successor(chain, 11)
    np.testing.assert_allclose(iterated.singular_values, dense.singular_values, rtol=1e-10)
    assert iterated.tied.tolist() == dense.tied.tolist()
    compared = {"star": 1, "disconnected": 0}.get(name, 11)  # their ties are too wide to see whole
    np.testing.assert_allclose(
        iterated.vectors[:, :compared], dense.vectors[:, :compared], atol=1e-7
    )


def test_a_torus_too_large_for_the_dense_solver_keeps_every_copy_of_its_singular_values():
    basis = theory.successor(theory.graph("torus2d", 40 * 40), 9)
    cosines = np.cos(2 * np.pi * np.arange(40) / 40)
    exact = np.sort(1 / (1 - 0.99 * np.add.outer(cosines, cosines).ravel() / 2))[::-1]
    np.testing.assert_allclose(basis.singular_values, exact[:9])
    np.testing.assert_allclose(basis.d_eff[~basis.tied], [1, 5, 9], rtol=1e-6)


def test_the_krylov_basis_matches_exact_arithmetic_where_the_powers_have_lost_their_rank():
    states, k = 40, 30
    rewards = np.random.default_rng(0).integers(-3, 4, states)
    chain = theory.graph("chain", states).with_rewards(rewards)
    powers = [
        np.linalg.matrix_power(chain.transitions.toarray(), power) @ rewards for power in range(k)
    ]
    assert np.linalg.cond(powers) > 1e10

    doubled = (2 * chain.transitions.toarray()).astype(int).astype(object)
    exact, vector = [], np.array([Fraction(int(reward)) for reward in rewards])
    for _ in range(k):
        exact.append(vector - sum(done * ((done @ vector) / (done @ done)) for done in exact))
        vector = doubled @ vector
    columns = np.array(exact, float).T
    assert_same_columns(theory.krylov(chain, k).vectors, columns / np.linalg.norm(columns, axis=0))


def test_the_krylov_basis_ends_once_it_holds_the_values():
    chain = theory.graph("star", 50).with_rewards("gaussian")
    basis = theory.krylov(chain)
    assert len(basis.k) == 3
    np.testing.assert_allclose(basis.vectors @ (basis.vectors.T @ chain.values), chain.values)


@pytest.fixture
def pot(monkeypatch):
    # POT would import each one that is installed.
    for backend in ("JAX", "PYTORCH", "TENSORFLOW", "CUPY"):
        monkeypatch.setenv(f"POT_BACKEND_DISABLE_{backend}", "1")
    import ot

    return ot


@pytest.mark.parametrize(
    "chain",
    [
        random_chain(20, 4),
        theory.grid("..#..\n.....\n..#.G", bump=True),
        theory.toy_text("FrozenLake-v1"),
    ],
    ids=["random", "rooms", "lake"],
)
def test_the_bisimulation_metric_is_the_fixed_point_under_pots_wasserstein_distance(
    chain, pot, monkeypatch
):
    monkeypatch.setattr(metric, "_BATCH_ROUTES", 700)
    distances, rows = theory.bisimulation_metric(chain), chain.transitions.toarray()
    for s, t in itertools.product(range(chain.states), repeat=2):
        expected = abs(chain.rewards[s] - chain.rewards[t]) + chain.gamma * pot.emd2(
            rows[s], rows[t], distances
        )
        assert distances[s, t] == pytest.approx(expected, abs=1e-9 * distances.max())


def test_bisimilar_states_share_their_features():
    chain = theory.graph("star", 6, gamma=0.9).with_rewards("one_hot")
    np.testing.assert_allclose(theory.bisimulation_metric(chain)[0], [0, 0, 0, 0, 0, 10], atol=1e-9)
    basis = theory.bisimulation(chain)
    assert len(basis.k) == 2
    assert np.ptp(basis.vectors[:5], axis=0).max() < 1e-9


def test_bisimulation_features_are_the_singular_vectors_of_the_metric():
    chain = random_chain(12, 3)
    left = np.linalg.svd(theory.bisimulation_metric(chain))[0]
    assert_same_columns(theory.bisimulation(chain, 5).vectors, left[:, :5])


def test_own_features_keep_their_order_and_the_probes_rank():
    independent = np.random.default_rng(0).standard_normal((30, 4))
    a, b, c, d = independent.T
    matrix = np.stack([0 * a, a, b, a / 3 - b, c, d, d / 7], axis=1).astype(np.float32)
    basis, probed = theory.features(matrix), probe.effective_dimension(matrix)
    assert_same_columns(basis.vectors, np.linalg.qr(independent)[0], tolerance=1e-5)
    assert (len(basis.k), basis.d_eff[-1]) == (probed.rank, pytest.approx(probed.d_eff))


def test_random_features_nest_and_tabular_ones_do_not_generalize():
    few, many = theory.random_features(20, 3, seed=1), theory.random_features(20, seed=1)
    assert_same_columns(few.vectors, many.vectors[:, :3])
    assert not np.allclose(few.vectors, theory.random_features(20, 3, seed=2).vectors)
    assert theory.tabular(7).d_eff.tolist() == [7] * 7


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: theory.successor(theory.graph("star", 5), 6),
            "k is 6, and the limit is 5",
        ),
        (lambda: theory.successor(theory.graph("star", 5), 0), "at least 1"),
        (lambda: theory.successor(theory.graph("chain", 10_000)), "limit is 1,000"),
        (lambda: theory.tabular(5000), "limit is 4,096"),
        (lambda: theory.krylov(theory.graph("star", 5)), "no rewards"),
        (lambda: theory.krylov(theory.graph("star", 2).with_rewards([0, 0])), "every reward is 0"),
        (
            lambda: theory.bisimulation(theory.graph("star", 5).with_rewards("all_ones")),
            "same reward",
        ),
        (
            lambda: theory.bisimulation(theory.graph("fullyconnected", 99).with_rewards("one_hot")),
            "too large",
        ),
        (lambda: theory.features([[1, 0], [0, np.nan]]), "Row 1 of the features holds NaN"),
        (lambda: theory.features(np.ones((2, 3))), "With 2 states, k is 3"),
        (lambda: theory.features(np.zeros((3, 2))), "all 0"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(UserError, match=message):
        build()
