"""The commands as a user meets them, mistakes included."""

import io
import json
import re
import shutil
import subprocess
import sys

import pytest

from coherl.support import progress

from support import DOPAMINE, ROOT, TINY


def test_help_does_not_import_jax():
    code = (
        "import sys; from coherl import cli\n"
        "try: cli.main(['train', '--help'])\n"
        "finally: print('jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("False\n")


@pytest.mark.parametrize("launcher", ["train", "eval"])
def test_the_launchers_at_the_root(launcher):
    usage = subprocess.check_output(
        [sys.executable, f"{launcher}.py", "--help"], text=True, cwd=ROOT
    )
    assert usage.startswith(f"usage: coherl {launcher}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "{tmp}/missing"], r"does not exist(.|\n)*replay_logs(.|\n)*coherl collect"),
        (["--data", "{tmp}"], r"replay_logs(.|\n)*coherl collect"),
        (["--game", "Pong"], "from Breakout, not Pong"),
        (["--data", DOPAMINE / "replay_logs", "--game", "Pong"], "from Breakout, not Pong"),
        (["--game", "Brekout"], "Did you mean Breakout"),
        (["--agent", "rainbo"], "Did you mean rainbow"),
        (["--gin-bindings=Agent.gama=0.9"], "Did you mean Agent.gamma"),
        (["--gin_bindings", "Environment.game=Breakout"], "needs quotes"),
        (["--alpha", "1.5"], r"alpha must lie in \[0, 1\]"),
        (["--alpha", "-0.1"], r"alpha must lie in \[0, 1\]"),
        (["--alpha", "nan"], "finite number"),
        (["--alhpa", "0.1"], "Did you mean --alpha"),
        (["--percent", "0"], "above 0"),
        (["--percent", "1"], "no whole 3-step transition. Raise --percent"),
        (["--probe_states", "10"], "10 states for 16 features"),
        (
            ["--gin_bindings", "Offline.placement='device'", "Offline.device_bytes=9"],
            r"needs [\d,]+ bytes(.|\n)*'stream'",
        ),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(coherl, breakout, tmp_path, flags, message):
    flags = [str(flag).format(tmp=tmp_path) for flag in flags]
    output = coherl(
        "train",
        "--base_dir",
        tmp_path / "runs" / "new",
        "--data",
        breakout,
        *TINY,
        *flags,
        status=2,
    )
    assert re.search(message, output.err)
    assert len(output.err.splitlines()) <= 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Name a --game"),
        (["--game", "Pong", "--percent", "5"], "bind Probe.percent"),
        (["--gin_files", "iqn_offline.gin", "--game", "Pong"], "Give --data"),
        (
            [
                "--game",
                "Pong",
                "--gin_bindings",
                "Online.replay_frames=1e9",
                "Online.compress_replay=False",
            ],
            "needs 7,069,125,000,012 bytes",
        ),
        (["--game", "CartPole-v1", "--gin_files", "tiny_network.gin"], "needs images"),
    ],
)
def test_online_mistakes(coherl, tmp_path, flags, message):
    command = "train", "--base_dir", tmp_path / "run", "--probe_states", 0
    assert message in coherl(*command, *flags, status=2).err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("damage", "message"), [(lambda b: b[:-9], "cut off"), (lambda b: b[:-1] + b"!", "checksum")]
)
def test_damaged_recorded_data(coherl, breakout, tmp_path, damage, message):
    tiles = shutil.copytree(breakout, tmp_path / "data") / "tiles.bin"
    tiles.write_bytes(damage(tiles.read_bytes()))
    assert re.search(f"tiles.bin .*{message}", coherl("data", "info", tiles.parent, status=2).err)


def test_data_from_a_later_release_is_refused(coherl, breakout, tmp_path):
    manifest = shutil.copytree(breakout, tmp_path / "data") / "dataset.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "Upgrade coherl" in coherl("data", "info", manifest.parent, status=2).err


def test_collect_never_overwrites(coherl, breakout):
    assert (
        "already exists"
        in coherl("collect", "--game", "Pong", "--steps", 9, "--out", breakout, status=2).err
    )
    info = json.loads(coherl("data", "info", breakout, "--json").out)
    assert (info["format"], info["game"], info["frames"]) == ("coherl", "Breakout", 1500)


def test_flags_without_effect_draw_a_notice(coherl, tmp_path):
    collect = ["collect", "--game", "CartPole-v1", "--steps", 100, "--out"]
    assert "no effect" not in coherl(*collect, tmp_path / "a").err
    assert "--epsilon has no effect" in coherl(*collect, tmp_path / "b", "--epsilon", 0).err
    info = ["data", "info", tmp_path / "a", "--percent", 50, "--selection_seed", 1]
    assert "--selection_seed has no effect" in coherl(*info).err
    assert "no effect" not in coherl(*info, "--selection", "random_shards").err


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(monkeypatch, terminal):
    clock, screen = [0.0], io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    with progress.track("Working", 100, "steps") as advance:
        clock[0] = 20.0
        advance(25)
    if terminal:
        assert re.search(r"\rWorking: +25%.*01:00.*steps/s", screen.getvalue())
    else:
        assert screen.getvalue() == "Working: 25/100 steps, 1.2/s, 01:00 left\n"


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("in_bursts", [False, True])
def test_work_that_ends_in_bursts_is_timed_by_its_mean_rate(monkeypatch, terminal, in_bursts):
    clock, screen = [0.0], io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    with progress.track("Sweep", 100, "iterations", in_bursts) as advance:
        for seconds, amount in (100.0, 1), (120.0, 19):
            clock[0] = seconds
            advance(amount)
    # A fifth took two minutes.
    assert ("08:00" in screen.getvalue()) == in_bursts
