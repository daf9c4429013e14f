"""DQN-Replay shards against the transitions that Dopamine's own sampler draws from them."""

import gzip
import shutil

import numpy as np
import pytest

from coherl import replay
from coherl.errors import UserError

from support import DOPAMINE, crc

ADD_COUNTS = {0: 999, 1: 1999, 2: 2437}


def expected(n_step, shards=(0, 1, 2), keep=lambda shard, index: True):
    """Dopamine's transitions in the order played, those that two shards share taken once."""
    found = {}
    with np.load(DOPAMINE / "expected.npz") as stored:
        for shard in shards:
            fields = ("indices", "state_crc32", "action", "reward", "terminal", "next_state_crc32")
            for index, *transition in zip(
                *(stored[f"shard{shard}_n{n_step}_{f}"].tolist() for f in fields), strict=True
            ):
                if keep(shard, index):
                    found[ADD_COUNTS[shard] - 1 - (ADD_COUNTS[shard] - 1 - index) % 1000] = (
                        transition
                    )
    return [found[row] for row in sorted(found)]


def assert_gives(dataset, n_step, transitions):
    actual = []
    for batch in dataset.transitions(n_step=n_step, gamma=0.99):
        assert (batch.state.shape[1:], batch.state.dtype) == ((84, 84, 4), np.uint8)
        assert set(batch.discount.tolist()) <= {0, float(np.float32(0.99**n_step))}
        actual += [[crc(s), a, r, d == 0, crc(n)] for s, a, r, d, n in zip(*batch, strict=True)]
    np.testing.assert_allclose(np.array(actual, float), transitions, rtol=0, atol=1e-6)


@pytest.fixture
def logs(tmp_path):
    return shutil.copytree(DOPAMINE / "replay_logs", tmp_path / "replay_logs")


@pytest.mark.parametrize("n_step", [1, 3])
def test_each_transition_once(n_step):
    dataset = replay.load(DOPAMINE / "replay_logs")
    assert dataset.game == "Breakout"
    assert_gives(dataset, n_step, expected(n_step))


@pytest.mark.parametrize("shard", ADD_COUNTS)
def test_one_shard_alone(logs, shard):
    for file in logs.glob(f"*.[!{shard}].gz"):
        file.unlink()
    assert_gives(replay.load(logs, allow_missing_shards=True), 3, expected(3, [shard]))


def test_a_closing_shard_counts_only_the_rows_before_its_cursor(logs):
    with gzip.open(logs / "add_count_ckpt.2.gz", "wb") as file:
        np.save(file, np.int64(437))
    assert_gives(
        replay.load(logs), 1, expected(1, keep=lambda shard, index: shard < 2 or 3 <= index < 437)
    )


def test_percent_keeps_the_start_of_each_shard():
    dataset = replay.load(DOPAMINE / "replay_logs", percent=20)
    kept = {0: 200, 1: 200, 2: 88}  # the last shard adds only 437 rows
    assert_gives(dataset, 3, expected(3, keep=lambda shard, index: 3 <= index < kept[shard] - 3))
    assert [(part["start"], part["stop"]) for part in dataset.record()["rows"]] == [
        (0, 200),
        (1000, 1200),
        (2000, 2088),
    ]


def test_converting_keeps_the_transitions(coherl, tmp_path):
    coherl("data", "convert", DOPAMINE / "replay_logs", tmp_path / "converted")
    converted = replay.load(tmp_path / "converted")
    assert_gives(converted, 3, expected(3))
    assert converted.fingerprint == replay.load(DOPAMINE / "replay_logs").fingerprint


@pytest.mark.parametrize("percent", [5, 100])
@pytest.mark.parametrize("name", ["$store$_observation_ckpt.1.gz", "$store$_reward_ckpt.2.gz"])
def test_a_cut_off_shard_is_named_even_if_only_its_start_is_needed(logs, name, percent):
    (logs / name).write_bytes((logs / name).read_bytes()[:-20])
    with pytest.raises(UserError, match="cut off") as error:
        replay.load(logs, percent)
    assert name in str(error.value)
