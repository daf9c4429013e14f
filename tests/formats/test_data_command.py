import fcntl
import json
import os
import signal

import numpy as np
import pytest

from coherl import replay, signals
from coherl.replay import summary
from coherl.replay.formats.dqn_replay import DqnReplay

import writers
from writers import RAW, REPLAY_LOGS


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def reads(monkeypatch):
    """The shards whose frames were read. Reading one that is in `reads.interrupt` is like a Ctrl-C."""

    class Reads(list):
        interrupt = ()

    def read(source, span, original=DqnReplay.read):
        if span.shard in shards.interrupt:
            raise signals.Stopped(signal.SIGINT)
        shards.append(span.shard)
        return original(source, span)

    shards = Reads()
    monkeypatch.setattr(DqnReplay, "read", read)
    return shards


def test_info_gives_the_episodes_that_were_played(coherl):
    info = json.loads(coherl("data", "info", RAW, "--json").out)
    expected = {"format": "rl-unplugged", "game": "Asterix", "shards": 2, "frames": 598, "episodes": 4}
    returns = {"whole_episodes": 3, "mean_return": 4, "min_return": 3, "max_return": 6}
    assert info.items() >= (expected | returns).items()


@pytest.mark.parametrize(("percent", "rule"), [(100, "rows"), (30, "rows"), (50, "random_episodes")])
def test_info_agrees_with_loading(coherl, percent, rule):
    info = json.loads(coherl("data", "info", REPLAY_LOGS, "--percent", percent, "--selection", rule, "--json").out)
    dataset = replay.load(REPLAY_LOGS, percent, selection=rule)
    assert (info["frames"], info["memory_bytes"], info["memory_is_estimate"]) == (len(dataset), dataset.nbytes, False)
    assert info["mean_return"] == dataset.episode_returns().mean()


def test_info_estimates_the_memory_of_large_data(coherl, monkeypatch):
    monkeypatch.setattr(summary, "SAMPLE_ROWS", 600)
    guess, exact = (json.loads(coherl("data", "info", REPLAY_LOGS, "--json", *f).out) for f in ([], ["--verify"]))
    assert (guess["memory_is_estimate"], exact["memory_is_estimate"]) == (True, False)
    assert exact["memory_bytes"] < guess["memory_bytes"] < 1.5 * exact["memory_bytes"]


@pytest.mark.parametrize("folder", [REPLAY_LOGS, RAW, writers.ARRAY_RECORD])
def test_converting_changes_nothing_and_keeps_each_tile_once(coherl, tmp_path, folder):
    for workers in (1, 3):
        coherl("data", "convert", folder, tmp_path / str(workers), "--workers", workers)
    original, converted = replay.load(folder), replay.load(tmp_path / "3")
    rows = np.arange(len(original))
    assert np.array_equal(converted.frames.get(rows), original.frames.get(rows))
    assert (converted.fingerprint, converted.nbytes) == (original.fingerprint, original.nbytes)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    assert sorted(os.listdir(tmp_path)) == ["1", "3"]


def test_frames_without_tiles_convert_too(coherl, tmp_path):
    coherl("collect", "--game", "CartPole-v1", "--steps", 200, "--out", tmp_path / "play")
    coherl("data", "convert", tmp_path / "play", tmp_path / "half", "--percent", 50)
    assert replay.load(tmp_path / "half").fingerprint == replay.load(tmp_path / "play", 50).fingerprint


@pytest.mark.parametrize("meanwhile", ["nothing", "a shard is damaged", "the source changes"])
def test_an_interrupted_conversion_resumes(coherl, tmp_path, reads, meanwhile):
    logs = writers.dqn_replay(tmp_path / "logs", writers.play([30, 40]), 30)
    command = ("data", "convert", logs, tmp_path / "out", "--workers", 1)
    reads.interrupt = ["shard 2"]
    assert "resumes" in coherl(*command, status=130).err
    assert not (tmp_path / "out").exists()
    if meanwhile == "a shard is damaged":
        os.truncate(tmp_path / "out.shards.partial" / "1" / "index.bin", 8)
    if meanwhile == "the source changes":
        writers.save(logs / "$store$_reward_ckpt.0.gz", np.ones(30, np.float32))
    reads.interrupt, reads[:] = (), []
    coherl(*command)
    assert len(reads) == {"nothing": 1, "a shard is damaged": 2, "the source changes": 3}[meanwhile]
    coherl("data", "convert", logs, tmp_path / "unbroken")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_bad_data_leaves_nothing_behind(coherl, tmp_path):
    logs = writers.dqn_replay(tmp_path / "logs", writers.play([30, 40]), 30)
    writers.save(logs / "$store$_action_ckpt.2.gz", np.full(30, 18))
    assert "shard 2" in coherl("data", "convert", logs, tmp_path / "out", status=2).err
    assert os.listdir(tmp_path) == ["logs"]


def test_two_conversions_cannot_share_a_destination(coherl, tmp_path):
    (tmp_path / "out.shards.partial").mkdir()
    with (tmp_path / "out.shards.partial" / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another process" in coherl("data", "convert", RAW, tmp_path / "out", status=2).err
    assert (tmp_path / "out.shards.partial").exists()


def test_game_names_data_that_does_not_tell(coherl, tmp_path):
    logs = writers.dqn_replay(tmp_path / "logs", writers.play([9]), 30)
    coherl("data", "convert", logs, tmp_path / "out", "--game", "ms_pacman")
    assert replay.load(tmp_path / "out").game == "MsPacman"
    assert "is from Asterix, not Pong" in coherl("data", "info", RAW, "--game", "Pong", status=2).err
