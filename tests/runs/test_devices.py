"""What an accelerator's users meet, with the accelerator mocked."""

import gc
import json
import os
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest
import safetensors.numpy

from coherl import config
from coherl.backend import jax_defaults
from coherl.batch import Spec
from coherl.data import store
from coherl.data.rows import Columns, Rows
from coherl.learners import devices, online
from coherl.play import evaluate
from coherl.support import files, memory
from coherl.training import launch

from support import same_arrays


def test_column_major_arrays_are_saved_as_they_read(train, tmp_path, monkeypatch):
    train(name="plain")
    fetch = jax.device_get
    monkeypatch.setattr(
        jax, "device_get", lambda tree: jax.tree.map(lambda x: np.array(x, order="F"), fetch(tree))
    )
    train("--iterations", 1)
    train()
    assert same_arrays(tmp_path / "run", tmp_path / "plain")


def test_every_writer_takes_any_strides(tmp_path):
    whole = np.random.default_rng(0).integers(256, size=(6, 84, 84), dtype=np.uint8)
    views = {"columns": np.asfortranarray(whole), "reversed": whole[::-2], "scalar": np.float32(3)}
    files.write_arrays(tmp_path / "arrays", views)
    for name, loaded in safetensors.numpy.load_file(tmp_path / "arrays").items():
        assert np.array_equal(loaded, views[name])
    for frames in (views["columns"], views["reversed"], views["columns"][:, :5, :7]):
        column = np.arange(2 * len(frames))[::2]
        with store.Writer(tmp_path / "data", Spec(18, frames.shape[1:]), None) as writer:
            writer.append(Rows(frames, Columns(column, column, column)))
            writer.commit({})
        read = store.read(tmp_path / "data").rows(0, len(frames))
        assert np.array_equal(read.frames, frames)
        assert np.array_equal(read.columns.reward, column)


@pytest.mark.parametrize(
    ("variable", "reason"),
    [
        ("SLURM_JOB_GPUS", "Slurm gave this job a GPU"),
        ("SLURM_STEP_GPUS", "Slurm gave this job a GPU"),
        (devices.POOL_VARIABLE, "The sweep gave this run a GPU"),
        (None, "Run.require_gpu is True"),
    ],
)
def test_a_run_that_was_given_a_gpu_does_not_fall_back(
    train, tmp_path, monkeypatch, variable, reason
):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    if variable:
        monkeypatch.setenv(variable, "0")
    message = train(*() if variable else ("--gin_bindings", "Run.require_gpu = True"), status=2)
    assert f"{reason}, but JAX has only the CPU: JAX_PLATFORMS is 'cpu'." in message
    assert "pip install -e '.[cuda13]'" in message
    assert not (tmp_path / "run").exists()
    devices.require_given_gpu(False)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    devices.require_given_gpu(None if variable else True)


@pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="is about a machine whose GPU JAX cannot use"
)
def test_training_names_its_device_and_an_idle_gpu(train, tmp_path, monkeypatch):
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    said = train("--iterations", 1)
    assert "Training on the CPU." in said
    assert "NVIDIA" not in said
    (tmp_path / "nvidia-smi").touch(0o755)
    assert "JAX will not use a GPU" in train()


@pytest.mark.parametrize(
    ("owner", "name"), [(online, "_empty_rings"), (online, "update"), (evaluate, "evaluate")]
)
def test_running_out_of_memory_names_the_settings(train, monkeypatch, owner, name):
    def fail(*_):
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 7 bytes.\nmore"
        )

    monkeypatch.setattr(owner, name, fail)
    message = train(status=2)
    assert "ran out of memory (RESOURCE_EXHAUSTED" in message
    assert "lower Online.replay_frames" in message


def test_a_run_may_use_its_card_and_workers_share_it(monkeypatch):
    class Card:
        """Of 40 GiB, as JAX reports it."""

        platform = "gpu"

        def __init__(self, processes):
            (share,) = jax_defaults.card_share(processes).values()
            self.memory_stats = lambda: {
                "bytes_limit": int(float(share) * 40 * 2**30),
                "bytes_in_use": 4 * 10**8,
            }

    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)
    settings = config.load("dqn").settings
    devices.require_room_for_replays(settings, Spec(18), 5, Card(processes=1))
    devices.require_room_for_replays(settings, Spec(18), 2, Card(processes=2))
    with pytest.raises(ValueError, match="pack fewer runs"):
        devices.require_room_for_replays(settings, Spec(18), 3, Card(processes=2))
    assert 4 * memory.available_on(Card(processes=4)) < 0.9 * 40 * 2**30
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    assert jax_defaults.card_share() == {}  # JAX would refuse both


@pytest.mark.filterwarnings("ignore:overflow")
def test_the_replays_of_a_failed_pack_are_freed_before_the_survivors_get_theirs(
    small, tmp_path, monkeypatch
):
    make, made, alive = online.OnlineLearner.__init__, [], []

    def noting(self, *arguments):
        alive.append(sum(learner() is not None for learner in made))
        made.append(weakref.ref(self))
        make(self, *arguments)

    monkeypatch.setattr(online.OnlineLearner, "__init__", noting)
    bindings = [
        *small[small.index("--gin_bindings") + 1 :],
        "Agent.penalty_scale = 1e39",
        "Probe.states = 0",
    ]
    values = {
        "Environment.game": "CartPole-v1",
        "Run.iterations": 2,
        "Online.iteration_steps": 40,
        "Evaluation.steps": 0,
    }
    runs = [
        (config.load("dqn_adam", (), bindings, values | {"Run.alpha": a}), tmp_path / str(a))
        for a in (0, 0.5)
    ]
    gc.disable()  # they must not wait for a collection either
    try:
        sound, diverged = launch.train_together(runs)
    finally:
        gc.enable()
    assert (len(sound), "NaN" in str(diverged), alive) == (2, True, [0, 0])


def test_a_cut_off_cache_entry_heals_and_xlas_own_caches_are_off(tmp_path):
    code = """
import json, os, pathlib
from coherl.backend import jax_defaults
jax_defaults.apply()
import jax
def compile_and_size():
    jax.clear_caches()
    assert jax.jit(jax.lax.neg)(2) == -2
    (entry,) = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("jit_neg*")
    return entry, entry.stat().st_size
entry, whole = compile_and_size()
os.truncate(entry, 20)
print(json.dumps([compile_and_size()[1] > whole / 2, jax.config.jax_persistent_cache_enable_xla_caches]))
"""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("JAX_PERSISTENT")
    }
    environment["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path)
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    assert json.loads(done.stdout) == [True, "none"]
    assert "Error reading" not in done.stderr
