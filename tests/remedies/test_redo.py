"""ReDo, on networks in which chosen units never fire."""

import dataclasses
import functools
import itertools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from coherl import agents, remedies
from coherl.agents import core, optimizers, wiring
from coherl.agents.hooks import HookInputs
from coherl.agents.wiring import Wiring
from coherl.batch import Spec
from coherl.errors import UserError

SPEC = Spec(3, frame_shape=(12, 12), stack=2)  # NatureTorso ends on 2 x 2 positions
STATES = np.random.default_rng(0).integers(256, size=(64, *SPEC.state_shape), dtype=np.uint8)
SILENT = [1, 2, 5]  # in every layer
DQN = agents.Agent(head=agents.Scalar(), torso=agents.NatureTorso(width=16))
IQN = dataclasses.replace(DQN, head=agents.Quantile(4, 4, 4, cosines=8))
RAINBOW = agents.Agent(
    agents.Categorical(5),
    agents.GridTorso(width=16),
    dense_layer=agents.Noisy(),
    output_layer=agents.Duelling(),
)
IMPALA = dataclasses.replace(DQN, torso=agents.ImpalaTorso(16, channels=(8, 8), blocks=1))
NORMED = dataclasses.replace(DQN, activation=remedies.LayerNorm())


@dataclasses.dataclass(frozen=True)
class Torso:
    body: object
    width: int = 16

    def __call__(self, states, layers):
        return self.body(states / 255, layers).reshape(len(states), -1)


def conv(name, x, layers):
    return layers.activate(name, layers.conv(8, 3)(x))


def residual(x, layers):
    x = conv("skipping", x, layers)
    return layers.activate("sum", x + layers.conv(8, 3)(conv("inner", x, layers)))


def shared(x, layers):
    layer = layers.conv(2, 3)
    return layers.activate("second", layer(layers.activate("first", layer(x))))


def with_torso(body):
    return dataclasses.replace(DQN, torso=Torso(body))


def wired(agent):
    return wiring.find(agent.network(SPEC), agent.head, SPEC)


def drawn(agent, seed):
    """Random variables, made without compiling. A kernel keeps the size of its inputs."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        if leaf.ndim == 1:
            return np.float32(rng.uniform(0.2, 0.6, leaf.shape))
        return np.float32(rng.normal(size=leaf.shape) / np.sqrt(leaf.size / leaf.shape[-1]))

    return jax.tree.map_with_path(draw, core.network_shapes(agent, SPEC).params)


def silenced(agent, layers):
    params = drawn(agent, 0)
    for layer in layers:
        params["params"][layer]["bias"][SILENT] = -1000
    return params


@functools.partial(jax.jit, static_argnums=0)
def outputs_of(agent, params):
    """With the same noise each time, where there is any."""
    return core.apply(agent, SPEC, params, STATES, None, exploring=True)


def recycled(agent, params, redo=remedies.ReDo(threshold=0.0)):  # noqa: B008
    """The state after ReDo, and what it logs. Every entry of the optimizer's state was 7."""
    optimizer = optimizers.transformation(agent.optimizer)

    @jax.jit
    def run(params, fresh, layers):
        moments = jax.tree.map(lambda x: jnp.full_like(x, 7), optimizer.init(params))
        state = agents.TrainState(params, params, moments, 0.0)
        fresh = state._replace(params=fresh)
        return redo(state, HookInputs(fresh, None, layers, wired(agent), optimizer, 1, None))

    return jax.device_get(run(params, drawn(agent, 1), outputs_of(agent, params).layers))


def never_firing(outputs):
    layers = jax.device_get(outputs.layers)
    return {name: ~x.reshape(-1, x.shape[-1]).any(axis=0) for name, x in layers.items()}


CONVOLUTIONS = ["Conv_0", "Conv_1", "Conv_2"]
NETWORKS = {
    "flattening": (DQN, [*CONVOLUTIONS, "Dense_0"]),
    "embedding": (IQN, [*CONVOLUTIONS, "Dense_1"]),
    "noisy and duelling": (RAINBOW, ["Conv_0", "NoisyDense_0"]),
    "residual": (IMPALA, ["Conv_1", "Conv_4", "Dense_0"]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_recycling_units_that_never_fire_keeps_every_value_and_wakes_them(name):
    agent, layers = NETWORKS[name]
    params = silenced(agent, layers)
    state, logged = recycled(agent, params)
    before, after = outputs_of(agent, params), outputs_of(agent, state.params)
    assert np.ptp(before.values, axis=0).min() > 1e-3  # the values depend on the state
    np.testing.assert_array_equal(after.values, before.values)
    assert len(logged) == len(layers)
    for layer in wired(agent):
        was, is_now = never_firing(before)[layer], never_firing(after)[layer]
        assert was[SILENT].all()
        assert is_now.sum() < was.sum()
        assert logged[f"{layer}/recycled_fraction"] == was.mean()
    chex.assert_trees_all_equal(state.target_params, params)


@pytest.mark.parametrize(
    "optimizer",
    [
        remedies.Clipped(remedies.WeightDecay(agents.RMSProp())),
        optax.masked(optax.adam(1.0), lambda params: jax.tree.map(lambda x: x.ndim > 1, params)),
    ],
)
def test_just_the_weights_of_dormant_units_and_their_moments_change(optimizer):
    agent = dataclasses.replace(DQN, optimizer=optimizer)
    params, fresh = silenced(DQN, ["Conv_2"]), drawn(DQN, 1)["params"]
    params["params"]["Conv_2"]["bias"][7] = -0.55  # which fires, but faintly
    activity = np.mean(outputs_of(DQN, params).layers["conv3"], axis=(0, 1, 2))
    threshold = float(np.sort(activity[activity > 0])[:2].mean() / activity.mean())
    dormant = np.flatnonzero(activity / activity.mean() <= threshold)
    assert len(dormant) == np.sum(activity == 0) + 1

    state, _ = recycled(agent, params, remedies.ReDo(threshold=threshold, layers=("conv3",)))
    expected = jax.tree.map(np.copy, params)
    for unit in dormant:
        for name in ("kernel", "bias"):
            expected["params"]["Conv_2"][name][..., unit] = fresh["Conv_2"][name][..., unit]
        for row, column in itertools.product(range(2), range(2)):
            expected["params"]["Dense_0"]["kernel"][(row * 2 + column) * 64 + unit] = 0
    chex.assert_trees_all_equal(state.params, expected)
    for moment in ("mu", "nu"):
        found = optax.tree.get(state.optimizer_state, moment)["params"]
        for layer, arrays in expected["params"].items():
            is_same = arrays["kernel"] == params["params"][layer]["kernel"]
            np.testing.assert_array_equal(found[layer]["kernel"], 7 * is_same)


def test_layer_norm_gets_a_new_scale_and_offset_for_each_recycled_unit():
    norms = [f"LayerNorm_{number}" for number in range(4)]
    params, fresh = silenced(NORMED, norms), drawn(NORMED, 1)["params"]
    state, _ = recycled(NORMED, params)
    was, is_now = (never_firing(outputs_of(NORMED, each)) for each in (params, state.params))
    for layer, norm in zip(("conv1", "conv2", "conv3", "features"), norms, strict=True):
        assert is_now[layer].sum() < was[layer].sum()
        for name, new in state.params["params"][norm].items():
            old = params["params"][norm][name]
            np.testing.assert_array_equal(new, np.where(was[layer], fresh[norm][name], old))
    # The new units are unread. They reach the values only through their layer's mean and variance.
    values = outputs_of(NORMED, state.params).values
    for norm in norms:
        state.params["params"][norm]["bias"] = state.params["params"][norm]["bias"].copy()
        state.params["params"][norm]["bias"][SILENT] = 1000
    np.testing.assert_array_equal(outputs_of(NORMED, state.params).values, values)


def test_the_wiring_passes_iqns_embedding_and_names_the_normalizers():
    found = wired(dataclasses.replace(IQN, activation=remedies.LayerNorm(), precision="bfloat16"))
    assert list(found) == ["conv1", "conv2", "conv3", "features"]
    assert found["conv3"] == Wiring(("Conv_2",), (("Dense_1",),), (("LayerNorm_2",),))
    assert found["features"] == Wiring(("Dense_1",), (("Dense_2",),), (("LayerNorm_3",),))


@pytest.mark.parametrize(
    ("body", "usable"),
    [
        (residual, {"inner"}),
        (shared, set()),
        (lambda x, layers: nn.max_pool(conv("a", x, layers), (2, 2)), {"a"}),
        (lambda x, layers: conv("a", x, layers).transpose(0, 3, 1, 2), set()),
        (lambda x, layers: jnp.concatenate([conv("a", x, layers), x], axis=3), set()),
        (lambda x, layers: nn.LayerNorm()(conv("a", x, layers)), set()),
        (lambda x, layers: nn.Conv(8, 3, feature_group_count=8)(conv("a", x, layers)), set()),
        (lambda x, layers: layers.keep("a", nn.relu(layers.conv(8, 3)(x))), set()),
    ],
)
def test_only_units_with_weights_of_their_own_are_wired(body, usable):
    assert wired(with_torso(body)).keys() == {*usable, "features"}


def test_layers_that_cannot_be_recycled_are_told_of_or_refused(capsys):
    def check(agent, **settings):
        core.scalar_names(dataclasses.replace(agent, hooks=(remedies.ReDo(**settings),)), SPEC)

    agent = with_torso(lambda x, layers: layers.keep("pixels", x))
    check(agent)
    assert capsys.readouterr().err.count("ReDo leaves out pixels,") == 1
    with pytest.raises(UserError, match=r"(?s)'pixels' have no weights of their own.*: features"):
        check(agent, layers=("pixels",))
    with pytest.raises(UserError, match=r"no layer 'feature'. Did you mean features"):
        check(agent, layers=("feature",))
    bare = dataclasses.replace(agent, feature_layer=lambda x, width, layers: nn.Dense(width)(x))
    with pytest.raises(UserError, match="can be used: none"):
        check(bare)
