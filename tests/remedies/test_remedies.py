"""Each remedy against its formula, and all of them together in training."""

import dataclasses
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from coherl import agents, config, remedies
from coherl.agents import core, objective
from coherl.batch import Spec
from coherl.errors import UserError
from coherl.training import launch

from support import arrays, assert_alike, metrics, same_arrays

SPEC, KEY = Spec(3, frame_shape=(5,), dtype="float32", stack=1), jax.random.key(0)
MLP = agents.Agent(head=agents.Scalar(), torso=agents.MlpTorso(8, (8,)), batch_size=4)
STATES = np.float32(np.random.default_rng(0).normal(size=(4, 5, 1)))
BATCH = objective.blank_batch(MLP, SPEC)._replace(state=STATES, reward=np.ones(4, np.float32))
update = jax.jit(core.update, static_argnums=(0, 1))

EVERY_REMEDY = (
    "Agent.regularizer = @Leverage()",
    "Agent.activation = @LayerNorm()",
    "Agent.optimizer = @Clipped()",
    "Clipped.optimizer = @WeightDecay()",
    "WeightDecay.optimizer = @Adam()",
    "Agent.losses = [(@L2Init(), 0.01)]",
    "Agent.hooks = [@ReDo(), @ShrinkAndPerturb()]",
    "ReDo.period_updates = 4",
    "ReDo.threshold = 0.5",
    "ShrinkAndPerturb.period_updates = 8",
    "ShrinkAndPerturb.reset_layers = ['features']",
)


def drawn(like, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(leaf.dtype), like)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=np.float64)


def test_layer_norm_comes_before_the_relu_and_runs_over_channels():
    spec = Spec(3, frame_shape=(3, 3), dtype="float32", stack=2)
    agent = dataclasses.replace(MLP, torso=agents.NatureTorso(8), activation=remedies.LayerNorm())
    params = drawn(core.network_shapes(agent, spec).params, 0)
    states = drawn(np.zeros((4, *spec.state_shape), np.float32), 1)
    found = jax.jit(core.apply, static_argnums=(0, 1))(agent, spec, params, states, None).layers

    def normalized(x, number):
        norm = params["params"][f"LayerNorm_{number}"]
        x = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-6)
        return np.maximum(x * norm["scale"] + norm["bias"], 0)

    conv, dense = params["params"]["Conv_0"], params["params"]["Dense_0"]
    x = np.einsum("bhwc,hwcu->bu", states, conv["kernel"][2:5, 2:5]) + conv["bias"]
    np.testing.assert_allclose(found["conv1"][:, 0, 0], normalized(x, 0), atol=1e-4)
    x = np.float64(found["conv3"][:, 0, 0]) @ dense["kernel"] + dense["bias"]
    np.testing.assert_allclose(found["features"], normalized(x, 3), atol=1e-4)


def steps(optimizer, gradient_scale=1.0):
    """The weights after three steps on random gradients."""

    @jax.jit
    def run(params, gradients):
        state = optimizer.init(params)
        for gradient in gradients:
            step, state = optimizer.update(
                optax.tree.scale(gradient_scale, gradient), state, params
            )
            params = optax.apply_updates(params, step)
        return params

    like = {"kernel": np.zeros((3, 2), np.float32), "bias": np.zeros(2, np.float32)}
    return run(drawn(like, 0), [drawn(like, seed) for seed in (1, 2, 3)])


def test_weight_decay_around_adam_is_adamw_on_the_kernels():
    ours = remedies.WeightDecay(agents.Adam(0.1, eps=1e-3), decay=0.5)()
    theirs = optax.adamw(0.1, eps=1e-3, weight_decay=0.5, mask={"kernel": True, "bias": False})
    chex.assert_trees_all_close(steps(ours), steps(theirs), rtol=1e-5)


def test_clipping_shortens_only_a_long_gradient():
    clipped = remedies.Clipped(optax.sgd(1.0), max_norm=2.0)()
    for length, expected in ((5.0, 2.0), (1.5, 1.5)):
        gradient = {"a": np.float32([0.6 * length]), "b": np.float32([0.8 * length])}
        step, _ = clipped.update(gradient, clipped.init(gradient))
        np.testing.assert_allclose(flat(step), [-0.6 * expected, -0.8 * expected], rtol=1e-6)


def test_an_optimizer_within_others_still_logs():
    @dataclasses.dataclass(frozen=True)
    class Counting(agents.Adam):
        def scalars(self, state):
            return {"count": state[0].count}

    agent = dataclasses.replace(MLP, optimizer=remedies.Clipped(remedies.WeightDecay(Counting())))
    assert "count" in core.scalar_names(agent, SPEC)


def test_l2_init_pulls_towards_the_weights_that_the_run_started_from():
    agent = dataclasses.replace(MLP, optimizer=optax.sgd(0.1), losses=((remedies.L2Init(), 0.25),))
    start, moved = (drawn(core.network_shapes(MLP, SPEC).params, seed) for seed in (0, 1))
    state = core.init(agent, SPEC, KEY, 0.0, start)._replace(params=moved)
    # Importance weights of 0 leave this loss alone.
    after, losses = update(agent, SPEC, state, BATCH, 0.0, KEY, 1)
    away = flat(moved) - flat(start)
    assert losses.scalars["loss/L2Init"] == pytest.approx(away @ away, rel=1e-5)
    np.testing.assert_allclose(flat(after.params), flat(moved) - 0.1 * 0.25 * 2 * away, atol=1e-6)
    chex.assert_trees_all_equal(after.loss_states, (start,))


def test_shrink_and_perturb_mixes_both_networks_with_new_weights_until_told_to_stop():
    hook = remedies.ShrinkAndPerturb(2, 0.8, 0.2, reset_layers=("features",), until_updates=4)
    agent = dataclasses.replace(MLP, optimizer=agents.Adam(0.0), hooks=(hook,))
    like = core.network_shapes(MLP, SPEC).params
    state = core.init(agent, SPEC, KEY, 0.0, drawn(like, 0))._replace(target_params=drawn(like, 1))

    def after(updates):
        key = jax.random.key(updates)
        return update(agent, SPEC, state, BATCH, 1.0, key, jnp.int32(1), updates - 1)[0]

    for updates in (3, 6):
        chex.assert_trees_all_equal(after(updates)[:2], state[:2])
        assert flat(after(updates).optimizer_state).any()
    assert not flat(after(4).optimizer_state).any()
    bound = np.sqrt(3**0.5 / 5)  # of the initializer, for five inputs
    draws = []
    for updates, network in ((2, 0), (2, 1), (4, 0)):
        old, new = state[network]["params"], after(updates)[network]["params"]
        np.testing.assert_allclose(new["Dense_0"]["bias"], 0.8 * old["Dense_0"]["bias"], rtol=1e-6)
        draws.append((new["Dense_0"]["kernel"] - 0.8 * old["Dense_0"]["kernel"]) / 0.2)
        assert 0.8 * bound < np.abs(draws[-1]).max() < bound
        for layer in ("Dense_1", "Dense_2"):
            assert not new[layer]["bias"].any()
            assert 0 < np.abs(new[layer]["kernel"]).max() < bound
    np.testing.assert_allclose(draws[0], draws[1], atol=1e-5)
    assert np.abs(draws[0] - draws[2]).max() > 0.1


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["Agent.optimizer = @WeightDecay()"], "WeightDecay.optimizer has no default"),
        (
            ["Agent.optimizer = @WeightDecay()", "WeightDecay.optimizer = @Clipped()", "Clipped.optimizer = @Adam()"],
            "bind Clipped.optimizer to @WeightDecay",
        ),
        ([*EVERY_REMEDY, "Clipped.max_norm = 0"], "Clipped.max_norm must be above 0, not 0.0"),
        ([*EVERY_REMEDY, "WeightDecay.decay = -1"], "must be at least 0"),
        ([*EVERY_REMEDY, "ReDo.threshold = 1"], "must be below 1"),
        ([*EVERY_REMEDY, "ReDo.layers = []"], "is empty"),
        ([*EVERY_REMEDY, "ReDo.period_updates = 0"], "from 1 to"),
        ([*EVERY_REMEDY, "ShrinkAndPerturb.shrink = 2"], "must lie in"),
        ([*EVERY_REMEDY, "ShrinkAndPerturb.until_updates = 6"], "until_updates must be at least 8"),
    ],
)  # fmt: skip
def test_a_wrong_setting_is_refused(bindings, message):
    with pytest.raises(UserError, match=message):
        config.load("dqn", bindings=bindings)


SMALL = {
    "Run.alpha": 0.1, "Evaluation.steps": 0, "Probe.states": 16, "Agent.batch_size": 8,
    "MlpTorso.hidden": (8,), "MlpTorso.width": 8, "Online.iteration_steps": 30,
    "Online.warmup_steps": 12, "Online.replay_frames": 200,
}  # fmt: skip


def configured(agent, **run):
    values = SMALL | {f"Run.{name}": value for name, value in run.items()}
    return config.load(agent, ["cartpole.gin"], EVERY_REMEDY, values)


@pytest.mark.parametrize(
    "agent",
    [
        name if name == "dqn_adam" else pytest.param(name, marks=pytest.mark.slow)
        for name in config.AGENTS
    ],
)
def test_a_run_with_every_remedy_is_penalized_and_probed_and_resumes_exactly(
    coherl, tmp_path, agent
):
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    launch.train(configured(agent, iterations=2), whole)
    launch.train(configured(agent, iterations=1), stopped)
    coherl("train", "--base_dir", stopped, "--iterations", 2)
    assert same_arrays(stopped, whole)
    assert metrics(stopped) == metrics(whole)
    assert np.trace(arrays(stopped)["regularizer_state/second_moment"]) == pytest.approx(1, 1e-5)
    last = metrics(whole)[-1]
    for name in ("penalty", "loss/L2Init", "features/recycled_fraction", "d_eff"):
        assert last[name] > 0, name
    probed = json.loads(coherl("probe", whole, "--json").out)
    assert probed.items() <= last.items()
    assert "network_dormant_fraction" in probed


@pytest.mark.slow
def test_packed_runs_with_every_remedy_match_lone_ones(tmp_path):
    runs = {str(seed): configured("iqn", iterations=2, seed=seed) for seed in (0, 1)}
    launch.train_together([(each, tmp_path / "packed" / name) for name, each in runs.items()])
    for name, each in runs.items():
        launch.train(each, tmp_path / name)
        assert_alike(tmp_path / "packed" / name, tmp_path / name)
