import gzip
import io
import json
import os
import pickle
import shutil

import numpy as np
import pytest

from coherl import replay
from coherl.data import formats
from coherl.data.formats import dqn_replay, npy
from coherl.data.rows import CUT
from coherl.errors import UserError

import writers
from support import FIXTURES
from writers import REPLAY_LOGS

OBSERVATIONS = "$store$_observation_ckpt.1.gz"


@pytest.fixture(scope="module")
def clean():
    return replay.load(REPLAY_LOGS).fingerprint


@pytest.fixture
def logs(tmp_path):
    return writers.copy(
        REPLAY_LOGS, tmp_path / "données de jeu" / "dqn" / "Breakout" / "2" / "replay_logs"
    )


@pytest.mark.parametrize("levels_up", range(5))
def test_any_level_opens_the_same_data(logs, clean, levels_up):
    assert replay.load(f"{[logs, *logs.parents][levels_up]}/").fingerprint == clean


def test_a_game_uses_its_lowest_run_and_says_so(logs, clean, capsys):
    writers.dqn_replay(logs.parents[1] / "10" / "replay_logs", writers.play([9]), 20)
    assert replay.load(logs.parents[1]).fingerprint == clean
    assert f"Using {logs.parent}" in capsys.readouterr().err


def test_several_games_are_listed_not_guessed(logs):
    writers.copy(logs, logs.parents[2] / "Pong" / "1" / "replay_logs")
    with pytest.raises(UserError, match="several datasets: Breakout, Pong"):
        replay.load(logs.parents[2])


def test_a_messy_copy_gives_the_same_data_and_is_left_as_it_was(logs, clean):
    for path in logs.glob("*.0.gz"):
        writers.unzip(path)
    writers.unzip(logs / "$store$_action_ckpt.1.gz", ".npy")
    # A browser inflates it, and keeps the name.
    writers.unzip(logs / "$store$_reward_ckpt.1.gz", ".gz")
    content = gzip.decompress((logs / OBSERVATIONS).read_bytes())
    (logs / OBSERVATIONS).write_bytes(
        gzip.compress(content[:999], 1) + gzip.compress(content[999:], 1)
    )
    (logs / OBSERVATIONS.removesuffix(".gz")).write_bytes(content[:9999])  # an interrupted gunzip
    for stray in (
        f"{OBSERVATIONS}_.gstmp",
        f"._{OBSERVATIONS}",
        ".DS_Store",
        "notes.txt",
        "sum_tree_ckpt.1.gz",
    ):
        (logs / stray).write_bytes(b"\x1f\x8b\x08 stray")
    before = {path: path.stat().st_mtime_ns for path in [logs, *logs.iterdir()]}
    logs.chmod(0o555)
    assert replay.load(logs).fingerprint == clean
    assert before == {path: path.stat().st_mtime_ns for path in [logs, *logs.iterdir()]}


@pytest.mark.parametrize("closing", [False, True])
def test_fifty_or_fifty_one_shards_give_each_step_once(tmp_path, closing):
    dataset = replay.load(
        writers.dqn_replay(tmp_path / "logs", writers.play([597, 407]), 20, closing)
    )
    rows = np.r_[3:600, 603:1010]  # of each step, past the padding
    # No lap includes its last row.
    expected = 1 + np.flatnonzero((rows % 20 != 19) & (closing | (rows < 1000)))
    assert len(dataset.spans) == 50 + closing
    assert writers.steps_of(dataset) == expected.tolist()


@pytest.mark.parametrize("constant_columns", [False, True])
@pytest.mark.parametrize("percent", [100, 30])
def test_d4rl_atari_finds_the_closing_cursor_without_add_count(tmp_path, percent, constant_columns):
    episodes = writers.play([130, 200])
    if constant_columns:  # only the frames show where the new rows end
        episodes = [e._replace(actions=0 * e.actions, rewards=0 * e.rewards) for e in episodes]
    logs = writers.dqn_replay(tmp_path / "logs", episodes, 100)
    renamed = writers.d4rl(logs, tmp_path / "ms-pacman" / "1")
    for path in logs.glob("*.0.gz"):
        path.unlink()
    dataset = replay.load(renamed.parent, percent)
    assert dataset.game == "MsPacman"
    assert dataset.fingerprint == replay.load(logs, percent).fingerprint


def test_d4rl_atari_may_hold_only_its_named_shards(tmp_path):
    run = writers.d4rl(REPLAY_LOGS, tmp_path / "1")
    (run / "2").rename(run / "10")
    assert [span.shard for span in replay.load(run).spans] == ["shard 1", "shard 10"]
    assert len(replay.load(run / "10").spans) == 1
    (run / "10").rename(run / "3")
    with pytest.raises(UserError, match="lacks shard 2"):
        replay.load(run)


def test_a_gap_in_the_shards_can_be_allowed(coherl, tmp_path):
    logs = writers.dqn_replay(tmp_path / "logs", writers.play([70]), 20)
    for path in logs.glob("*.1.gz"):
        path.unlink()
    dataset = replay.load(logs, allow_missing_shards=True)
    # Each shard holds 19 of the buffer's rows, the first three of which are padding.
    assert writers.steps_of(dataset)[:35] == [*range(1, 17), *range(38, 57)]
    assert dataset.columns.flags[15] == CUT
    assert "--allow_missing_shards" in coherl("data", "info", logs, status=2).err
    assert "lacks shard 1" in coherl("data", "info", logs, "--allow_missing_shards").err
    sweep = "sweep", "--dry_run", "--base_dir", tmp_path / "runs", "--game", "Pong"
    for flag in ("--data", "--probe_data"):
        assert "Run.allow_missing_shards" in coherl(*sweep, flag, logs, status=2).err
        coherl(*sweep, flag, logs, "--gin_bindings", "Run.allow_missing_shards = True")


@pytest.mark.parametrize("layout", ["{game}/{run}/replay_logs", "{game}_run_{run}", "raw"])
def test_run_1_of_asterix_is_the_last_choice(tmp_path, capsys, layout):
    def write(game, run):  # its length tells the run
        if layout == "raw":
            return writers.rl_unplugged(tmp_path / game / game, [writers.play([run + 5])], run)
        folder = tmp_path / game / layout.format(game=game, run=run)
        return writers.dqn_replay(folder, writers.play([run + 5]), 30)

    def run_of(game, **options):
        source = formats.open_source(tmp_path / game, **options)
        steps = len(source.outline(source.select(100)[0])[0])
        return steps - 5, "run 1 of Asterix" in capsys.readouterr().err

    write("Asterix", 1)
    assert run_of("Asterix") == (1, True)
    for game, run in [("Asterix", 3), ("Asterix", 4), ("Pong", 1), ("Pong", 2)]:
        write(game, run)
    assert (run_of("Asterix"), run_of("Pong")) == ((3, False), (1, False))
    assert run_of("Asterix", prefer_first_run=True) == (1, True)


def test_time_limits_of_newer_dopamine_are_cuts():
    folder = FIXTURES / "time_limits"
    states = np.concatenate([batch.state[:, 0, 0] for batch in replay.load(folder).transitions(3)])
    sampled = json.loads((folder / "states.json").read_text())
    # Dopamine also samples the padding that follows a cut, as states whose newest frame is blank.
    assert sorted(states.tolist()) == [state for state in sampled if state[-1]]


def test_shards_of_different_play_are_all_kept_whatever_their_add_count(logs):
    writers.save(logs / "add_count_ckpt.1.gz", np.array(999))
    assert [(span.start, span.stop) for span in replay.load(logs).spans[:2]] == [(0, 999), (0, 999)]


def test_a_share_of_a_shard_may_be_only_padding(tmp_path):
    logs = writers.dqn_replay(tmp_path / "logs", writers.play([30]), 20)
    assert writers.steps_of(replay.load(logs, 10)) == [18, 19]


def test_a_closing_shard_with_no_new_rows_adds_nothing(tmp_path):
    dataset = replay.load(writers.dqn_replay(tmp_path / "logs", writers.play([36]), 20))
    assert writers.steps_of(dataset) == [*range(1, 17), *range(18, 37)]


def test_a_percentage_inflates_only_the_start_and_verifying_the_rest(logs, coherl):
    expected = replay.load(logs, 5).fingerprint
    content = bytearray((logs / OBSERVATIONS).read_bytes())
    content[len(content) // 3 : -4] = bytes(len(content) - 4 - len(content) // 3)
    (logs / OBSERVATIONS).write_bytes(content)
    assert replay.load(logs, 5).fingerprint == expected
    coherl("data", "info", logs, "--percent", 5)
    assert OBSERVATIONS in coherl("data", "info", logs, "--percent", 5, "--verify", status=2).err


def _flip_checksum(path):
    content = bytearray(path.read_bytes())
    content[-6] ^= 1
    path.write_bytes(content)


def _claim(path, shape):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape}
    )
    path.write_bytes(gzip.compress(header.getvalue()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda logs: [path.unlink() for path in logs.glob("*.1.gz")], "lacks shard 1"),
        (lambda logs: (logs / OBSERVATIONS).unlink(), "Shard 1 .* lacks its observation"),
        (lambda logs: os.truncate(logs / OBSERVATIONS, 40_000), "observation_ckpt.1.gz is cut off"),
        (lambda logs: os.truncate(logs / OBSERVATIONS, 0), "observation_ckpt.1.gz is cut off"),
        (
            lambda logs: _flip_checksum(logs / OBSERVATIONS),
            "observation_ckpt.1.gz is damaged .*CRC",
        ),
        (
            lambda logs: _flip_checksum(logs / "$store$_reward_ckpt.2.gz"),
            "reward_ckpt.2.gz is damaged .*CRC",
        ),
        (
            lambda logs: writers.save(logs / "$store$_action_ckpt.2.gz", np.zeros(999, int)),
            "action_ckpt.2.gz has shape",
        ),
        (
            lambda logs: writers.save(logs / "$store$_action_ckpt.2.gz", np.full(1000, 4)),
            "Actions in shard 2",
        ),
        (
            lambda logs: writers.save(logs / "$store$_reward_ckpt.2.gz", np.full(1000, np.nan)),
            "NaN",
        ),
        (
            lambda logs: _claim(logs / OBSERVATIONS, (npy.MAX_ROWS + 1, 84, 84)),
            "limited to 100,000,000 rows",
        ),
        (lambda logs: _claim(logs / OBSERVATIONS, (npy.MAX_ROWS, 84, 84)), "its header promises"),
        (
            lambda logs: [path.rename(logs / ".0.gz") for path in logs.glob("$store$*")],
            "Shard 0 .* lacks its observation",
        ),
    ],
)
def test_damage_is_named(logs, damage, message):
    damage(logs)
    with pytest.raises(UserError, match=message):
        replay.load(logs)


@pytest.mark.parametrize(
    ("removed", "left_behind", "message"),
    [
        (
            [2],
            None,
            "ends at shard 1, before its closing shard",
        ),  # as a live logger's folder does too
        ([1, 2], None, "ends at shard 0"),
        ([2], "$store$_observation_ckpt.2.gz_.gstmp", "lacks shard 2"),
        ([], ".$store$_action_ckpt.3.gz.Xa9Qp1", "lacks shard 3"),  # rsync's
    ],
)
def test_an_unfinished_download_stops_unless_it_is_allowed(logs, removed, left_behind, message):
    for number in removed:
        for path in logs.glob(f"*.{number}.gz"):
            path.unlink()
    if left_behind:
        (logs / left_behind).touch()
    with pytest.raises(UserError, match=f"{message}(.|\n)*allow_missing_shards"):
        replay.load(logs, 1)
    assert len(replay.load(logs, 1, allow_missing_shards=True).spans) == 3 - len(removed)


def test_an_unfinished_download_of_d4rl_atari_stops(tmp_path):
    logs = writers.dqn_replay(tmp_path / "logs", writers.play([330]), 100)
    shutil.rmtree(writers.d4rl(logs, tmp_path / "1") / "3")
    with pytest.raises(UserError, match="ends at shard 2"):
        replay.load(tmp_path / "1")


def test_only_the_public_data_is_known_to_need_its_first_shards(logs, monkeypatch):
    for path in logs.glob("*.[01].gz"):
        path.rename(str(path).replace(".0.gz", ".4.gz").replace(".1.gz", ".5.gz"))
    for path in logs.glob("*.2.gz"):
        path.rename(str(path).replace(".2.gz", ".6.gz"))
    assert len(replay.load(logs, 1).spans) == 3
    monkeypatch.setattr(dqn_replay, "_PUBLIC_CAPACITY", 1000)
    with pytest.raises(UserError, match="lacks shard 1, 2, 3"):
        replay.load(logs, 1)


def test_the_last_checkpoints_of_dopamine_itself_need_no_closing_shard(logs):
    for path in logs.glob("*.[02].gz"):
        path.unlink()
    writers.save(logs / "add_count_ckpt.1.gz", np.array(1500))
    assert len(replay.load(logs, 1).spans) == 1


def test_nothing_is_unpickled(logs, clean, tmp_path):
    class Copies:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(tmp_path / "unpickled"))

    (logs / "episode_end_indices_ckpt.1.gz").write_bytes(gzip.compress(pickle.dumps(Copies())))
    assert replay.load(logs).fingerprint == clean
    writers.save(logs / "add_count_ckpt.1.gz", np.array(Copies()))
    with pytest.raises(UserError, match="where plain numbers"):
        replay.load(logs)
    assert not (tmp_path / "unpickled").exists()
