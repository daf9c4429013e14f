"""The records that pass between environments, replay and agents."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

AnyArray = Any  # NumPy on the host, JAX on the device


class Batch(NamedTuple):
    """Transitions, with the n-step sum and the episode's end already folded in."""

    state: AnyArray  # [B, *frame, stack], oldest frame first; Atari: [B, 84, 84, 4] uint8
    action: AnyArray  # [B] int32
    reward: AnyArray  # [B] float32, discounted sum of up to n rewards
    discount: AnyArray  # [B] float32, gamma to the steps summed, or 0 at an episode's real end
    next_state: AnyArray  # as `state`, n steps later, or fewer at a time limit


class Sequences(NamedTuple):
    """The K steps that follow each of B states. What lies past an episode's end, or was not recorded, is zeros.

    Attributes:
        states: [B, K + 1, *frame, stack]. The first of each row is the batch's state.
        actions: [B, K]. Action k was taken in state k.
        rewards: [B, K] of those actions, each of one step, and clipped if the agent clips.
        valid: [B, K] whether state k + 1 lies in the same episode. A terminal step is not valid,
            since no state follows it, but it has its action and its reward.
    """

    states: AnyArray
    actions: AnyArray
    rewards: AnyArray
    valid: AnyArray


@dataclass(frozen=True)
class Spec:
    """What an environment shows and accepts. The defaults are Atari's."""

    num_actions: int
    frame_shape: tuple[int, ...] = (84, 84)
    dtype: str = "uint8"
    stack: int = 4

    def __post_init__(self) -> None:
        object.__setattr__(self, "frame_shape", tuple(self.frame_shape))  # JSON gives a list

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (*self.frame_shape, self.stack)

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) * np.dtype(self.dtype).itemsize
