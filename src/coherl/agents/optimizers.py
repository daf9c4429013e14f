"""Optimizer settings as frozen values, and the step that any optimizer takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import optax
from jax import Array

from coherl.agents import products
from coherl.support import contracts, ranges
from coherl.support.contracts import Contract, Scalars

# The second is for gin's `@optax.adamw()`.
Optimizer: TypeAlias = Callable[[], optax.GradientTransformation] | optax.GradientTransformation

_OPTIMIZER = Contract("Agent.optimizer", "", "an optax optimizer")


@dataclass(frozen=True)
class Adam:
    learning_rate: float = 5e-5
    eps: float = 3.125e-4  # outside the root
    beta1: float = 0.9
    beta2: float = 0.999

    def __post_init__(self) -> None:
        ranges.at_least(self, learning_rate=0, beta1=0, beta2=0)
        ranges.below(self, beta1=1, beta2=1)
        ranges.above(self, eps=0)

    def __call__(self) -> optax.GradientTransformation:
        return optax.adam(self.learning_rate, self.beta1, self.beta2, self.eps)


@dataclass(frozen=True)
class RAdam:
    """Adam whose first steps are rectified, in place of a warm-up (Liu et al. 2020)."""

    learning_rate: float = 2.5e-4
    eps: float = 1e-8  # outside the root
    decay_updates: int | None = None  # over which the rate falls linearly to 0

    def __post_init__(self) -> None:
        ranges.at_least(self, learning_rate=0, decay_updates=1)
        ranges.above(self, eps=0)

    def __call__(self) -> optax.GradientTransformation:
        falling = optax.linear_schedule(self.learning_rate, 0, self.decay_updates or 1)
        return optax.radam(falling if self.decay_updates else self.learning_rate, eps=self.eps)


@dataclass(frozen=True)
class RMSProp:
    learning_rate: float = 2.5e-4
    eps: float = 1e-5  # inside the root
    decay: float = 0.95
    centered: bool = True

    def __post_init__(self) -> None:
        ranges.at_least(self, learning_rate=0, decay=0)
        ranges.below(self, decay=1)
        ranges.above(self, eps=0)

    def __call__(self) -> optax.GradientTransformation:
        return optax.rmsprop(self.learning_rate, self.decay, self.eps, centered=self.centered)


def transformation(optimizer: Optimizer) -> optax.GradientTransformation:
    if isinstance(optimizer, optax.GradientTransformation):
        return optimizer
    made, _ = _OPTIMIZER.call(optimizer)
    if not isinstance(made, optax.GradientTransformation):
        _OPTIMIZER.refuse(optimizer, f"returned a {type(made).__name__}")
    return made


def initial_state(optimizer: Optimizer, params: optax.Params) -> optax.OptState:
    return _OPTIMIZER.run(optimizer, transformation(optimizer).init, params)


def scalars(optimizer: Optimizer, state: optax.OptState) -> Scalars:
    """What an optimizer logs of its state, if anything."""
    if not hasattr(optimizer, "scalars"):
        return {}
    return _OPTIMIZER.scalars(optimizer, _OPTIMIZER.run(optimizer, optimizer.scalars, state))


def step(
    optimizer: Optimizer,
    params: optax.Params,
    state: optax.OptState,
    gradients: optax.Params,
    value: Array,
    loss: Callable[[optax.Params], tuple[Array, Any]],
) -> tuple[optax.Params, optax.OptState, Scalars]:
    """The next parameters and state, and what to log. A few optimizers need the `loss` or its `value`."""
    update = optax.with_extra_args_support(transformation(optimizer)).update
    extras = {"value": value, "grad": gradients, "value_fn": lambda params: loss(params)[0]}
    steps, state = _OPTIMIZER.run(optimizer, update, gradients, state, params, **extras)
    params = _OPTIMIZER.run(optimizer, optax.apply_updates, params, steps)
    norm = {"gradient_norm": products.norm(gradients)}
    return params, state, contracts.merged(norm, scalars(optimizer, state))
