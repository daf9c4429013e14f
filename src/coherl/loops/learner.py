"""What online and offline training have in common. A learner trains one run, or several as lanes of one program."""

import math
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coherl.agents import agent as agents
from coherl.backend import lanes
from coherl.batch import AnyArray, Spec
from coherl.errors import UserError
from coherl.loops import seeds
from coherl.loops.devices import Device
from coherl.loops.settings import Settings
from coherl.runs.checkpoints import Checkpoint
from coherl.runs.folder import Metrics

# One run's failure leaves the other lanes as they would be without it.
Outcome = Metrics | Exception
Work = Generator[int, None, list[Outcome]]


class Learner(Protocol):
    state: agents.TrainState  # [lanes, ...]; each update donates it

    def iterate(self, iteration: int) -> Work:
        """Trains for one iteration, and returns each lane's outcome.

        It yields the steps or updates done whenever it would wait, so that the caller can keep other devices busy.
        """

    def save(self, lane: int, folder: Path) -> dict[str, Any]:
        """Writes what a lane has beyond the `TrainState` into a checkpoint's folder, and returns its notes."""

    def restore(self, lane: int, checkpoint: Checkpoint) -> None: ...


def initial_state(settings: Settings, spec: Spec) -> agents.TrainState:
    return agents.init(
        settings.agent, spec, seeds.key(settings.run.seed, seeds.Purpose.INIT), settings.run.alpha
    )


def keys(runs: Sequence[Settings], purpose: seeds.Purpose, device: Device) -> Array:
    """[lanes]"""
    return jax.device_put(
        lanes.stack([seeds.key(settings.run.seed, purpose) for settings in runs]), device
    )


class LossSums(NamedTuple):
    """Losses added up on the device, so that an update needs no transfer.

    A float32 sum of 62,500 losses is wrong in the fourth digit, so what each addition loses is kept (Kahan).
    """

    parts: AnyArray  # [2, 4]: the fields of `Sums`, and what rounding has added to each

    @staticmethod
    def zero(num_lanes: int, device: Device) -> "LossSums":
        return jax.device_put(
            LossSums(np.zeros((num_lanes, 2, len(Sums._fields)), np.float32)), device
        )

    def add(self, losses: agents.Losses, is_broken: AnyArray = False) -> "LossSums":
        old, excess = self.parts
        added = (
            jnp.stack([losses.td_loss, losses.penalty, losses.total, jnp.float32(is_broken)])
            - excess
        )
        new = old + added
        return LossSums(jnp.stack([new, (new - old) - added]))

    def fetch(self) -> list["Sums"]:
        """Each lane's. Waits for the device."""
        return [Sums(*sums) for sums in jax.device_get(self.parts)[:, 0].tolist()]


class Sums(NamedTuple):
    td_loss: float
    penalty: float
    total: float
    broken_batches: float  # for which the replay had no transitions

    def failure(self, iteration: int) -> UserError | None:
        if self.broken_batches:
            return UserError(
                "The replay holds next to no whole n-step transition. Raise Online.warmup_steps, "
                "Online.replay_frames or Environment.max_episode_steps, or lower Agent.n_step."
            )
        return None if math.isfinite(self.total) else UserError(diverged(iteration))

    def means(self, updates: int, has_penalty: bool) -> Metrics:
        return {
            "td_loss": self.td_loss / updates if updates else None,
            "penalty": self.penalty / updates
            if updates and has_penalty and math.isfinite(self.penalty)
            else None,
        }


def diverged(iteration: int) -> str:
    return (
        f"The loss or the weights became NaN or infinite in iteration {iteration}, so the run has stopped; "
        "earlier iterations are kept.\nLower the learning rate or alpha, or check the regularizer."
    )
