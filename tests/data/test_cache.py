"""The cache of imported data: decoded once, never stale or partial, and removing only what it may."""

import errno
import fcntl
import gc
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from coherl import replay
from coherl.data import cache, checking, copying, formats, rows, store
from coherl.data.formats import rl_unplugged
from coherl.errors import UserError
from coherl.support.messages import log
from coherl.training import probing

import writers

STEPS = list(range(1, 41))


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("COHERL_DATA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def logs(tmp_path):
    return writers.dqn_replay(tmp_path / "logs", writers.play([25, 15]), 50)


@pytest.fixture
def imports(monkeypatch):
    """A list that grows with each import."""
    calls, original = [], copying.copy
    monkeypatch.setattr(copying, "copy", lambda *args: (calls.append(args[1]), original(*args)))
    return calls


@pytest.fixture
def no_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)


def test_a_second_start_neither_lists_nor_checks_nor_decodes(early, monkeypatch):
    first = replay.load(early, 50).record()
    for module, name in (
        (rl_unplugged, "_parse"),
        (checking.rewards, "check_rewards"),
        (copying, "copy"),
    ):
        monkeypatch.delattr(module, name)
    assert replay.load(early, 50).record() == first


def test_a_file_replaced_with_its_size_and_date_is_read_anew(logs):
    path = logs / "$store$_reward_ckpt.0.gz"
    writers.unzip(path)
    path = path.with_suffix("")
    assert replay.load(logs).columns.reward[0] != 7
    before, rewards = path.stat(), np.load(path)
    with path.open("wb") as file:
        np.save(file, np.full_like(rewards, 7))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert replay.load(logs).columns.reward[0] == 7


def test_data_that_changes_during_its_import_is_not_kept(logs, monkeypatch, kept):
    original = copying.copy

    def copy_and_change(*arguments):
        original(*arguments)
        os.utime(logs / "$store$_action_ckpt.0.gz", (0, 0))

    monkeypatch.setattr(copying, "copy", copy_and_change)
    with pytest.raises(UserError, match="changed while"):
        replay.load(logs)
    assert not any(kept.iterdir())


def test_a_killed_writer_leaves_nothing_that_is_served(logs, kept):
    script = (
        "import os, sys; from coherl import replay; from coherl.support import files\n"
        "files.publish = lambda *_: os.kill(os.getpid(), 9); replay.load(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, logs]).returncode == -signal.SIGKILL
    assert list(kept.glob("*/*.partial"))
    assert writers.steps_of(replay.load(logs)) == STEPS
    assert not list(kept.glob("*/*.partial"))


def test_a_damaged_entry_is_made_again(logs, kept, imports):
    replay.load(logs)
    (tiles,) = kept.glob("*/whole/tiles.bin")
    tiles.write_bytes(tiles.read_bytes()[::-1])
    assert [writers.steps_of(replay.load(logs)) for _ in range(2)] == [STEPS] * 2
    assert len(imports) == 2


def test_of_two_at_once_one_imports_and_the_other_waits(logs, monkeypatch, imports):
    waiting, original = threading.Event(), store.Writer.commit
    monkeypatch.setattr(log, "info", lambda words: "Waiting" in words and waiting.set())
    monkeypatch.setattr(store.Writer, "commit", lambda *args: waiting.wait(30) and original(*args))
    with ThreadPoolExecutor(2) as pool:
        assert [writers.steps_of(data) for data in pool.map(replay.load, [logs] * 2)] == [STEPS] * 2
    assert len(imports) == 1


def test_without_locks_both_import_and_nothing_is_removed(logs, monkeypatch, kept, no_locks):
    both, original = threading.Barrier(2, timeout=30), store.Writer.commit
    monkeypatch.setattr(store.Writer, "commit", lambda *args: (both.wait(), original(*args)))
    with ThreadPoolExecutor(2) as pool:
        assert [writers.steps_of(data) for data in pool.map(replay.load, [logs] * 2)] == [STEPS] * 2
    assert [path.name for path in kept.glob("*/*") if path.is_dir()] == ["whole"]
    gc.collect()
    assert len(cache.clear(cache.folder())) == 1


def test_clearing_spares_what_is_in_use_and_what_is_not_ours(coherl, logs, kept):
    replay.load(logs, 25)
    theirs = [kept / "notes.txt", kept / f"import-{'0' * 32}" / "whole/tiles.bin"]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    live = replay.load(logs, 50)
    (entry,) = json.loads(coherl("data", "cache", "--clear", "--json").out)["entries"]
    assert entry["about"] == f"{logs}: 50% by rows"
    del live
    elsewhere = kept / entry["path"] / "used-on-another-machine"
    elsewhere.touch()
    assert "50% by rows" in coherl("data", "cache", "--clear").out
    os.utime(elsewhere, (0, 0))
    coherl("data", "cache", "--clear")
    assert [path.read_text() for path in kept.rglob("*") if path.is_file()] == ["mine"] * 2


def test_the_limit_removes_what_was_used_longest_ago(logs, monkeypatch):
    for percent in (80, 90):
        replay.load(logs, percent)
    for entry in cache.entries(cache.folder()):
        for mark in entry.path.iterdir():
            os.utime(mark, (0, 0))
    replay.load(logs, 80)
    limit = 1.2 * sum(entry.size_bytes for entry in cache.entries(cache.folder()))
    monkeypatch.setenv("COHERL_DATA_CACHE_GB", str(limit / 1e9))
    replay.load(logs, 70)
    assert sorted(entry.about[-11:] for entry in cache.entries(cache.folder())) == [
        "70% by rows",
        "80% by rows",
    ]

    monkeypatch.setenv("COHERL_DATA_CACHE_GB", "1e-9")
    too_large = replay.load(logs)
    assert len(cache.entries(cache.folder())) == 1
    del too_large
    assert not cache.entries(cache.folder())


def test_a_cache_that_cannot_be_written_is_done_without(logs, kept, capsys, monkeypatch):
    kept.write_text("a file")
    assert writers.steps_of(replay.load(logs)) == STEPS
    assert "The data cache cannot be used" in capsys.readouterr().err
    monkeypatch.setenv("COHERL_DATA_CACHE_GB", "lots")
    with pytest.raises(UserError, match="COHERL_DATA_CACHE_GB must be a number"):
        replay.load(logs)


@pytest.mark.parametrize("percent", [100, 40])
def test_the_probe_keeps_only_its_states_and_they_are_those_of_the_whole(tmp_path, percent):
    logs = writers.dqn_replay(tmp_path / "logs", writers.play([700, 2, 900, 400]), 600)
    whole = probing.choose(replay.load(logs, percent), 30, 1)
    part = probing.choose_in(formats.open_source(logs), percent, 30, 1)
    assert len(part.dataset) < len(whole.dataset) / 2
    assert part.dataset.record() == whole.dataset.record()
    assert np.array_equal(part.rows_in_whole, whole.rows)
    assert np.array_equal(part.decode(whole.rows), whole.dataset.states(whole.rows))
    goes_on = whole.dataset.columns.flags[whole.rows] & rows.LAST == 0
    successors = [
        rows.transitions(
            each.dataset.frames.get, each.dataset.columns, each.rows[goes_on], rows.Window(4)
        ).next_state
        for each in (part, whole)
    ]
    assert np.array_equal(*successors)
