"""Measuring an agent's features on a fixed set of states."""

import collections
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from coherl import probe
from coherl.agents import Agent, Params, inspecting
from coherl.agents.networks import FEATURES
from coherl.backend import seeds
from coherl.batch import Spec
from coherl.data import excerpt
from coherl.data.formats.source import Source
from coherl.data.rows import LAST, Window, transitions
from coherl.probe import diagnostics, matrix, measuring
from coherl.replay import Dataset
from coherl.runs.folder import Metrics
from coherl.settings import Probe
from coherl.support import progress
from coherl.support.messages import log

_BATCH_STATES = 128
_PAIRS = 1024  # behind `feature_dot`: each costs one more pass through the network

Decode = Callable[[np.ndarray], np.ndarray]  # from rows to states
Activity = dict[str, np.ndarray]  # by layer, each unit's summed absolute activation


class Findings(NamedTuple):
    features: np.ndarray  # [states, units] of the layer that was probed
    result: probe.Result
    dormancy: dict[str, float]  # of each layer, and of the network


@dataclasses.dataclass(frozen=True)
class ProbeStates:
    """Rows of a dataset. They are decoded batch by batch, since 2^15 Atari states would take 0.9 GB."""

    dataset: Dataset
    rows: np.ndarray
    rows_in_whole: np.ndarray  # the same, unless the dataset is an excerpt
    _warned: list[str] = dataclasses.field(default_factory=list, compare=False)

    def measure(self, agent: Agent, spec: Spec, params: Params, settings: Probe) -> Metrics:
        """For training, which warns once: after that, `rare_unit_sets_max` in the metrics tells."""
        found = self.examine(agent, spec, params, settings.cutoff)
        if found.result.warnings and not self._warned:
            self._warned.extend(found.result.warnings)
            log.warning(f"From the probe, shown once: {' '.join(self._warned)}")
        line = found.result.summary() | found.dormancy
        for layer in settings.layers:
            summary = self.examine(agent, spec, params, settings.cutoff, layer).result.summary()
            # A layer's dormancy counts channels, where its summary would count positions too.
            line |= {f"{layer}/{name}": value for name, value in summary.items()} | found.dormancy
        return line

    def examine(
        self, agent: Agent, spec: Spec, params: Params, cutoff: float | None, layer: str = FEATURES
    ) -> Findings:
        # Positions in `rows`, evenly spread, of states whose successor was recorded.
        going_on = np.flatnonzero(self.dataset.columns.flags[self.rows] & LAST == 0)
        paired = going_on[np.linspace(0, len(going_on) - 1, min(len(going_on), _PAIRS)).astype(int)]
        units = inspecting.units(agent, spec, layer)
        with progress.track("Probing", len(self.rows) + len(paired), "states") as advance:

            def look_at(decode: Decode, rows: np.ndarray) -> tuple[np.ndarray, Activity]:
                found = np.empty((len(rows), units), np.float32)
                activity: Activity = collections.defaultdict(lambda: np.zeros(1))
                for start in range(0, len(rows), _BATCH_STATES):
                    part = rows[start : start + _BATCH_STATES]
                    # Every batch has one shape, so it compiles once.
                    states = decode(np.resize(part, _BATCH_STATES))
                    view = jax.device_get(inspecting.view(agent, spec, (layer,), params, states))
                    found[start : start + len(part)] = view.layers[layer][: len(part)]
                    for name, channels in view.activity.items():
                        activity[name] = activity[name] + channels[: len(part)].sum(0, np.float64)
                    advance(len(part))
                return found, activity

            features, activity = look_at(self.dataset.states, self.rows)
            successors, _ = look_at(self._next_states, self.rows[paired])
        dot = diagnostics.feature_dot([features[paired]], [successors]) if len(paired) else None
        result = measuring.measure(matrix.of(features), cutoff)
        result = dataclasses.replace(result, feature_dot=dot)
        return Findings(features, result, diagnostics.dormancy(activity))

    def decode(self, rows_in_whole: np.ndarray) -> np.ndarray:
        """The states of some of `self.rows_in_whole`."""
        return self.dataset.states(self.rows[np.searchsorted(self.rows_in_whole, rows_in_whole)])

    def _next_states(self, rows: np.ndarray) -> np.ndarray:
        data = self.dataset
        return transitions(data.frames.get, data.columns, rows, Window(data.spec.stack)).next_state


def most_units(agent: Agent, spec: Spec, settings: Probe) -> int:
    """Of any layer that is probed. The probe needs at least as many states."""
    further = [inspecting.units(agent, spec, layer) for layer in settings.layers]
    return max([agent.network(spec).torso.width, *further])


def choose(dataset: Dataset, count: int, units: int) -> ProbeStates:
    """`count` states that depend on the data alone, so that all runs and agents on it are compared alike."""
    rows = draw(dataset.state_rows(), count)
    return _enough(ProbeStates(dataset, rows, rows), count, units)


def choose_in(source: Source, percent: float, count: int, units: int) -> ProbeStates:
    """The same states as `choose` takes, from data that is only probed. Keeps no other frames."""
    return _enough(ProbeStates(*excerpt.states(source, percent, count, draw)), count, units)


def _enough(states: ProbeStates, count: int, units: int) -> ProbeStates:
    found = len(states.rows)
    probe.require_enough_states(found, units)
    if found < count:
        log.info(f"The data has only {found:,} of the probe's {count:,} states: using them all.")
    return states


def draw(rows: np.ndarray, count: int) -> np.ndarray:
    """Uniform and without replacement: a repeated state would halve its own leverage."""
    rng = seeds.generator(0, seeds.Purpose.PROBE)
    return np.sort(rng.choice(rows, min(count, len(rows)), replace=False))
