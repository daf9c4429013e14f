"""A network's layers: their dormant shares, against a count unit by unit, and their rank."""

import jax
import numpy as np

from coherl import agents, replay
from coherl.agents import core
from coherl.settings import Probe
from coherl.training import probing


def test_dormancy_counts_channels_on_every_state_once_and_pools_the_units(breakout):
    class Torso:
        width = 8

        def __call__(self, states, layers):
            x = layers.activate("conv", layers.conv(24, 4, 4)(states[:, 52::2, ::4] / 255))
            return x.reshape(len(x), -1)

    data = replay.load(breakout)
    agent = agents.Agent(head=agents.Scalar(), torso=Torso())
    rng, like = np.random.default_rng(0), core.network_shapes(agent, data.spec).params
    params = jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape)), like)
    states = probing.choose(data, 150, 8)  # so the second batch is mostly padding
    found = states.examine(agent, data.spec, params, 1e-5)

    layers = core.apply(agent, data.spec, params, data.states(states.rows), None).layers
    counts, faint = {}, 0
    for name, x in jax.device_get(layers).items():
        sizes = np.array([np.abs(x[..., unit]).mean() for unit in range(x.shape[-1])])
        counts[name] = np.sum(sizes / (sizes.mean() + 1e-9) <= 0.025)  # as Dopamine scores them
        faint += counts[name] - np.sum(sizes == 0)
    assert faint
    assert counts["conv"] / 24 != counts["features"] / 8  # or averaging the layers would pass too
    assert found.dormancy == {
        "conv/dormant_fraction": counts["conv"] / 24,
        "features/dormant_fraction": counts["features"] / 8,
        "network_dormant_fraction": (counts["conv"] + counts["features"]) / 32,
    }
    assert found.result.dormant_fraction == counts["features"] / 8


def test_a_network_in_bfloat16_has_its_true_rank(breakout):
    rng = np.random.default_rng(0)
    mixing = np.float32(rng.random((16 * 84, 3)) ** 8 @ rng.random((3, 12)) ** 4)

    class Torso:
        width = 8

        def __call__(self, states, layers):
            x = states[:, 64:80, :, 0].reshape(len(states), -1) / 255 @ mixing
            layers.activate("own", x.astype("bfloat16"))  # whatever Agent.precision says
            return x

    data = replay.load(breakout)
    agent = agents.Agent(head=agents.Scalar(), torso=Torso(), precision="bfloat16")
    like = core.network_shapes(agent, data.spec).params
    # Positive weights keep every ReLU open, and a bias of 0 adds no direction.
    params = jax.tree.map(lambda x: np.float32(rng.random(x.shape) * (x.ndim > 1)), like)
    states, cutoff = probing.choose(data, 128, 12), Probe().cutoff
    features = states.examine(agent, data.spec, params, cutoff).result
    assert (features.rank, features.cutoff) == (3, 1e-5)
    own = states.examine(agent, data.spec, params, cutoff, "own").result
    assert (own.rank, own.precision) == (3, "bfloat16")
