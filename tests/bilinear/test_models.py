import itertools
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from coherl import bilinear
from coherl.bilinear import models
from coherl.bilinear.algorithm import play
from coherl.errors import UserError


def test_the_class_is_the_same_whichever_hypothesis_is_true(model, sizes):
    one, other = (
        models._BUILDERS[model](np.random.default_rng(0), lambda _, i=i: i, **sizes) for i in (0, 5)
    )
    assert pickle.dumps(one.hypotheses) == pickle.dumps(other.hypotheses)
    assert (one.iterations, one.batch_size) == (other.iterations, other.batch_size)
    assert one.world.value(one.policy(0)) != other.world.value(one.policy(0))


def test_the_truth_is_anywhere_in_the_class():
    truths = [
        bilinear.make("linear-bandit", seed, actions=2, hypotheses=4).truth for seed in range(200)
    ]
    assert np.bincount(truths).min() > 35


def test_the_true_hypothesis_is_optimal(small):
    optimum = small.world.optimal_value()
    assert small.hypotheses.claimed_values[small.truth] == pytest.approx(optimum)
    assert small.world.value(small.policy(small.truth)) == pytest.approx(optimum)
    assert all(
        small.world.value(small.policy(f)) <= optimum + 1e-12 for f in range(len(small.hypotheses))
    )


def test_samples_agree_with_the_exact_model(small, model, sizes):
    world, hypotheses, count, rng = small.world, small.hypotheses, 20_000, np.random.default_rng(0)

    def at_random(h, states):
        shape = (len(states), sizes["actions"])
        return (
            rng.standard_normal(shape) if model == "lqr" else rng.integers(shape[1], size=shape[0])
        )

    for policy, value in [
        (at_random, world.random_policy_value()),
        (small.policy(2), world.value(small.policy(2))),
    ]:
        batches = play(world.environment(), policy, world.horizon, count, rng)
        returns = sum(batch.reward for batch in batches)
        assert returns.mean() == pytest.approx(
            value, abs=4 * returns.std() / np.sqrt(count) + 1e-12
        )

    everyone = np.arange(len(hypotheses))
    for batch in batches:
        errors, exact = (
            hypotheses.bellman_errors(everyone, batch),
            world.exact_batch(policy, batch.h),
        )
        expected = hypotheses.bellman_errors(everyone, exact) @ exact.weight
        assert (
            np.abs(errors.mean(axis=1) - expected)
            <= 4.5 * errors.std(axis=1) / np.sqrt(count) + 1e-12
        ).all()


def test_noise_bounds_the_truths_discrepancy(small):
    # A deviation estimated from 60 batches is within 30% of the real one.
    *_, step = bilinear.bilin_ucb(
        small.hypotheses,
        small.world.environment(),
        iterations=60,
        batch_size=200,
        radius=1e9,
        rng=np.random.default_rng(0),
    )
    per_batch = 200 // bilinear.algorithm.groups(small.hypotheses)
    assert (
        np.sqrt(step.feasible.cumulative[small.truth].max() / 60 * per_batch)
        < 1.3 * small.hypotheses.noise
    )


def test_each_size_can_be_one(model, sizes):
    for name in set(sizes) - {"states"}:
        problem = bilinear.make(model, **{**sizes, name: 1})
        result = bilinear.run(problem, iterations=2, batch_size=40)
        json.dumps(result.summary(), allow_nan=False)
        assert result.history[-1].truth_feasible, name
        assert bilinear.check(problem, count=3).passed, name


def test_the_optimum_is_the_best_of_all_policies():
    world = bilinear.make("linear-mixture", states=3, actions=2, horizon=2, hypotheses=1).world
    tables = np.array(list(itertools.product(range(2), repeat=6))).reshape(-1, 2, 3)
    values = [world.value(lambda h, states, table=table: table[h, states]) for table in tables]
    assert world.optimal_value() == pytest.approx(max(values))
    assert world.random_policy_value() == pytest.approx(np.mean(values))


def test_the_complete_model_is_complete_and_is_not_a_linear_mdp():
    problem = bilinear.make("linear-bellman-complete", hypotheses=1)
    world, features = problem.world, problem.hypotheses.features
    rows = features.reshape(-1, problem.dimension)

    def distance_from_linear(values):
        targets = world.backup(values).ravel()
        return np.abs(rows @ np.linalg.lstsq(rows, targets)[0] - targets).max()

    rng = np.random.default_rng(0)
    assert distance_from_linear((features @ rng.normal(size=problem.dimension)).max(axis=1)) < 1e-12
    assert distance_from_linear(rng.normal(size=len(features))) > 0.01


def test_the_block_discrepancy_is_the_importance_weighted_bellman_error():
    problem = bilinear.make("block-mdp", hypotheses=35)
    hypotheses, rng, chosen = problem.hypotheses, np.random.default_rng(0), np.array([33, 4, 14, 7])
    for batch in play(
        problem.world.environment(), lambda h, s: rng.integers(3, size=len(s)), 4, 30, rng
    ):
        agrees = [hypotheses.policy(g, batch.h, batch.state) == batch.action for g in chosen]
        expected = (3 * hypotheses.bellman_errors(chosen, batch) * agrees).mean(axis=1)
        assert hypotheses.discrepancy(0, chosen, batch) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            (np.ones((2, 1, 2)), np.eye(2), np.zeros((2, 1)), np.ones(2) / 2),
            "`mixing` must hold probabilities",
        ),
        ((np.ones((2, 1, 2)) / 2, np.eye(2), np.zeros((1, 2)), np.ones(2) / 2), "Expected mixing"),
    ],
)
def test_a_malformed_mdp_is_refused(arrays, message):
    with pytest.raises(UserError, match=message):
        bilinear.TabularMDP(*arrays, horizon=1)


def test_importing_needs_only_numpy_and_scipy():
    code = "import sys, coherl.bilinear; assert not {'jax', 'matplotlib', 'tqdm', 'gin'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
