"""rlax's side of the parity suite. It runs in Dopamine's environment: python rlax_peer.py FOLDER

It reads FOLDER/inputs.npz, and writes each TD loss, with its gradient in the online outputs, to FOLDER/rlax.npz.
"""

import functools
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax

# distrax needs a nightly TensorFlow Probability. The TD losses take only a cross-entropy from it, so Optax's stands in.
sys.modules["distrax"] = mock.MagicMock()
import rlax  # noqa: E402

rlax._src.distributions.categorical_cross_entropy = lambda labels, logits: (
    optax.softmax_cross_entropy(logits, labels)
)


def loss(name, is_double, inputs, online, action, reward, discount, next_online, next_target):
    """Of one transition. The outputs are [A, N]."""
    step, selector = (action, reward, discount), next_online if is_double else next_target
    if name in ("huber", "mse"):
        if is_double:
            error = rlax.double_q_learning(online[:, 0], *step, next_target[:, 0], selector[:, 0])
        else:
            error = rlax.q_learning(online[:, 0], *step, next_target[:, 0])
        return rlax.huber_loss(error) if name == "huber" else 2 * rlax.l2_loss(error)
    if name == "categorical":
        support = inputs["support"]
        arguments = support, online, *step, support, next_target
        if is_double:
            return rlax.categorical_double_q_learning(
                *arguments, jax.nn.softmax(selector) @ support
            )
        return rlax.categorical_q_learning(*arguments)
    kappa, atoms = float(inputs["kappa"]), online.shape[1]
    taus = inputs["taus"] if name == "iqn" else (np.arange(atoms, dtype=np.float32) + 0.5) / atoms
    value = rlax.quantile_q_learning(online.T, taus, *step, selector.T, next_target.T, kappa)
    return value / kappa if name == "iqn" else value  # as in IQN's paper


def main(folder):
    inputs, results = dict(np.load(folder / "inputs.npz")), {}
    names = ("online", "action", "reward", "discount", "next_online", "next_target")
    for name in ("huber", "mse", "categorical", "qr", "iqn"):
        for is_double in (False, True):
            each = jax.value_and_grad(functools.partial(loss, name, is_double, inputs))
            losses, gradients = jax.jit(jax.vmap(each))(*(inputs[key] for key in names))
            results[f"{name}/{is_double}/losses"] = losses
            results[f"{name}/{is_double}/gradients"] = gradients
    np.savez(folder / "rlax.npz", **results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
