"""A trained run, as `coherl.train` and `coherl.load` return it."""

import functools
import numbers
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from coherl.agents import core, inspecting
from coherl.agents.networks import FEATURES
from coherl.api import states as reading
from coherl.api.states import States
from coherl.backend import seeds
from coherl.errors import require
from coherl.report import dopamine
from coherl.training.saved import SavedRun

_BATCH_STATES = 128


class Run:
    """A run's metrics, and its network after one iteration.

    States are an array in the layout of a `Batch` or in that of `envs.make`, or an iterable of such
    arrays. They go through the network 128 at a time, so there may be any number of them.
    """

    def __init__(self, saved: SavedRun) -> None:
        self._saved = saved

    def __repr__(self) -> str:
        return f"<coherl.Run {self.path} on {self.game}, iteration {self.iteration}>"

    @property
    def path(self) -> Path:
        return self._saved.folder.path

    @property
    def game(self) -> str:
        return str(self._saved.settings.environment.game)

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
        return tuple(core.network_shapes(self._saved.settings.agent, self._saved.spec).layers)

    def q_values(self, states: States) -> np.ndarray:
        """[B, A]. For IQN, the mean over fixed, evenly spaced quantiles."""
        return self._each(states, (), lambda view: view.q_values, self._saved.spec.num_actions)

    def actions(self, states: States) -> np.ndarray:
        """[B] those with the highest Q-values."""
        return self.q_values(states).argmax(axis=1)

    def features(self, states: States, layer: str = FEATURES) -> np.ndarray:
        """[B, units] of one of `layers`, as the probe sees them. A convolution's are flattened."""
        units = inspecting.units(self._saved.settings.agent, self._saved.spec, layer)
        return self._each(states, (layer,), lambda view: view.layers[layer], units)

    def evaluate(
        self, episodes: int = 10, *, epsilon: float | None = None, seed: int = 0
    ) -> list[float]:
        """The returns that `coherl eval` finds. Without `epsilon`, it explores as the run's evaluation does."""
        for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0)):
            require(
                isinstance(value, numbers.Integral) and value >= least,
                f"{name} must be a whole number of at least {least}, not {value!r}.",
            )
        rng = seeds.generator(int(seed), seeds.Purpose.EVALUATION)
        return self._saved.evaluate(int(episodes), epsilon, rng).returns

    def _each(
        self,
        states: States,
        layers: tuple[str, ...],
        pick: Callable[[inspecting.View], Any],
        width: int,
    ) -> np.ndarray:
        saved, found = self._saved, [np.empty((0, width), np.float32)]
        for batch in reading.batches(states, saved.spec, _BATCH_STATES):
            # Padding to a power of two bounds the number of shapes to compile.
            padded = np.resize(batch, (1 << (len(batch) - 1).bit_length(), *batch.shape[1:]))
            view = inspecting.view(saved.settings.agent, saved.spec, layers, saved.params, padded)
            found.append(np.asarray(pick(view))[: len(batch)])
        return np.concatenate(found)
