"""One update with a user's part, against the same step worked out by hand."""

import dataclasses

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from coherl import agents, config, losses
from coherl.agents import Adam, Agent, MlpTorso, Quantile, RandomShift, Scalar, core
from coherl.backend import compiling
from coherl.batch import Batch, Spec
from coherl.errors import UserError
from coherl.runs import logged

SPEC, KEY, RATE = Spec(3, (5,), "float32", 1), jax.random.key(0), 0.1
PLAIN = Agent(
    head=Scalar("mse"), torso=MlpTorso(4, ()), optimizer=optax.sgd(RATE), regularizer=None, batch_size=16
)  # fmt: skip
_rng = np.random.default_rng(0)
BATCH = Batch(
    np.float32(_rng.normal(2, 1, (16, 5, 1))), np.int32(_rng.integers(3, size=16)), np.float32(_rng.normal(size=16)),
    np.full(16, 0.9, np.float32), np.float32(_rng.normal(-7, 1, (16, 5, 1))),
)  # fmt: skip
update = jax.jit(core.update, static_argnums=(0, 1))


def step(agent=PLAIN, alpha=0.0, updates=0, batch=BATCH, key=KEY, **parts):
    agent = dataclasses.replace(agent, **parts)
    before = core.init(agent, SPEC, KEY, alpha)
    return before, *update(agent, SPEC, before, batch, 1.0, key, 1, updates)


def by_hand(weights, states):
    """The features and the Q-values."""
    hidden, top = weights["Dense_0"], weights["Dense_1"]
    features = jnp.maximum(states[..., 0] @ hidden["kernel"] + hidden["bias"], 0)
    return features, features @ top["kernel"] + top["bias"]


def td_by_hand(weights, target):
    targets = BATCH.reward + BATCH.discount * by_hand(target, BATCH.next_state)[1].max(axis=1)
    return jnp.mean((by_hand(weights, BATCH.state)[1][np.arange(16), BATCH.action] - targets) ** 2)


def assert_close(found, wanted):
    chex.assert_trees_all_close(found, wanted, rtol=1e-4, atol=1e-5)


def test_an_optimizer_is_given_the_weights_and_the_defaults_are_logged():
    before, after, found = step(optimizer=optax.adamw(RATE, eps=1e-3, weight_decay=0.5))
    weights = before.params["params"]
    gradients = jax.grad(td_by_hand)(weights, weights)
    wanted = jax.tree.map(
        lambda w, g: w - RATE * (g / (abs(g) + 1e-3) + 0.5 * w), weights, gradients
    )
    assert_close(after.params["params"], wanted)
    squares = sum((g**2).sum() for g in jax.tree.leaves(gradients))
    wanted = {"gradient_norm": squares**0.5, "mean_q": by_hand(weights, BATCH.state)[1].mean()}
    assert_close(found.scalars, wanted)


def test_several_losses_each_have_their_weight_and_alpha_follows_its_schedule():
    def size(inputs):
        return optax.tree.norm(inputs.params) ** 2

    def predicting(inputs):
        return jnp.mean((nn.Dense(1)(inputs.layers["features"])[:, 0] - inputs.batch.reward) ** 2)

    before, after, found = step(
        alpha=0.5, updates=3, regularizer=losses.LogSumExp(), alpha_schedule=lambda updates: updates / 10,
        losses=((losses.CQL(), 2.0), (size, 0.01), (predicting, 0.3)),
    )  # fmt: skip

    def total(params):
        weights, own = params["params"], params["loss_params"]["predicting"]["Dense_0"]
        features, q_values = by_hand(weights, BATCH.state)
        cql = jnp.mean(jax.nn.logsumexp(q_values, axis=1) - q_values[np.arange(16), BATCH.action])
        squares = sum((leaf**2).sum() for leaf in jax.tree.leaves(weights))
        error = jnp.mean(((features @ own["kernel"] + own["bias"])[:, 0] - BATCH.reward) ** 2)
        mixed = 0.85 * td_by_hand(weights, before.params["params"])
        mixed += 0.15 * jax.nn.logsumexp((features**2).sum(axis=1))
        return mixed + 2 * cql + 0.01 * squares + 0.3 * error

    value, gradients = jax.jit(jax.value_and_grad(total))(before.params)
    assert_close(found.total, value)
    assert_close(after.params, jax.tree.map(lambda w, g: w - RATE * g, before.params, gradients))


@dataclasses.dataclass(frozen=True)
class Normed:
    width: int = 4

    def __call__(self, states, layers):
        x = nn.BatchNorm(use_running_average=not layers.training, momentum=0.9)(states[..., 0])
        return layers.keep("dropped", nn.Dropout(0.5, deterministic=not layers.training)(x))


def test_statistics_follow_the_batchs_states_and_noise_follows_the_key():
    # DR3 sends the next states through the online network too, which must not count.
    agent = dataclasses.replace(PLAIN, torso=Normed(), regularizer=losses.DR3())
    _, after, found = step(agent)
    kept = after.params["batch_stats"]["BatchNorm_0"]
    assert_close(kept["mean"], 0.1 * BATCH.state[..., 0].mean(axis=0))
    assert step(agent)[2].td_loss == found.td_loss != step(agent, key=jax.random.key(1))[2].td_loss
    acting = core.apply(agent, SPEC, after.params, BATCH.state, KEY).layers["dropped"]
    own = after.params["params"]["BatchNorm_0"]
    normed = (BATCH.state[..., 0] - kept["mean"]) / np.sqrt(kept["var"] + 1e-5)
    assert_close(acting, normed * own["scale"] + own["bias"])


def test_the_update_learns_from_the_augmented_batch():
    augmented = step(augmentation=lambda batch, key: batch._replace(reward=batch.reward + 3))
    assert_close(augmented[1], step(batch=BATCH._replace(reward=BATCH.reward + 3))[1])


@dataclasses.dataclass(frozen=True)
class Doubling:
    period_updates: int = 3

    def __call__(self, state, inputs):
        return state._replace(params=jax.tree.map(lambda x: 2 * x, state.params))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_hook_follows_every_so_many_updates(platform):
    agent, (before, plain, _) = dataclasses.replace(PLAIN, hooks=(Doubling(),)), step()
    with compiling.targeting(platform):
        after = jax.jit(lambda n: core.update(agent, SPEC, before, BATCH, 1.0, KEY, 1, n)[0])
        for updates, factor in enumerate([1, 1, 2, 1, 1, 2]):
            assert_close(
                after(updates).params, jax.tree.map(jnp.float32(factor).__mul__, plain.params)
            )


def test_the_users_feature_layer_is_the_one_that_is_penalized_with_any_head():
    def on_sphere(x, width, layers):
        x = nn.Dense(width)(x)
        return 3 * x / jnp.linalg.norm(x, axis=1, keepdims=True)

    iqn = Quantile(online_samples=1, target_samples=2, policy_samples=2)
    for head in (Scalar(), iqn):
        found = step(head=head, feature_layer=on_sphere, regularizer=losses.LogSumExp())[2]
        assert found.penalty == pytest.approx(9 + np.log(16), rel=1e-5)


@dataclasses.dataclass(frozen=True)
class Wrong:
    """Gives `result` of its arguments, in any place."""

    result: object
    width: int = 4
    period_updates: int = 2
    outputs_per_action: int = 1

    def __call__(self, *arguments):
        return self.result(*arguments)

    def td_loss(self, *arguments):
        return self.result(*arguments)

    def q_values(self, values):
        return values[:, :, 0]


WRONG = [
    ("torso", lambda states, layers: states, "returned shape [1, 5, 1], not [1, any]"),
    ("torso", lambda states: states, "It must take (states, layers)"),
    ("torso", lambda states, layers: nn.BatchNorm()(states), "take their mode from layers.training"),
    ("feature_layer", lambda x, width, layers: x, "returned shape [1, 5], not [1, 4]"),
    ("output_layer", lambda x, *_: x, "returned shape [1, 4], not [1, 3, 1]"),
    ("activation", lambda x, layers: x.sum(), "returned shape [], not [1, 4]"),
    ("dense_layer", lambda units, layers: None, "'NoneType' object is not callable"),
    ("dense_layer", lambda units, layers: nn.Dense(9), "returned shape [1, 9], not [1, 4]"),
    ("bootstrap", lambda *_: lambda states, taus: 1 / 0, "test_contracts.py, line"),
    ("optimizer", lambda: optax.GradientTransformation(lambda _: 1 / 0, None), "(ZeroDivisionError"),
    ("head", lambda online, target, batch, key: batch.reward, "did not return the network's outputs"),
    ("head", lambda online, _, batch, key: (0.0, online(batch.state)), "returned shape [], not [16]"),
    ("optimizer", lambda: optax.adam, "returned a function"),
    ("regularizer", lambda inputs: inputs.features, "returned shape [16, 4], not []"),
    ("regularizer", lambda inputs: inputs.layers["conv"].sum(), "(KeyError: 'conv')"),
    ("regularizer", lambda inputs: (0.0, {"each": inputs.actions}), "logs 'each' as shape [16]"),
    ("regularizer", lambda inputs: (0.0, {"mean_q": 0.0}), "Two parts log a value named 'mean_q'"),
    ("regularizer", lambda inputs: (0.0, {"rank": 0.0}), "logs a value named 'rank', as coherl does"),
    ("losses", lambda inputs: None, "returned a NoneType, not []"),
    ("alpha_schedule", lambda updates: jnp.ones(2), "returned shape [2], not []"),
    ("augmentation", lambda batch, key: batch.state, "with another structure"),
    ("augmentation", lambda batch, key: batch._replace(action=batch.reward), "action from int32[16] into float32[16]"),
    ("hooks", lambda state, inputs: state.params, "returned a dict with another structure"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("setting", "result", "fault"), WRONG, ids=[setting for setting, *_ in WRONG]
)
def test_a_wrong_part_is_named_with_what_was_expected(setting, result, fault):
    part = Wrong(result)
    parts = {"regularizer": losses.LogSumExp(), setting: part}
    parts[setting] = {"losses": ((part, 1.0),), "hooks": (part,)}.get(setting, part)
    with pytest.raises(UserError) as refusal:
        logged.require_new(core.scalar_names(dataclasses.replace(PLAIN, **parts), SPEC))
    assert fault in str(refusal.value)
    if "named" not in fault:
        assert ": Wrong " in str(refusal.value)


def check(**parts):
    core.scalar_names(dataclasses.replace(PLAIN, gamma=0.5, **parts), SPEC)


class OwnScalar(Scalar):
    pass


@pytest.mark.parametrize(
    ("broken", "parts"),
    [
        ("coherl.agents.products.dense", {"torso": MlpTorso(3, (2,))}),
        ("coherl.agents.products.dense", {"torso": Wrong(lambda x, layers: layers.dense(2)(x))}),
        ("coherl.losses.td.scalar", {"head": OwnScalar()}),
        ("optax.adam", {"optimizer": Adam()}),
    ],
)
def test_a_bug_of_ours_keeps_its_traceback_even_beneath_a_users_part(monkeypatch, broken, parts):
    monkeypatch.setattr(broken, lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        check(**parts)


def test_a_wrong_shape_from_a_built_in_part_is_our_bug(monkeypatch):
    monkeypatch.setattr("coherl.losses.td.scalar", lambda *_, **__: 0.0)
    with pytest.raises(RuntimeError, match=r"Scalar returned shape \[\], not \[16\]"):
        check()


def test_a_built_in_part_in_the_wrong_place_is_the_users_mistake():
    with pytest.raises(UserError, match=r"Agent\.activation cannot be RandomShift"):
        check(activation=RandomShift())


@pytest.mark.parametrize("given", [each for each in agents.INPUTS if each is not agents.Params])
def test_what_a_part_is_given_is_public_and_has_no_gin_name(given):
    assert given.__name__ in agents.__all__
    with pytest.raises(UserError, match="there is nothing named"):
        config.load(bindings=[f"Agent.activation = @{given.__name__}()"])
