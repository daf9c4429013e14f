"""A run's network as it was when the run was opened, whatever becomes of the code and values behind its parts."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from coherl.agents import core, inspecting
from coherl.backend import compiling
from coherl.training.saved import SavedRun


class Network:
    """`view(layers, params, states)` and `greedy(params, observations, seed)` are those of the run's agent."""

    def __init__(self, saved: SavedRun) -> None:
        agent, spec = saved.settings.agent, saved.spec
        self.layers = core.network_shapes(agent, spec).layers
        self.view: Callable[..., Any] = functools.partial(inspecting.view, agent, spec)
        self.greedy: Callable[..., Any] = functools.partial(core.greedy, agent, spec)
        if not saved.has_users_parts:
            return
        state = np.zeros((1, *spec.state_shape), spec.dtype)
        whole = functools.partial(inspecting.view.function, agent, spec, tuple(self.layers))
        traced = _traced_now(whole, saved.params, state)

        def view(names: tuple[str, ...], params: Any, states: Any) -> inspecting.View:
            seen = traced(params, states)
            return seen._replace(layers={name: seen.layers[name] for name in names})

        greedy = functools.partial(core.greedy.function, agent, spec)
        greedy_now = _traced_now(greedy, saved.params, np.moveaxis(state, -1, 1), np.uint32(0))
        self.view, self.greedy = compiling.jit(static=1)(view), compiling.jit(static=0)(greedy_now)


def _traced_now(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """`function(params, states, ...)` for any number of states, from a trace with one. It reads no global again."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
    # NumPy's arrays can change in place.
    evaluate = jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, copy.deepcopy(traced.consts)))

    def batched(params: Any, states: Any, *rest: Any) -> Any:
        leaves = jax.vmap(lambda one: evaluate(*jax.tree.leaves([params, one[None], rest])))(states)
        return jax.tree.unflatten(jax.tree.structure(shapes), [leaf[:, 0] for leaf in leaves])

    return batched
