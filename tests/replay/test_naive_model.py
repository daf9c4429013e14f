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
from coherl.play import acting, collect
from coherl.replay import ring, ring_io

from support import OPTIMIZED

GAMMA = 0.5  # sums are then exact
add = jax.jit(ring.add, static_argnums=3)
sample = jax.jit(ring.sample, static_argnums=(1, 2, 4), compiler_options=OPTIMIZED)

# An episode is over, or is cut, or meets a time limit after which its observation is known.
OVER, CUT, LIMIT = "over", "cut", "limit"
EPISODES = st.lists(
    st.tuples(st.integers(1, 12), st.sampled_from([LIMIT, OVER, CUT])), min_size=1, max_size=12
)
STACKS, HORIZONS = st.sampled_from([1, 2, 4]), st.integers(1, 4)


def as_play(episodes):
    """Episodes of step numbers, from 1. A step's frame, action and reward all follow from its number."""
    play, count = [], 0
    for length, end in episodes:
        play.append((list(range(count + 1, count + 1 + length)), end))
        count += length
    return play


def reward_of(step):
    return step % 5 - 2.0


def final_frame(steps):
    """The observation after a time limit, which no step has."""
    return 255 - steps[-1] % 100


def as_steps(play):
    """(frame, action, reward, flags), as an environment gives them, and any frame after a time limit."""
    for steps, end in play:
        for step in steps:
            is_last = step == steps[-1]
            flags = rows.flag(step == steps[0], is_last and end == OVER, is_last)
            final = np.uint8([final_frame(steps)]) if is_last and end == LIMIT else None
            yield acting.Step(np.uint8([step]), step, reward_of(step), int(flags), final)


def naive(play, stack, n_step, kept_together):
    """Transitions, as tuples, of which all the steps needed are `kept_together`."""
    found = []
    for steps, end in play:
        padded = [0] * (stack - 1) + steps + [final_frame(steps) if end == LIMIT else 0]
        for t, step in enumerate(steps):
            n = min(n_step, len(steps) - t)
            ends = t + n == len(steps)
            if not (ends and end == CUT) and kept_together(
                steps[max(t - stack + 1, 0) : t + n + 1]
            ):
                reward = sum(GAMMA**k * np.clip(reward_of(steps[t + k]), -1, 1) for k in range(n))
                state, next_state = padded[t : t + stack], padded[t + n : t + n + stack]
                discount = 0 if ends and end == OVER else GAMMA**n
                found.append((tuple(state), step, reward, discount, tuple(next_state)))
    return found


def play_into(replay, steps, stack):
    """Adds steps turn by turn. The last stays open, unless it ends its episode."""
    turn = ring.Turn()
    for step in steps:
        opening = turn._replace(opens=True, is_first=bool(step.flags & rows.FIRST))
        replay = add(replay, opening, step.frame, stack)
        turn = ring.Turn(True, step.action, step.reward, step.flags)
        if step.final_frame is not None:
            before, turn = ring.around_final_frame(turn)
            replay = add(replay, before, step.final_frame, stack)
    return add(replay, turn, step.frame, stack) if step.ended else replay


def as_tuples(batch):
    state, action, reward, discount, next_state = (np.asarray(field).tolist() for field in batch)
    return [
        (tuple(s[0]), a, r, d, tuple(n[0]))
        for s, a, r, d, n in zip(state, action, reward, discount, next_state, strict=True)
    ]


def as_dataset(folder, play, stack, cuts=(), percent=100):
    """Shards end after the steps `cuts`, which must not end an episode."""
    shard_ends, episode = [], []
    with store.Writer(folder, Spec(200, (1,), stack=stack), None) as writer:
        for step in as_steps(play):
            episode.append(step)
            if step.ended or step.action in cuts:
                collect.write_episode(writer, episode)
            if step.action in cuts:
                shard_ends.append(writer.rows)
        writer.commit({}, np.diff([0, *shard_ends, writer.rows]).tolist())
    return replay.load(folder, percent)


@given(
    EPISODES,
    STACKS,
    HORIZONS,
    st.sets(st.integers(1, 143), max_size=3),
    st.sampled_from([100, 75, 50]),
)
@settings(max_examples=100)
def test_a_dataset_gives_each_transition_once(episodes, stack, n_step, cuts, percent):
    play = as_play(episodes)
    cuts &= {step for steps, _ in play for step in steps[:-1]}
    shards = [
        range(a + 1, a + 1 + math.ceil((b - a) * percent / 100))
        for a, b in itertools.pairwise([0, *sorted(cuts), play[-1][0][-1]])
    ]
    with tempfile.TemporaryDirectory() as folder:
        data = as_dataset(Path(folder), play, stack, cuts, percent)
        batches = data.transitions(n_step, GAMMA, batch_size=7, clip_rewards=True)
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
@settings(max_examples=20)
def test_the_ring_samples_exactly_what_it_still_holds(
    episodes, stack, n_step, capacity, unplayed, prioritized
):
    play, spec = as_play(episodes), Spec(200, (1,), stack=stack)
    added = list(as_steps(play))[: max(play[-1][0][-1] - unplayed, 1)]  # perhaps to mid-episode
    filled = play_into(ring.empty(ring.Size(capacity), spec, prioritized=prioritized), added, stack)
    slots = []  # the step in each row that was added
    for step in added:
        blanks, finals = (stack - 1) * (step.flags & rows.FIRST), step.final_frame is not None
        slots += [*[None] * blanks, step.action, *[None] * finals]
    held = set(slots[-capacity:])
    expected = set(naive(play, stack, n_step, lambda steps: set(steps) <= held))
    drawn = sample(filled, spec, rows.Window(stack, n_step, GAMMA), jax.random.key(0), 1500)
    assert drawn.is_whole == bool(expected)
    if expected:
        assert set(as_tuples(drawn.batch)) == expected
    if prioritized:
        is_final = np.asarray(filled.columns.flags) & rows.FINAL > 0
        assert not np.asarray(filled.priorities.leaves)[:capacity][is_final].any()


@pytest.mark.parametrize(("stack", "n_step"), [(4, 3), (1, 1)])
def test_compiled_sampling_builds_the_same_transitions(tmp_path, stack, n_step):
    play = as_play([(9, OVER), (2, LIMIT), (1, CUT), (7, CUT), (1, OVER), (5, LIMIT)])
    data = as_dataset(tmp_path, play, stack)
    frames, columns = data.frames.table, data.columns
    window = rows.Window(stack, n_step, GAMMA)
    valid = np.flatnonzero(rows.has_transition(columns.flags, np.arange(len(frames)), window))
    compiled = jax.jit(lambda f, c, r: rows.transitions(f.__getitem__, c, r, window))
    assert as_tuples(compiled(frames, columns, jnp.asarray(valid))) == naive(
        play, stack, n_step, lambda _: True
    )


def naive_sequences(play, stack, length, held):
    """By each step: the states, actions and rewards that follow it, and which states are real."""
    found = {}
    for steps, end in play:
        frames = [0] * (stack - 1) + steps + [final_frame(steps)] * (end == LIMIT)
        for t, step in enumerate(steps):
            states, actions, valid = [tuple(frames[t : t + stack])], [], []
            for k in range(t, t + length):
                is_known = k < len(steps) and set(steps[t : k + 2]) <= held
                valid.append(is_known and k + 1 + stack <= len(frames))
                states.append(tuple(frames[k + 1 : k + 1 + stack]) if valid[-1] else (0,) * stack)
                actions.append(steps[k] if valid[-1] or (is_known and end == OVER) else 0)
            rewards = [np.clip(reward_of(action), -1, 1) if action else 0 for action in actions]
            found[step] = states, actions, rewards, valid
    return found


def assert_sequences(batch, sequence, expected):
    states, *rest = (np.asarray(field).tolist() for field in sequence)
    for step, own, *others in zip(np.asarray(batch.action).tolist(), states, *rest, strict=True):
        assert ([tuple(state[0]) for state in own], *others) == expected(step)


@given(EPISODES, STACKS, HORIZONS, st.integers(1, 6), st.sets(st.integers(1, 143), max_size=3))
@settings(max_examples=60)
def test_a_datasets_sequences_stop_at_ends_and_cuts(episodes, stack, n_step, length, cuts):
    play = as_play(episodes)
    cuts &= {step for steps, _ in play for step in steps[:-1]}
    window = rows.Window(stack, n_step, GAMMA, sequence_steps=length)
    with tempfile.TemporaryDirectory() as folder:
        data = as_dataset(Path(folder), play, stack, cuts)
        if not len(valid := data.transition_rows(window)):
            return
        batch, sequence = rows.minibatch(data.frames.get, data.columns, valid, window)

    def expected(step):
        held = set(range(min(cut for cut in (*cuts, 200) if cut >= step) + 1))
        return naive_sequences(play, stack, length, held)[step]

    assert_sequences(batch, sequence, expected)


@pytest.mark.parametrize(("stack", "capacity", "prioritized"), [(1, 8, True), (4, 37, False)])
@given(episodes=EPISODES, unplayed=st.integers(0, 5))
@settings(max_examples=20)
def test_the_rings_sequences_stop_at_its_newest_row_and_change_no_batch(
    episodes, stack, capacity, unplayed, prioritized
):
    play, spec = as_play(episodes), Spec(200, (1,), stack=stack)
    added = list(as_steps(play))[: max(play[-1][0][-1] - unplayed, 1)]
    filled = play_into(ring.empty(ring.Size(capacity), spec, prioritized=prioritized), added, stack)
    window, key = rows.Window(stack, 1, GAMMA, sequence_steps=10), jax.random.key(0)
    drawn = sample(filled, spec, window, key, 1500)
    plain = sample(filled, spec, rows.Window(stack, 1, GAMMA), key, 1500)
    assert plain.sequence is None
    assert as_tuples(drawn.batch) == as_tuples(plain.batch)
    if drawn.is_whole:
        expected = naive_sequences(play, stack, 10, {step.action for step in added})
        assert_sequences(drawn.batch, drawn.sequence, expected.get)


def test_a_saved_ring_goes_on_as_the_original_does_in_any_lane(tmp_path):
    added = list(as_steps(as_play([(9, OVER), (12, LIMIT), (11, OVER), (12, OVER)])))
    spec, window = Spec(200, (1,)), rows.Window(4, 3)
    blank = ring.empty(ring.Size(25), spec, prioritized=True)
    original = play_into(blank, added[:32], 4)
    drawn = sample(original, spec, window, jax.random.key(0), 8).rows
    original = original._replace(
        priorities=ring.prioritize(original.priorities, drawn, 9.0 + drawn)
    )
    ring_io.save(lanes.stack([blank, original]), 1, spec, tmp_path)
    restored = ring_io.restore(lanes.stack([blank] * 3), 2, tmp_path)
    assert jax.tree.all(jax.tree.map(np.array_equal, lanes.take(restored, 1), blank))
    samples = []
    for one in (original, lanes.take(restored, 2)):
        drawn = sample(play_into(one, added[32:39], 4), spec, window, jax.random.key(1), 200)
        samples.append((as_tuples(drawn.batch), drawn.weights.tolist()))
    assert samples[0] == samples[1]
    assert len(set(samples[0][1])) > 1
