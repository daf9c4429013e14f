"""Small checkpoints from tests/fixtures/make_dopamine_checkpoints.py. `make parity` covers the full networks."""

import gzip
import json
import pickle
import re
import shutil

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from fixtures.make_dopamine_checkpoints import STATES

from coherl import config, envs, games, probe, replay
from coherl.agents import core
from coherl.dopamine import checkpoints
from coherl.errors import UserError
from coherl.gin_text import syntax
from coherl.training import parents, saved

from support import DOPAMINE, FIXTURES

NETWORK = ("--gin_files", "tiny_network.gin")
SHORT = (*NETWORK, "--gin_bindings", "Runner.max_steps_per_episode = 25", "--json")


def dopamine_run(folder, name="dqn_adam", numbers=(1,), sentinels=True):
    (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    for number in numbers:
        content = gzip.decompress((DOPAMINE / "checkpoints" / f"{name}.gz").read_bytes())
        (folder / "checkpoints" / f"ckpt.{number}").write_bytes(content)
        if sentinels:
            (folder / "checkpoints" / f"sentinel_checkpoint_complete.{number}").write_text("done")
    return folder


def layer(inputs, outputs, value=0.0):
    return {
        "kernel": np.full((inputs, outputs), value, np.float32),
        "bias": np.zeros(outputs, np.float32),
    }


@pytest.mark.parametrize("name", ["dqn_adam", "rainbow", "iqn", "dqn_2021"])
def test_the_same_q_values_as_the_writers_own_network(tmp_path, name):
    gin = syntax.read(["tiny_network.gin"], ["JaxImplicitQuantileAgent.num_quantile_samples = 32"])
    run = saved.open_run(dopamine_run(tmp_path, name), game="Breakout", gin=gin)
    values = core.apply(run.settings.agent, run.spec, run.params, STATES, None).values
    expected = np.load(DOPAMINE / "checkpoints" / f"{name}.npy")
    np.testing.assert_allclose(
        run.settings.agent.head.q_values(values), expected, rtol=0, atol=2e-6
    )


def test_layers_from_before_linen_are_named_as_flax_converts_them(tmp_path):
    old = {
        name: layer(1, 1, value)
        for value, name in enumerate(["Dense_10", "Conv_0", "Dense_9", "Conv_1"])
    }
    (tmp_path / "ckpt.3").write_bytes(pickle.dumps({"online_params": old}))
    found = checkpoints.read(tmp_path)
    assert found.iteration == 3
    values = {name: layer["kernel"].item() for name, layer in found.layers.items()}
    assert values == {"Conv_0": 1, "Conv_1": 3, "Dense_0": 2, "Dense_1": 0}


@pytest.mark.parametrize(
    ("preset", "kind", "sizes"),
    [
        ("qr_dqn", "Dense", [800]),
        ("full_rainbow", "NoisyNetwork", [204, 51]),
        ("drq_eps", "Dense", [4, 1]),
    ],
)
def test_the_later_agents_are_told_by_their_layers(tmp_path, preset, kind, sizes):
    checkpoint(tmp_path, kind, sizes, steps=250_000, updates=57_500)
    found = saved.open_run(tmp_path, game="Breakout", gin=syntax.read_file(NETWORK[1]))
    wanted = config.load(preset, NETWORK[1:]).settings.agent
    assert found.settings.agent.network(found.spec) == wanted.network(found.spec)


def checkpoint(folder, kind, sizes, steps, updates):
    layers = [layer(64, 16), *(layer(16, size) for size in sizes)]
    if kind == "NoisyNetwork":
        layers = [
            {f"{part}_{end}": array for part, array in each.items() for end in ("mu", "sigma")}
            for each in layers
        ]
    params = {"params": {f"{kind}_{number}": each for number, each in enumerate(layers)}}
    adam = optax.ScaleByAdamState(np.int32(updates), params, params), optax.EmptyState()
    bundle = {"online_params": params, "training_steps": steps, "optimizer_state": adam}
    (folder / "ckpt.0").write_bytes(pickle.dumps(bundle))
    return folder


DER, DRQ, DQN = ("NoisyNetwork", [204, 51]), ("Dense", [4, 1]), ("Dense", [4])


@pytest.mark.parametrize(
    ("network", "steps", "updates", "bindings", "sticky_and_noops"),
    [
        (DER, 100_000, 98_430, [], (0, 30)),
        (DER, 250_000, 57_500, [], (0.25, 0)),  # full Rainbow
        (DER, 500, 0, [], None),
        (DRQ, 100_000, 98_430, [], None),
        (DRQ, 100_000, 98_430, ["include 'atari_100k_protocol.gin'"], (0, 30)),
        (DRQ, 100_000, 98_430, ["create_atari_environment.sticky_actions = True"], (0.25, 0)),
        (DQN, 100_000, 8 * 98_430, [], None),  # as overtrained Rainbow updates
        (DQN, 100_000, 20_000, [], (0.25, 0)),
        (DQN, 62_500, 62_500, [], (0.25, 0)),  # offline
    ],
)
def test_a_checkpoint_is_played_under_its_own_protocol_or_not_at_all(
    tmp_path, network, steps, updates, bindings, sticky_and_noops
):
    gin = syntax.read(NETWORK[1:], bindings)
    run = saved.open_run(checkpoint(tmp_path, *network, steps, updates), game="Breakout", gin=gin)
    if sticky_and_noops:
        assert (run.environment().sticky, run.environment().noop_frames) == sticky_and_noops
    else:
        with pytest.raises(UserError, match=r"--gin_files .* or bind Environment\.sticky"):
            run.environment()


@pytest.mark.parametrize("game", ["Asteroids", "Skiing"])  # a very dark and a very bright one
def test_a_network_that_took_raw_pixels_is_told_by_adams_state_and_scaled(tmp_path, game):
    frames = np.moveaxis(envs.make(game).reset(seed=0)[0], 1, -1).astype(np.float32)
    convolution = nn.Conv(4, (8, 8), 4)
    params = convolution.init(jax.random.key(0), frames)["params"]
    weights = np.random.default_rng(0).normal(size=(21, 21, 4))
    for pixels in (frames, frames / 255):

        def output(params, pixels=pixels):
            return convolution.apply({"params": params}, pixels)

        named = {"params": {"Conv_0": params}}
        grads = jax.grad(lambda named: (weights * output(named["params"]["Conv_0"])).sum())(named)
        _, state = optax.adam(1).update(grads, optax.adam(1).init(named))
        bundle = {"online_params": named, "optimizer_state": state}
        (tmp_path / "ckpt.0").write_bytes(pickle.dumps(bundle))
        ours = output(checkpoints.read(tmp_path).layers["Conv_0"], frames / 255)
        np.testing.assert_allclose(ours, output(params), atol=1e-3)


def test_the_authors_file_means_raw_pixels_unless_the_checkpoint_says_otherwise(tmp_path):
    small = "NatureTorso.width = 2", "Agent.torso = @NatureTorso()", "Quantile.cosines = 1"
    agent = config.load("iqn", bindings=small).settings.agent
    shapes = core.network_shapes(agent, games.spec("Pong")).params
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), shapes)
    theirs = "import generalization_representations_rl_aistats22.offline_rl.fixed_replay"
    gin = syntax.read([], [theirs, "create_agent.agent_name = 'jax_implicit_quantile'", *small])

    def first_kernel(gin, **more):
        (tmp_path / "ckpt.0").write_bytes(pickle.dumps({"online_params": params, **more}))
        return saved.open_run(tmp_path, game="Pong", gin=gin).params["params"]["Conv_0"]["kernel"]

    assert (first_kernel(gin).min(), first_kernel(gin[1:]).max()) == (255, 1)
    with pytest.raises(UserError, match="was trained on pixels divided by 255"):
        first_kernel(gin, optimizer_state=((9, params, params),))


def test_a_run_starts_from_a_checkpoint_only_with_its_head(tmp_path):
    parent = f"Run.init_from = '{dopamine_run(tmp_path, 'rainbow')}'"

    def start(*bindings):
        loaded = config.load("rainbow", NETWORK[1:], [parent, *bindings])
        return parents.read(loaded, games.spec("Breakout"))

    start()
    start("create_agent.agent_name = 'jax_rainbow'", "JaxRainbowAgent.vmax = 20")
    others = "Agent.head = @HLGauss()", "Agent.head = @FixedQuantile()\nFixedQuantile.atoms = 51"
    for other in ("Categorical.v_max = 20", *others):
        with pytest.raises(UserError, match="Dopamine's head"):
            start(other)


def test_a_run_does_not_start_from_der_with_sticky_actions_unasked(tmp_path):
    parent = f"Run.init_from = '{checkpoint(tmp_path, *DER, 100_000, 98_430)}'"

    def start(preset, *bindings):
        parents.read(config.load(preset, NETWORK[1:], [parent, *bindings]), games.spec("Breakout"))

    start("der")
    start("full_rainbow", "Environment.sticky = 0.25")
    with pytest.raises(UserError, match=r"atari_100k_protocol\.gin"):
        start("full_rainbow")


def test_the_newest_finished_checkpoint_is_taken(tmp_path):
    dopamine_run(tmp_path, numbers=(9, 11), sentinels=False)
    assert checkpoints.read(tmp_path).path.name == "ckpt.11"
    dopamine_run(tmp_path, numbers=(9, 10))
    assert checkpoints.read(tmp_path / "checkpoints").path.name == "ckpt.10"
    assert checkpoints.read(tmp_path, 9).path.name == "ckpt.9"


@pytest.mark.parametrize("part", ["", "checkpoints", "checkpoints/ckpt.1"])
def test_eval(coherl, tmp_path, part):
    output = coherl(
        "eval", dopamine_run(tmp_path / "dqn_breakout_3") / part, "--episodes", 2, *SHORT
    )
    result = json.loads(output.out)
    assert (result["game"], result["iteration"], result["lengths"]) == ("Breakout", 1, [25, 25])
    assert "JaxDQNAgent on Breakout" in output.err


def test_the_probe_measures_the_hidden_layer(coherl, tmp_path, breakout):
    file = dopamine_run(tmp_path) / "checkpoints" / "ckpt.1"
    result = json.loads(coherl("probe", file, "--data", breakout, *SHORT).out)
    data, hidden = (
        replay.load(breakout),
        pickle.loads(file.read_bytes())["online_params"]["params"]["Dense_0"],
    )
    pixels = data.states(data.state_rows())[:, ::21, ::21].reshape(-1, 64) / np.float32(255)
    expected = probe.effective_dimension(
        np.maximum(pixels @ np.array(hidden["kernel"]) + np.array(hidden["bias"]), 0)
    )
    assert (result["states"], result["rank"]) == (1500, expected.rank)
    assert result["d_eff"] == pytest.approx(expected.d_eff, rel=1e-3)


def test_without_data_the_probe_plays(coherl, tmp_path):
    output = coherl("probe", dopamine_run(tmp_path), "--game", "Breakout", "--states", 60, *SHORT)
    assert json.loads(output.out)["states"] == 60
    assert "the same for every run of Breakout" in output.err


def test_the_game_is_read_from_a_replay_of_2021(coherl, tmp_path):
    shutil.copytree(DOPAMINE / "replay_logs", tmp_path / "checkpoints")
    run = dopamine_run(tmp_path, "dqn_2021", numbers=(2,))
    assert json.loads(coherl("eval", run, "--episodes", 1, *SHORT).out)["game"] == "Breakout"


@pytest.mark.parametrize(
    ("folder", "flags", "message"),
    [
        ("le_lan_et_al", [], "Add --game"),
        (
            "Atlantis",
            ["--gin_bindings", "create_atari_environment.game_name = 'Breakout'"],
            "its path says Atlantis",
        ),
        ("run", ["--game", "Pong"], "fits no .* for Pong"),
        ("Breakout", ["--gin_bindings", "create_agent.agent_name = 'jax_rainbow'"], "fits no"),
        ("Breakout", ["--iteration", 5], r"only \[1\]"),
    ],
)
def test_what_does_not_fit_is_refused(coherl, tmp_path, folder, flags, message):
    assert re.search(
        message, coherl("eval", dopamine_run(tmp_path / folder), *NETWORK, *flags, status=2).err
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"state": np.zeros(3), "training_steps": 1}), "TensorFlow"),
        (
            pickle.dumps({"online_params": {"params": {"encoder": {"Conv_0": layer(1, 1)}}}}),
            "a network other than",
        ),
        (
            pickle.dumps(
                {"online_params": {"Dense_0": layer(64, 16, np.nan), "Dense_1": layer(16, 4)}}
            ),
            "NaN",
        ),
        (pickle.dumps({"online_params": {"Dense_0": layer(64, 16)}})[:-50], "cut off"),
        (b"", "cut off"),
    ],
    ids=["tensorflow", "nested", "diverged", "cut", "empty"],
)
@pytest.mark.parametrize("command", ["eval", "probe"])
def test_other_files_are_refused(coherl, tmp_path, command, content, message):
    (tmp_path / "ckpt.0").write_bytes(content)
    assert (
        message
        in coherl(command, tmp_path / "ckpt.0", "--game", "Breakout", *NETWORK, status=2).err
    )


def test_our_own_runs_take_no_other_settings(coherl, tmp_path):
    shutil.copytree(FIXTURES / "released" / "cccc799" / "offline", tmp_path, dirs_exist_ok=True)
    assert "bears on" in coherl("eval", tmp_path, *NETWORK, status=2).err
    assert "its own config.gin" in coherl("probe", tmp_path, *NETWORK, status=2).err
    assert (
        "trained on Breakout, not Pong" in coherl("probe", tmp_path, "--game", "Pong", status=2).err
    )
