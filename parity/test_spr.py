"""SPR's loss and gradient against dopamine-rl's `spr_agent.train`, on the full network. Run it with `make parity`.

Both sides get the same batch, so Dopamine's replay, whose n-step returns are wrong, plays no part.
"""

import dataclasses
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

from coherl import config
from coherl.agents import Batch, Sequences, core, layers
from coherl.batch import Spec

SPEC, KEY, BATCH = Spec(4), jax.random.key(0), 4
THEIRS = {
    "params/Conv": "params/encoder/Conv",
    "params/NoisyDense_0": "params/projection",
    "params/NoisyDense_1": "params/NoisyNetwork_0",
    "params/NoisyDense_2": "params/NoisyNetwork_1",
    "loss_params/SPR/Conv": "params/transition_model/ScanConvTMCell_0/Conv",
    "loss_params/SPR/Dense_0": "params/predictor",
}


def named(variables, prefix=""):
    """By Dopamine's names."""
    found = {}
    for name, array in flatten_dict(jax.device_get(variables), sep="/").items():
        (start,) = (ours for ours in THEIRS if name.startswith(ours))
        name = name.replace("kernel_sigma", "kernell").replace("bias_sigma", "biass")
        found[prefix + THEIRS[start] + name.removeprefix(start)] = array
    return found


def test_one_update(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=7744).astype(np.float32)
    roots = np.sign(noise) * np.sqrt(np.abs(noise))
    monkeypatch.setattr(
        layers, "factors", lambda _, fan_in, units: (roots[:fan_in], roots[-units:])
    )
    preset = config.load("spr").settings.agent
    agent = dataclasses.replace(preset, augmentation=None, optimizer=optax.sgd(1.0))
    state, other = (core.init(agent, SPEC, jax.random.key(seed), 0.0) for seed in (0, 1))
    state = state._replace(target_params=other.params)

    states = rng.integers(256, size=(BATCH, 7, 84, 84, 4), dtype=np.uint8)
    actions, rewards = rng.integers(4, size=(BATCH, 6)), np.float32([0, 1, -1, 2.5])
    valid = np.arange(5) < np.array([[5], [2], [0], [5]])
    terminals, weights = ~valid[:, -1], np.float32([1, 0.5, 0.8, 0.3])
    discounts = np.float32(0.99**10 * ~terminals)
    batch = Batch(states[:, 0], actions[:, 0], rewards, discounts, states[:, 6])
    sequence = Sequences(states[:, :6], actions[:, :5], np.zeros((BATCH, 5)), valid)
    update = jax.jit(core.update, static_argnums=(0, 1))
    after, losses = update(agent, SPEC, state, batch, weights, KEY, 1, sequence=sequence)

    pixels = np.float32(states) / 255
    arrays = {
        "states": pixels[:, :6],
        "next_states": pixels[:, 6],
        "actions": actions,
        "valid": valid,
    }
    arrays |= {"rewards": rewards, "terminals": terminals, "weights": weights, "noise": noise}
    arrays |= named(state.params, "online/") | named(other.params, "target/")
    np.savez(tmp_path / "ours.npz", **arrays)
    peer = Path(__file__).with_name("spr_peer.py")
    subprocess.run([os.environ["DOPAMINE_PYTHON"], peer, tmp_path], check=True)
    theirs = np.load(tmp_path / "theirs.npz")

    np.testing.assert_allclose(losses.td, theirs["td"], rtol=1e-5)
    assert losses.scalars["loss/SPR"] == pytest.approx(np.mean(weights * theirs["spr"]), rel=1e-5)
    assert losses.total == pytest.approx(theirs["total"], rel=1e-5)
    before, errors = named(state.params), []
    for name, ours in named(after.params).items():
        step = np.linalg.norm(theirs[name] - before[name])
        errors.append(np.linalg.norm(ours - theirs[name]) / step)
    print(
        f"SPR: the loss is off by {abs(losses.total / theirs['total'] - 1):.1e}, a gradient by {max(errors):.1e}"
    )
    assert max(errors) < 1e-3
