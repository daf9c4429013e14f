"""What an accelerator's users meet, with the accelerator mocked."""

import gc
import re
import types
import weakref

import jax
import numpy as np
import pytest
import safetensors.numpy

from coherl import config
from coherl.backend import gpus, jax_defaults
from coherl.batch import Spec
from coherl.data import store
from coherl.data.rows import Columns, Rows
from coherl.learners import devices, online, replays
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
    monkeypatch.setattr(gpus, "has_cuda13", lambda: False)
    if variable:
        monkeypatch.setenv(variable, "0")
    message = train(*() if variable else ("--gin_bindings", "Run.require_gpu = True"), status=2)
    assert f"{reason}, but JAX has only the CPU: JAX_PLATFORMS is 'cpu'." in message
    assert "pip install -e '.[cuda1" in message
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
    nvidia_smi(tmp_path, "580.65.06", "9.0")
    assert "Warning: this machine has NVIDIA's driver, but JAX will not use a GPU" in train()


def nvidia_smi(folder, driver, *capabilities):
    """It answers as the real one does, with a line for each card."""
    (folder / "nvidia-smi").write_text(f"""#!/bin/sh
for card in {" ".join(capabilities)}; do
  case $1 in *=compute_cap) echo $card;; *=driver_version) echo {driver};; *) exit 2;; esac
done
""")
    (folder / "nvidia-smi").chmod(0o755)


@pytest.mark.parametrize(
    ("driver", "capabilities", "extras"),
    [
        ("580.65.06", ["7.5", "12.0"], ["13"]),  # a T4 and an RTX 5090
        ("580.65.06", ["7.0"], ["12"]),  # a V100
        ("590.44.01", ["9.0", "6.0"], ["12"]),  # an H100 and a P100
        ("575.57.08", ["9.0"], ["12"]),
        ("580.65.06", [], ["13", "12"]),  # a login node
    ],
)
def test_the_advice_goes_by_the_cards_and_the_driver(
    tmp_path, monkeypatch, driver, capabilities, extras
):
    monkeypatch.setenv("PATH", str(tmp_path))
    nvidia_smi(tmp_path, driver, *capabilities)
    assert re.findall(r"\[cuda(\d+)\]", gpus.install_advice()) == extras


def test_cuda_13_on_a_v100_is_refused(tmp_path, monkeypatch):
    card = types.SimpleNamespace(platform="gpu", id=0, device_kind="V100", compute_capability="7.5")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    (tmp_path / "jax_cuda13_plugin").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    nvidia_smi(tmp_path, "580.65.06", "7.0")
    devices.require_given_gpu(None)
    card.compute_capability = "7.0"
    with pytest.raises(ValueError, match=r"V100.*uninstall jax-cuda13-plugin.*\[cuda12\]"):
        devices.require_given_gpu(None)


@pytest.mark.parametrize(
    ("owner", "name"), [(replays, "_empty_rings"), (replays, "update"), (evaluate, "evaluate")]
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
    settings, replay_bytes = config.load("dqn").settings, 7_069_000_000
    devices.require_room_for_replays(settings, replay_bytes, 5, Card(processes=1))
    devices.require_room_for_replays(settings, replay_bytes, 2, Card(processes=2))
    with pytest.raises(ValueError, match="pack fewer runs"):
        devices.require_room_for_replays(settings, replay_bytes, 3, Card(processes=2))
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
