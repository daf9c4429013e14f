import jax
import numpy as np
import pytest

from coherl import replay
from coherl.data import tiles


def round_trip(frames, encoder):
    table, index = [], []
    for start in range(0, len(frames), encoder.max_frames):
        new_tiles, numbers = encoder.encode(frames[start : start + encoder.max_frames])
        table.append(new_tiles.copy())
        index.append(numbers)
    encoded = tiles.Frames(np.concatenate(table).reshape(-1, 12, 12), np.concatenate(index))
    assert np.array_equal(encoded.get(np.arange(len(frames))), frames)
    return encoded


def sprites(count=60):
    frames = np.zeros((count, 84, 84), np.uint8)
    for frame, (y, x) in zip(
        frames, np.random.default_rng(0).integers(4, size=(count, 2)) * 11, strict=True
    ):
        frame[y : y + 3, x : x + 3] = 200
    return frames


def test_each_distinct_tile_is_kept_once():
    frames = sprites()
    distinct = {
        frame[y : y + 12, x : x + 12].tobytes()
        for frame in frames
        for y in range(0, 84, 12)
        for x in range(0, 84, 12)
    }
    encoded = round_trip(frames, tiles.Encoder())
    assert len(encoded.table) == len(distinct)
    assert np.array_equal(
        jax.jit(tiles.Frames.get)(encoded, np.array([7, 0, 7])), frames[[7, 0, 7]]
    )


def test_tiles_with_the_same_hash_stay_apart(monkeypatch):
    monkeypatch.setattr(tiles, "_MULTIPLIERS", np.zeros(18, np.uint64))
    round_trip(sprites(), tiles.Encoder())


@pytest.mark.parametrize("slot_bits", [8, 16])  # the small table fills and is forgotten many times
def test_noise_survives_and_barely_grows(slot_bits):
    frames = np.random.default_rng(0).integers(256, size=(50, 84, 84), dtype=np.uint8)
    assert round_trip(frames, tiles.Encoder(slot_bits=slot_bits)).nbytes < 1.03 * frames.nbytes


def test_real_play_takes_under_a_fifth_of_raw(breakout):
    dataset = replay.load(breakout)
    assert dataset.nbytes < len(dataset) * 84 * 84 / 5
