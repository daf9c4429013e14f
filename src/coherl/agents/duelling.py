"""Duelling streams (Wang et al. 2016), for `Agent.output_layer`."""

from dataclasses import dataclass

from jax import Array

from coherl.agents.layers import Layers
from coherl.agents.networks import plain_outputs


@dataclass(frozen=True)
class Duelling:
    """A state's value plus each action's centred advantage. As in Dopamine, one feature layer feeds both."""

    def __call__(
        self, features: Array, actions: int, outputs_per_action: int, layers: Layers
    ) -> Array:
        advantages = plain_outputs(features, actions, outputs_per_action, layers)
        value = layers.dense(outputs_per_action)(features)[:, None]
        return value + (advantages - advantages.mean(axis=1, keepdims=True))
