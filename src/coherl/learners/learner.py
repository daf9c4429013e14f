"""All that a run knows of a way to learn. A learner trains one run, or several as lanes of one program."""

from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from coherl.agents import Params, TrainState, core
from coherl.backend import lanes, seeds
from coherl.batch import Spec
from coherl.learners.devices import Device
from coherl.learners.sums import Listener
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
    listener: Listener


# From the runs, and their stacked states.
Maker = Callable[[Sequence[Lane], TrainState], "Learner"]


class Learner(Protocol):
    state: TrainState  # [lanes, ...]; each update donates it
    iteration_length: int  # of one lane, in `unit`
    unit: str
    plays: bool  # whether `iterate` steps environments

    @classmethod
    def on_device(
        cls, device: Device, settings: Settings, spec: Spec, dataset: Dataset | None, num_runs: int
    ) -> Maker:
        """Readies a device for so many runs: checks that they fit, and places what their learners share."""

    def iterate(self, iteration: int) -> Work:
        """Trains for one iteration, and returns each lane's outcome. Its metrics include "updates", the total.

        It yields the work done, in `unit`, whenever it would wait, so that the caller can keep other devices busy.
        """

    def save(self, lane: int, folder: Path) -> dict[str, Any]:
        """Writes what a lane has beyond the `TrainState` into a checkpoint's folder, and returns its notes."""

    def restore(self, lane: int, checkpoint: Checkpoint) -> None:
        """Takes back what `save` wrote and returned."""


def initial_state(settings: Settings, spec: Spec, start: Params | None = None) -> TrainState:
    key = seeds.key(settings.run.seed, seeds.Purpose.INIT)
    state = core.init(settings.agent, spec, key, settings.run.alpha, start)
    return state._replace(before_hooks=state) if settings.agent.rare_hook_periods else state


def keys(runs: Sequence[Lane], purpose: seeds.Purpose, device: Device) -> Array:
    """[lanes]"""
    each = [seeds.key(run.settings.run.seed, purpose) for run in runs]
    return jax.device_put(lanes.stack(each), device)
