"""A trained run, as `coherl.train` and `coherl.load` return it."""

import functools
import numbers
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from coherl.agents import inspecting
from coherl.agents.networks import FEATURES
from coherl.api import states as reading
from coherl.api.network import Network
from coherl.api.states import States
from coherl.backend import seeds
from coherl.envs import observations
from coherl.envs.own_spaces import OwnSpaces
from coherl.errors import require
from coherl.play import evaluate
from coherl.report import dopamine
from coherl.support import user_code
from coherl.training.saved import SavedRun

_BATCH_STATES = 128


class Run:
    """A run's metrics, and its network after one iteration.

    Its methods take `states`, which are B of these, in an array or a list:
    - the environment's own observations. A Dict's or a Tuple's may also be batched as Gymnasium does it;
    - a `Batch`'s states, [*frame, stack], or those of `envs.make`, [stack, *frame]. Atari's are 84 x 84 x 4 uint8.

    An iterable of such batches will do too. Only 128 states go through the network at a time.
    """

    def __init__(self, saved: SavedRun) -> None:
        self._saved, self._network = saved, Network(saved)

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
        return tuple(self._network.layers)

    def q_values(self, states: States) -> np.ndarray:
        """The Q-values. For IQN, each is the mean over fixed, evenly spaced quantiles.

        Args:
            states: B states, as the class describes.

        Returns:
            [B, A] float32. Column 0 is the environment's first action.
        """
        return self._each(states, (), lambda view: view.q_values, self._saved.spec.num_actions)

    def actions(self, states: States) -> np.ndarray:
        """The actions with the highest Q-values.

        Args:
            states: B states, as the class describes.

        Returns:
            [B] integers, as the environment's `step` takes them.
        """
        first = self._own_spaces.first_action if self._own_spaces else 0
        return first + self.q_values(states).argmax(axis=1)

    def features(self, states: States, layer: str = FEATURES) -> np.ndarray:
        """A layer's activations, as the probe sees them.

        Args:
            states: B states, as the class describes.
            layer: one of `layers`. By default, the last hidden one.

        Returns:
            [B, units]. A convolution's are flattened, and IQN's are the mean over quantiles.
        """
        units = inspecting.units_among(self._network.layers, layer)
        return self._each(states, (layer,), lambda view: view.layers[layer], units)

    def evaluate(
        self, episodes: int = 10, *, epsilon: float | None = None, seed: int = 0
    ) -> list[float]:
        """Plays in the run's environment, as `coherl eval` does.

        Args:
            episodes: how many to play.
            epsilon: the chance of a random action. By default, that of the run's evaluation.
            seed: of the environments and of the random actions.

        Returns:
            Each episode's return, unclipped.
        """
        for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0)):
            require(
                isinstance(value, numbers.Integral) and value >= least,
                f"{name} must be a whole number of at least {least}, not {value!r}.",
            )
        rng = seeds.generator(int(seed), seeds.Purpose.EVALUATION)
        evaluation = self._saved.evaluation(int(episodes), epsilon)
        policy = functools.partial(self._network.greedy, self._saved.params)
        with user_code.scope():
            return evaluate.evaluate(policy, self._saved.environment(), evaluation, rng).returns

    @functools.cached_property
    def _own_spaces(self) -> OwnSpaces | None:
        with user_code.scope():
            return self._saved.own_spaces()

    @functools.cached_property
    def _shown(self) -> reading.Shown:
        if self._own_spaces is None:
            return None
        space, kind = self._own_spaces.observation, self._saved.settings.environment.layout
        return space, observations.layout(str(self.game), space, kind)

    def _each(
        self,
        states: States,
        layers: tuple[str, ...],
        pick: Callable[[inspecting.View], Any],
        width: int,
    ) -> np.ndarray:
        saved, found = self._saved, [np.empty((0, width), np.float32)]
        for batch in reading.batches(states, saved.spec, lambda: self._shown, _BATCH_STATES):
            # Padding to a power of two bounds the number of shapes to compile.
            padded = np.resize(batch, (1 << (len(batch) - 1).bit_length(), *batch.shape[1:]))
            view = self._network.view(layers, saved.params, padded)
            found.append(np.asarray(pick(view))[: len(batch)])
        return np.concatenate(found)
