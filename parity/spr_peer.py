"""Dopamine's side of test_spr.py. It runs in Dopamine's environment: python spr_peer.py FOLDER"""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import dopamine_speed

folder, optimizer = Path(sys.argv[1]), optax.sgd(1.0)
given = np.load(folder / "ours.npz")
like, train = dopamine_speed.spr(4, optimizer)
names = flatten_dict(like, sep="/")
online, target = (
    unflatten_dict({name: given[f"{network}/{name}"] for name in names}, sep="/")
    for network in ("online", "target")
)


def noise(_, shape):
    rows, columns = shape
    return given["noise"][None, -columns:] if rows == 1 else given["noise"][:rows, None]


fields = "states", "actions", "next_states", "rewards", "terminals", "valid", "weights"
layer = "dopamine.labs.atari_100k.spr_networks.NoisyNetwork"
with mock.patch(f"{layer}.sample_noise", staticmethod(noise)):
    arrays = [given[field] for field in fields]
    _, after, total, td, spr, _ = train(online, target, optimizer.init(online), arrays)
np.savez(folder / "theirs.npz", total=total, td=td, spr=spr, **flatten_dict(after, sep="/"))
