"""Runs that are killed, interrupted, damaged or short of disk resume as if nothing had happened."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from coherl import replay
from coherl.cli import main

import dying
from support import metrics, same_arrays, watched_run


@pytest.fixture(scope="module")
def commands(breakout):
    modes = "offline", "online"
    return {mode: [*watched_run(mode, breakout), "--iterations", "4"] for mode in modes}


@pytest.fixture(scope="module")
def unbroken(commands, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    for mode, command in commands.items():
        assert main([*command, "--base_dir", str(folder / mode)]) == 0
    return folder


@pytest.fixture
def finishes_unchanged(coherl, commands, unbroken):
    def check(mode, run):
        output = coherl(*commands[mode], "--base_dir", run)
        assert metrics(run) == metrics(unbroken / mode)
        assert same_arrays(run, unbroken / mode)
        assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["000002", "000003"]
        if mode == "online":
            ours, theirs = (replay.load(each / "experience") for each in (run, unbroken / mode))
            assert ours.fingerprint == theirs.fingerprint
        return output.err

    return check


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_signals_at_the_worst_moments(commands, finishes_unchanged, tmp_path, mode):
    moments = [
        (r"000001[^/]*\.partial/checkpoint", 1),  # in mid-save
        (r"metrics\.jsonl", 2),  # saved, but not yet logged
        # Removing an old checkpoint, after the last iteration.
        (r"checkpoints/000001[^/]*\.partial$", 1),
    ]
    command = [*commands[mode], "--base_dir", str(tmp_path)]
    if mode == "online":
        saving = r"000000[^/]*\.partial/checkpoint"
        assert dying.run(command, saving, 1, signal.SIGTERM) == 128 + signal.SIGTERM
    # After the save, nothing depends on the learner.
    for pattern, nth in moments if mode == "online" else moments[:1]:
        assert dying.run(command, pattern, nth) == -signal.SIGKILL
    finishes_unchanged(mode, tmp_path)


def test_ctrl_c_stops_a_run_that_then_resumes(coherl, commands, finishes_unchanged, tmp_path):
    mode, stop = "offline", signal.SIGINT
    command = [*commands[mode], "--base_dir", str(tmp_path)]
    with subprocess.Popen(
        [sys.executable, "-m", "coherl", *command], stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if "done" in line)
        process.send_signal(signal.SIGSTOP)
        try:
            assert "Another process" in coherl(*command, status=2).err
        finally:
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
        assert "resumes" in process.stderr.read()
    assert process.returncode == 128 + stop
    assert "Resuming" in finishes_unchanged(mode, tmp_path)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("offline", "state.safetensors"),
        ("offline", "checkpoint.json"),
        ("online", "replay/tiles.bin"),
    ],
)
def test_a_damaged_checkpoint_falls_back(unbroken, finishes_unchanged, tmp_path, mode, name):
    run = shutil.copytree(unbroken / mode, tmp_path / "run")
    damaged = run / "checkpoints" / "000003" / name
    damaged.write_bytes(damaged.read_bytes()[:-5] + b"12345")
    assert "Falling back" in finishes_unchanged(mode, run)


def test_a_changed_number_in_a_checkpoints_notes_counts_as_damage(
    unbroken, finishes_unchanged, tmp_path
):
    run = shutil.copytree(unbroken / "online", tmp_path / "run")
    for path in (run / "checkpoints" / "000003").glob("*.json"):
        path.write_text(path.read_text().replace('"steps": 160', '"steps": 161'))
    assert "Falling back" in finishes_unchanged("online", run)


def test_a_full_disk_keeps_the_last_good_checkpoint(
    coherl, commands, finishes_unchanged, tmp_path, monkeypatch
):
    write = Path.write_bytes

    def fill_up(path, content):
        if "000002" not in str(path):
            return write(path, content)
        write(path, content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        assert "disk is full" in coherl(*commands["offline"], "--base_dir", tmp_path, status=2).err
    kept = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert kept == ["000000", "000001"]
    finishes_unchanged("offline", tmp_path)


def test_only_harmless_changes_may_resume(coherl, commands, breakout, finishes_unchanged, tmp_path):
    run, command = tmp_path / "run", (*commands["offline"], "--base_dir", tmp_path / "run")
    coherl(*command, "--iterations", 1, "--data", shutil.copytree(breakout, tmp_path / "moved"))
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert "Run.alpha was 0.1, is now 0.2" in coherl(*command, "--alpha", 0.2, status=2).err
    coherl("collect", "--game", "Breakout", "--steps", 100, "--out", tmp_path / "other")
    assert "other data" in coherl(*command, "--data", tmp_path / "other", status=2).err
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    finishes_unchanged("offline", run)
    # Finished, too.
    assert "other data" in coherl(*command, "--data", tmp_path / "other", status=2).err


def test_a_checkpoint_from_a_later_release_is_not_mistaken_for_damage(
    coherl, commands, unbroken, tmp_path
):
    run = shutil.copytree(unbroken / "offline", tmp_path / "run")
    manifest = run / "checkpoints" / "000003" / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "Upgrade" in coherl(*commands["offline"], "--base_dir", run, status=2).err


def test_a_run_without_its_checkpoints_keeps_its_metrics(coherl, commands, unbroken, tmp_path):
    run = shutil.copytree(
        unbroken / "offline", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints")
    )
    assert "lost its checkpoints" in coherl(*commands["offline"], "--base_dir", run, status=2).err
    assert len(metrics(run)) == 4
