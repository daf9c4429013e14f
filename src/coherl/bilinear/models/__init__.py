"""The models, by name.

Each is a function of `rng`, `pick` and its sizes. It builds the class from `rng` alone, and only then calls
`pick(count)` for the index of the true hypothesis, so nothing that the learner holds can depend on the truth.
"""

from collections.abc import Callable

import numpy as np

from coherl.bilinear import limits
from coherl.bilinear.models import bandit, block, factored, linear, lock, lqr, mixture
from coherl.bilinear.problem import Problem
from coherl.errors import require, suggest

_BUILDERS: dict[str, Callable[..., Problem]] = {
    "linear-bandit": bandit.linear_bandit,
    "linear-bellman-complete": linear.linear_bellman_complete,
    "linear-mixture": mixture.linear_mixture,
    "linear-mdp": linear.linear_mdp,
    "block-mdp": block.block_mdp,
    "factored-mdp": factored.factored_mdp,
    "lqr": lqr.lqr,
    "combination-lock": lock.combination_lock,
}
MODELS = tuple(_BUILDERS)


def make(name: str, seed: int = 0, **options: int) -> Problem:
    """A random instance of a model.

    Args:
        options: those of `states`, `actions`, `dimension`, `horizon`, `hypotheses` and `continuous` that it has.
    """
    require(
        name in MODELS,
        f"There is no model {name!r}.{suggest(name, MODELS)} The models: {', '.join(MODELS)}.",
    )
    known = _BUILDERS[name].__kwdefaults__ or {}
    for option, value in options.items():
        require(option in known, f"{name} has no `{option}` to set. It has: {', '.join(known)}.")
        most = limits.MAX_HORIZON if option == "horizon" else 10**18
        require(
            option == "continuous" or (isinstance(value, int | np.integer) and 1 <= value <= most),
            f"`{option}` must be a whole number from 1 to {most:,}, not {value}.",
        )
    require(
        not (options.get("continuous") and "hypotheses" in options),
        "The continuous class has no number of hypotheses. Leave out `hypotheses` or `continuous`.",
    )
    rng, chooser = np.random.default_rng([seed, 1]), np.random.default_rng([seed, 2])
    # NumPy's integers overflow in the limits.
    sizes = {option: int(value) for option, value in options.items()}
    return _BUILDERS[name](rng, lambda count: int(chooser.integers(count)), **sizes)
