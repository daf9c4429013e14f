"""Decoupled weight decay, as an `Agent.optimizer` around another."""

from dataclasses import dataclass
from typing import Any

import jax
import optax

from coherl.agents import optimizers
from coherl.errors import require
from coherl.support import contracts, ranges
from coherl.support.contracts import Scalars


@dataclass(frozen=True)
class WeightDecay:
    """Each update also takes `learning_rate * decay` of each kernel away. Around Adam, it is AdamW."""

    optimizer: optimizers.Optimizer  # no default, which would silently replace a preset's RMSProp
    decay: float = 0.1

    def __post_init__(self) -> None:
        ranges.at_least(self, decay=0)
        require(
            isinstance(getattr(self.optimizer, "learning_rate", None), int | float),
            f"WeightDecay.optimizer needs a number named learning_rate, and {contracts.name_of(self.optimizer)} has "
            "none.\nBind it to @Adam() or @RMSProp(). To clip too, bind Clipped.optimizer to @WeightDecay().",
        )

    def __call__(self) -> optax.GradientTransformation:
        inner: Any = self.optimizer
        # It comes after the optimizer, whose steps already point downhill.
        decay = optax.add_decayed_weights(-inner.learning_rate * self.decay, _are_kernels)
        return optax.chain(optimizers.transformation(inner), decay)

    def scalars(self, state: Any) -> Scalars:
        return optimizers.scalars(self.optimizer, state[0])


def _are_kernels(params: optax.Params) -> Any:
    """Biases and LayerNorm's scales are left alone."""
    return jax.tree.map(lambda weights: weights.ndim > 1, params)
