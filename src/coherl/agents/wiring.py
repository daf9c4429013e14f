"""Which weights make each hidden layer, and which read it.

The order of the calls would not tell: in a residual block, a layer also feeds a sum further on. So this
traces the network once, to a list of operations, and follows the arrays through that list.
"""

import collections
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, Var

from coherl.agents import heads
from coherl.agents.layers import Path, Record
from coherl.agents.networks import Network
from coherl.backend import compiling
from coherl.batch import Spec

# After these operations, entry i of the last axis still comes from unit i % units alone.
_KEEPING_UNITS = ("name", "convert_element_type", "reshape", "reduce_window_max")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Wiring:
    """The Flax layers around a hidden layer, each as a path in `params["params"]`, such as ("Conv_0",).

    Attributes:
        incoming: makes the units. The last axis of each of its arrays runs over them.
        outgoing: read them. Row i of each kernel reads unit i % units, and nothing else reads that unit.
        between: lie between `incoming` and the activation's result, as LayerNorm does. Their last axes run
            over the units too.
    """

    incoming: Path
    outgoing: tuple[Path, ...]
    between: tuple[Path, ...] = ()

    def makes(self, path: Path) -> bool:
        """Whether the array at `path`, such as ("Conv_0", "bias"), is in `incoming` or `between`."""
        return any(path[: len(layer)] == layer for layer in (self.incoming, *self.between))

    def reads(self, path: Path) -> bool:
        """Whether the array at `path` is in `outgoing`."""
        return any(path[: len(layer)] == layer for layer in self.outgoing)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Call:
    """Of a Flax layer with weights of these `shapes`."""

    input: Any
    output: Any
    path: Path = field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = field(metadata={"static": True})


class _Pass(NamedTuple):
    """The arrays of interest in one pass. Once it is traced, each is a variable in the list."""

    calls: list[_Call]
    activated: dict[str, Any]
    scaled: list[tuple[Any, Any]]
    values: Any


@compiling.cache
def find(network: Network, head: heads.Head, spec: Spec) -> dict[str, Wiring]:
    """By name, for each layer from `Layers.activate` that has a `Wiring`. Nothing is computed."""
    traced, shapes = jax.make_jaxpr(lambda: _run(network, head, spec), return_shape=True)()
    seen = jax.tree.unflatten(jax.tree.structure(shapes), traced.jaxpr.outvars)
    found = {name: _wiring(traced.jaxpr, seen, result) for name, result in seen.activated.items()}
    return {name: wiring for name, wiring in found.items() if wiring}


def _run(network: Network, head: heads.Head, spec: Spec) -> _Pass:
    states, taus = jnp.zeros((1, *spec.state_shape), spec.dtype), heads.taus(head, None)
    key, record = jax.random.key(0), Record()
    calls: list[_Call] = []

    def noting(method: Callable[..., Any], arguments: Any, keywords: Any, context: Any) -> Any:
        if context.method_name != "__call__" or not arguments:
            return method(*arguments, **keywords)
        weights = context.module.variables.get("params", {})
        has_own = any(isinstance(each, jax.Array) for each in weights.values())
        if not (has_own and isinstance(arguments[0], jax.Array)):
            return method(*arguments, **keywords)
        # A variable of its own tells this use of the array from any other.
        given, earlier = checkpoint_name(arguments[0], "input"), len(calls)
        output = method(given, *arguments[1:], **keywords)
        shapes = tuple(each.shape for each in jax.tree.leaves(weights))
        # It stands for any layers within it.
        calls[earlier:] = [_Call(given, output, context.module.path, shapes)]
        return output

    params = network.init(key, states, taus)
    with nn.intercept_methods(noting):
        outputs: Any = network.apply(params, states, taus, rngs=key, record=record)
    return _Pass(calls, record.activated, record.scaled, outputs.values)


def _wiring(jaxpr: Jaxpr, seen: _Pass, result: Any) -> Wiring | None:
    """None unless one layer makes `result` and feeds nothing else, and only kernels read `result`."""
    kernels = [call for call in seen.calls if any(len(shape) > 1 for shape in call.shapes)]
    ends = {*(call.input for call in kernels), *seen.activated.values(), seen.values}
    fed = [_downstream(jaxpr, jax.tree.leaves(call.output), ends) for call in kernels]
    makers = [(call, arrays) for call, arrays in zip(kernels, fed, strict=True) if result in arrays]
    has_skip = result in _downstream(jaxpr, list(seen.activated.values()), ends)
    if len(makers) != 1 or has_skip:
        return None
    maker, made = makers[0]
    between = [call for call in seen.calls if call.input in made]
    readers = [call for call in kernels if _origin(jaxpr, seen, call.input, result) is result]
    is_private = made & ends == {result}
    is_only_read = _downstream(jaxpr, [result], ends) & ends == {call.input for call in readers}
    uses = collections.Counter(call.path for call in seen.calls)
    is_shared = any(uses[call.path] > 1 for call in (maker, *between, *readers))
    fits = _shapes_fit(result.aval.shape[-1], [maker, *between], readers)
    if not (readers and is_private and is_only_read and fits) or is_shared:
        return None
    outgoing = tuple(call.path for call in readers)
    return Wiring(maker.path, outgoing, tuple(call.path for call in between))


def _shapes_fit(units: int, makers: list[_Call], readers: list[_Call]) -> bool:
    """A grouped convolution, for one, has no row for each of its inputs."""
    has_columns = all(shape[-1:] == (units,) for call in makers for shape in call.shapes)
    has_rows = all(
        shape[-2] == call.input.aval.shape[-1] and shape[-2] % units == 0
        for call in readers
        for shape in call.shapes
        if len(shape) > 1
    )
    return has_columns and has_rows


def _downstream(jaxpr: Jaxpr, starts: list[Var], ends: Collection[Var]) -> set[Var]:
    """The arrays that are computed from `starts`, as far as any of `ends`."""
    found, going_on = set(), set(starts)
    for operation in jaxpr.eqns:
        if any(isinstance(each, Var) and each in going_on for each in operation.invars):
            found.update(operation.outvars)
            going_on.update(each for each in operation.outvars if each not in ends)
    return found


def _origin(jaxpr: Jaxpr, seen: _Pass, array: Any, wanted: Var) -> Any:
    """Goes back from `array` towards `wanted`, for as long as the units stay apart and in order."""
    before = {product: factor for factor, product in seen.scaled}
    for operation in jaxpr.eqns:
        if operation.primitive.name in _KEEPING_UNITS:
            before[operation.outvars[0]] = operation.invars[0]
    while array is not wanted and isinstance(array, Var) and array in before:
        array = before[array]
    return array
