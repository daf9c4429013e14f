"""ReDo, as one of `Agent.hooks` (Sokar et al. 2023)."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from coherl.agents.definition import TrainState, trainable
from coherl.agents.hooks import HookInputs
from coherl.agents.layers import Path
from coherl.errors import require
from coherl.support import ranges
from coherl.support.contracts import Scalars
from coherl.support.messages import log


@dataclass(frozen=True)
class ReDo:
    """Gives each dormant unit new incoming weights, and outgoing weights of zero."""

    period_updates: int = 1000
    threshold: float = 0.025  # on a unit's mean absolute activation, as a share of its layer's
    layers: tuple[str, ...] | None = None  # None is all that can be recycled

    def __post_init__(self) -> None:
        ranges.at_least(self, threshold=0)
        ranges.below(self, threshold=1)
        require(self.layers != (), "ReDo.layers is empty. Name a layer, or bind it to None.")

    def __call__(self, state: TrainState, inputs: HookInputs) -> tuple[TrainState, Scalars]:
        dormant = {name: self._dormant(inputs.layers[name]) for name in self._names(inputs)}
        weights = flatten_dict(state.params["params"])
        fresh = flatten_dict(inputs.fresh.params["params"])
        redrawn, zeroed = {}, {}  # masks, by the path of an array
        for name, units in dormant.items():
            wiring = inputs.wiring[name]
            for path, array in weights.items():
                if wiring.makes(path):
                    redrawn[path] = units
                if wiring.reads(path) and array.ndim > 1:
                    # Flattening puts the channels last, so they come round again for each position.
                    zeroed[path] = jnp.tile(units, array.shape[-2] // len(units))[:, None]
        for path, mask in redrawn.items():
            weights[path] = jnp.where(mask, fresh[path], weights[path])
        # Zeros come last, so that no new unit reads another.
        for path, mask in zeroed.items():
            weights[path] = jnp.where(mask, 0, weights[path])
        params = state.params | {"params": unflatten_dict(weights)}

        moments, unused = state.optimizer_state, inputs.optimizer.init(trainable(params))
        for masks in (redrawn, zeroed):
            moments = _restarted(moments, unused, masks, weights)
        logged = {f"{name}/recycled_fraction": units.mean() for name, units in dormant.items()}
        return state._replace(params=params, optimizer_state=moments), logged

    def _dormant(self, activations: Array) -> Array:
        """[units] from [B, ..., units]. A convolution's unit is a channel."""
        sizes = jnp.abs(activations.astype(jnp.float32))
        activity = sizes.reshape(-1, sizes.shape[-1]).mean(axis=0)
        return activity <= self.threshold * activity.mean()

    def _names(self, inputs: HookInputs) -> tuple[str, ...]:
        if self.layers is not None:
            inputs.require_wired(self.layers, "ReDo.layers")
            return self.layers
        if not inputs.wiring:
            inputs.require_wired(inputs.layers, "ReDo")
        _tell_left_out(tuple(name for name in inputs.layers if name not in inputs.wiring))
        return tuple(inputs.wiring)


def _restarted(
    moments: Any, unused: Any, masks: dict[Path, Array], weights: dict[Path, Array]
) -> Any:
    """An optimizer's state, with the entries for the masked weights taken from an `unused` one."""

    def restart(place: Any, old: Array, new: Array) -> Array:
        # Each moment is a tree like the parameters, so its place ends with its weight's path.
        names = tuple(getattr(step, "key", None) for step in place)
        for path, mask in masks.items():
            if names[-len(path) - 1 :] == ("params", *path) and old.shape == weights[path].shape:
                return jnp.where(mask, new, old)
        return old

    return jax.tree.map_with_path(restart, moments, unused)


@functools.cache
def _tell_left_out(names: tuple[str, ...]) -> None:
    """Once, however often the update is compiled."""
    if names:
        log.info(
            f"ReDo leaves out {', '.join(names)}, whose units have no weights of their own. "
            "docs/remedies.md says when that is."
        )
