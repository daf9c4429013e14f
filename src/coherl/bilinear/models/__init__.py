"""The models, by name.

Each is a function of `rng`, `pick` and its sizes. It builds the class from `rng` alone, and only then calls
`pick(count)` for the index of the true hypothesis, so nothing that the learner holds can depend on the truth.
"""

import inspect
from collections.abc import Callable
from functools import partial

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.models import bandit, block, factored, linear, lock, lqr, mixture
from coherl.bilinear.worlds import Problem
from coherl.errors import require, suggest

_BUILDERS: dict[str, Callable[..., Problem]] = {
    "linear-bandit": bandit.linear_bandit,
    "linear-bellman-complete": partial(linear.staked_mdp, linear.STAKES),
    "linear-mixture": mixture.linear_mixture,
    "linear-mdp": partial(linear.staked_mdp, np.ones(1)),
    "block-mdp": block.block_mdp,
    "factored-mdp": factored.factored_mdp,
    "lqr": lqr.lqr,
    "combination-lock": lock.combination_lock,
}
MODELS = tuple(_BUILDERS)


def make(name: str, seed: int = 0, **options: int) -> Problem:
    """A random instance of a model. `options` are `continuous`, and the sizes that docs/bilinear.md lists."""
    require(name in MODELS, f"The models are {', '.join(MODELS)}.{suggest(name, MODELS)}")
    known = inspect.getfullargspec(_BUILDERS[name]).kwonlyargs
    for option, value in options.items():
        require(option in known, f"{name} has no `{option}` to set. It has: {', '.join(known)}.")
        most = limits.MAX_HORIZON if option == "horizon" else 10**18
        require(
            option == "continuous" or (isinstance(value, int | np.integer) and 1 <= value <= most),
            f"`{option}` must be a whole number from 1 to {most:,}, not {value}.",
        )
    if options.get("continuous"):
        require("hypotheses" not in options, "The continuous class has no number of hypotheses.")
    rng, chooser = np.random.default_rng([seed, 1]), np.random.default_rng([seed, 2])
    # NumPy's integers overflow in the limits.
    sizes = {option: int(value) for option, value in options.items()}
    return _BUILDERS[name](rng, lambda count: int(chooser.integers(count)), **sizes)
