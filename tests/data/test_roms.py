import collections
import hashlib
import json
import shutil

import ale_py
import numpy as np
import pytest

from coherl import config, envs, games, replay
from coherl.envs import roms
from coherl.errors import UserError
from coherl.training import inputs

import writers
from support import ROOT, SMALL_BATCH, TINY


def bundled(game):
    return ale_py.roms.get_rom_path(games.rom(game))


@pytest.fixture(scope="module")
def unknown_rom(tmp_path_factory):
    """A working ROM that ale-py does not know, and that looks different: Tennis with its last byte changed."""
    path = tmp_path_factory.mktemp("roms") / "my game.a26"
    content = bytearray(bundled("Tennis").read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    return path


def test_the_roms_that_differ_from_the_public_ones_are_the_known_ones():
    same = [
        "Asterix",
        "BeamRider",
        "Breakout",
        "Enduro",
        "Jamesbond",
        "Pong",
        "Qbert",
        "Seaquest",
        "Zaxxon",
    ]
    alike = ["MsPacman", "SpaceInvaders", "YarsRevenge", "DemonAttack", "IceHockey"]
    unlike = ["DoubleDunk", "RoadRunner", "WizardOfWor"]
    papers = same + alike + unlike
    assert [game for game in papers if games.public_rom_md5(game) == roms.md5(game)] == same
    assert list(filter(games.public_rom_looks_different, papers)) == unlike
    assert sum(bool(games.public_rom_md5(game)) for game in games.names()) == 60


def settled(data, *bindings):
    """The environment of a run on the data."""
    loaded = config.load(bindings=bindings, values={"Offline.data": str(data)})
    return inputs.check(loaded).settings.environment


def test_public_data_that_looks_unlike_ale_pys_rom_is_not_scored_on_it(coherl, tmp_path):
    logs = {
        game: writers.dqn_replay(tmp_path / game, writers.play([9]), 30)
        for game in ("RoadRunner", "MsPacman", "Pong")
    }
    coherl("data", "convert", logs["RoadRunner"], tmp_path / "own")
    (folder := tmp_path / "roms").mkdir()
    shutil.copy(bundled("RoadRunner"), folder)
    for data in (logs["RoadRunner"], tmp_path / "own"):
        assert "another ROM" in coherl("data", "info", data).err
        for given in (None, str(folder)):
            with pytest.raises(UserError, match=r"pip install atari-py==0\.2\.5"):
                settled(data, f"Environment.rom = {given!r}")
    assert settled(logs["RoadRunner"], "Evaluation.steps = 0").rom is None
    named = str(bundled("RoadRunner"))
    assert settled(logs["RoadRunner"], f"Environment.rom = {named!r}").rom == named
    # The one has other bytes that look the same, and the other has the same bytes.
    assert settled(logs["MsPacman"]).rom is settled(logs["Pong"]).rom is None


def test_data_is_scored_on_its_own_rom_or_not_at_all(coherl, tmp_path, unknown_rom):
    data, run = tmp_path / "data", tmp_path / "run"
    coherl("collect", "--game", "Pong", "--steps", 30, "--rom", unknown_rom, "--out", data)
    assert games.opened_by(envs.make("Pong").reset(seed=0)[0][:, -1]) == "Pong"
    assert games.opened_by(replay.load(data).frames.get(np.array([0]))) != "Pong"
    checksum = hashlib.md5(unknown_rom.read_bytes()).hexdigest()
    with pytest.raises(UserError, match=checksum):
        settled(data)
    folder = "--rom", unknown_rom.parent
    short = "--gin_bindings", "Environment.max_episode_steps = 5", SMALL_BATCH
    coherl("train", "--agent", "dqn", "--data", data, *TINY, *short, "--base_dir", run)
    assert checksum in coherl("eval", run, status=2).err
    coherl("eval", run, "--episodes", 1, *folder)
    further = "train", "--base_dir", run, "--iterations", 3, "--eval_steps", 5
    assert checksum in coherl(*further, status=2).err
    coherl(*further, *folder)
    record = json.loads((run / "run.json").read_text())
    assert record["rom_md5"] == checksum
    assert record["settings"]["Environment.rom"] == repr(str(unknown_rom))


def test_a_folder_gives_each_game_its_own_file(tmp_path, unknown_rom):
    shutil.copy(unknown_rom, tmp_path / "tennis.bin")
    shutil.copy(bundled("Qbert"), tmp_path / "any name")
    assert roms.file_for("Tennis", tmp_path) == tmp_path / "tennis.bin"
    assert roms.file_for("Qbert", tmp_path) == tmp_path / "any name"
    assert roms.file_for("Pong", tmp_path) is None
    assert roms.file_for("Tennis", tmp_path, data_md5=roms.md5("Tennis")) is None


def test_a_file_that_is_no_rom_of_the_game_is_refused(tmp_path):
    (tmp_path / "short").write_text("hello")
    (tmp_path / "text").write_text("hello world\n" * 400)
    cases = {
        "absent": "not a file",
        "short": "2 to 64 kB",
        "text": "cannot start",
        bundled("Qbert"): "ROM of Qbert",
    }
    for name, message in cases.items():
        with pytest.raises(UserError, match=message):
            envs.make("Pong", rom=tmp_path / name)
    with pytest.raises(UserError, match="takes no ROM"):
        envs.make("CartPole-v1", rom=bundled("Pong"))


def test_trying_a_rom_imports_nothing_from_the_working_directory(
    tmp_path, monkeypatch, unknown_rom
):
    (tmp_path / "ale_py.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    shutil.copy(unknown_rom, "pong.bin")
    assert roms.playable("Pong", "pong.bin") == tmp_path / "pong.bin"


def test_no_opening_belongs_to_two_games_or_is_blank():
    table = json.loads((ROOT / "src/coherl/games/games.json").read_text())
    assert (
        max(
            collections.Counter(
                crc for facts in table.values() for crc in facts["openings"]
            ).values()
        )
        == 1
    )
    assert games.opened_by(np.full((84, 84), shade, np.uint8) for shade in range(256)) is None


@pytest.mark.slow
@pytest.mark.parametrize("game", games.names())
def test_no_frame_of_a_game_names_another(game):
    env, rng = envs.make(game, max_episode_steps=30), np.random.default_rng(0)
    frames = [env.reset(seed=7)[0][0, -1]]
    frames += [
        env.step(rng.integers(env.single_action_space.n, size=1))[0][0, -1] for _ in range(100)
    ]
    assert {games.opened_by([frame]) for frame in frames} <= {game, None}
