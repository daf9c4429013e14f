"""ReDo and dormancy against dopamine-rl's `labs/redo`, on DQN's full network. Run it with `make parity`."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from coherl import agents, cli, remedies, replay
from coherl.agents import core, objective
from coherl.probe import diagnostics
from coherl.training import probing

KEY, SILENT = jax.random.key(0), [1, 2, 5]
LAYERS = {"conv1": "Conv_0", "conv2": "Conv_1", "conv3": "Conv_2", "features": "Dense_0"}


def named(variables):
    """By Dopamine's names."""
    flat = flatten_dict(jax.device_get(variables), sep="/")
    return {name.replace("Dense_1", "final_layer"): array for name, array in flat.items()}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("redo")
    assert (
        cli.main(["collect", "--game", "Breakout", "--steps", "700", "--out", f"{folder}/data"])
        == 0
    )
    data, redo = replay.load(folder / "data"), remedies.ReDo(period_updates=1)
    assert redo.threshold == diagnostics.DORMANT_TAU
    # An update at this learning rate only recycles.
    agent = agents.Agent(agents.Scalar(), optimizer=agents.Adam(0.0), batch_size=512, hooks=(redo,))
    state, probed = core.init(agent, data.spec, KEY, 0.0), probing.choose(data, 512, 512)
    # Among four million draws, one may be 0 by chance.
    params = jax.tree.map(lambda x: np.where(x == 0, np.float32(1e-9), x), state.params)
    for layer in LAYERS.values():
        params["params"][layer]["bias"] += 0.01
        params["params"][layer]["bias"][SILENT] = -100
    state = state._replace(
        params=params, optimizer_state=jax.tree.map(np.ones_like, state.optimizer_state)
    )
    states = data.states(probed.rows)
    batch = objective.blank_batch(agent, data.spec)._replace(state=states)
    after, _ = jax.jit(core.update, static_argnums=(0, 1))(
        agent, data.spec, state, batch, 1.0, KEY, 1
    )
    np.savez(folder / "ours.npz", states=states, threshold=redo.threshold, **named(params))
    peer = Path(__file__).with_name("redo_peer.py")
    subprocess.run([os.environ["DOPAMINE_PYTHON"], peer, folder], check=True)
    return SimpleNamespace(
        before=named(params),
        ours=named(after.params | {"nu": after.optimizer_state[0].nu["params"]}),
        theirs=dict(np.load(folder / "theirs.npz")),
        dormancy=probed.examine(agent, data.spec, params, 1e-5).dormancy,
        q_values=core.apply(agent, data.spec, params, states, None).values[:, :, 0],
    )


def test_dormancy_is_dopamines(both):
    np.testing.assert_allclose(both.q_values, both.theirs["q_before"], atol=1e-6)
    for name, layer in LAYERS.items():
        theirs = both.theirs[f"dead_feature_percentage/{layer}_act"] / 100
        assert both.dormancy[f"{name}/dormant_fraction"] == pytest.approx(theirs)
    theirs = both.theirs["dead_feature_percentage"] / 100
    assert both.dormancy["network_dormant_fraction"] == pytest.approx(theirs)


@pytest.mark.parametrize("layer", [*LAYERS.values(), "final_layer"])
def test_the_same_weights_are_redrawn_and_zeroed(both, layer):
    bias, kernel = (f"params/{layer}/{part}" for part in ("bias", "kernel"))
    np.testing.assert_array_equal(both.ours[bias], both.theirs[bias])
    for is_marked in (
        lambda side: side[kernel] != both.before[kernel],
        lambda side: side[kernel] == 0,
        lambda side: side[f"nu/{layer}/kernel"] == 0,
    ):
        ours, theirs = is_marked(both.ours), is_marked(both.theirs)
        if layer == "Dense_0":
            # Dopamine marks these rows as if the channels came first, and its network puts them last.
            theirs = theirs.reshape(64, 11 * 11, -1).swapaxes(0, 1).reshape(theirs.shape)
        np.testing.assert_array_equal(ours, theirs)


def test_dopamines_order_of_rows_moves_the_values_even_for_units_that_never_fire(both):
    """Which is why coherl departs from it. `tests/remedies` holds ours to no change at all."""
    moved = np.abs(both.theirs["q_silent_only"] - both.theirs["q_before"]).max()
    size = np.abs(both.theirs["q_before"]).max()
    print(f"\nDopamine's recycling moves Q-values of up to {size:.2g} by up to {moved:.2g}.")
    assert moved > 0.01 * size
