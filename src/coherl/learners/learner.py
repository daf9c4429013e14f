"""All that a run knows of a way to learn. A learner trains one run, or several as lanes of one program."""

import functools
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from coherl.agents import Params, TrainState, core
from coherl.backend import lanes, seeds
from coherl.batch import Spec
from coherl.learners.devices import Device
from coherl.learners.sums import LossSums, Sums
from coherl.replay import Dataset
from coherl.runs.checkpoints import Checkpoint
from coherl.runs.claim import Claim
from coherl.runs.folder import Metrics
from coherl.settings import Settings

# One run's failure leaves the other lanes as they would be without it.
Outcome = Metrics | Exception
Work = Generator[int, None, list[Outcome]]


class Lane(NamedTuple):
    """What a learner is given of one run."""

    settings: Settings  # the lanes of a learner differ only in `run`
    claim: Claim  # on the run's folder
    run_id: str | None  # marks the files that are written there
    # Is told values within an iteration, and the updates or, online, the steps at which they were taken.
    listener: Callable[[int, Metrics], None]


# From the runs, and their stacked states.
Maker = Callable[[Sequence[Lane], TrainState], "Learner"]


class Learner:
    unit = "steps"
    plays = True  # whether `iterate` steps environments

    @classmethod
    def on_device(
        cls, device: Device, settings: Settings, spec: Spec, dataset: Dataset | None, num_runs: int
    ) -> Maker:
        """Readies a device for so many runs: checks that they fit, and places what their learners share."""
        return functools.partial(cls, device, spec)

    def __init__(self, device: Device, spec: Spec, runs: Sequence[Lane], state: TrainState) -> None:
        self._device, self._spec, self._runs = device, spec, runs
        self._agent, self._online = runs[0].settings.agent, runs[0].settings.online
        self._keys = self._keys_for(seeds.Purpose.UPDATES)
        self.state = jax.device_put(state, device)  # [lanes, ...]; each update donates it
        self.iteration_length = self._online.iteration_steps  # of one lane, in `unit`

    def iterate(self, iteration: int) -> Work:
        """Trains for one iteration, and returns each lane's outcome. Its metrics include "updates", the total.

        It yields the work done, in `unit`, whenever it would wait, so that the caller can keep other devices busy.
        """
        raise NotImplementedError

    def save(self, lane: int, folder: Path) -> dict[str, Any]:
        """Writes what a lane has beyond the `TrainState` into a checkpoint's folder, and returns its notes."""
        return {}

    def restore(self, lane: int, checkpoint: Checkpoint) -> None:
        """Takes back what `save` wrote and returned."""

    def _keys_for(self, purpose: seeds.Purpose) -> Array:
        each = [seeds.key(run.settings.run.seed, purpose) for run in self._runs]
        return jax.device_put(lanes.stack(each), self._device)

    def _begin_sums(self) -> LossSums:
        sums = LossSums.zero(self._agent, self._spec, len(self._runs), self._device)
        self._told = sums.fetch()
        return sums

    def _tell(self, steps: int | list[int], so_far: list[Sums]) -> None:
        """Tells each lane's listener the means of its losses since it was last told."""
        for lane, step in enumerate(np.broadcast_to(steps, len(so_far)).tolist()):
            if (recent := so_far[lane].since(self._told[lane])).counts.any():
                self._runs[lane].listener(step, recent.means())
        self._told = so_far


def initial_state(settings: Settings, spec: Spec, start: Params | None = None) -> TrainState:
    key = seeds.key(settings.run.seed, seeds.Purpose.INIT)
    state = core.init(settings.agent, spec, key, settings.run.alpha, start)
    return state._replace(before_hooks=state) if settings.agent.rare_hook_periods else state
