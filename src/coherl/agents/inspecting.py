"""Looking inside a network, for the probe and for `coherl.load`."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from coherl.agents import core
from coherl.agents.definition import Agent, Params
from coherl.backend import compiling
from coherl.batch import Spec
from coherl.errors import require, suggest


class View(NamedTuple):
    q_values: Array  # [B, A]
    layers: dict[str, Array]  # [B, units] for each layer asked for, flattened
    # [B, channels] for every layer: absolute activations, averaged over any positions.
    activity: dict[str, Array]


@compiling.jit(static=3)
def view(agent: Agent, spec: Spec, names: tuple[str, ...], params: Params, states: Array) -> View:
    """In true float32, since an accelerator's default rounding would add rank. IQN's taus are fixed."""
    with jax.default_matmul_precision("highest"):
        outputs = core.apply(replace(agent, precision="float32"), spec, params, states, None)
    count = len(states)
    return View(
        agent.head.q_values(outputs.values),
        {name: outputs.layers[name].reshape(count, -1) for name in names},
        {
            name: jnp.abs(x).reshape(count, -1, x.shape[-1]).mean(axis=1)
            for name, x in outputs.layers.items()
            if x.ndim > 1
        },
    )


def units(agent: Agent, spec: Spec, layer: str) -> int:
    """How many numbers a layer has for one state. Refuses a name that the network lacks."""
    return units_among(core.network_shapes(agent, spec).layers, layer)


def units_among(layers: dict[str, tuple[int, ...]], layer: str) -> int:
    require(
        layer in layers,
        f"The network has no layer {layer!r}.{suggest(str(layer), layers)} It has {', '.join(layers)}.",
    )
    return math.prod(layers[layer])
