"""A trained run, as `coherl.train` and `coherl.load` return it, and the states that a user may pass to it."""

import copy
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from coherl.agents import core
from coherl.agents.networks import FEATURES
from coherl.backend import compiling, seeds
from coherl.batch import AnyArray, Spec
from coherl.envs import observations
from coherl.envs.observations import OwnSpaces
from coherl.errors import UserError, require
from coherl.play import evaluate
from coherl.report import dopamine
from coherl.support import user_code
from coherl.training.saved import SavedRun

_BATCH_STATES = 128
States = AnyArray | Iterable[Any]
# The environment's observation space, and how the run reads it. None where it has no layouts but the network's.
Shown = tuple[spaces.Space, observations.Layout] | None


class Run:
    """A run's metrics, and its network after one iteration.

    Its methods take `states`, which are B of these, in an array or a list:
    - the environment's own observations. A Dict's or a Tuple's may also be batched as Gymnasium does it;
    - a `Batch`'s states, [*frame, stack], or those of `envs.make`, [stack, *frame]. Atari's are 84 x 84 x 4 uint8.

    An iterable of such batches will do too. Only 128 states go through the network at a time.
    """

    def __init__(self, saved: SavedRun) -> None:
        agent, spec = saved.settings.agent, saved.spec
        self._saved, self._layers = saved, core.network_shapes(agent, spec).layers
        self._view: Callable[..., Any] = functools.partial(core.view, agent, spec)
        self._greedy: Callable[..., Any] = functools.partial(core.greedy, agent, spec)
        if saved.has_users_parts:
            self._view, self._greedy = _frozen(saved, tuple(self._layers))

    def __repr__(self) -> str:
        return f"<coherl.Run {self.path} on {self.game}, iteration {self.iteration}>"

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._saved.folder.path

    @property
    def game(self) -> str | None:
        """Its standard name. None if the run's data names no environment."""
        return self._saved.settings.environment.game

    @property
    def iteration(self) -> int | None:
        """The one whose weights these are."""
        return self._saved.iteration

    @functools.cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl. For Dopamine's runs, the returns in their logs."""
        if self._saved.record is None:
            return dopamine.lines_beside(self.path)
        return self._saved.folder.metrics()

    @property
    def layers(self) -> tuple[str, ...]:
        """The names that `features` takes, from the input on."""
        return tuple(self._layers)

    def q_values(self, states: States) -> np.ndarray:
        """[B, A] float32; for IQN, the mean over fixed quantiles. Column 0 is the environment's first action."""
        return self._each(states, None, self._saved.spec.num_actions)

    def actions(self, states: States) -> np.ndarray:
        """[B] actions with the highest Q-values, as the environment's `step` takes them."""
        first = self._own_spaces.first_action if self._own_spaces else 0
        return first + self.q_values(states).argmax(axis=1)

    def features(self, states: States, layer: str = FEATURES) -> np.ndarray:
        """[B, units] of one of `layers`, as the probe sees them. By default, of the last hidden one.

        A convolution's are flattened, and IQN's are the mean over quantiles.
        """
        return self._each(states, layer, core.units_among(self._layers, layer))

    def evaluate(
        self, episodes: int = 10, *, epsilon: float | None = None, seed: int = 0
    ) -> list[float]:
        """Plays as `coherl eval` does, and gives each episode's unclipped return.

        `epsilon` is the chance of a random action: by default, that of the run's evaluation.
        `seed` is that of the environments and of the random actions.
        """
        for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0)):
            is_valid = isinstance(value, numbers.Integral) and value >= least
            require(is_valid, f"{name} must be a whole number of at least {least}, not {value!r}.")
        rng = seeds.generator(int(seed), seeds.Purpose.EVALUATION)
        evaluation = self._saved.evaluation(int(episodes), epsilon)
        policy = functools.partial(self._greedy, self._saved.params)
        with user_code.scope():
            return evaluate.evaluate(policy, self._saved.environment(), evaluation, rng).returns

    @functools.cached_property
    def _own_spaces(self) -> OwnSpaces | None:
        with user_code.scope():
            return self._saved.own_spaces()

    @functools.cached_property
    def _shown(self) -> Shown:
        if self._own_spaces is None:
            return None
        space, kind = self._own_spaces.observation, self._saved.settings.environment.layout
        return space, observations.layout(str(self.game), space, kind)

    def _each(self, states: States, layer: str | None, width: int) -> np.ndarray:
        """A layer's activations, or with None the Q-values."""
        saved, found = self._saved, [np.empty((0, width), np.float32)]
        for batch in batches(states, saved.spec, lambda: self._shown, _BATCH_STATES):
            # Padding to a power of two bounds the number of shapes to compile.
            padded = np.resize(batch, (1 << (len(batch) - 1).bit_length(), *batch.shape[1:]))
            view = self._view((layer,) if layer else (), saved.params, padded)
            found.append(np.asarray(view.layers[layer] if layer else view.q_values)[: len(batch)])
        return np.concatenate(found)


def _frozen(saved: SavedRun, layers: tuple[str, ...]) -> tuple[Any, Any]:
    """`view` and `greedy` as they are now, whatever becomes of the code and values behind the user's parts."""
    agent, spec = saved.settings.agent, saved.spec
    state = np.zeros((1, *spec.state_shape), spec.dtype)
    whole = functools.partial(core.view.function, agent, spec, layers)
    traced = _traced_now(whole, saved.params, state)

    def view(names: tuple[str, ...], params: Any, states: Any) -> core.View:
        seen = traced(params, states)
        return seen._replace(layers={name: seen.layers[name] for name in names})

    greedy = functools.partial(core.greedy.function, agent, spec)
    greedy_now = _traced_now(greedy, saved.params, np.moveaxis(state, -1, 1), np.uint32(0))
    return compiling.jit(static=1)(view), compiling.jit(static=0)(greedy_now)


def _traced_now(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """`function(params, states, ...)` for any number of states, from a trace with one. It reads no global again."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
    # NumPy's arrays can change in place.
    evaluate = jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, copy.deepcopy(traced.consts)))

    def batched(params: Any, states: Any, *rest: Any) -> Any:
        leaves = jax.vmap(lambda one: evaluate(*jax.tree.leaves([params, one[None], rest])))(states)
        return jax.tree.unflatten(jax.tree.structure(shapes), [leaf[:, 0] for leaf in leaves])

    return batched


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


def _from_observations(part: Any, spec: Spec, shown: Shown, *, may_be_one: bool) -> np.ndarray:
    """[B, *frame] of the environment's own observations."""
    is_one = _shape(part) in _layouts(spec)
    wanted = " or ".join(str(["B", *layout]).replace("'", "") for layout in _layouts(spec))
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
    return np.moveaxis(states, 1, -1)


def _typed(states: np.ndarray, spec: Spec) -> Any:
    require(states.dtype.kind in "biuf", f"States must be numbers, not {states.dtype}.")
    if spec.dtype == "uint8" and states.dtype.kind not in "iu":
        raise UserError(f"Pixels of {states.dtype} could run to 1 or to 255. Pass uint8.")
    typed = states.astype(spec.dtype)
    fits = typed.dtype.kind == "f" or np.array_equal(typed, states)
    require(fits, f"The states hold values that do not fit {spec.dtype}.")
    return typed
