import math

import numpy as np
import pytest
from scipy import stats

from coherl.batch import Spec
from coherl.replay import priorities, rows
from coherl.replay.ring import Ring

from support import DOPAMINE


def filled_ring(size=40):
    ring = Ring(64, Spec(2, (1,), stack=1), rows.Window(1), prioritized=True)
    for row in range(size):
        ring.add(np.zeros(1), row, 0.0, rows.FIRST | rows.TERMINAL)
    return ring


def test_samples_in_proportion_to_the_root_of_the_loss():
    ring, rng = filled_ring(), np.random.default_rng(0)
    losses = rng.uniform(0.1, 10, 40) ** 2
    ring.prioritize(np.arange(40), losses)
    counts = np.bincount(np.concatenate([ring.sample(rng, 32).batch.action for _ in range(1000)]))
    assert stats.chisquare(counts, counts.sum() * np.sqrt(losses) / np.sqrt(losses).sum()).pvalue > 0.01


def test_draws_are_stratified():
    assert filled_ring(32).sample(np.random.default_rng(0), 32).rows.tolist() == list(range(32))


def test_a_new_row_gets_the_largest_priority_ever_seen():
    ring = filled_ring(3)
    ring.prioritize(np.array([0]), np.array([81.0]))
    ring.prioritize(np.array([0]), np.array([1.0]))
    ring.add(np.zeros(1), 3, 0.0, rows.FIRST | rows.TERMINAL)
    sample = ring.sample(np.random.default_rng(0), 12)
    assert sample.rows.tolist() == [0, 1, 2] + [3] * 9
    assert sample.weights == pytest.approx([1] * 3 + [1 / 3] * 9)


def test_weights_are_dopamines():
    with np.load(DOPAMINE / "losses.npz") as stored:
        np.testing.assert_allclose(priorities.importance_weights(stored["c51_priority"]), stored["c51_weight"], 1e-6)


def test_the_root_does_not_drift_and_no_empty_slot_is_drawn():
    tree, rng = priorities.SumTree(5000), np.random.default_rng(0)
    slots, values = (
        rng.integers(5000, size=100_000),
        10 ** rng.uniform(-12, 12, 100_000) * rng.integers(2, size=100_000),
    )
    for slot, value in zip(slots.tolist(), values.tolist(), strict=True):
        tree.set(slot, value)
    assert tree.total == pytest.approx(math.fsum(tree.leaves), rel=1e-14)
    tree.set(np.flatnonzero(tree.leaves > 1e-9), 0.0)  # adjusted sums would now be nothing but rounding error
    assert tree.total == pytest.approx(math.fsum(tree.leaves), rel=1e-14, abs=0)
    edges = np.cumsum(tree.leaves) / tree.total
    assert tree.leaves[tree.find(np.concatenate([[0, 1], edges.clip(0, 1), rng.random(50_000)]))].min() > 0


@pytest.mark.parametrize("size", [1, 32, 33, 1500])
def test_find_inverts_the_running_sum(size):
    tree, rng = priorities.SumTree(size), np.random.default_rng(size)
    tree.restore(rng.random(size))
    fractions = rng.random(500)
    assert np.array_equal(tree.find(fractions), np.searchsorted(np.cumsum(tree.leaves), fractions * tree.total))
