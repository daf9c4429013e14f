"""The field's remedies for a representation that degrades. Each is a part such as a user could write."""

import functools
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from coherl.agents import optimizers
from coherl.agents.definition import Params, TrainState, trainable
from coherl.agents.hooks import HookInputs
from coherl.agents.layers import Layers, Path
from coherl.errors import require
from coherl.losses.penalties import PenaltyInputs, Stateless
from coherl.support import contracts, ranges
from coherl.support.contracts import Scalars
from coherl.support.messages import log

__all__ = ["Clipped", "L2Init", "LayerNorm", "ReDo", "ShrinkAndPerturb", "WeightDecay"]

_tell_once = functools.cache(log.info)  # however often the update is compiled


@dataclass(frozen=True)
class LayerNorm:
    """Normalizes over the units or channels, then applies the ReLU (Gallici et al. 2025, PQN)."""

    def __call__(self, x: Array, layers: Layers) -> Array:
        return nn.relu(nn.LayerNorm()(x))


@dataclass(frozen=True)
class WeightDecay:
    """Each update also takes `learning_rate * decay` of each kernel away. Around Adam, it is AdamW."""

    optimizer: optimizers.Optimizer  # no default, which would silently replace a preset's RMSProp
    decay: float = 0.1

    def __post_init__(self) -> None:
        ranges.at_least(self, decay=0)
        require(
            isinstance(getattr(self.optimizer, "learning_rate", None), int | float),
            f"WeightDecay.optimizer needs a number named learning_rate, and {contracts.name_of(self.optimizer)} has "
            "none.\nBind it to @Adam() or @RMSProp(). To clip too, bind Clipped.optimizer to @WeightDecay().",
        )

    def __call__(self) -> optax.GradientTransformation:
        inner: Any = self.optimizer
        # It comes after the optimizer, whose steps already point downhill.
        decay = optax.add_decayed_weights(-inner.learning_rate * self.decay, _are_kernels)
        return optax.chain(optimizers.transformation(inner), decay)

    def scalars(self, state: Any) -> Scalars:
        return optimizers.scalars(self.optimizer, state[0])


def _are_kernels(params: optax.Params) -> Any:
    """Biases and LayerNorm's scales are left alone."""
    return jax.tree.map(lambda weights: weights.ndim > 1, params)


@dataclass(frozen=True)
class Clipped:
    """Scales the whole gradient down to a norm of at most `max_norm`, before `optimizer` sees it."""

    optimizer: optimizers.Optimizer  # no default, which would silently replace a preset's RMSProp
    max_norm: float = 10.0

    def __post_init__(self) -> None:
        ranges.above(self, max_norm=0)

    def __call__(self) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(self.max_norm)
        return optax.chain(clip, optimizers.transformation(self.optimizer))

    def scalars(self, state: Any) -> Scalars:
        return optimizers.scalars(self.optimizer, state[1])


@dataclass(frozen=True)
class L2Init:
    """The squared distance of all the network's weights from those that the run started with."""

    def state_from_weights(self, params: Any) -> Any:
        return params

    def advance(self, inputs: PenaltyInputs, initial: Any) -> tuple[Stateless, Any]:
        def distance(inputs: PenaltyInputs) -> Array:
            return optax.tree.norm(optax.tree.sub(inputs.params, initial), squared=True)

        return distance, initial


@dataclass(frozen=True)
class ReDo:
    """Gives each dormant unit new incoming weights, and outgoing weights of zero (Sokar et al. 2023)."""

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
        if left_out := [name for name in inputs.layers if name not in inputs.wiring]:
            _tell_once(f"ReDo leaves out {', '.join(left_out)}, whose units own no weights.")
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


@dataclass(frozen=True)
class ShrinkAndPerturb:
    """Makes each weight `shrink * old + perturb * fresh`, in the target too, and restarts the optimizer.

    From Ash and Adams 2020, and Schwarzer et al. 2023 (BBF).
    """

    period_updates: int = 40_000
    shrink: float = 0.5
    perturb: float = 0.5
    reset_layers: tuple[str, ...] = ()  # the weights on both sides of these become wholly fresh
    until_updates: int | None = None  # none comes later, so that the agent has time to recover

    def __post_init__(self) -> None:
        ranges.shares(self, "shrink", "perturb")
        ranges.at_least(self, until_updates=self.period_updates)
        ranges.at_most(self, until_updates=ranges.MAX_COUNTER)

    def __call__(self, state: TrainState, inputs: HookInputs) -> TrainState:
        inputs.require_wired(self.reset_layers, "ShrinkAndPerturb.reset_layers")
        params = self._mixed(state.params, inputs)
        changed = state._replace(
            params=params,
            target_params=self._mixed(state.target_params, inputs),
            optimizer_state=inputs.optimizer.init(trainable(params)),
        )
        if self.until_updates is None:
            return changed
        is_in_time = inputs.updates <= self.until_updates
        return jax.tree.map(functools.partial(jnp.where, is_in_time), changed, state)

    def _mixed(self, params: Params, inputs: HookInputs) -> Params:
        weights, fresh = flatten_dict(params["params"]), flatten_dict(inputs.fresh.params["params"])
        reset = [inputs.wiring[name] for name in self.reset_layers]
        for path, old in weights.items():
            if any(wiring.makes(path) or wiring.reads(path) for wiring in reset):
                weights[path] = fresh[path]
            else:
                weights[path] = self.shrink * old + self.perturb * fresh[path]
        return params | {"params": unflatten_dict(weights)}
