"""Shrink and perturb, and resets, as one of `Agent.hooks` (Ash and Adams 2020; Schwarzer et al. 2023, BBF)."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from coherl.agents.definition import Params, TrainState, trainable
from coherl.agents.hooks import HookInputs
from coherl.support import ranges


@dataclass(frozen=True)
class ShrinkAndPerturb:
    """Makes each weight `shrink * old + perturb * fresh`, in the target too, and restarts the optimizer."""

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
