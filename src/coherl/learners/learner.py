"""What online and offline training have in common. A learner trains one run, or several as lanes of one program."""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, Protocol

import jax
from jax import Array

from coherl.agents import core
from coherl.backend import lanes, seeds
from coherl.batch import Spec
from coherl.learners.devices import Device
from coherl.learners.sums import Listener
from coherl.runs.checkpoints import Checkpoint
from coherl.runs.folder import Metrics
from coherl.settings import Settings

# One run's failure leaves the other lanes as they would be without it.
Outcome = Metrics | Exception
Work = Generator[int, None, list[Outcome]]


class Learner(Protocol):
    state: core.TrainState  # [lanes, ...]; each update donates it
    listeners: dict[int, Listener]  # by lane

    def iterate(self, iteration: int) -> Work:
        """Trains for one iteration, and returns each lane's outcome.

        It yields the steps or updates done whenever it would wait, so that the caller can keep other devices busy.
        """

    def save(self, lane: int, folder: Path) -> dict[str, Any]:
        """Writes what a lane has beyond the `TrainState` into a checkpoint's folder, and returns its notes."""

    def restore(self, lane: int, checkpoint: Checkpoint) -> None: ...


def initial_state(
    settings: Settings, spec: Spec, start: core.Params | None = None
) -> core.TrainState:
    key = seeds.key(settings.run.seed, seeds.Purpose.INIT)
    return core.init(settings.agent, spec, key, settings.run.alpha, start)


def keys(runs: Sequence[Settings], purpose: seeds.Purpose, device: Device) -> Array:
    """[lanes]"""
    return jax.device_put(
        lanes.stack([seeds.key(settings.run.seed, purpose) for settings in runs]), device
    )
