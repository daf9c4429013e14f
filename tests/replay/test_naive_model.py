"""Every replay against a model that keeps whole episodes in lists and builds transitions one by one."""

import itertools
import math
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coherl import replay
from coherl.backend import lanes
from coherl.batch import Spec
from coherl.data import rows, store
from coherl.replay import ring, ring_io

from support import OPTIMIZED, play_into

GAMMA = 0.5  # sums are then exact
sample = jax.jit(ring.sample, static_argnums=(1, 2, 4), compiler_options=OPTIMIZED)

# (length, game over).
EPISODES = st.lists(st.tuples(st.integers(1, 12), st.booleans()), min_size=1, max_size=12)
STACKS, HORIZONS = st.sampled_from([1, 2, 4]), st.integers(1, 4)


def as_play(episodes):
    """Episodes of step numbers, from 1. A step's frame, action and reward all follow from its number."""
    play, count = [], 0
    for length, game_over in episodes:
        play.append((list(range(count + 1, count + 1 + length)), game_over))
        count += length
    return play


def reward_of(step):
    return step % 5 - 2.0


def as_rows(play):
    flags = [
        rows.flag(step == steps[0], step == steps[-1] and game_over, step == steps[-1])
        for steps, game_over in play
        for step in steps
    ]
    numbers = np.arange(1, len(flags) + 1)
    columns = rows.Columns(
        numbers.astype(np.int32), reward_of(numbers).astype(np.float32), np.array(flags)
    )
    return rows.Rows(numbers.astype(np.uint8)[:, None], columns)


def naive(play, stack, n_step, kept_together):
    """Transitions, as tuples, of which all the steps needed are `kept_together`."""
    found = []
    for steps, game_over in play:
        padded = [0] * (stack - 1) + steps + [0]
        for t, step in enumerate(steps):
            n = min(n_step, len(steps) - t)
            ends = t + n == len(steps)
            if (game_over or not ends) and kept_together(steps[max(t - stack + 1, 0) : t + n + 1]):
                reward = sum(GAMMA**k * np.clip(reward_of(steps[t + k]), -1, 1) for k in range(n))
                state, next_state = (
                    tuple(padded[t : t + stack]),
                    tuple(padded[t + n : t + n + stack]),
                )
                found.append((state, step, reward, 0 if ends else GAMMA**n_step, next_state))
    return found


def as_tuples(batch):
    state, action, reward, discount, next_state = (np.asarray(field).tolist() for field in batch)
    return [
        (tuple(s[0]), a, r, d, tuple(n[0]))
        for s, a, r, d, n in zip(state, action, reward, discount, next_state, strict=True)
    ]


@given(
    EPISODES,
    STACKS,
    HORIZONS,
    st.lists(st.integers(1, 143), max_size=3),
    st.sampled_from([100, 75, 50]),
)
@settings(max_examples=150)
def test_a_dataset_gives_each_transition_once(episodes, stack, n_step, cuts, percent):
    play = as_play(episodes)
    written = as_rows(play)
    edges = sorted({0, len(written.frames), *(cut for cut in cuts if cut < len(written.frames))})
    written.columns.flags[np.array(edges[1:]) - 1] |= rows.CUT
    shards = [
        range(a + 1, a + 1 + math.ceil((b - a) * percent / 100))
        for a, b in itertools.pairwise(edges)
    ]
    with tempfile.TemporaryDirectory() as folder:
        with store.Writer(Path(folder), Spec(200, (1,), stack=stack), None) as writer:
            writer.append(written)
            writer.commit({}, np.diff(edges).tolist())
        batches = replay.load(folder, percent).transitions(n_step, GAMMA, batch_size=7)
        actual = [transition for batch in batches for transition in as_tuples(batch)]
    assert actual == naive(
        play, stack, n_step, lambda steps: any(set(steps) <= set(shard) for shard in shards)
    )


@pytest.mark.parametrize(
    ("stack", "n_step", "capacity", "prioritized"),
    [
        (1, 1, 8, True),
        (1, 4, 33, False),
        (2, 2, 9, False),
        (4, 1, 60, False),
        (4, 3, 8, True),
        (4, 4, 37, True),
    ],
)
@given(episodes=EPISODES, unplayed=st.integers(0, 5))
@settings(max_examples=30)
def test_the_ring_samples_exactly_what_it_still_holds(
    episodes, stack, n_step, capacity, unplayed, prioritized
):
    play, spec = as_play(episodes), Spec(200, (1,), stack=stack)
    frames, columns = as_rows(play)
    played = max(len(frames) - unplayed, 1)  # so the cursor may be in mid-episode
    added = list(zip(frames[:played], *columns, strict=False))
    filled = play_into(ring.empty(capacity, spec, prioritized=prioritized), added, stack)
    slots = [
        slot for steps, _ in play if steps[0] <= played for slot in [None] * (stack - 1) + steps
    ]
    held = set([slot for slot in slots if slot is None or slot <= played][-capacity:])
    expected = set(naive(play, stack, n_step, lambda steps: set(steps) <= held))
    drawn = sample(filled, spec, rows.Window(stack, n_step, GAMMA), jax.random.key(0), 1500)
    assert drawn.is_whole == bool(expected)
    if expected:
        assert set(as_tuples(drawn.batch)) == expected


@pytest.mark.parametrize(("stack", "n_step"), [(4, 3), (1, 1)])
def test_compiled_sampling_builds_the_same_transitions(stack, n_step):
    play = as_play([(9, True), (2, True), (1, False), (7, False), (1, True), (5, True)])
    frames, columns = as_rows(play)
    window = rows.Window(stack, n_step, GAMMA)
    valid = np.flatnonzero(rows.has_transition(columns.flags, np.arange(len(frames)), window))
    compiled = jax.jit(lambda f, c, r: rows.transitions(f.__getitem__, c, r, window))
    assert as_tuples(compiled(frames, columns, jnp.asarray(valid))) == naive(
        play, stack, n_step, lambda _: True
    )


def test_a_saved_ring_goes_on_as_the_original_does_in_any_lane(tmp_path):
    frames, columns = as_rows(as_play([(9, True), (12, False), (11, True), (12, True)]))
    added, spec, window = (
        list(zip(frames, *columns, strict=True)),
        Spec(200, (1,)),
        rows.Window(4, 3),
    )
    blank = ring.empty(25, spec, prioritized=True)
    original = play_into(blank, added[:32], 4)
    drawn = sample(original, spec, window, jax.random.key(0), 8).rows
    original = original._replace(
        priorities=ring.prioritize(original.priorities, drawn, 9.0 + drawn)
    )
    ring_io.RingView(lanes.stack([blank, original]), 1, spec).save(tmp_path)
    restored = ring_io.restore(lanes.stack([blank] * 3), 2, tmp_path)
    assert jax.tree.all(jax.tree.map(np.array_equal, lanes.take(restored, 1), blank))
    samples = []
    for one in (original, lanes.take(restored, 2)):
        drawn = sample(play_into(one, added[32:39], 4), spec, window, jax.random.key(1), 200)
        samples.append((as_tuples(drawn.batch), drawn.weights.tolist()))
    assert samples[0] == samples[1]
    assert len(set(samples[0][1])) > 1
