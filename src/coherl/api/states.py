"""Bringing the states that a user passes to the network's layout and type."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from coherl.batch import AnyArray, Spec
from coherl.errors import UserError, require

States = AnyArray | Iterable[AnyArray]


def batches(states: States, spec: Spec, size: int) -> Iterator[np.ndarray]:
    """Arrays [at most `size`, *frame, stack]. Only one is in memory at a time."""
    is_whole = hasattr(states, "shape") or not isinstance(states, Iterable)
    for part in [states] if is_whole else states:
        array: AnyArray = part if hasattr(part, "shape") else np.asarray(part)
        # An iterable may hold single states, as a list of observations does.
        if not is_whole and tuple(array.shape) in _layouts(spec):
            array = array[None]
        _require_layout(tuple(array.shape), spec)
        for start in range(0, len(array), size):
            yield _typed(_arranged(np.asarray(array[start : start + size]), spec), spec)


def _layouts(spec: Spec) -> list[tuple[int, ...]]:
    """Of one state: a batch's, an environment's, and a lone frame's where there is no stack."""
    unstacked = [spec.frame_shape] if spec.stack == 1 else []
    return [spec.state_shape, (spec.stack, *spec.frame_shape), *unstacked]


def _require_layout(shape: tuple[int, ...], spec: Spec) -> None:
    if not shape or shape[1:] not in _layouts(spec):
        wanted = " or ".join(str(["B", *layout]).replace("'", "") for layout in _layouts(spec))
        hint = " For one state, pass state[None]." if shape in _layouts(spec) else ""
        raise UserError(f"States must have the shape {wanted}, not {list(shape)}.{hint}")


def _arranged(states: np.ndarray, spec: Spec) -> np.ndarray:
    if spec.stack == 1 or states.shape[1:] == spec.state_shape:
        return states.reshape(len(states), *spec.state_shape)
    return np.moveaxis(states, 1, -1)


def _typed(states: np.ndarray, spec: Spec) -> Any:
    require(states.dtype.kind in "biuf", f"States must be numbers, not {states.dtype}.")
    if spec.dtype == "uint8":
        require(
            states.dtype.kind in "iu",
            f"The pixels are {states.dtype}, which could run to 1 or to 255. Pass uint8 from 0 to 255, as "
            "the environment gives them.",
        )
    if np.dtype(spec.dtype).kind == "f":
        return states.astype(spec.dtype)
    typed = states.astype(spec.dtype)
    require(np.array_equal(typed, states), f"The states hold values that do not fit {spec.dtype}.")
    return typed
