"""What can be seen of a run while it trains: TensorBoard's files."""

import numpy as np
import pytest

from coherl import replay
from coherl.learners import online

from support import arrays, points


def test_the_weight_norm_is_that_of_the_saved_weights(trained):
    weights = [x for name, x in arrays(trained.path).items() if name.startswith("params/")]
    norm = np.linalg.norm(np.concatenate([x.ravel() for x in weights]))
    assert trained.metrics[-1]["weight_norm"] == pytest.approx(norm)


def test_each_episode_and_the_recent_losses_are_seen_within_an_iteration(
    train, tmp_path, monkeypatch
):
    monkeypatch.setattr(online, "_CHECK_PERIOD_ROUNDS", 20)
    run = train(tmp_path, iterations=1)
    (live,), (line,) = (tmp_path / "live").iterdir(), run.metrics
    steps, returns = zip(*points(live, "live/episode_return"), strict=True)
    assert list(returns) == replay.load(tmp_path / "experience").episode_returns().tolist()
    assert list(steps) == np.cumsum(returns).tolist()  # CartPole pays 1 a step
    steps, losses = zip(*points(live, "live/td_loss"), strict=True)
    assert len(losses) >= 3
    updates = np.diff([line["steps"] // 2 - line["updates"], *np.array(steps) // 2])
    assert np.average(losses, weights=updates) == pytest.approx(line["td_loss"], rel=1e-5)
