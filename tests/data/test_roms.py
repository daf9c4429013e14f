import collections
import json
import shutil
import tempfile

import ale_py
import numpy as np
import pytest

from coherl import envs, games, replay
from coherl.envs import roms
from coherl.errors import UserError

import writers
from support import ROOT, TINY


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
    other = [
        "MsPacman",
        "SpaceInvaders",
        "YarsRevenge",
        "DemonAttack",
        "IceHockey",
        "RoadRunner",
        "WizardOfWor",
    ]
    assert [
        game for game in same + other if games.public_rom_md5(game) != envs.rom_md5(game)
    ] == other
    assert sum(bool(games.public_rom_md5(game)) for game in games.names()) == 60


@pytest.mark.parametrize(("game", "warns"), [("RoadRunner", True), ("Pong", False)])
def test_public_data_of_another_rom_warns_also_once_converted(coherl, tmp_path, game, warns):
    logs = writers.dqn_replay(tmp_path / game, writers.play([9]), 30)
    coherl("data", "convert", logs, tmp_path / "own")
    for folder in (logs, tmp_path / "own"):
        assert ("another ROM" in coherl("data", "info", folder).err) == warns


def test_a_given_rom_is_played_recorded_and_compared(coherl, tmp_path, unknown_rom):
    coherl(
        "collect", "--game", "Pong", "--steps", 30, "--rom", unknown_rom, "--out", tmp_path / "data"
    )
    ordinary = envs.make("Pong").reset(seed=0)[0][0, -1]
    assert games.opened_by([ordinary]) == "Pong"
    assert not np.array_equal(replay.load(tmp_path / "data").frames.get(np.array([0]))[0], ordinary)
    train = (
        "train",
        "--agent",
        "dqn",
        "--data",
        tmp_path / "data",
        *TINY,
        "--iterations",
        1,
        "--base_dir",
    )
    assert "another ROM" in coherl(*train, tmp_path / "bundled").err
    assert "another ROM" not in coherl(*train, tmp_path / "given", "--rom", unknown_rom).err
    assert json.loads((tmp_path / "given" / "run.json").read_text())["rom_md5"] == envs.rom_md5(
        "Pong", unknown_rom
    )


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


def test_a_rom_copy_whose_process_was_killed_is_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    in_use = roms._named_copy.__wrapped__("Pong", b"one")
    # The same, without a process that holds it.
    shutil.copytree(in_use.parent, f"{in_use.parent}-killed")
    new = roms._named_copy.__wrapped__("Pong", b"two")
    assert set(tmp_path.iterdir()) == {in_use.parent, new.parent}
    assert (in_use.read_bytes(), new.read_bytes()) == (b"one", b"two")


def test_trying_a_rom_imports_nothing_from_the_working_directory(
    tmp_path, monkeypatch, unknown_rom
):
    (tmp_path / "ale_py.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    assert roms._starts.__wrapped__("Pong", unknown_rom.read_bytes())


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
