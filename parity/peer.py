"""Dopamine's side of the parity suite. It runs in Dopamine's environment: python peer.py FOLDER

FOLDER holds `inputs.npz` and a gin file for each case. Dopamine's own runner trains each case briefly in
FOLDER/<case>, and what its agent then computes goes to FOLDER/<case>.npz. The weights after those
updates, and their target, go to <case>.next and <case>.target, as checkpoints.
"""

import contextlib
import inspect
import itertools
import json
import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import dopamine_speed

dopamine_speed.apply_workarounds()

import gin  # noqa: E402
import jax  # noqa: E402
import tensorflow as tf  # noqa: E402
from dopamine.discrete_domains import run_experiment  # noqa: E402
from dopamine.jax import networks  # noqa: E402
from dopamine.jax.agents.full_rainbow import full_rainbow_agent  # noqa: E402
from dopamine.labs.atari_100k import (  # noqa: E402
    atari_100k_rainbow_agent,
    atari_100k_runner,
    eval_run_experiment,  # noqa: F401  It registers a gin name.
)


def train(gin_text, base_dir, network=None):
    """The runner, after the whole experiment. `network` is a gin name and its value."""
    gin.clear_config()
    gin.parse_config(gin_text)
    if network:
        gin.bind_parameter(*network)
    if "atari_100k" in gin_text:
        runner = atari_100k_runner.DataEfficientAtariRunner(
            str(base_dir), atari_100k_agent, num_eval_episodes=1, num_eval_envs=1
        )
        runner._summary_writer = tf.summary.create_noop_writer()  # it uses one, and makes none
    else:
        runner = run_experiment.create_runner(str(base_dir))
    runner.run_experiment()
    return runner


def atari_100k_agent(_, environment, summary_writer=None):
    return atari_100k_rainbow_agent.Atari100kRainbowAgent(environment.action_space.n, seed=1)


@contextlib.contextmanager
def fixed_taus(*draws):
    """IQN's network gets the draw of the length that it asks for, for every state."""
    by_length = {len(taus): taus for taus in draws}
    jax.clear_caches()  # what was compiled before draws at random
    with mock.patch(
        "jax.random.uniform", lambda _, shape: jax.numpy.asarray(by_length[shape[0]])[:, None]
    ):
        yield
    jax.clear_caches()


@contextlib.contextmanager
def fixed_noise(inputs, normals):
    """Each noisy layer gets the same normal draws in every pass, and each batch the same crops and brightness."""

    def noise(_, shape):
        rows, columns = shape
        return (
            inputs["unit_noise"][None, :columns]
            if rows == 1
            else inputs["input_noise"][:rows, None]
        )

    corners = itertools.cycle(inputs["corners"].T)  # it draws the rows, and then the columns
    jax.clear_caches()
    with (
        mock.patch.object(networks.NoisyNetwork, "sample_noise", staticmethod(noise)),
        mock.patch("jax.random.randint", side_effect=corners),
        mock.patch("jax.random.normal", lambda _, shape: normals.reshape(shape)),
    ):
        yield
    jax.clear_caches()


@contextlib.contextmanager
def in_float64(agent):
    """The agent computes in float64, and its weights are rounded again afterwards."""

    def cast(dtype):
        agent.online_params, agent.target_network_params = jax.tree.map(
            lambda array: np.asarray(array, dtype),
            (agent.online_params, agent.target_network_params),
        )

    cast(np.float64)
    with jax.enable_x64(), mock.patch("jax.numpy.float32", jax.numpy.float64):
        yield
    cast(np.float32)


def q_values(agent, states):
    """[B, A] from the agent's own network. IQN's are at the midpoints of K equal bins."""

    def outputs(*arguments):
        return jax.vmap(
            lambda state: agent.network_def.apply(agent.online_params, state, *arguments)
        )(agent.preprocess_fn(states))

    if count := getattr(agent, "num_quantile_samples", None):
        with fixed_taus((np.arange(count, dtype=np.float32) + 0.5) / count):
            return np.asarray(outputs(count, agent._rng).quantile_values.mean(axis=1))
    if isinstance(agent, full_rainbow_agent.JaxFullRainbowAgent):
        return np.asarray(outputs(agent._support, True, agent._rng).q_values)  # without noise
    return np.asarray(
        (outputs(agent._support) if hasattr(agent, "_support") else outputs()).q_values
    )


def update(agent, inputs):
    """Runs the agent's own `_train_step` once on each batch, from a fresh optimizer."""
    is_full = isinstance(agent, full_rainbow_agent.JaxFullRainbowAgent)
    module = full_rainbow_agent if is_full else sys.modules[type(agent).__module__]
    agent.optimizer_state = agent.optimizer.init(agent.online_params)
    # 4.1.2's base class resets the scheme, so it never prioritizes.
    if ".replay_scheme = 'prioritized'" in gin.config_str():
        agent._replay_scheme = "prioritized"
    agent._replay = mock.Mock(add_count=10**9)
    agent._sample_from_replay_buffer = lambda: None
    stock_train, losses = module.train, []

    def recording_train(*arguments):
        results = stock_train(*arguments)
        losses.append(results[-2 if is_full else -1])
        return results

    fields = ("state", "action", "reward", "terminal", "next_state", "sampling_probabilities")
    taus = (inputs[f"{name}_taus"] for name in ("online", "policy", "target"))
    draws = fixed_noise(inputs, 0 * inputs["brightness"]) if is_full else fixed_taus(*taus)
    agent.target_update_period = 10**9
    with mock.patch.object(module, "train", recording_train), draws:
        for step in range(len(inputs["state"])):
            agent.replay_elements = {"indices": None} | {
                name: inputs[name][step] for name in fields
            }
            agent.training_steps = agent.update_period  # an update is due, and no target copy
            agent._train_step()
    priorities = [call.kwargs["priorities"] for call in agent._replay.update.call_args_list]
    return {"losses": np.array(losses), "priorities": np.array(priorities)}


def parameters(selectors):
    """What Dopamine lets gin bind on each of these, with the defaults that are plain values."""
    found = {}
    for selector in selectors:
        name = (
            "dopamine.jax.replay_memory.replay_buffer.ReplayBuffer"
            if selector == "ReplayBuffer"
            else selector
        )
        for parameter in inspect.signature(gin.get_configurable(name)).parameters.values():
            default = parameter.default
            is_plain = isinstance(default, bool | int | float | str | None)
            found[f"{selector}.{parameter.name}"] = (
                default if is_plain else f"@{getattr(default, '__name__', '')}"
            )
    return found


def main(folder):
    inputs = dict(np.load(folder / "inputs.npz"))
    for path in sorted(folder.glob("*.gin")):
        agent = train(path.read_text(), path.with_suffix(""))._agent
        results = {"q_values": q_values(agent, inputs["state"][0])}
        # A target that is unrelated to the online network.
        agent.target_network_params = jax.tree.map(
            lambda array: 1.5 * array[::-1], agent.online_params
        )
        with in_float64(agent) if path.stem == "impala" else contextlib.nullcontext():
            results |= update(agent, inputs)
        np.savez(path.with_suffix(".npz"), **results)
        for name, params in (
            ("next", agent.online_params),
            ("target", agent.target_network_params),
        ):
            path.with_suffix(f".{name}").write_bytes(pickle.dumps({"online_params": params}))
    with fixed_noise(inputs, inputs["brightness"]):
        augment = atari_100k_rainbow_agent.preprocess_inputs_with_augmentation
        np.save(folder / "augmented.npy", augment(inputs["state"][0], True, jax.random.key(0)))
    selectors = json.loads((folder / "selectors.json").read_text())
    (folder / "parameters.json").write_text(json.dumps(parameters(selectors)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
