"""L2 towards the initial weights, as one of `Agent.losses`."""

from dataclasses import dataclass
from typing import Any

import optax
from jax import Array

from coherl.losses.penalties import PenaltyInputs, Stateless


@dataclass(frozen=True)
class L2Init:
    """The squared distance of all the network's weights from those that the run started with."""

    def state_from_weights(self, params: Any) -> Any:
        return params

    def advance(self, inputs: PenaltyInputs, initial: Any) -> tuple[Stateless, Any]:
        def distance(inputs: PenaltyInputs) -> Array:
            return optax.tree.norm(optax.tree.sub(inputs.params, initial), squared=True)

        return distance, initial
