"""A penalty on the leverage scores themselves. docs/penalty.md derives it."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import cho_solve

from coherl.errors import require
from coherl.losses.penalties import PenaltyInputs, Stateless
from coherl.support import ranges

MIN_RIDGE = 1e-3  # the matrix is float32, and a smaller ridge can be lost in its rounding
_FLOOR = 1e-6  # under the logarithm, for an all-zero row; the mean leverage is about the rank
# An accelerator's default rounding exceeds the ridge.
_matmul = functools.partial(jnp.matmul, precision="highest")


class Moments(NamedTuple):
    """What `Leverage` remembers of the minibatches so far."""

    second_moment: Array  # [D, D] weighted mean of z z' over rescaled rows z, so its trace is 1
    # [D, D] the same mean of each minibatch's sum of z z' times d penalty / d leverage.
    sloped_moment: Array
    batches: Array  # the sum of their weights, of which the newest is 1


@dataclass(frozen=True)
class Leverage:
    """The log of a smooth maximum of the minibatch's ridge leverages over their mean.

    Effective dimension is rank times coherence, and this is the log of a smooth coherence. The maximum alone would
    be lowered most easily by giving up rank. The value is 0 where all leverages are equal, and neither it nor the
    state depends on the scale of the features.
    """

    power: float = 4.0  # of the power mean, which tends to the maximum as this grows
    ridge: float = 0.01  # as a share of the mean eigenvalue
    memory_rows_per_unit: float = 8.0  # a row's weight falls by e over this many times D rows

    def __post_init__(self) -> None:
        ranges.above(self, power=1)
        ranges.at_least(self, ridge=MIN_RIDGE, memory_rows_per_unit=1)

    def initial_state(self, width: int) -> Moments:
        zeros = jnp.zeros((width, width), jnp.float32)
        return Moments(zeros, jnp.copy(zeros), jnp.float32(0))

    def advance(self, inputs: PenaltyInputs, state: Moments) -> tuple[Stateless, Moments]:
        """The penalty, with its value and gradient at `inputs`, and the state with them taken in."""
        rows = _rescaled(inputs.features)
        count, width = rows.shape
        require(count >= 2, "Leverage compares rows, so Agent.batch_size must be at least 2.")
        batches = math.exp(-count / (self.memory_rows_per_unit * width)) * state.batches + 1

        def taken_in(mean: Array, weights: Array | float) -> Array:
            """The zeros that a mean starts from get no weight."""
            return mean + (_matmul(rows.T * weights, rows) - mean) / batches

        second_moment = taken_in(state.second_moment, 1 / count)
        factor = jax.lax.linalg.cholesky(
            second_moment + self.ridge / width * jnp.eye(width), symmetrize_input=False
        )
        solved = cho_solve((factor, True), rows.T)  # [D, B]
        value, slopes = jax.value_and_grad(self._smooth_coherence)((rows.T * solved).sum(axis=0))
        sloped_moment = taken_in(state.sloped_moment, slopes[None])
        # A row moves its own leverage, and, as a sample of the second moment, that of every other state. The second
        # part needs the running mean: this minibatch's slopes depend on its rows, so they would bias it.
        through_moment = cho_solve((factor, True), _matmul(sloped_moment, solved)) / count
        gradient = 2 * (solved * slopes[None] - through_moment).T

        def penalty(inputs: PenaltyInputs) -> Array:
            moving = _rescaled(inputs.features)
            return value + (gradient * (moving - stop_gradient(moving))).sum()

        # An all-zero minibatch has no direction, and would only take the trace below 1.
        seen = Moments(second_moment, sloped_moment, batches)
        return penalty, jax.tree.map(lambda new, old: jnp.where(rows.any(), new, old), seen, state)

    def _smooth_coherence(self, leverages: Array) -> Array:
        log_ratios = jnp.log((leverages + _FLOOR) / (leverages + _FLOOR).mean())
        return jax.nn.logsumexp(self.power * log_ratios, b=1 / len(leverages)) / self.power


def _rescaled(features: Array) -> Array:
    """[B, D] with a mean squared row norm of 1, or all zero. No gradient along `features` gets through this."""
    features = jnp.asarray(features, jnp.float32)
    peak = stop_gradient(jnp.abs(features).max())
    is_zero = peak == 0
    # The barrier stops the compiler from merging the two divisions, and so squaring before the first.
    bounded = jax.lax.optimization_barrier(features / jnp.where(is_zero, 1, peak))
    return bounded * jax.lax.rsqrt(jnp.where(is_zero, 1, (bounded**2).sum(axis=1).mean()))
