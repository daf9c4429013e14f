"""Dopamine's side of `test_redo.py`. It runs in Dopamine's environment: python redo_peer.py FOLDER

FOLDER holds `ours.npz`, with states and weights. Dopamine's ReDo counts and recycles the dormant
units of those weights, and the results go to `theirs.npz`.
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import dopamine_speed

dopamine_speed.apply_workarounds()

import flax  # noqa: E402
import jax  # noqa: E402
import optax  # noqa: E402
from dopamine.labs.redo import networks, weight_recyclers  # noqa: E402
from flax.traverse_util import flatten_dict, unflatten_dict  # noqa: E402


def main(folder):
    ours = dict(np.load(folder / "ours.npz"))
    states, threshold = ours.pop("states"), float(ours.pop("threshold"))
    params = flax.core.freeze(unflatten_dict(ours, sep="/"))
    network = networks.ScalableNatureDQNNetwork(num_actions=len(ours["params/final_layer/bias"]))
    network.init(jax.random.key(0), states[0])  # which lists its layers
    recycler = weight_recyclers.NeuronRecycler(
        network.layer_names, dead_neurons_threshold=threshold
    )

    def run(params):
        def is_kept(layer, _):
            return layer.name is not None and layer.name.endswith("_act")

        return jax.vmap(lambda x: network.apply(params, x, capture_intermediates=is_kept))(states)

    before, kept = run(params)
    results = recycler.log_dead_neurons_count(kept["intermediates"])
    moments = jax.tree.map(jax.numpy.ones_like, optax.adam(1.0).init(params))
    arguments = kept["intermediates"], params, jax.random.key(1), moments
    params, moments = recycler.update_weights(*arguments)
    recycler.dead_neurons_threshold = 0.0
    silent_only, _ = recycler.update_weights(*arguments)
    results |= {"q_before": before.q_values, "q_silent_only": run(silent_only)[0].q_values}
    results |= flatten_dict(params, sep="/")
    results |= flatten_dict({"nu": flax.core.unfreeze(moments[0].nu)["params"]}, sep="/")
    np.savez(folder / "theirs.npz", **results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
