"""The one network: a torso, the feature layer, and an output layer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from coherl.agents import products
from coherl.agents.layers import INITIALIZERS, Activation, DenseLayer, Layers, Record
from coherl.agents.products import Precision
from coherl.agents.torsos import Torso
from coherl.support import contracts
from coherl.support.contracts import Contract, Scalars

FEATURES = "features"  # the feature layer's name

FeatureLayer = Callable[[Array, int, Layers], Array]
OutputLayer = Callable[[Array, int, int, Layers], Array]

_MODES = "; BatchNorm and Dropout take their mode from layers.training"
_TORSO = Contract("Agent.torso", "states, layers", f"[batch, any]{_MODES}")
_FEATURE_LAYER = Contract("Agent.feature_layer", "x, width, layers", f"[rows of x, width]{_MODES}")
_OUTPUT_LAYER = Contract(
    "The output layer",
    "features, actions, outputs_per_action, layers",
    f"[rows of features, actions, outputs_per_action]{_MODES}",
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Outputs:
    """One pass of B states through a network, as `online(states)` and `target(states)` give it to a head.

    Attributes:
        values: [B, actions, N]. An action has one value, the logits of N atoms, or N quantiles.
        features: [B, width] of the feature layer after its activation. For IQN, the mean over `taus`.
        taus: [N] quantile levels that IQN's network was given, or else None.
        layers: [B, ...] activations by name, the features among them.
        scalars: what the network's parts log.
        statistics: Flax's collections after this pass, such as BatchNorm's.
    """

    values: Array
    features: Array
    taus: Array | None
    layers: dict[str, Array] = field(default_factory=dict)
    scalars: Scalars = field(default_factory=dict)
    statistics: dict[str, Any] = field(default_factory=dict)


def plain_features(x: Array, width: int, layers: Layers) -> Array:
    return layers.activate(FEATURES, layers.dense(width)(x))


def plain_outputs(features: Array, actions: int, outputs_per_action: int, layers: Layers) -> Array:
    flat = layers.dense(actions * outputs_per_action)(features)
    return flat.reshape(-1, actions, outputs_per_action)


@dataclass(frozen=True)
class Duelling:
    """A state's value plus each action's centred advantage (Wang et al. 2016). As in Dopamine, they share features."""

    def __call__(
        self, features: Array, actions: int, outputs_per_action: int, layers: Layers
    ) -> Array:
        advantages = plain_outputs(features, actions, outputs_per_action, layers)
        value = layers.dense(outputs_per_action)(features)[:, None]
        return value + (advantages - advantages.mean(axis=1, keepdims=True))


class Network(nn.Module):
    torso: Torso
    num_actions: int
    outputs_per_action: int
    cosines: int  # size of IQN's embedding of tau; 0 for networks that take no taus
    initializer: str
    precision: Precision
    padding: str
    activation: Activation | None
    dense_layer: DenseLayer | None
    feature_layer: FeatureLayer
    output_layer: OutputLayer

    @nn.compact
    def __call__(
        self,
        states: Array,
        taus: Array | None,
        *,
        training: bool = False,
        exploring: bool = False,
        record: Record | None = None,  # an empty one, for a caller that wants to read it afterwards
    ) -> Outputs:
        kernel_init = INITIALIZERS[self.initializer]
        layers = Layers(kernel_init, self.precision, training, exploring, self.activation)
        layers = replace(layers, padding=self.padding, record=record or Record())
        x, of_torso = _TORSO.array(self.torso, states, layers, shape=(len(states), None))
        x = x.astype(jnp.float32)
        if taus is not None:  # one embedding serves the whole batch, which shares its taus
            cosines = jnp.cos(jnp.pi * jnp.arange(1, self.cosines + 1) * taus[:, None])
            by_tau = products.pairwise(x, nn.relu(layers.dense(x.shape[-1])(cosines)))  # [B, N, F]
            layers.record.scaled.append((x, by_tau))
            x = by_tau.reshape(-1, x.shape[-1])
        values, of_top = _top(self, x, replace(layers, dense_layer=self.dense_layer))
        values = values.reshape(len(states), -1, *values.shape[1:]).swapaxes(1, 2)
        # From the embedding on, there is a row for each state and tau.
        by_state = {
            name: rows.reshape(len(states), -1, *rows.shape[1:]).mean(axis=1)
            for name, rows in layers.record.activations.items()
        }
        return Outputs(
            values.reshape(len(states), self.num_actions, -1),
            by_state[FEATURES],
            taus,
            by_state,
            contracts.merged(of_torso, of_top),
        )


def _top(network: Network, x: Array, layers: Layers) -> tuple[Array, Scalars]:
    """The feature layer and the output layer: [rows, A, outputs per action] from `x` [rows, F]."""
    width, shape = network.torso.width, (network.num_actions, network.outputs_per_action)
    features, of_features = _FEATURE_LAYER.array(
        network.feature_layer, x, width, layers, shape=(len(x), width)
    )
    layers.record.activations.pop(FEATURES, None)  # the part may have named another array so
    features = layers.keep(FEATURES, features.astype(jnp.float32))
    # Always float32: the gaps between actions are small beside the values.
    exact = replace(layers, precision="float32")
    if network.initializer == "he":  # its gain makes up for a ReLU, and none follows
        exact = replace(exact, kernel_init=INITIALIZERS["lecun"])
    values, of_outputs = _OUTPUT_LAYER.array(
        network.output_layer, features, *shape, exact, shape=(len(x), *shape)
    )
    return values, contracts.merged(of_features, of_outputs)
