"""What online and offline training have in common."""

import math
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from coherl.agents.agent import Losses, TrainState
from coherl.errors import require
from coherl.runs.checkpoints import Checkpoint
from coherl.runs.folder import Metrics


class Learner(Protocol):
    def iterate(self, state: TrainState, iteration: int) -> tuple[TrainState, Metrics]:
        """Trains for one iteration. The state given is donated: do not use it again."""

    def save(self, folder: Path) -> dict[str, Any]:
        """Writes what it has beyond the `TrainState` into a checkpoint's folder, and returns its notes."""

    def restore(self, checkpoint: Checkpoint) -> None: ...


class LossSums(NamedTuple):
    """Losses added up on the device, so that an update needs no transfer."""

    td_loss: Array
    penalty: Array
    total: Array

    @staticmethod
    def zero() -> "LossSums":
        return LossSums(*(jnp.zeros(()) for _ in range(3)))

    def add(self, losses: Losses) -> "LossSums":
        return LossSums(self.td_loss + losses.td_loss, self.penalty + losses.penalty, self.total + losses.total)

    def require_finite(self, iteration: int) -> None:
        """Waits for the device."""
        require(math.isfinite(jax.device_get(self.total)), diverged(iteration))

    def means(self, updates: int, has_penalty: bool) -> Metrics:
        td_loss, penalty, _ = (float(value) / max(updates, 1) for value in jax.device_get(self))
        return {
            "td_loss": td_loss if updates else None,
            "penalty": penalty if updates and has_penalty and math.isfinite(penalty) else None,
        }


def diverged(iteration: int) -> str:
    return (
        f"The loss or the weights became NaN or infinite in iteration {iteration}, so the run has stopped; "
        "earlier iterations are kept.\nLower the learning rate or alpha, or check the regularizer."
    )
