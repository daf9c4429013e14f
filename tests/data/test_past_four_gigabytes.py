"""Byte offsets past 2^31 and 2^32, where a 32-bit product would wrap. Needs 5 GB of disk and 9 GB of memory."""

import shutil

import jax
import numpy as np
import pytest

from coherl import replay
from coherl.batch import Spec
from coherl.data import store
from coherl.data.rows import CUT, Columns, Rows, Window
from coherl.replay import feeds

pytestmark = pytest.mark.slow

ROWS, FRAME_BYTES = 640_000, 84 * 84
NOISE = np.random.default_rng(0).integers(256, size=(84, 21, 4), dtype=np.uint8)


def frames(rows):
    """Noise with the row's number laid over every four pixels, so that no tile ever repeats."""
    return (
        (NOISE.view(np.uint32) ^ np.uint32(rows)[:, None, None, None])
        .view(np.uint8)
        .reshape(-1, 84, 84)
    )


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noise")
    with store.Writer(folder, Spec(4), None) as writer:
        for rows in np.split(np.arange(ROWS), ROWS // 500):
            # The reward tells which row a batch drew.
            writer.append(Rows(frames(rows), Columns(rows % 4, rows, CUT * (rows == ROWS - 1))))
        writer.commit({})
    yield replay.load(folder)
    shutil.rmtree(folder)


def test_on_the_host(dataset):
    assert dataset.frames.table.nbytes == ROWS * FRAME_BYTES > 2**32
    rows = np.concatenate(
        [np.arange(-600, 600) + edge // FRAME_BYTES for edge in (2**31, 2**32)] + [[0, ROWS - 1]]
    )
    assert np.array_equal(dataset.frames.get(rows), frames(rows))


@pytest.mark.parametrize("placement", ["device", "stream"])
def test_through_the_feed(dataset, placement):
    window = Window(4, clip_rewards=False)
    feed = feeds.Feed(dataset, window, 512, jax.devices()[0], 1, placement, device_bytes=2**33)
    key = jax.random.key(0)
    _, data = next(feed.dispatches(range(1), key[None]))
    batch = jax.jit(lambda data: data.batches(0, key, np.arange(1), window, 512)(0)[0])(data)
    rows = np.asarray(batch.reward, np.int64)
    assert np.histogram(rows * FRAME_BYTES, [0, 2**31, 2**32, 2**33])[0].min() > 10
    for age in range(4):
        assert np.array_equal(batch.state[..., 3 - age], frames(rows - age))
        assert np.array_equal(batch.next_state[..., 3 - age], frames(rows + 1 - age))
