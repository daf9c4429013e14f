import errno
import json
import os
import signal
import tempfile

import ale_py
import numpy as np
import pytest

from coherl import replay
from coherl.batch import Spec
from coherl.data import formats, store, summary
from coherl.data.formats.dqn_replay import DqnReplay
from coherl.data.rows import FIRST, TERMINAL, Columns, Rows
from coherl.support import files, signals

import writers
from support import TINY
from writers import RAW, REPLAY_LOGS


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def reads(monkeypatch):
    """The shards whose frames were read. Reading one that is in `reads.interrupt` is like a Ctrl-C."""

    class Reads(list):
        interrupt = ()

    def frames(source, shard, numbers, original=DqnReplay.frames):
        if shard in shards.interrupt:
            raise signals.Stopped(signal.SIGINT)
        shards.append(shard)
        return original(source, shard, numbers)

    shards = Reads()
    monkeypatch.setattr(DqnReplay, "frames", frames)
    return shards


def test_info_gives_the_episodes_that_were_played(coherl):
    info = json.loads(coherl("data", "info", RAW, "--json").out)
    expected = {
        "format": "rl-unplugged",
        "game": "Asterix",
        "shards": 2,
        "frames": 598,
        "episodes": 4,
    }
    returns = {"whole_episodes": 3, "mean_return": 4, "min_return": 3, "max_return": 6}
    assert info.items() >= (expected | returns).items()


@pytest.mark.parametrize(
    ("percent", "rule"), [(100, "rows"), (30, "rows"), (50, "random_episodes")]
)
def test_info_agrees_with_loading(coherl, percent, rule):
    info = json.loads(
        coherl("data", "info", REPLAY_LOGS, "--percent", percent, "--selection", rule, "--json").out
    )
    dataset = replay.load(REPLAY_LOGS, percent, selection=rule)
    assert (info["frames"], info["memory_bytes"], info["memory_is_estimate"]) == (
        len(dataset),
        dataset.nbytes,
        False,
    )
    assert info["mean_return"] == dataset.episode_returns().mean()


def test_info_estimates_the_memory_of_large_data(coherl, monkeypatch):
    monkeypatch.setattr(summary, "SAMPLE_ROWS", 600)
    guess, exact = (
        json.loads(coherl("data", "info", REPLAY_LOGS, "--json", *f).out)
        for f in ([], ["--verify"])
    )
    assert (guess["memory_is_estimate"], exact["memory_is_estimate"]) == (True, False)
    assert exact["memory_bytes"] < guess["memory_bytes"] < 1.5 * exact["memory_bytes"]


@pytest.mark.parametrize("folder", [REPLAY_LOGS, RAW, writers.ARRAY_RECORD])
def test_converting_changes_nothing_and_keeps_each_tile_once(coherl, tmp_path, folder):
    for workers in (1, 3):
        coherl(
            "data",
            "convert",
            folder,
            tmp_path / str(workers),
            "--workers",
            workers,
            "--stored_rewards",
        )
    original, converted = (
        replay.load(each, align_rewards=False) for each in (folder, tmp_path / "3")
    )
    rows = np.arange(len(original))
    assert np.array_equal(converted.frames.get(rows), original.frames.get(rows))
    assert (converted.fingerprint, converted.nbytes) == (original.fingerprint, original.nbytes)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    assert sorted(os.listdir(tmp_path)) == ["1", "3"]


@pytest.mark.parametrize("meanwhile", ["nothing", "a shard is damaged", "the source changes"])
def test_an_interrupted_conversion_resumes(coherl, tmp_path, reads, meanwhile):
    logs = writers.dqn_replay(tmp_path / "logs", writers.play([30, 40]), 30)
    command = ("data", "convert", logs, tmp_path / "out", "--workers", 1)
    reads.interrupt = ["shard 2"]
    assert "resumes" in coherl(*command, status=130).err
    assert not (tmp_path / "out").exists()
    if meanwhile == "a shard is damaged":
        os.truncate(next(tmp_path.glob("out.shards.partial/*-1/index.bin")), 8)
    if meanwhile == "the source changes":
        writers.save(logs / "$store$_reward_ckpt.0.gz", np.ones(30, np.float32))
    reads.interrupt, reads[:] = (), []
    coherl(*command)
    assert len(reads) == {"nothing": 1, "a shard is damaged": 2, "the source changes": 3}[meanwhile]
    coherl("data", "convert", logs, tmp_path / "unbroken")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    assert sorted(os.listdir(tmp_path)) == ["logs", "out", "unbroken"]


def test_bad_data_leaves_nothing_behind(coherl, tmp_path):
    logs = writers.dqn_replay(tmp_path / "logs", writers.play([30, 40]), 30)
    writers.save(logs / "$store$_action_ckpt.2.gz", np.full(30, 18))
    assert "shard 2" in coherl("data", "convert", logs, tmp_path / "out", status=2).err
    assert os.listdir(tmp_path) == ["logs"]


def test_two_conversions_cannot_share_a_destination(coherl, tmp_path):
    with files.new_folder(tmp_path / "out") as draft:
        assert "Another process" in coherl("data", "convert", RAW, tmp_path / "out", status=2).err
        assert draft.exists()


@pytest.mark.parametrize("name", ["out.partial", "out.shards.partial", "out.shards.partial/0"])
def test_a_source_that_is_named_like_scratch_is_left_alone(coherl, tmp_path, reads, name):
    source = writers.dqn_replay(tmp_path / name, writers.play([30, 40]), 30)
    before = contents(source)
    command = ("data", "convert", source, tmp_path / "out", "--workers", 1)
    reads.interrupt = ["shard 2"]
    coherl(*command, status=130)
    reads.interrupt = ()
    assert "Resuming: 2 of 3" in coherl(*command).err
    assert contents(source) == before
    assert sorted(os.listdir(tmp_path)) == ["out", name.partition("/")[0]]


def test_the_shards_of_an_interrupted_conversion_can_be_its_source(coherl, tmp_path, reads):
    logs = writers.dqn_replay(tmp_path / "logs", writers.play([30, 40]), 30)
    reads.interrupt = ["shard 2"]
    coherl("data", "convert", logs, tmp_path / "out", "--workers", 1, status=130)
    (shard,) = tmp_path.glob("out.shards.partial/*-0")
    before = contents(shard)
    coherl("data", "convert", shard, tmp_path / "out")
    assert contents(shard) == before


def test_a_destination_inside_its_source_draws_a_warning(coherl, tmp_path):
    logs = writers.dqn_replay(tmp_path / "data" / "1", writers.play([9]), 30)
    assert (
        f"name the original as {logs}"
        in coherl("data", "convert", logs.parent, logs.parent / "0").err
    )
    assert "lies inside" not in coherl("data", "convert", logs, tmp_path / "beside").err


def test_recording_leaves_the_folders_beside_it_alone(coherl, tmp_path):
    neighbours = [tmp_path / "out.partial", tmp_path / "out.coherl.partial"]
    for folder in neighbours:
        folder.mkdir()
        (folder / "notes").write_text("mine")
    coherl("collect", "--game", "CartPole-v1", "--steps", 20, "--out", tmp_path / "out")
    assert [contents(folder) for folder in neighbours] == [{"notes": b"mine"}] * 2
    assert set(tmp_path.iterdir()) == {tmp_path / "out", *neighbours}


def test_a_second_recording_is_refused_and_spoils_nothing(coherl, tmp_path, monkeypatch):
    command = ("collect", "--game", "CartPole-v1", "--out", tmp_path / "out", "--steps")

    def commit(*arguments, original=store.Writer.commit):
        monkeypatch.undo()
        assert "Another process" in coherl(*command, 10, status=2).err
        return original(*arguments)

    monkeypatch.setattr(store.Writer, "commit", commit)
    coherl(*command, 20)
    assert len(replay.load(tmp_path / "out")) == 20


def test_temporary_copies_never_have_a_name(tmp_path, monkeypatch):
    """So no kill can leave them behind, and NFS is never asked to remove a mapped file."""
    tmpdir, seen = tmp_path / "tmp", []
    tmpdir.mkdir()

    def append(*arguments, original=store.Writer.append):
        original(*arguments)
        seen.append(os.listdir(tmpdir))

    monkeypatch.setenv("COHERL_DATA_CACHE_GB", "0")
    monkeypatch.setattr(tempfile, "tempdir", str(tmpdir))
    monkeypatch.setattr(store.Writer, "append", append)
    assert len(replay.load(RAW, align_rewards=False)) == 598
    assert seen
    assert not any(seen)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_tmpdir_is_named(monkeypatch):
    monkeypatch.setenv("COHERL_DATA_CACHE_GB", "0")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(OSError, match="TMPDIR") as caught:
        replay.load(RAW, align_rewards=False)
    assert caught.value.errno == errno.ENOSPC


def test_a_dataset_holds_no_path_and_converting_keeps_its_protocol(coherl, tmp_path):
    run, played, rom = tmp_path / "run", tmp_path / "played", tmp_path / "breakout.bin"
    rom.write_bytes(ale_py.roms.get_rom_path("breakout").read_bytes())
    logging = "Online.log_experience = True", "Environment.max_episode_steps = 9"
    train = "train", "--base_dir", run, "--agent", "dqn", "--game", "Breakout-v4", "--rom", rom
    coherl(
        *train,
        *TINY,
        "--iterations",
        1,
        "--gin_bindings",
        "Online.replay_frames = 50",
        "Online.warmup_steps = 40",
        *logging,
    )
    coherl("collect", "--policy", run, "--rom", rom, "--steps", 5, "--out", played)
    coherl("data", "convert", played, tmp_path / "copy")
    for folder in (run / "experience", played, tmp_path / "copy"):
        assert tmp_path.name not in (folder / "dataset.json").read_text()
        assert formats.open_source(folder).protocol["sticky"] == 0


@pytest.mark.parametrize(("game", "reward"), [("Pong", 1), ("CartPole-v1", 6)])
def test_transitions_clip_rewards_on_atari_alone(tmp_path, game, reward):
    with store.Writer(tmp_path, Spec(2, (1,), "float32", stack=1), game) as writer:
        writer.append(Rows(np.zeros((1, 1)), Columns([0], [6], [FIRST | TERMINAL])))
        writer.commit({})
    assert next(replay.load(tmp_path).transitions()).reward == reward


def test_game_names_data_that_does_not_tell(coherl, tmp_path):
    logs = writers.dqn_replay(tmp_path / "logs", writers.play([9]), 30)
    coherl("data", "convert", logs, tmp_path / "out", "--game", "ms_pacman")
    assert replay.load(tmp_path / "out").game == "MsPacman"
    assert (
        "is from Asterix, not Pong" in coherl("data", "info", RAW, "--game", "Pong", status=2).err
    )
