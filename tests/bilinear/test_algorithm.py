from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, stats

from coherl import bilinear
from coherl.bilinear import limits
from coherl.bilinear.algorithm import groups, play
from coherl.errors import UserError


def scripted(rewards):
    """One state, and the reward `rewards(h, actions)`."""
    return bilinear.Environment(
        lambda count, rng: np.zeros(count, int),
        lambda h, states, actions, rng: (rewards(h, actions), states),
    )


def learn(hypotheses, environment, **settings):
    return list(
        bilinear.bilin_ucb(hypotheses, environment, rng=np.random.default_rng(0), **settings)
    )


def one_state(*tables):
    """Each table is [H][A]."""
    return bilinear.TabularClass(np.array(tables)[:, :, None], [1.0])


def test_a_run_worked_by_hand():
    # Hypothesis 1 is 0.3 too high on arm 0. Its sum passes R^2 = 0.25 at the third square of 0.09.
    hypotheses = one_state([[0.5, 0.6]], [[0.8, 0.1]])
    steps = learn(
        hypotheses,
        scripted(lambda h, a: np.array([0.5, 0.6])[a]),
        iterations=5,
        batch_size=2,
        radius=0.5,
    )
    assert [step.hypothesis for step in steps] == [1, 1, 1, 0, 0]
    assert [step.best for step in steps] == [1, 1, 1, 0, 0]
    assert [step.claimed_value for step in steps] == [0.8, 0.8, 0.8, 0.6, 0.6]
    assert [step.feasible.size for step in steps] == [2, 2, 1, 1, 1]
    assert [step.trajectories for step in steps] == [2, 4, 6, 8, 10]


def test_errors_of_opposite_sign_at_two_steps_do_not_cancel():
    hypotheses = one_state([[0.0], [0.0]], [[0.0], [1.0]])  # errors -1 and +1
    (step,) = learn(
        hypotheses, scripted(lambda h, a: np.zeros(len(a))), iterations=1, batch_size=1, radius=0.5
    )
    assert step.feasible.members.tolist() == [0]


def test_with_nothing_feasible_the_best_policy_is_returned_and_not_the_last():
    hypotheses = one_state([[9.0, 0.0]], [[0.7, 8.0]])
    steps = learn(
        hypotheses,
        scripted(lambda h, a: np.array([0.7, 0.2])[a]),
        iterations=9,
        batch_size=1,
        radius=0.1,
    )
    assert [(step.hypothesis, step.best, step.feasible.size) for step in steps] == [
        (0, 0, 1),
        (1, 0, 0),
    ]


def test_the_best_policy_is_judged_on_all_its_batches():
    rewards = iter([1.0, -1.0, 0.5])  # arm 0 is lucky once
    hypotheses = one_state([[2.0, 0.0]], [[0.0, 0.5]])
    environment = scripted(lambda h, a: np.array([next(rewards)]))
    steps = learn(hypotheses, environment, iterations=3, batch_size=1, radius=2.0)
    assert [(step.hypothesis, step.best) for step in steps] == [(0, 0), (0, 0), (1, 1)]


def test_an_unrealizable_class_is_reported():
    problem = bilinear.make("linear-mdp", hypotheses=20)
    other = bilinear.make("linear-mdp", 1, hypotheses=20)
    result = bilinear.run(
        bilinear.Problem(problem.hypotheses, other.world, None, problem.dimension)
    )
    assert result.infeasible
    assert result.policy_value == other.world.value(problem.policy(result.best))
    assert result.history[-1].potential is None


def test_a_class_is_not_scored_over_another_horizon():
    short, long = (bilinear.make("linear-mdp", horizon=h, hypotheses=2) for h in (2, 3))
    with pytest.raises(UserError, match="horizon of 3, and the world of 2"):
        replace(short, hypotheses=long.hypotheses)


def test_trajectories_counts_every_episode_started(small):
    environment, started = small.world.environment(), []

    def reset(count, rng):
        started.append(count)
        return environment.reset(count, rng)

    steps = learn(small.hypotheses, replace(environment, reset=reset), iterations=3, batch_size=103)
    assert steps[-1].trajectories == sum(started) == 309


def test_the_search_equals_a_naive_one_whatever_the_chunks(small, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_ENTRIES", 100)
    hypotheses, rng = small.hypotheses, np.random.default_rng(0)
    data = [
        (f, play(small.world.environment(), small.policy(f), hypotheses.horizon, 50, rng))
        for f in (0, 3, 7)
    ]
    sums = sum(
        np.array(
            [
                [hypotheses.discrepancy(f, np.array([g]), b)[0] for b in batches]
                for g in range(len(hypotheses))
            ]
        )
        ** 2
        for f, batches in data
    ).max(axis=1)
    radius = np.sqrt(np.median(np.unique(sums))) * 1.000001
    feasible = hypotheses.confidence_set(radius)
    for f, batches in data:
        feasible = feasible.updated(f, batches)
    expected = np.flatnonzero(sums <= radius**2)
    assert 0 < len(expected) < len(hypotheses)
    assert feasible.members.tolist() == expected.tolist()
    assert feasible.optimistic()[1] == hypotheses.claimed_values[expected].max()


def test_the_default_radius_is_a_little_above_the_chi_square_quantile(small):
    hypotheses = small.hypotheses
    quantile = stats.chi2.isf(0.01 / hypotheses.horizon, 20)
    exact = hypotheses.noise * np.sqrt(quantile / (1200 / groups(hypotheses)))
    assert exact < bilinear.default_radius(hypotheses, 20, 1200) < 1.2 * exact


def test_a_discrepancy_of_nan_is_refused():
    with pytest.raises(UserError, match="finite number"):
        learn(one_state([[1.0]]), scripted(lambda h, a: a * np.nan), iterations=1, batch_size=1)


def test_the_closed_form_matches_a_numerical_optimizer():
    problem = bilinear.make("linear-bandit", 2, actions=6, dimension=3, continuous=True)
    ball, radius = problem.hypotheses, 0.2
    rng, feasible, data = np.random.default_rng(0), ball.confidence_set(radius), []
    for _ in range(4):
        f, _ = feasible.optimistic()
        batches = play(problem.world.environment(), problem.policy(f), 1, 40, rng)
        feasible = feasible.updated(f, batches)
        data += batches

    def slack(w):
        return (
            2
            - w @ w
            - sum(ball.discrepancy(None, w[None], batch)[0] ** 2 for batch in data) / radius**2
        )

    constraint = {"type": "ineq", "fun": slack}
    bounds = [
        -optimize.minimize(lambda w, x=x: -w @ x, problem.truth, constraints=constraint).fun
        for x in ball.features
    ]
    f, claimed = feasible.optimistic()
    assert claimed == pytest.approx(max(bounds), abs=1e-5)
    assert claimed == pytest.approx(ball.v(np.array([f]), 0, np.zeros(1))[0, 0])
    assert slack(np.array(f)) == pytest.approx(0, abs=1e-9)
    assert problem.truth in feasible
    assert tuple(-np.array(problem.truth)) not in feasible


def test_the_ellipsoid_can_be_empty():
    result = bilinear.run(bilinear.make("linear-bandit", continuous=True), radius=1e-12)
    assert result.infeasible
    assert len(result.history) <= 8
