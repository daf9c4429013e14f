"""The changes on either side of a gradient step: to the batch before it, and to the state after it."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from coherl.agents.definition import IDLE, Agent, Hook, TrainState, key_for
from coherl.agents.wiring import Wiring
from coherl.backend import compiling
from coherl.batch import Batch, Sequences
from coherl.errors import require, suggest
from coherl.support import contracts, ranges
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


InputsFor = Callable[[TrainState, Array], HookInputs]  # from the state and a key
Changed = tuple[TrainState, Scalars]


@dataclass(frozen=True)
class RandomShift:
    """DrQ's (Kostrikov et al. 2021): shifts each image and scales its brightness. Vectors are left as they are."""

    pad_pixels: int = 4
    intensity: float = 0.05  # the brightness factor's standard deviation

    def __post_init__(self) -> None:
        ranges.at_least(self, pad_pixels=0, intensity=0)

    def __call__(self, batch: Batch, key: Array) -> Batch:
        if batch.state.ndim < 4 or min(batch.state.shape[1:3]) < 3:
            return batch
        corners, normals = self.draws(key, len(batch.state))
        return batch._replace(
            state=jax.vmap(self._changed)(batch.state, corners[0], normals[0]),
            next_state=jax.vmap(self._changed)(batch.next_state, corners[1], normals[1]),
        )

    def draws(self, key: Array, batch_size: int) -> tuple[Array, Array]:
        """For the states and the next states: each crop's corner [2, B, 2], and normal noise [2, B]."""
        corner_key, normal_key = jax.random.split(key)
        # As in Dopamine, the farthest corner is never drawn: a padding of 4 shifts by -4 to 3.
        corners = jax.random.randint(corner_key, (2, batch_size, 2), 0, 2 * self.pad_pixels)
        return corners, jax.random.normal(normal_key, (2, batch_size))

    def _changed(self, state: Array, corner: Array, normal: Array) -> Array:
        image, pad = state.reshape(*state.shape[:2], -1), (self.pad_pixels, self.pad_pixels)
        padded = jnp.pad(image, (pad, pad, (0, 0)), "edge")
        shifted = jax.lax.dynamic_slice(padded, (corner[0], corner[1], 0), image.shape)
        scaled = shifted * (1 + self.intensity * jnp.clip(normal, -2, 2))
        if state.dtype == jnp.uint8:  # they stay pixels, so any torso reads them as it does in play
            scaled = jnp.clip(jnp.round(scaled), 0, 255)
        return scaled.astype(state.dtype).reshape(state.shape)


def augmented(agent: Agent, batch: Batch, key: Array) -> tuple[Batch, Scalars]:
    if agent.augmentation is None:
        return batch, {}
    changed, scalars = _AUGMENTATION.call(agent.augmentation, batch, key_for(key, "augmentation"))
    _require_alike(_AUGMENTATION, agent.augmentation, changed, batch)
    return changed, scalars


def augmented_sequence(agent: Agent, batch: Batch, sequence: Sequences, key: Array) -> Sequences:
    """It starts with the states of the augmented `batch`. Each later state is changed on its own."""
    if agent.augmentation is None:
        return sequence
    states, actions, rewards, valid = sequence
    steps = Batch(states[:, :-1], actions, rewards, jnp.float32(agent.gamma) * valid, states[:, 1:])
    flat = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), steps)
    later = augmented(agent, flat, key_for(key, "sequence"))[0].next_state
    later = later.reshape(steps.next_state.shape)
    return sequence._replace(states=jnp.concatenate([batch.state[:, None], later], axis=1))


def after_update(
    agent: Agent, state: TrainState, inputs_for: InputsFor, updates: Array, key: Array
) -> tuple[TrainState, Scalars, Scalars]:
    """Applies the hooks that are due after so many `updates`. Also gives their scalars, and which count."""

    def run(hook: Hook, key: Array, state: TrainState) -> Changed:
        changed, scalars = _HOOK.call(hook, state, inputs_for(state, key))
        _require_alike(_HOOK, hook, changed, state)
        return changed, {name: jnp.float32(value) for name, value in scalars.items()}

    def applied(hooks: tuple[Hook, ...], state: TrainState) -> tuple[TrainState, Scalars, Scalars]:
        logged: Scalars = {}
        measured: Scalars = {}
        for number, hook in enumerate(hooks):
            if hook is not IDLE:
                is_due = hook.period_updates == 1 or updates % hook.period_updates == 0
                change = functools.partial(run, hook, key_for(key, f"hook {number}"))
                state, scalars = _when(is_due, change, state)
                logged = contracts.merged(logged, scalars)
                measured |= dict.fromkeys(scalars, is_due)
        return state, logged, measured

    before, state = state.before_hooks, state._replace(before_hooks=None)
    if before is not None and agent.rare_hook_periods:
        before, _, _ = applied(agent.for_updates().hooks, state)
    state, scalars, measured = applied(agent.hooks, state)
    return state._replace(before_hooks=before), scalars, measured


def _require_alike(contract: Contract, part: Any, found: Any, wanted: Any) -> None:
    """Refuses a tree of arrays whose structure, shapes or types are not those of `wanted`."""
    if len({jax.tree.structure(found), jax.tree.structure(wanted)}) > 1:
        contract.refuse(part, f"returned a {type(found).__name__} with another structure")
    pairs = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True)
    for (path, new), old in pairs:
        now, before = (f"{x.dtype}{list(x.shape)}" for x in (jax.typeof(new), jax.typeof(old)))
        if now != before:
            name = jax.tree_util.keystr(path)[1:]
            contract.refuse(part, f"turned {name} from {before} into {now}")


def _when(is_due: Array | bool, change: Callable[..., Changed], state: TrainState) -> Changed:
    if is_due is True:
        return change(state)
    unchanged = state, dict.fromkeys(jax.eval_shape(change, state)[1], jnp.float32(0))
    if compiling.for_cpu():
        return jax.lax.cond(is_due, change, lambda _: unchanged, state)
    # A GPU would ask the host which way to branch.
    return jax.tree.map(functools.partial(jnp.where, is_due), change(state), unchanged)
