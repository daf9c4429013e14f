"""Each head's TD loss and its gradient against rlax, with and without double Q-learning. Run it with `make parity`."""

import os
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from coherl import agents
from coherl.agents.networks import Outputs
from coherl.batch import Batch

BATCH, ACTIONS, N, KAPPA = 64, 5, 11, 0.5
KEY = jax.random.key(0)
HEADS = {
    "huber": agents.Scalar("huber"),
    "mse": agents.Scalar("mse"),
    "categorical": agents.Categorical(N, -2.0, 3.0),
    "qr": agents.FixedQuantile(N, KAPPA),
    "iqn": agents.Quantile(N, N, N, kappa=KAPPA),
}


@pytest.fixture(scope="module")
def inputs():
    rng = np.random.default_rng(0)
    outputs = rng.normal(size=(3, BATCH, ACTIONS, N)).astype(np.float32)
    return dict(zip(("online", "next_online", "next_target"), outputs, strict=True)) | {
        "action": rng.integers(ACTIONS, size=BATCH, dtype=np.int32),
        "reward": rng.uniform(-3, 3, BATCH).astype(np.float32),
        "discount": np.float32(0.97) * (rng.random(BATCH) > 0.25),
        "support": np.linspace(-2, 3, N, dtype=np.float32),
        "taus": np.asarray(jax.random.uniform(KEY, (3 * N,)))[:N],  # as IQN's head draws them
        "kappa": KAPPA,
    }


@pytest.fixture(scope="module")
def rlax(tmp_path_factory, inputs):
    python = os.environ.get("DOPAMINE_PYTHON")
    assert python, "Set DOPAMINE_PYTHON, or run `make parity`."
    folder = tmp_path_factory.mktemp("rlax")
    np.savez(folder / "inputs.npz", **inputs)
    script = Path(__file__).with_name("rlax_peer.py")
    done = subprocess.run([python, script, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return np.load(folder / "rlax.npz")


def network(**by_state):
    """Looks its outputs up. IQN's target is asked for 2 N levels, and gives the same N twice."""

    def apply(state, taus):
        return Outputs(jnp.tile(by_state[state], 1 if taus is None else len(taus) // N), None, taus)

    return apply


@pytest.mark.parametrize("is_double", [False, True])
@pytest.mark.parametrize("name", HEADS)
def test_the_same_losses_and_gradients(rlax, inputs, name, is_double):
    head = HEADS[name]
    batch = Batch("now", inputs["action"], inputs["reward"], inputs["discount"], "next")

    def total(values):
        online = network(now=values, next=inputs["next_online"])
        target = network(next=inputs["next_target"])
        if is_double:
            target = agents.DoubleQ()(head, online, target, KEY)
        losses = head.td_loss(online, target, batch, KEY)[0]
        return losses.sum(), losses

    gradients, losses = jax.jit(jax.grad(total, has_aux=True))(inputs["online"])
    for kind, ours in (("losses", losses), ("gradients", gradients)):
        theirs = rlax[f"{name}/{is_double}/{kind}"]
        error = np.abs(ours - theirs).max() / np.abs(theirs).max()
        print(f"\n{name}, double {is_double}: {kind} differ by {error:.1e} of the largest")
        assert error < 1e-5
