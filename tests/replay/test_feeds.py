import jax
import numpy as np
from scipy import stats

from coherl import replay
from coherl.replay.feeds import Feed
from coherl.replay.rows import Window

from support import crc

WINDOW = Window(4, 3)
batch_of = jax.jit(lambda data, tick, offset: data.batch(tick, offset, WINDOW, 32))


def batches(feed, ticks):
    return [batch_of(data, tick, offset) for part, data in feed.dispatches(ticks) for offset, tick in enumerate(part)]


def test_streaming_gives_the_same_batches(breakout):
    dataset = replay.load(breakout)
    resident = Feed(dataset, WINDOW, 32, jax.random.key(0), 4)
    streamed = Feed(dataset, WINDOW, 32, jax.random.key(0), 3, device_bytes=1000)
    assert (resident.resident is None, streamed.resident is None) == (False, True)
    ours, theirs = (
        [[crc(field) for field in batch] for batch in batches(f, range(5, 15))] for f in (resident, streamed)
    )
    assert ours == theirs
    assert len({batch[0] for batch in ours}) == 10


def test_batches_are_uniform_over_the_datasets_transitions(breakout):
    dataset = replay.load(breakout, percent=30)

    def names(batch):
        return [(crc(s), a, r, d, crc(n)) for s, a, r, d, n in zip(*map(np.asarray, batch), strict=True)]

    every = [name for batch in dataset.transitions(3) for name in names(batch)]
    drawn = [
        name for batch in batches(Feed(dataset, WINDOW, 32, jax.random.key(0), 50), range(80)) for name in names(batch)
    ]
    assert set(drawn) == set(every)
    shares = np.array([every.count(name) for name in set(every)]) / len(every)
    assert stats.chisquare([drawn.count(name) for name in set(every)], shares * len(drawn)).pvalue > 0.001
