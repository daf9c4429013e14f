"""A compressed replay gives the batches of a raw one, in bounded memory, whatever its frames."""

import jax
import numpy as np
import pytest

from coherl.backend import lanes
from coherl.batch import Spec
from coherl.data import rows
from coherl.learners import replays
from coherl.replay import compressed, ring, ring_io

SPEC, CAPACITY = Spec(4), 192


@jax.jit
def sample(rings, key):
    return lanes.each(lambda one: ring.sample(one, SPEC, rows.Window(4, 2), key, 16).batch, rings)


def scenes(rng, count, noise_rows):
    """Frames whose lower part is one of three backgrounds."""
    frames = np.zeros((count, 84, 84), np.uint8) + rng.integers(
        3, size=(count, 1, 1), dtype=np.uint8
    )
    frames[:, :noise_rows] = rng.integers(256, size=(count, noise_rows, 84))
    return frames


@pytest.mark.parametrize(("num_envs", "num_lanes"), [(1, 2), (3, 1)])
def test_it_gives_the_raw_batches_as_it_wraps_overflows_and_is_restored(
    tmp_path, monkeypatch, num_envs, num_lanes
):
    for name, value in {"NEW_FRAMES": 8, "PAGE_TILES": 32, "FEWEST_TILES": 0}.items():
        monkeypatch.setattr(compressed, f"_{name}", value)
    monkeypatch.setattr(ring_io, "CHUNK_ROWS", 8)

    def empty(is_compressed):
        size = ring.Size(CAPACITY, num_envs, is_compressed)
        return lanes.stack([ring.empty(size, SPEC, prioritized=False)] * num_lanes)

    raw, small, rng = empty(False), empty(True), np.random.default_rng(0)
    compressor = compressed.Compressor(small.frames, CAPACITY, tmp_path)
    stack, is_first = 4 if num_envs == 1 else 1, np.ones((num_lanes, num_envs), bool)
    closes, flags, overflows = False, 0 * is_first, []
    # Each phase wraps the ring. One row of tiles that never repeat fits the table, and seven do not.
    for phase, noise_rows in enumerate((12, 12, 84, 12)):
        for step in range(250 // num_envs):
            frames = scenes(rng, num_lanes * num_envs, noise_rows).reshape(num_lanes, -1, 84, 84)
            turns = np.broadcast_arrays(closes, step % 4, 1.0, flags, True, is_first)
            turns = np.stack(turns, axis=1).astype(np.float32)
            stacks = np.repeat(frames[:, :, None], stack, axis=2)
            for lane in range(num_lanes):
                small = small._replace(
                    frames=compressor.before_adding(small.frames, lane, frames[lane])
                )
            raw, small = replays.store(raw, stacks, turns), replays.store(small, stacks, turns)
            ends = rng.random(is_first.shape) < 0.05
            closes, flags, is_first = True, rows.FIRST * is_first + rows.TERMINAL * ends, ends
            if step % 20 == 19:
                key = jax.random.key(step)
                assert jax.tree.all(
                    jax.tree.map(np.array_equal, sample(raw, key), sample(small, key))
                )
        overflows.append(small.frames.overflow is not None)
        if phase == 2:
            saved, small = small, empty(True)
            compressor = compressed.Compressor(small.frames, CAPACITY, tmp_path)
            for lane in range(num_lanes):
                ring_io.save(saved, lane, SPEC, tmp_path / str(lane))
                small = ring_io.restore(small, lane, tmp_path / str(lane), compressor)
    assert overflows[:3] == [False, False, True]
    assert sorted(path.name for path in tmp_path.iterdir()) == [str(n) for n in range(num_lanes)]


def test_a_default_replay_takes_under_2000_bytes_a_frame_and_its_table_under_2_gib():
    size = ring.Size(1_000_000, is_compressed=True)
    assert ring.bytes_needed(size, SPEC) < 1900 * size.capacity  # the host's encoder takes 40 more
    table = jax.eval_shape(lambda: ring.empty(size, SPEC, prioritized=True)).frames.table
    assert table.size < 2**31
