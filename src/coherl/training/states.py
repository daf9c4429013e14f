"""The states that a user may pass to a trained run, brought into the network's layout."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from coherl.batch import AnyArray, Spec
from coherl.envs import observations
from coherl.errors import UserError, require

States = AnyArray | Iterable[Any]
# The environment's observation space, and how the run reads it. None where it has no layouts but the network's.
Shown = tuple[spaces.Space, observations.Layout] | None


def batches(
    states: States, spec: Spec, shown: Callable[[], Shown], size: int
) -> Iterator[np.ndarray]:
    """Arrays [at most `size`, *frame, stack]. `shown` is asked only if needed, since that may need an import."""
    is_whole = hasattr(states, "shape") or isinstance(states, Mapping)
    if isinstance(states, tuple) and (own := shown()):
        is_whole = isinstance(own[0], spaces.Tuple)  # as a vector environment batches them
    is_whole = is_whole or not isinstance(states, Iterable)
    for part in [states] if is_whole else states:
        array: AnyArray = part
        shape = _shape(part)
        if not is_whole and shape in _layouts(spec) and not _are_discrete(part, shown):
            array = np.asarray(part)[None]
        elif not shape or shape[1:] not in _layouts(spec):
            array = _from_observations(part, spec, shown(), may_be_one=not is_whole)
        for start in range(0, len(array), size):
            yield _typed(_arranged(np.asarray(array[start : start + size]), spec), spec)


def as_traced(states: AnyArray, spec: Spec) -> AnyArray:
    """[B, *frame, stack] from a JAX array in any layout of `batches`. Its values are not read."""
    if states.shape[1:] not in _layouts(spec):
        raise UserError(f"States must have the shape {_wanted(spec)}, not {list(states.shape)}.")
    _require_pixels(states, spec)
    is_bytes = spec.dtype == "uint8"  # any other type keeps its gradient
    return _arranged(states, spec).astype(spec.dtype if is_bytes else "float32")


def _shape(part: Any) -> tuple[int, ...]:
    """Empty for what is no array, such as a tuple of unlike arrays."""
    try:
        return tuple(np.shape(part))
    except ValueError:
        return ()


def _are_discrete(part: Any, shown: Callable[[], Shown]) -> bool:
    """A batch of n observations of a Discrete(n) has the shape of one state, which is one-hot."""
    array = np.asarray(part)
    if array.ndim != 1 or array.dtype.kind not in "iu" or np.abs(array).sum() == 1:
        return False
    return bool((own := shown()) and isinstance(own[0], spaces.Discrete))


def _layouts(spec: Spec) -> list[tuple[int, ...]]:
    """Of one state: a batch's, `envs.make`'s, and a lone frame's where there is no stack."""
    unstacked = [spec.frame_shape] if spec.stack == 1 else []
    return [spec.state_shape, (spec.stack, *spec.frame_shape), *unstacked]


def _wanted(spec: Spec) -> str:
    return " or ".join(str(["B", *layout]).replace("'", "") for layout in _layouts(spec))


def _from_observations(part: Any, spec: Spec, shown: Shown, *, may_be_one: bool) -> np.ndarray:
    """[B, *frame] of the environment's own observations."""
    is_one = _shape(part) in _layouts(spec)
    wanted = _wanted(spec)
    if shown:
        space, layout = shown
        if observations.is_observation(part, space):
            if may_be_one:
                return layout.stack_of_one(part)
            is_one = True
        elif each := _unbatched(part, space):
            return np.concatenate([layout.stack_of_one(one) for one in each])
        wanted += ", or be a batch of the environment's observations"
    hint = " For one state, pass state[None] or [state]." if is_one else ""
    raise UserError(f"States must have the shape {wanted}, not {list(_shape(part))}.{hint}")


def _unbatched(part: Any, space: spaces.Space) -> list[Any]:
    """The observations along an array's first axis, or in a vector environment's batch. Empty if they are none."""
    try:
        is_nested = isinstance(part, Mapping | tuple)
        each = list(iterate(batch_space(space), part) if is_nested else np.asarray(part))
    except (LookupError, TypeError, ValueError):
        return []
    return each if all(observations.is_observation(one, space) for one in each) else []


def _arranged(states: np.ndarray, spec: Spec) -> np.ndarray:
    if spec.stack == 1 or states.shape[1:] == spec.state_shape:
        return states.reshape(len(states), *spec.state_shape)
    return states.transpose(0, *range(2, states.ndim), 1)


def _typed(states: np.ndarray, spec: Spec) -> Any:
    require(states.dtype.kind in "biuf", f"States must be numbers, not {states.dtype}.")
    _require_pixels(states, spec)
    typed = states.astype(spec.dtype)
    fits = typed.dtype.kind == "f" or np.array_equal(typed, states)
    require(fits, f"The states hold values that do not fit {spec.dtype}.")
    return typed


def _require_pixels(states: AnyArray, spec: Spec) -> None:
    if spec.dtype == "uint8" and states.dtype.kind not in "iu":
        raise UserError(f"Pixels of {states.dtype} could run to 1 or to 255. Pass uint8.")
