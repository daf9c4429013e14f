"""Play as rows, and transitions as windows over them. Every replay in coherl samples through this file.

Row t holds a frame, the action taken on it, the reward that followed, and flags. The functions take NumPy
or JAX arrays, so the same code runs on the host and inside a compiled update. Row numbers wrap around,
which makes a ring buffer just rows whose newest is cut. Where E environments take turns in the rows, the row after
another lies a `stride` of E further on.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from coherl.batch import AnyArray, Batch, Sequences
from coherl.errors import require

FIRST = 1  # an episode starts on this row: the frames before it are zeros
TERMINAL = 2  # this row's action ended the episode
CUT = 4  # play went on unrecorded: a time limit, a shard's edge or the ring's cursor follows
LAST = TERMINAL | CUT  # either way, the next row does not continue this one
# With CUT: the observation after a time limit. It is the next state of the row before, and no action was taken on it.
FINAL = 8

GetFrames = Callable[[AnyArray], AnyArray]  # row numbers [...] -> frames [..., *frame]
# A last step for each batch of stacks, such as putting pixels in order.
Settle = Callable[[AnyArray], AnyArray]


class Columns(NamedTuple):
    """Everything in N rows but the frames."""

    action: AnyArray  # [N] int32
    reward: AnyArray  # [N] float32, as the source gave it
    flags: AnyArray  # [N] uint8

    @staticmethod
    def joined(parts: Iterable["Columns"]) -> "Columns":
        return Columns(*map(np.concatenate, zip(*parts, strict=True)))

    def at(self, rows: AnyArray | slice) -> "Columns":
        return Columns(*(column[rows] for column in self))


class Rows(NamedTuple):
    frames: np.ndarray  # [N, *frame]
    columns: Columns


@dataclass(frozen=True)
class Window:
    """How rows become a transition."""

    stack: int
    n_step: int = 1
    gamma: float = 0.99
    clip_rewards: bool = True
    importance_weights: bool = True  # whether one that is drawn by priority gets its weight
    stride: int = 1
    sequence_steps: int = 0

    def __post_init__(self) -> None:
        require(self.n_step >= 1, f"n_step must be at least 1, not {self.n_step}.")
        require(0 <= self.gamma <= 1, f"gamma must lie in [0, 1], not {self.gamma}.")


def flag(first: AnyArray, terminal: AnyArray, cut: AnyArray) -> AnyArray:
    """Flags from booleans. A game over that falls on the time limit is a game over."""
    return np.uint8(FIRST * first + np.where(terminal, TERMINAL, CUT * cut))


def one_row_later(reward: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """[N] each reward on the next row of its episode. A first row gets 0, and a last row's own is dropped.

    >>> one_row_later(np.array([1, 2, 3, 4, 0]), np.array([FIRST, 0, CUT, FIRST, TERMINAL])).tolist()
    [0, 1, 2, 0, 4]
    """
    moved = np.zeros_like(reward)
    goes_on = (flags[:-1] & LAST == 0) & (flags[1:] & FIRST == 0)
    moved[1:][goes_on] = reward[:-1][goes_on]
    return moved


def has_state(flags: AnyArray, rows: AnyArray, stack: int, stride: int = 1) -> AnyArray:
    """[B] whether each row's whole stack is known: it reaches its episode's start, or is unbroken.

    A FINAL row has none, since no agent acted on it.
    """
    known = flags[rows] & FINAL == 0
    started = rows.__array_namespace__().zeros(len(rows), bool)
    for back in range(stack - 1):
        started |= flags[(rows - back * stride) % len(flags)] & FIRST > 0
        known &= started | (flags[(rows - (back + 1) * stride) % len(flags)] & LAST == 0)
    return known


def has_transition(flags: AnyArray, rows: AnyArray, window: Window) -> AnyArray:
    """[B] whether each row has a state, and reaches its episode's end or n steps on without meeting a cut."""
    known = has_state(flags, rows, window.stack, window.stride)
    ended = rows.__array_namespace__().zeros(len(rows), bool)
    for ahead in range(window.n_step):
        flags_ahead = flags[(rows + ahead * window.stride) % len(flags)]
        ended |= flags_ahead & (TERMINAL | FINAL) > 0
        known &= ended | (flags_ahead & CUT == 0)
    return known


def _as_they_are(stacks: AnyArray) -> AnyArray:
    return stacks


def states(
    get_frames: GetFrames,
    flags: AnyArray,
    rows: AnyArray,
    stack: int,
    settle: Settle = _as_they_are,
    stride: int = 1,
) -> AnyArray:
    """[B, *frame, stack] states of rows that have one."""
    return _stack(*_history(get_frames, flags, rows, stack, stride), settle)


def transitions(
    get_frames: GetFrames,
    columns: Columns,
    rows: AnyArray,
    window: Window,
    settle: Settle = _as_they_are,
) -> Batch:
    """The transitions that start on `rows` [B], each of which must have one.

    `settle` gets [B, *frame, stack], or [B, *frame] where a word holds each pixel's stack.
    """
    xp, size = rows.__array_namespace__(), len(columns.flags)
    reward = xp.zeros(rows.shape, xp.float32)
    discount = xp.ones(rows.shape, xp.float32)
    ended, stopped = xp.zeros(rows.shape, bool), xp.zeros(rows.shape, bool)
    steps = xp.zeros_like(rows)
    for ahead in range(window.n_step):
        row = (rows + ahead * window.stride) % size
        gain = xp.clip(columns.reward[row], -1, 1) if window.clip_rewards else columns.reward[row]
        stopped = stopped | ended | (columns.flags[row] & FINAL > 0)
        reward = reward + xp.where(stopped, 0, np.float32(window.gamma**ahead) * gain)
        discount = xp.where(stopped, discount, np.float32(window.gamma ** (ahead + 1)))
        steps = steps + ~stopped
        ended = ended | (~stopped & (columns.flags[row] & TERMINAL > 0))
    state = states(get_frames, columns.flags, rows, window.stack, settle, window.stride)
    later = rows + steps * window.stride
    next_frames, next_masks = _history(
        get_frames, columns.flags, later, window.stack, window.stride, ended
    )
    return Batch(
        state=state,
        action=columns.action[rows],
        reward=reward,
        discount=xp.where(ended, 0, discount),
        next_state=_stack(next_frames, next_masks, settle),
    )


def minibatch(
    get_frames: GetFrames,
    columns: Columns,
    rows: AnyArray,
    window: Window,
    settle: Settle = _as_they_are,
) -> tuple[Batch, Sequences | None]:
    """As `transitions`, with the steps that follow each state if the window asks for any."""
    batch = transitions(get_frames, columns, rows, window, settle)
    if not window.sequence_steps:
        return batch, None
    xp, stride = rows.__array_namespace__(), window.stride
    steps = (rows[:, None] + stride * xp.arange(window.sequence_steps)) % len(columns.flags)
    flags = columns.flags[steps]  # [B, K]
    ends_so_far = xp.cumsum(flags & LAST > 0, axis=1)
    valid = ends_so_far == 0
    was_taken = valid | ((ends_so_far == 1) & (flags & TERMINAL > 0))
    rewards = (
        xp.clip(columns.reward[steps], -1, 1) if window.clip_rewards else columns.reward[steps]
    )

    later = xp.where(valid, steps + stride, rows[:, None]).ravel()
    frames, masks = _history(get_frames, columns.flags, later, window.stack, stride)
    stacks = _stack(frames, [mask & valid.ravel() for mask in masks], settle)
    stacks = stacks.reshape(*steps.shape, *stacks.shape[1:])
    return batch, Sequences(
        states=xp.concatenate([batch.state[:, None], stacks], axis=1),
        actions=xp.where(was_taken, columns.action[steps], 0),
        rewards=xp.where(was_taken, rewards, 0),
        valid=valid,
    )


def _history(
    get_frames: GetFrames,
    flags: AnyArray,
    rows: AnyArray,
    stack: int,
    stride: int,
    ended: AnyArray = None,
) -> tuple[list[AnyArray], list[AnyArray]]:
    """Frames up to `rows`, oldest first, and which are real. Where `ended`, the newest was never seen."""
    xp = rows.__array_namespace__()
    real = xp.ones(rows.shape, bool)
    frames, masks = [], []
    for back in range(stack):
        row = (rows - back * stride) % len(flags)
        mask = real & ~ended if back == 0 and ended is not None else real
        frames.append(get_frames(row))
        masks.append(mask)
        real = real & ~(mask & (flags[row] & FIRST > 0))
    return frames[::-1], masks[::-1]


def _stack(frames: list[AnyArray], masks: list[AnyArray], settle: Settle) -> AnyArray:
    xp = masks[0].__array_namespace__()
    masks = [mask.reshape(-1, *[1] * (frames[0].ndim - 1)) for mask in masks]
    if len(frames) == 4 and frames[0].dtype == np.uint8:
        # Four bytes interleave several times faster as one little-endian word than through a transpose.
        word = sum(frame.astype(xp.uint32) << 8 * age for age, frame in enumerate(frames))
        kept = sum(mask * np.uint32(255 << 8 * age) for age, mask in enumerate(masks))
        return settle(word & kept)[..., None].view(xp.uint8)
    blank = xp.zeros((), frames[0].dtype)
    masked = [xp.where(mask, frame, blank) for frame, mask in zip(frames, masks, strict=True)]
    return settle(xp.stack(masked, axis=-1))
