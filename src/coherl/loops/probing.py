"""Measuring an agent's features on a fixed set of states."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from coherl import probe
from coherl.agents import agent as agents
from coherl.batch import Spec
from coherl.errors import require
from coherl.loops import seeds
from coherl.probe import diagnostics, matrix, measuring
from coherl.replay import Dataset, store
from coherl.replay.ring_io import RingView
from coherl.replay.rows import CUT, LAST, Columns, Rows, Window, transitions
from coherl.support import files, progress

_BATCH_STATES = 128
_PAIRS = 1024  # behind `feature_dot`: each costs one more pass through the network


@dataclasses.dataclass(frozen=True)
class ProbeStates:
    """Rows of a dataset. They are decoded batch by batch, since 2^15 Atari states would take 0.9 GB."""

    dataset: Dataset
    rows: np.ndarray
    _warned: list[str] = dataclasses.field(default_factory=list, compare=False)

    def measure(
        self, agent: agents.Agent, spec: Spec, params: agents.Params, cutoff: float
    ) -> probe.Result:
        """For training, which warns once: after that, `rare_unit_sets_max` in the metrics tells."""
        _, result = self.examine(agent, spec, params, cutoff)
        if result.warnings and not self._warned:
            self._warned.extend(result.warnings)
            progress.say(f"Warning from the probe, shown once: {' '.join(result.warnings)}")
        return result

    def examine(
        self, agent: agents.Agent, spec: Spec, params: agents.Params, cutoff: float
    ) -> tuple[matrix.Matrix, probe.Result]:
        """The features, and what the probe finds in them."""
        paired = self._paired()
        with progress.track("Probing", len(self.rows) + len(paired), "states") as advance:

            def features_of(
                decode: Callable[[np.ndarray], np.ndarray], rows: np.ndarray
            ) -> np.ndarray:
                found = np.empty((len(rows), agent.network(spec).torso.width), np.float32)
                for start in range(0, len(rows), _BATCH_STATES):
                    part = rows[start : start + _BATCH_STATES]
                    # Every batch has one shape, so it compiles once.
                    batch = agents.features(
                        agent, spec, params, decode(np.resize(part, _BATCH_STATES))
                    )
                    found[start : start + len(part)] = np.asarray(batch)[: len(part)]
                    advance(len(part))
                return found

            features = features_of(self.dataset.states, self.rows)
            successors = features_of(self._next_states, self.rows[paired])
        dot = diagnostics.feature_dot([features[paired]], [successors]) if len(paired) else None
        whole = matrix.of(features)
        return whole, dataclasses.replace(measuring.measure(whole, cutoff), feature_dot=dot)

    def _paired(self) -> np.ndarray:
        """Positions in `rows`, evenly spread, of states whose successor was recorded."""
        going_on = np.flatnonzero(self.dataset.columns.flags[self.rows] & LAST == 0)
        return going_on[np.linspace(0, len(going_on) - 1, min(len(going_on), _PAIRS)).astype(int)]

    def _next_states(self, rows: np.ndarray) -> np.ndarray:
        data = self.dataset
        return transitions(data.frames.get, data.columns, rows, Window(data.spec.stack)).next_state


def choose(dataset: Dataset, count: int, units: int) -> ProbeStates:
    """`count` states that depend on the data alone, so that all runs and agents on it are compared alike."""
    rows = _draw(dataset.state_rows(), count)
    probe.require_enough_states(len(rows), units)
    if len(rows) < count:
        progress.say(
            f"The probe asked for {count:,} states, but the data has only {len(rows):,}: using them all."
        )
    return ProbeStates(dataset, rows)


def save_from_play(
    ring: RingView, count: int, game: str | None, folder: Path, run_id: str | None
) -> None:
    """Keeps `count` of the ring's states as a dataset in which each is a fragment of its own."""
    rows, spec = _draw(ring.state_rows(), count), ring.spec
    with files.staged_folder(folder) as scratch, store.Writer(scratch, spec, game) as writer:
        for start in range(0, len(rows), _BATCH_STATES):
            stacks = np.moveaxis(ring.states(rows[start : start + _BATCH_STATES]), -1, 1)
            flags = np.zeros(stacks.shape[:2], np.uint8)
            flags[:, -1] = CUT  # so only a fragment's last row has a whole stack
            blank = np.zeros(flags.size)
            writer.append(
                Rows(stacks.reshape(-1, *spec.frame_shape), Columns(blank, blank, flags.ravel()))
            )
        writer.commit({"probe_states_from": "the run's own play", "run_id": run_id})


def require_own_play(folder: Path, run_id: str | None) -> None:
    """Refuses states that `save_from_play` kept for another run."""
    require(
        store.read(folder).manifest["origin"].get("run_id") == run_id,
        f"{folder} holds the states of another run. Put this run's own back, or start a new run.",
    )


def _draw(rows: np.ndarray, count: int) -> np.ndarray:
    """Uniform and without replacement: a repeated state would halve its own leverage."""
    return np.sort(
        seeds.generator(0, seeds.Purpose.PROBE).choice(rows, min(count, len(rows)), replace=False)
    )
