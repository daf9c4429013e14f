"""Gradient clipping, as an `Agent.optimizer` around another."""

from dataclasses import dataclass
from typing import Any

import optax

from coherl.agents import optimizers
from coherl.support import ranges
from coherl.support.contracts import Scalars


@dataclass(frozen=True)
class Clipped:
    """Scales the whole gradient down to a norm of at most `max_norm`, before `optimizer` sees it."""

    optimizer: optimizers.Optimizer  # no default, which would silently replace a preset's RMSProp
    max_norm: float = 10.0

    def __post_init__(self) -> None:
        ranges.above(self, max_norm=0)

    def __call__(self) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(self.max_norm)
        return optax.chain(clip, optimizers.transformation(self.optimizer))

    def scalars(self, state: Any) -> Scalars:
        return optimizers.scalars(self.optimizer, state[1])
