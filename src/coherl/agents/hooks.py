"""The changes on either side of a gradient step: to the batch before it, and to the state after it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from coherl.agents.definition import IDLE, Agent, Hook, TrainState, key_for
from coherl.agents.wiring import Wiring
from coherl.backend import compiling
from coherl.batch import Batch
from coherl.errors import require, suggest
from coherl.support import contracts
from coherl.support.contracts import Contract, Scalars

_AUGMENTATION = Contract("Agent.augmentation", "batch, key", "a batch of the same shapes and types")
_HOOK = Contract("Agent.hooks", "state, inputs", "a state of the same shapes and types")


class HookInputs(NamedTuple):
    """What a hook sees after an update on B transitions. What it does not read is never computed.

    Attributes:
        fresh: a newly initialized state, with other random numbers each time.
        batch: the update's transitions, after any augmentation.
        layers: [B, ...] activations of the updated network on the batch's states, by name.
        wiring: the weights around each layer whose units have weights of their own, by name.
        optimizer: the agent's. Its `init` restarts the moments.
        updates: how many have been made, this one included.
        key: a JAX key, new at each call.
    """

    fresh: TrainState
    batch: Batch
    layers: dict[str, Array]
    wiring: dict[str, Wiring]
    optimizer: optax.GradientTransformation
    updates: Array
    key: Array

    def require_wired(self, names: Iterable[str], setting: str) -> None:
        """Refuses the name of a layer that the network lacks, or that is not in `wiring`."""
        usable = f"These can be used: {', '.join(self.wiring) or 'none'}."
        for name in names:
            require(
                name in self.layers,
                f"{setting}: the network has no layer {name!r}.{suggest(name, self.layers)} {usable}",
            )
            require(
                name in self.wiring,
                f"{setting}: the units of {name!r} have no weights of their own. One layer must make them, "
                f"they must pass through layers.activate, and only kernels may read them.\n{usable}",
            )


def augmented(agent: Agent, batch: Batch, key: Array) -> tuple[Batch, Scalars]:
    if agent.augmentation is None:
        return batch, {}
    changed, scalars = _AUGMENTATION.call(agent.augmentation, batch, key_for(key, "augmentation"))
    _require_alike(_AUGMENTATION, agent.augmentation, changed, batch)
    return changed, scalars


def after_update(
    agent: Agent,
    state: TrainState,
    inputs_for: Callable[[TrainState, Array], HookInputs],
    updates: Array,
    key: Array,
) -> tuple[TrainState, Scalars, Scalars]:
    """Applies the hooks that are due after so many `updates`. Also gives their scalars, and which count."""
    before, state = state.before_hooks, state._replace(before_hooks=None)
    if before is not None and agent.rare_hook_periods:
        before, _, _ = _applied(agent.for_updates(), state, inputs_for, updates, key)
    state, scalars, measured = _applied(agent, state, inputs_for, updates, key)
    return state._replace(before_hooks=before), scalars, measured


def _applied(
    agent: Agent,
    state: TrainState,
    inputs_for: Callable[[TrainState, Array], HookInputs],
    updates: Array,
    key: Array,
) -> tuple[TrainState, Scalars, Scalars]:
    logged: list[Scalars] = []
    measured: Scalars = {}

    def run(hook: Hook, key: Array, state: TrainState) -> tuple[TrainState, Scalars]:
        changed, scalars = _HOOK.call(hook, state, inputs_for(state, key))
        _require_alike(_HOOK, hook, changed, state)
        return changed, {name: jnp.float32(value) for name, value in scalars.items()}

    for number, hook in enumerate(agent.hooks):
        if hook is IDLE:
            continue
        is_due = hook.period_updates == 1 or updates % hook.period_updates == 0
        change = functools.partial(run, hook, key_for(key, f"hook {number}"))
        state, scalars = _when(is_due, change, state)
        logged.append(scalars)
        measured |= dict.fromkeys(scalars, is_due)
    return state, contracts.merged(*logged), measured


def _require_alike(contract: Contract, part: Any, found: Any, wanted: Any) -> None:
    """Refuses a tree of arrays whose structure, shapes or types are not those of `wanted`."""
    if len({jax.tree.structure(found), jax.tree.structure(wanted)}) > 1:
        contract.refuse(part, f"returned a {type(found).__name__} with another structure")
    pairs = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True)
    for (path, new), old in pairs:
        now, before = (f"{x.dtype}{list(x.shape)}" for x in (jax.typeof(new), jax.typeof(old)))
        if now != before:
            contract.refuse(
                part, f"turned {jax.tree_util.keystr(path)[1:]} from {before} into {now}"
            )


def _when(
    is_due: Array | bool,
    change: Callable[[TrainState], tuple[TrainState, Scalars]],
    state: TrainState,
) -> tuple[TrainState, Scalars]:
    if is_due is True:
        return change(state)
    unchanged = state, dict.fromkeys(jax.eval_shape(change, state)[1], jnp.float32(0))
    if compiling.for_cpu():
        return jax.lax.cond(is_due, change, lambda _: unchanged, state)
    # A GPU would ask the host which way to branch.
    return jax.tree.map(functools.partial(jnp.where, is_due), change(state), unchanged)
