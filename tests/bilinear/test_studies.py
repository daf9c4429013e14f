import numpy as np
import pytest

from coherl import bilinear
from coherl.bilinear import studies


def test_with_the_defaults_every_model_is_solved_by_learning():
    rows = studies.run("defaults", range(1))
    assert len(rows) == len(bilinear.MODELS) + 1
    for row in rows:
        assert row["solved"] == row["truth_feasible"] == row["optimistic"] == 1, row["model"]
        assert row["first_was_truth"] == row["first_solved"] == 0


@pytest.mark.slow
def test_nine_seeds_in_ten_are_solved():
    for row in studies.run("defaults", range(2000, 2010)):
        assert min(row["solved"], row["truth_feasible"], row["optimistic"]) >= 9, row["model"]


def test_the_tally_counts_failures(monkeypatch):
    monkeypatch.setattr("coherl.bilinear.experiment.default_radius", lambda *_: 1e-9)
    tally = studies._tally([studies._with_defaults(seed, "linear-bandit") for seed in range(3)])
    assert (tally["solved"], tally["truth_feasible"]) == (0, 0)


def test_least_budget_finds_the_threshold():
    assert studies.least_budget(lambda n: n >= 100) == 128
    assert studies.least_budget(lambda n: True, at_least=5) == 6
    assert studies.least_budget(lambda n: False) is None
    assert studies._quartiles([None, 8, None, 2]) == {
        "lower_quartile": 2, "median": 8, "upper_quartile": None, "unsolved": 2,
    }  # fmt: skip


def test_the_same_small_budget_serves_a_hundred_times_the_states():
    for states in (20, 2000):
        problems = [
            bilinear.make("linear-mdp", seed, states=states, hypotheses=100) for seed in range(3)
        ]
        results = [bilinear.run(problem, iterations=10, batch_size=1000) for problem in problems]
        assert np.median([result.gap_closed for result in results]) >= 0.9
        assert np.median([result.share_of_gap(result.history[0].value) for result in results]) < 0.9


def test_trajectories_needed_grow_with_the_dimension():
    low, high = (
        [studies._needed_at_size(s, studies.CONTINUOUS, "dimension", d) for s in range(3)]
        for d in (2, 32)
    )
    assert np.median(high) >= 4 * np.median(low)


def test_the_trajectory_tree_opens_the_lock_as_often_as_chance_allows():
    lock, rng = bilinear.make("combination-lock", horizon=5), np.random.default_rng(0)
    found = [studies.trajectory_tree(lock, 40, rng) == lock.truth for _ in range(400)]
    assert lock.truth != 0  # the choice when nothing was rewarded
    assert np.mean(found) == pytest.approx(1 - (1 - 0.6 / 2**5) ** 40, abs=0.08)


def test_the_trajectory_tree_is_right_with_dense_rewards_too():
    problem = bilinear.make("linear-mixture", states=5, actions=2, horizon=3, hypotheses=20)
    best = studies.trajectory_tree(problem, 50_000, np.random.default_rng(0))
    assert problem.world.value(problem.policy(best)) > problem.world.optimal_value() - 0.03


def test_on_a_long_lock_bilin_ucb_needs_far_fewer_episodes():
    ucb, tree = (
        [studies._needed_on_lock(s, method, 12) for s in range(3)]
        for method in ("BiLin-UCB", "trajectory tree")
    )
    assert 2 * np.median(ucb) < np.median(tree)
