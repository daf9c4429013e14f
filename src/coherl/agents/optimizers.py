"""Optimizer settings as frozen values."""

from dataclasses import dataclass

import optax

from coherl.errors import require


@dataclass(frozen=True)
class Adam:
    learning_rate: float = 5e-5
    eps: float = 3.125e-4  # outside the root
    beta1: float = 0.9
    beta2: float = 0.999

    def __post_init__(self) -> None:
        require(
            self.learning_rate >= 0,
            f"Adam.learning_rate must not be negative: {self.learning_rate}.",
        )
        require(self.eps > 0, f"Adam.eps must be positive, not {self.eps}.")
        require(
            0 <= self.beta1 < 1 and 0 <= self.beta2 < 1,
            "Adam.beta1 and Adam.beta2 must lie in [0, 1).",
        )

    def __call__(self) -> optax.GradientTransformation:
        return optax.adam(self.learning_rate, self.beta1, self.beta2, self.eps)


@dataclass(frozen=True)
class RMSProp:
    learning_rate: float = 2.5e-4
    eps: float = 1e-5  # inside the root
    decay: float = 0.95
    centered: bool = True

    def __post_init__(self) -> None:
        require(
            self.learning_rate >= 0,
            f"RMSProp.learning_rate must not be negative: {self.learning_rate}.",
        )
        require(self.eps > 0, f"RMSProp.eps must be positive, not {self.eps}.")
        require(0 <= self.decay < 1, f"RMSProp.decay must lie in [0, 1), not {self.decay}.")

    def __call__(self) -> optax.GradientTransformation:
        return optax.rmsprop(self.learning_rate, self.decay, self.eps, centered=self.centered)
