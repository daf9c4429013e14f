"""A trained run, as `coherl.train` and `coherl.load` return it, and as a user's measure gets it."""

import copy
import functools
import numbers
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from coherl.agents import Params, core
from coherl.agents.networks import FEATURES
from coherl.backend import compiling, seeds
from coherl.batch import Batch
from coherl.config.building import Config
from coherl.envs import observations
from coherl.envs.observations import OwnSpaces
from coherl.errors import require
from coherl.gin_text import syntax
from coherl.play import evaluate
from coherl.runs.folder import Metrics
from coherl.support import user_code
from coherl.training import saved as saving
from coherl.training import scoring
from coherl.training.saved import SavedRun
from coherl.training.states import Shown, States, as_traced, batches

AnyPath = str | os.PathLike[str]

_BATCH_STATES = 128
# Without our compiler options, which only an outermost `jit` may have.
_view = jax.jit(core.view.function, static_argnums=(0, 1, 2))
_td_losses = jax.jit(core.td_losses.function, static_argnums=(0, 1))


class Returns(list[float]):
    """Each episode's return. `changed` has the settings, by gin name, in which the game differed from the run's."""

    def __init__(
        self, returns: Iterable[float] = (), changed: dict[str, Any] | None = None
    ) -> None:
        super().__init__(returns)
        self.changed = changed or {}

    def __repr__(self) -> str:
        return super().__repr__() + (f" with {self.changed}" if self.changed else "")


class Run:
    """A run's metrics, and its network after one iteration.

    Its methods take `states`, which are B of these, in an array or a list:
    - the environment's own observations. A Dict's or a Tuple's may also be batched as Gymnasium does it;
    - a `Batch`'s states, [*frame, stack], or those of `envs.make`, [stack, *frame]. Atari's are 84 x 84 x 4 uint8.

    An iterable of such batches will do too. Only 128 states go through the network at a time.
    """

    def __init__(
        self, saved: SavedRun, read_metrics: Callable[[], list[Metrics]] | None = None
    ) -> None:
        agent, spec = saved.settings.agent, saved.spec
        self._saved, self._layers = saved, core.network_shapes(agent, spec).layers
        self._read_metrics = read_metrics or saved.folder.metrics
        self._view: Callable[..., Any] = functools.partial(core.view, agent, spec)
        self._pure_view: Callable[..., Any] = functools.partial(_view, agent, spec)
        self._greedy: Callable[..., Any] = functools.partial(core.greedy, agent, spec)
        if saved.has_users_parts:
            view, self._greedy = _frozen(saved, tuple(self._layers))
            self._view, self._pure_view = view, jax.jit(view.function, static_argnums=0)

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
        return self._read_metrics()

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting's value by its gin name. One that holds parts is text, such as "@Scalar()"."""
        record = self._saved.record
        texts = record["settings"] if record else Config(self._saved.settings).bindings()
        values = {name: syntax.from_text(text) for name, text in texts.items()}
        return {n: texts[n] if any(syntax.references_in(v)) else v for n, v in values.items()}

    @property
    def params(self) -> Params:
        """The online network's Flax variables. Its weights are `params["params"]`."""
        return jax.tree.map(jax.numpy.copy, self._saved.params)

    @property
    def layers(self) -> tuple[str, ...]:
        """The names that `features` takes, from the input on."""
        return tuple(self._layers)

    def q_values(self, states: States) -> np.ndarray:
        """[B, A] float32; for IQN, the mean over fixed quantiles. Column 0 is the environment's first action."""
        return self._each(states, lambda view: view.q_values, self._saved.spec.num_actions)

    def actions(self, states: States) -> np.ndarray:
        """[B] greedy actions, as the environment's `step` takes them. BCQ's are among those that it allows."""
        first = self._own_spaces.first_action if self._own_spaces else 0
        return first + self._each(states, lambda view: view.actions[:, None], 1)[:, 0].astype(int)

    def features(self, states: States, layer: str = FEATURES) -> np.ndarray:
        """[B, units] of one of `layers`, as the probe sees them. By default, of the last hidden one.

        A convolution's are flattened, and IQN's are the mean over quantiles.
        """
        units = core.units_among(self._layers, layer)
        return self._each(states, lambda view: view.layers[layer], units, (layer,))

    def apply(self, params: Params, states: States) -> Array:
        """[B, A] Q-values under any `params`, as a pure JAX function: `jit`, `grad`, `jvp` and Hessians work."""
        return self._pure_view((), params, self._whole(states)).q_values

    def td_loss(self, batch: Batch, params: Params | None = None) -> Array:
        """[B] the agent's own loss on these transitions, with its target network and without noise or augmentation.

        It is a pure JAX function of `params`, which are by default the run's.
        """
        require(isinstance(batch, Batch), "td_loss takes a Batch, as Dataset.transitions gives.")
        saved, own = self._saved, self._saved.params if params is None else params
        state, next_state = self._whole(batch.state), self._whole(batch.next_state)
        batch = batch._replace(state=state, next_state=next_state)
        return _td_losses(saved.settings.agent, saved.spec, own, saved.target(), batch, 0)

    def at(self, iteration: int) -> "Run":
        """The same run, with the weights of another iteration that it has kept."""
        other = copy.copy(self)
        other._saved = self._saved if iteration == self.iteration else self._saved.at(iteration)
        return other

    def probe_states(self, count: int = 1024) -> np.ndarray:
        """[at most `count`, *frame, stack] of the probe's states, the same ones at every iteration."""
        require(count >= 1, f"count must be at least 1, not {count}.")
        with user_code.scope():
            own = self._saved.states or saving.probe_states(self._saved, None, None, None, FEATURES)
        places = np.linspace(0, len(own.rows) - 1, min(count, len(own.rows))).astype(int)
        return own.dataset.states(own.rows[places])

    def evaluate(
        self,
        episodes: int = 10,
        *,
        epsilon: float | None = None,
        seed: int = 0,
        game: str | None = None,
        gin_files: AnyPath | Iterable[AnyPath] = (),
        gin_bindings: str | Iterable[str] = (),
    ) -> Returns:
        """Plays as `coherl eval` does, and gives each episode's unclipped return.

        Args:
            episodes: how many to play.
            epsilon: the chance of a random action; by default, that of the run's evaluation.
            seed: of the environments and of the random actions.
            game: another one, with the same observations and actions.
            gin_files: one or more files that change the `Environment`.
            gin_bindings: likewise, one or more lines such as "Environment.mode = 4".
        """
        for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0)):
            is_valid = isinstance(value, numbers.Integral) and value >= least
            require(is_valid, f"{name} must be a whole number of at least {least}, not {value!r}.")
        rng = seeds.generator(int(seed), seeds.Purpose.EVALUATION)
        policy = functools.partial(self._greedy, self._saved.params)
        with user_code.scope():
            gin = syntax.read(texts(gin_files), texts(gin_bindings))
            scored, environment, changed = scoring.under(self._saved, game, gin)
            evaluation = scored.evaluation(int(episodes), epsilon)
            return Returns(evaluate.evaluate(policy, environment, evaluation, rng).returns, changed)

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

    def _whole(self, states: States) -> Any:
        spec = self._saved.spec
        if isinstance(states, jax.core.Tracer):
            return as_traced(states, spec)
        return np.concatenate(list(batches(states, spec, lambda: self._shown, _BATCH_STATES)))

    def _each(
        self, states: States, pick: Callable[..., Array], width: int, layers: tuple[str, ...] = ()
    ) -> np.ndarray:
        """[B, `width`] of what `pick` takes from a view with these `layers`."""
        saved, found = self._saved, [np.empty((0, width), np.float32)]
        for batch in batches(states, saved.spec, lambda: self._shown, _BATCH_STATES):
            # Padding to a power of two bounds the number of shapes to compile.
            padded = np.resize(batch, (1 << (len(batch) - 1).bit_length(), *batch.shape[1:]))
            found.append(np.asarray(pick(self._view(layers, saved.params, padded)))[: len(batch)])
        return np.concatenate(found)


def texts(given: AnyPath | Iterable[AnyPath]) -> list[str]:
    several = [given] if isinstance(given, str | os.PathLike) else given
    return [os.fspath(each) for each in several]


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
