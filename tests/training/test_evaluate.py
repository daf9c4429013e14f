import numpy as np
import pytest

from coherl.play.evaluate import evaluate
from coherl.settings import Environment, Evaluation


def always(action):
    return lambda observations, seed: (
        np.full(len(observations), action),
        np.zeros(len(observations)),
    )


@pytest.mark.parametrize("evaluation", [Evaluation(steps=160), Evaluation(episodes=24)])
def test_short_episodes_are_not_favoured(evaluation):
    """Counting the episodes that finish first would give about 5."""
    environment, rng = (
        Environment("toy_envs:ShortOrLong-v0", max_episode_steps=40),
        np.random.default_rng(0),
    )
    means = [np.mean(evaluate(always(0), environment, evaluation, rng).returns) for _ in range(30)]
    assert np.mean(means) == pytest.approx(100, abs=12)


@pytest.mark.parametrize("episodes", [1, 5, 37])
def test_plays_exactly_the_episodes_asked_for(episodes):
    played = evaluate(
        always(0),
        Environment("toy_envs:Fork-v0"),
        Evaluation(episodes=episodes, epsilon=0),
        np.random.default_rng(0),
    )
    assert played.returns == [0.25] * episodes


def test_the_step_budget_is_met():
    played = evaluate(
        always(1),
        Environment("toy_envs:Fork-v0", max_episode_steps=9),
        Evaluation(steps=500),
        np.random.default_rng(0),
    )
    assert 500 <= sum(played.lengths) <= 532


def test_epsilon_is_the_share_of_random_actions():
    played = evaluate(
        always(0),
        Environment("toy_envs:Fork-v0"),
        Evaluation(episodes=2000, epsilon=0.4),
        np.random.default_rng(0),
    )
    assert played.lengths.count(2) / 2000 == pytest.approx(0.2, abs=0.03)


def test_a_policy_that_never_moves_meets_the_cap():
    played = evaluate(
        always(0),
        Environment("Breakout", max_episode_steps=300),
        Evaluation(episodes=2, epsilon=0),
        np.random.default_rng(0),
    )
    assert played[:3] == ([0, 0], [300, 300], [True, True])
