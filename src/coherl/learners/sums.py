"""The values that updates log, added up on the device so that an update needs no transfer."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from coherl.agents import Agent, core
from coherl.agents.objective import Losses
from coherl.batch import AnyArray, Spec
from coherl.errors import UserError
from coherl.learners.devices import Device
from coherl.runs.folder import Metrics

# These two tell of a failure, and are not logged. A broken batch is one for which the replay had no transitions.
_TOTAL, _BROKEN = "/total", "/broken"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LossSums:
    """A float32 sum of 62,500 losses is wrong in the fourth digit, so what each addition loses is kept (Kahan)."""

    parts: AnyArray  # [3, names]: the sums, what rounding has added to each, and the counts
    names: tuple[str, ...] = field(metadata={"static": True})

    @staticmethod
    def zero(agent: Agent, spec: Spec, num_lanes: int, device: Device) -> "LossSums":
        names = (_TOTAL, _BROKEN, "td_loss", "penalty", *core.scalar_names(agent, spec))
        parts = np.zeros((num_lanes, 3, len(names)), np.float32)
        return LossSums(jax.device_put(parts, device), names)

    def add(self, losses: Losses, is_broken: AnyArray = False) -> "LossSums":
        values = {_TOTAL: losses.total, _BROKEN: is_broken, "td_loss": losses.td_loss}
        values |= losses.scalars
        if losses.penalty is not None:
            values["penalty"] = losses.penalty
        counted = [losses.measured.get(name, name in values) for name in self.names]
        old, excess, counts = self.parts
        added = jnp.array([values.get(name, 0) for name in self.names], jnp.float32) - excess
        new = old + added
        parts = jnp.stack([new, (new - old) - added, counts + jnp.array(counted, jnp.float32)])
        return replace(self, parts=parts)

    def fetch(self) -> list["Sums"]:
        """Each lane's. Waits for the device."""
        lanes = np.asarray(self.parts, np.float64)
        return [Sums(self.names, sums, counts) for sums, _, counts in lanes]


class Sums(NamedTuple):
    names: tuple[str, ...]
    totals: np.ndarray
    counts: np.ndarray

    def failure(self, iteration: int) -> UserError | None:
        if self.totals[self.names.index(_BROKEN)]:
            return UserError(
                "The replay holds next to no whole n-step transition. Raise Online.warmup_steps, "
                "Online.replay_frames or Environment.max_episode_steps, or lower Agent.n_step."
            )
        is_sound = math.isfinite(self.totals[self.names.index(_TOTAL)])
        return None if is_sound else UserError(diverged(iteration))

    def since(self, earlier: "Sums") -> "Sums":
        with np.errstate(invalid="ignore"):  # an infinite sum gives NaN, which is not logged
            return Sums(self.names, self.totals - earlier.totals, self.counts - earlier.counts)

    def means(self) -> Metrics:
        """None for a value that no update had, or that is not finite."""
        return {
            name: float(total / count) if count and math.isfinite(total) else None
            for name, total, count in zip(self.names, self.totals, self.counts, strict=True)
            if name not in (_TOTAL, _BROKEN)
        }


def diverged(iteration: int) -> str:
    return (
        f"The loss or the weights became NaN or infinite in iteration {iteration}, so the run has stopped; "
        "earlier iterations are kept.\nLower the learning rate or alpha, or check the regularizer."
    )
