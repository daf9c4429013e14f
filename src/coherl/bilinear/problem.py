"""A class together with the truth that it is tested on. The learner never gets one of these."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from coherl.bilinear.interface import Hypothesis, HypothesisClass, Policy
from coherl.bilinear.worlds import World
from coherl.errors import require


@dataclass(frozen=True)
class Form:
    """The two maps of the definition, each from a hypothesis to [H, d]. They may depend on the true model."""

    w: Callable[[Hypothesis], np.ndarray]
    phi: Callable[[Hypothesis], np.ndarray]


@dataclass(frozen=True)
class Problem:
    hypotheses: HypothesisClass
    world: World
    truth: Hypothesis  # f*; None if the class does not hold it
    dimension: int  # d
    form: Form | None = None
    iterations: int = 30  # the default T
    batch_size: int = 10_000  # the default m

    def __post_init__(self) -> None:
        ours, theirs = self.hypotheses.horizon, self.world.horizon
        require(ours == theirs, f"The class has a horizon of {ours}, and the world of {theirs}.")

    def policy(self, f: Hypothesis) -> Policy:
        return partial(self.hypotheses.policy, f)
