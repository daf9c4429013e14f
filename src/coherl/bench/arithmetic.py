"""How many products an agent needs, and how fast this machine can multiply."""

import dataclasses
import functools
import math
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from coherl.agents import Agent, TrainState, core, objective
from coherl.agents.products import Precision, dense
from coherl.batch import Spec


@functools.cache
def peak_flops(precision: Precision) -> float:
    """The best rate of a large square product, taken as the network's layers take theirs."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jnp.ones((size, size))
    product = jax.jit(functools.partial(dense, precision=precision))
    times = timeit.repeat(lambda: product(matrix, matrix).block_until_ready(), number=1, repeat=12)
    return 2 * size**3 / min(times)


def update_flops(agent: Agent, spec: Spec) -> float:
    """Of the TD loss and its gradient."""
    agent = dataclasses.replace(agent, regularizer=None, losses=())
    batch = objective.blank_batch(agent, spec)

    def update(state: TrainState) -> object:
        given = objective.Minibatch(batch, 1.0, jax.random.key(0), jnp.int32(0))

        def loss(params: Any) -> jax.Array:
            return objective.loss(
                agent, spec, state._replace(params=params, loss_states=()), given
            )[0].total

        return jax.grad(loss)(state.params)

    return _of(update, agent, spec)


def action_flops(agent: Agent, spec: Spec, batch_size: int = 1) -> float:
    """For each state of a batch."""
    states = jnp.zeros((batch_size, *spec.state_shape), spec.dtype)
    flops = _of(lambda state: core.apply(agent, spec, state.params, states, None), agent, spec)
    return flops / batch_size


def _of(function: Callable[[TrainState], object], agent: Agent, spec: Spec) -> int:
    return _count(jax.make_jaxpr(function)(core.shapes(agent, spec)).jaxpr)


def _count(program: Jaxpr) -> int:
    """Multiplications and additions in the matrix products and convolutions. Inserted zeros do not count."""
    total = 0
    for step in program.eqns:
        shapes: Any = [getattr(each.aval, "shape", ()) for each in (*step.invars, *step.outvars)]
        if step.primitive.name == "dot_general":
            summed = math.prod(shapes[0][axis] for axis in step.params["dimension_numbers"][0][0])
            total += 2 * math.prod(shapes[2]) * summed
        elif step.primitive.name == "conv_general_dilated":
            summed = math.prod(shapes[1]) // shapes[1][step.params["dimension_numbers"].rhs_spec[0]]
            total += 2 * math.prod(shapes[2]) * summed // math.prod(step.params["lhs_dilation"])
        else:
            total += sum(map(_count, jaxprs_in_params(step.params)))
    return total
