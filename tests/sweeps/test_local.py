"""The pool, with real processes. Each costs seconds, so one test checks several things."""

import ast
import os
import signal
import subprocess
import sys

import psutil
import pytest

from coherl.support import memory
from coherl.sweeps import local
from coherl.sweeps.resources import Needs

from support import SMALL_BATCH, TINY, metrics

AWKWARD = 'it\'s "$HOME" `touch x`; \\n % # é\n'


def test_each_run_of_a_pack_has_its_own_outcome_and_text_stays_text(sweep, tmp_path, monkeypatch):
    (tmp_path / "safetensors.py").write_text(
        "raise SystemExit('imported from the working directory')"
    )
    monkeypatch.chdir(tmp_path)
    sweep.base_dir = tmp_path / "my 'runs' $HOME; 5%"
    bindings = "sweep.alphas = [0.5, 0]", "Agent.penalty_scale = 1e39"
    output = sweep(f"lab.Noted.note = {AWKWARD!r}", *bindings, flags=["--pack", 2], status=1)
    assert "Running 1 at a time" in output.err
    assert sweep.states() == [("finished", 2), ("failed", 0)]
    good, diverged = sweep.status()
    assert "NaN or infinite" in diverged["note"]
    assert f"Finished {good['name']}" in output.err
    logs = [(sweep.base_dir / run["name"] / "train.log").read_text() for run in (good, diverged)]
    assert f"whose output is in {diverged['log']}" in logs[0]
    assert f"{good['name']}: Iteration 1 done" in logs[1]
    assert ast.literal_eval(sweep.settings(good["name"])["lab.Noted.note"]) == AWKWARD


@pytest.mark.usefixtures("started")
def test_a_failed_run_stops_no_other(sweep):
    summary = sweep("sweep.Environment.game = ['lab:Broken-v0', 'Held-v0']", status=1).out
    bad, _ = sweep.status()
    assert summary.splitlines() == [
        f"{bad['name']} failed: RuntimeError: this game is broken",
        f"  Log: {bad['log']}",
        "2 runs: 1 finished, 1 failed",
    ]
    assert "Traceback" in (sweep.base_dir / bad["name"] / "train.log").read_text()


@pytest.fixture
def accelerator(tmp_path, monkeypatch):
    """A plugin of JAX's. Gives the file in which it lists the processes that start it."""
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / "mock.py").write_text(f"""
import os
from jax.extend import backend

def start():
    with open({str(tmp_path / "holders")!r}, "a") as file:
        print(os.getpid(), file=file)
    raise RuntimeError("so the CPU does the work")

def initialize():
    backend.register_backend_factory("mock", start, priority=100)
""")
    (tmp_path / "eager.py").write_text("import jax\nWEIGHTS = jax.numpy.ones(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    return tmp_path / "holders"


def test_only_workers_hold_the_accelerator_and_none_outlives_the_command(
    sweep, hold, accelerator, request
):
    def interrupt(states, how):
        command = [sys.executable, "-m", "coherl", *arguments]
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, start_new_session=True
        ) as pool:
            try:
                assert any("Started" in line or "Resumed" in line for line in pool.stderr)
                sweep.until(states)
                workers = psutil.Process(pool.pid).children(recursive=True)
                assert len(workers) == 1
                how(pool.pid)
                return pool.wait(60), workers
            finally:
                pool.kill()

    flags = ["--workers", 1, "--iterations", 3]
    arguments = sweep.arguments("import eager", "sweep.seeds = [0, 1]", flags=flags)
    status, workers = interrupt(
        [("running", 1), ("waiting", 0)], lambda pid: os.killpg(pid, signal.SIGINT)
    )
    assert status == 130
    assert accelerator.read_text().split() == [str(workers[0].pid)]
    assert not workers[0].is_running()
    assert sweep.states() == [("stopped", 1), ("waiting", 0)]

    interrupt([("running", 1), ("waiting", 0)], lambda pid: os.kill(pid, signal.SIGKILL))
    # Its lock is free only once the worker is gone, and the worker is held until then.
    sweep.until([("stopped", 1), ("waiting", 0)], seconds=60)

    hold.unlink()
    request.getfixturevalue("started")
    sweep.coherl(*arguments)
    assert sweep.states() == [("finished", 3)] * 2


def test_a_killed_run_is_reported_and_the_pool_is_kept_full(sweep, monkeypatch, tmp_path):
    python, starts = tmp_path / "python", tmp_path / "starts"
    python.write_text(f"""#!/bin/sh
# Kills itself, provided that a second one starts within a minute.
echo >> "{starts}"
for try in $(seq 600); do
  [ $(wc -l < "{starts}") -gt 1 ] && kill -9 $$
  sleep 0.1
done
""")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    summary = sweep("sweep.seeds = [0, 1, 2]", flags=["--workers", 2], status=1).out
    assert summary.count("its process got signal 9, perhaps for lack of memory") == 3


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs cores"
)
def test_no_two_processes_share_a_core(sweep, monkeypatch, tmp_path):
    python = tmp_path / "python"
    python.write_text(f"""#!{sys.executable}
import os, time
for _ in range(500):  # as for the imports
    if len(os.sched_getaffinity(0)) == {len(os.sched_getaffinity(0))}:
        time.sleep(0.02)
print(sorted(os.sched_getaffinity(0)))
raise SystemExit(1)
""")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    sweep("sweep.seeds = [0, 1]", flags=["--workers", 2], status=1)
    first, second = (
        ast.literal_eval(log.read_text()) for log in sweep.base_dir.glob("*/train.log")
    )
    assert sorted(first + second) == sorted(os.sched_getaffinity(0))


@pytest.mark.parametrize("file", ["alpha_sweep.gin", "paper_offline.gin", "paper_online.gin"])
@pytest.mark.usefixtures("started")
def test_each_shipped_file_runs(sweep, script, breakout, tmp_path, file):
    (tmp_path / "Breakout").symlink_to(breakout)
    one_run = "sweep.games = ['Breakout']", "sweep.seeds = [0]"
    shrunk = *TINY, "--iterations", "1", "--gin_bindings", SMALL_BATCH, *one_run
    if file == "alpha_sweep.gin":  # by its script
        flags = "--percent", "100", "--alpha", "0.03"
        script("alpha_sweep.sh", tmp_path, sweep.base_dir, *shrunk, *flags)
        expected = ["iqn_Breakout_alpha=0.03_seed=0"]
    elif file == "paper_offline.gin":
        sweep(files=[], flags=["--gin_files", file, *shrunk, "--data", tmp_path, "--percent", 100])
        expected = ["iqn_Breakout_alpha=0_seed=0", "iqn_Breakout_alpha=0.1_seed=0"]
    else:
        short = "Online.replay_frames = 500", "Online.warmup_steps = 10"
        bindings = "sweep.agents = ['rainbow']", "Environment.max_episode_steps = 30"
        sweep(*bindings, *short, files=[], flags=["--gin_files", file, *shrunk])
        expected = ["rainbow_Breakout_alpha=0_seed=0"]
    assert [run["name"] for run in sweep.status()] == expected
    losses = [metrics(sweep.base_dir / name)[0]["td_loss"] for name in expected]
    assert min(losses) > 0
    assert len(set(losses)) == len(losses)


def slots(workers=None, packs=100, replay_gb=0):
    return local.slots(workers, packs, Needs(2, 35 * 10**8, 15 * 10**8 + replay_gb * 10**9))


@pytest.mark.skipif(sys.platform != "linux", reason="counts cores as Linux does")
class TestSlots:
    @pytest.fixture(autouse=True)
    def _eight_cores_and_20_gb(self, monkeypatch):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
        monkeypatch.setattr(memory, "available_bytes", lambda: 20 * 10**9)
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")

    def test_one_for_each_core_as_far_as_memory_goes(self):
        assert len(slots()) == 8
        assert len(slots(packs=3)) == 3
        assert len(slots(replay_gb=7)) == 2
        assert len(slots(replay_gb=70)) == 1
        assert len(slots(12, replay_gb=7)) == 12

    def test_the_cores_are_dealt_out_if_there_are_enough(self):
        def cores(workers):
            return [slot.cores for slot in slots(workers)]

        assert cores(1) == [tuple(range(8))]
        assert cores(3) == [(0, 3, 6), (1, 4, 7), (2, 5)]
        assert cores(9) == [()] * 9

    def test_one_for_each_gpu(self, monkeypatch, tmp_path):
        def gpus(workers=None):
            return [slot.environment.get("CUDA_VISIBLE_DEVICES") for slot in slots(workers)]

        (tmp_path / "jax_plugins").mkdir()
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a\necho GPU-b\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        assert gpus() == [None] * 8
        monkeypatch.delenv("JAX_PLATFORMS")
        assert gpus() == ["GPU-a", "GPU-b"]
        for no_card in ("", "-1", "NoDevFiles", "none", "void", "-1,0"):
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", no_card)
            assert gpus() == [None] * 8
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-c, 1,-1,2")
        assert gpus() == ["MIG-c", "1"]
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
        assert gpus(4) == ["2", "5", "2", "5"]
        for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
            monkeypatch.delenv(name, raising=False)
        shares = [
            (slot.environment["XLA_CLIENT_MEM_FRACTION"], slot.environment["COHERL_GIVEN_GPU"])
            for slot in slots(3)
        ]
        assert shares == [("0.465", "1"), ("0.950", "1"), ("0.465", "1")]


def test_a_broken_part_stops_the_sweep_before_any_run_starts(sweep):
    error = sweep("sweep.lab.Noted.note = ['fine', 'raise']", status=2).err
    assert "Agent.regularizer: Noted failed at" in error
    assert "this penalty is broken" in error
    assert not sweep.base_dir.exists()
