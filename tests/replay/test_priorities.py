import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from coherl.backend import compiling
from coherl.batch import Spec
from coherl.data import rows
from coherl.replay import priorities, ring

from support import DOPAMINE, sample

SPEC = Spec(2, (1,), stack=1)
add = jax.jit(ring.add, static_argnums=3)


@jax.jit
def find(leaves, fractions):
    held = priorities.put(priorities.blank(len(leaves)), jnp.arange(len(leaves)), leaves)
    return priorities.find(priorities.sum_tree(held), fractions)


def with_rows(replay, count):
    """Adds episodes of one step."""
    opening = ring.Turn(opens=True, is_first=True)
    closing = ring.Turn(closes=True, flags=rows.FIRST | rows.TERMINAL)
    for turn in (opening, closing) * count:
        replay = add(replay, turn, np.zeros(1), 1)
    return replay


def filled_ring(count):
    return with_rows(ring.empty(ring.Size(64), SPEC, prioritized=True), count)


def prioritized(replay, drawn, losses, where=True):
    return replay._replace(
        priorities=ring.prioritize(replay.priorities, np.array(drawn), np.array(losses), where)
    )


def draw(replay, count, seed=0):
    return sample(replay, SPEC, rows.Window(1), jax.random.key(seed), count)


def test_samples_in_proportion_to_the_root_of_the_loss():
    losses = np.random.default_rng(0).uniform(0.1, 10, 40) ** 2
    replay = prioritized(filled_ring(40), range(40), losses)
    counts = np.bincount(np.concatenate([draw(replay, 32, seed).rows for seed in range(1000)]))
    assert (
        stats.chisquare(counts, counts.sum() * np.sqrt(losses) / np.sqrt(losses).sum()).pvalue
        > 0.01
    )


def test_a_million_leaves_are_drawn_in_proportion():
    """By place in a node as well as by node, which float32 fractions could get wrong."""
    rng = np.random.default_rng(0)
    leaves = (rng.random(10**6) * (1 + np.arange(10**6) % 32)).astype(np.float32)
    drawn = np.asarray(find(leaves, rng.random(100_000, np.float32)))
    for bin_of in (lambda row: row % 32, lambda row: row // 20_000):
        shares = np.bincount(bin_of(np.arange(10**6)), leaves)
        assert (
            stats.chisquare(np.bincount(bin_of(drawn)), shares / shares.sum() * len(drawn)).pvalue
            > 0.01
        )


def test_draws_are_stratified():
    assert draw(filled_ring(32), 32).rows.tolist() == list(range(32))


def test_a_new_row_gets_the_largest_priority_ever_seen():
    replay = prioritized(prioritized(filled_ring(3), [0], [81.0]), [0], [1.0])
    drawn = draw(with_rows(prioritized(replay, [1], [1e6], where=False), 1), 12)
    assert drawn.rows.tolist() == [0, 1, 2] + [3] * 9
    assert drawn.weights.tolist() == pytest.approx([1] * 3 + [1 / 3] * 9)


def test_weights_are_dopamines():
    with np.load(DOPAMINE / "losses.npz") as stored:
        np.testing.assert_allclose(
            priorities.importance_weights(stored["c51_priority"]), stored["c51_weight"], 1e-6
        )


def test_the_root_does_not_drift_and_no_empty_slot_is_drawn():
    rng = np.random.default_rng(0)
    slots, losses = (
        rng.integers(2500, size=(100_000, 1)) * 2,
        10 ** rng.uniform(-10, 24, (100_000, 1)),
    )
    start = priorities.blank(5000)
    held = jax.lax.scan(
        lambda old, new: (ring.prioritize(old, *new), None), start, (slots, losses)
    )[0]
    # Sums that were adjusted, not recomputed, would be nothing but rounding error once the large leaves are gone.
    for kept in (
        held,
        priorities.put(held, np.arange(5000), np.zeros(5000), held.leaves[:5000] > 1e-3),
    ):
        tree, leaves = priorities.sum_tree(kept), np.asarray(kept.leaves)
        assert tree[0].sum() == pytest.approx(math.fsum(leaves), rel=1e-6)
        edges = (np.cumsum(leaves) / leaves.sum()).clip(0, 1)
        assert (
            leaves[
                jax.jit(priorities.find)(tree, np.concatenate([[0, 1], edges, rng.random(50_000)]))
            ].min()
            > 0
        )


@pytest.mark.parametrize("size", [1, 32, 33, 1500])
def test_find_inverts_the_running_sum(size):
    rng = np.random.default_rng(size)
    leaves = rng.integers(1, 9, size).astype(np.float32)
    masses = rng.integers(leaves.sum(), size=500) + 0.5
    assert np.array_equal(
        find(leaves, masses / leaves.sum()), np.searchsorted(np.cumsum(leaves), masses)
    )


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("valid_rows", [0, 2, 90])
def test_an_accelerator_draws_the_rows_that_a_cpu_draws(prioritized, valid_rows):
    """With 2 valid rows in 100, a batch needs about 200 redraws."""
    spec, window, rng = Spec(2, (1,), "float32", 1), rows.Window(1), np.random.default_rng(0)
    flags = rng.permutation(np.where(np.arange(100) < valid_rows, rows.TERMINAL, rows.CUT)).astype(
        np.uint8
    )
    held = ring.empty(ring.Size(100), spec, prioritized=prioritized)
    ranking = held.priorities and priorities.put(
        held.priorities, np.arange(100), rng.uniform(1, 2, 100)
    )
    held = held._replace(
        columns=held.columns._replace(flags=flags), priorities=ranking, held_rows=100
    )
    draw = compiling.jit(static=0)(lambda held, key: ring.sample(held, spec, window, key, 32))
    on_cpu, on_gpu = (
        draw.for_platform(platform)(held, jax.random.key(1)) for platform in ("cpu", "gpu")
    )
    assert on_cpu.is_whole == on_gpu.is_whole == (valid_rows > 0)
    if valid_rows:
        assert np.array_equal(on_cpu.rows, on_gpu.rows)
        assert (flags[on_gpu.rows] == rows.TERMINAL).all()
