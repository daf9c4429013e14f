import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

from coherl import replay
from coherl.backend import compiling
from coherl.data import rows
from coherl.data.rows import Window
from coherl.data.tiles import Frames
from coherl.replay import decoding
from coherl.replay.feeds import Feed

from support import OPTIMIZED, crc

WINDOW = Window(4, 3)
KEYS = jax.random.split(jax.random.key(0))
batch_of = jax.jit(
    lambda data, lane, ticks, offset: data.batches(lane, KEYS[lane], ticks, WINDOW, 32)(offset)[0],
    compiler_options=OPTIMIZED,
)


def batches(dataset, ticks, dispatch_updates, lane=0, **options):
    feed = Feed(dataset, WINDOW, 32, jax.devices()[0], dispatch_updates, **options)
    return feed, [
        batch_of(data, lane, part.start + np.arange(dispatch_updates), offset)
        for part, data in feed.dispatches(ticks, KEYS)
        for offset in range(len(part))
    ]


def test_raw_frames_tiles_and_streaming_give_the_same_batches(breakout):
    dataset = replay.load(breakout)
    decoded = dataclasses.replace(
        dataset, frames=Frames(dataset.frames.get(np.arange(len(dataset))))
    )
    cases = [(decoded, 10**9), (dataset, 10**9), (dataset, 1000)]
    placed = [batches(data, range(5, 15), 5, lane=1, device_bytes=budget) for data, budget in cases]
    _, (tiled, _), (streamed, _) = placed
    assert tiled.resident.frames.index is not None
    assert streamed.resident is None
    first, *others = ([[crc(field) for field in batch] for batch in drawn] for _, drawn in placed)
    assert others == [first, first]
    assert len({batch[0] for batch in first}) == 10


def test_batches_are_uniform_over_the_datasets_transitions(breakout):
    dataset = replay.load(breakout, percent=30)

    def names(batch):
        return [
            (crc(s), a, r, d, crc(n)) for s, a, r, d, n in zip(*map(np.asarray, batch), strict=True)
        ]

    every = [name for batch in dataset.transitions(3) for name in names(batch)]
    drawn = [name for batch in batches(dataset, range(80), 50)[1] for name in names(batch)]
    assert set(drawn) == set(every)
    shares = np.array([every.count(name) for name in set(every)]) / len(every)
    assert (
        stats.chisquare([drawn.count(name) for name in set(every)], shares * len(drawn)).pvalue
        > 0.001
    )


@pytest.mark.parametrize(("platform", "stack"), [("gpu", 4), ("cpu", 3)])
def test_tiles_decode_alike_for_any_backend_and_stack(breakout, platform, stack):
    dataset, window = replay.load(breakout), Window(stack, 3)
    resident = Feed(dataset, window, 32, jax.devices()[0], 1).resident
    numbers = dataset.transition_rows(window)[::47]

    @compiling.jit(static=0)
    def decode(data, numbers):
        get, settle = decoding.reader(data.frames)
        return rows.transitions(get, data.columns, numbers, window, settle)

    expected = rows.transitions(dataset.frames.get, dataset.columns, numbers, window)
    assert all(map(np.array_equal, decode.for_platform(platform)(resident, numbers), expected))
