"""The online replay: the latest rows of play, each frame once, sampled uniformly or by priority.

It lives on the device, and these pure functions run inside the compiled steps. Of E environments, number e has
rows e, e + E and so on. A lone one spends `stack - 1` blank rows ahead of each episode. Nothing reads those rows.
They keep capacity and warm-up, which count rows, the same as Dopamine's.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coherl.backend import compiling
from coherl.batch import AnyArray, Batch, Sequences, Spec
from coherl.data import rows
from coherl.data.rows import CUT, FINAL, FIRST, Columns, GetFrames, Settle, Window
from coherl.replay import compressed, priorities
from coherl.replay.compressed import Tiled, put
from coherl.replay.priorities import Priorities

_MAX_DRAWS = 1000  # for each place in a batch

# An attempt's number -> rows [B], and whether each has a transition.
Draw = Callable[[Array], tuple[Array, Array]]


class Ring(NamedTuple):
    frames: AnyArray  # [capacity or fewer, values in a frame], or `Tiled`
    columns: Columns  # [capacity]; unused rows, and the newest until its outcome is known, are CUT
    priorities: Priorities | None
    cursor: Array  # [E] where each environment's next row goes
    held_rows: Array


class Turn(NamedTuple):
    """What the emulator has shown since the last turn: the newest row's outcome, and the next row's frame.

    With several environments, each field is [E].
    """

    closes: AnyArray = False  # whether the next three are given
    action: AnyArray = 0
    reward: AnyArray = 0.0
    flags: AnyArray = 0
    opens: AnyArray = False  # whether a frame is given; it must be, unless the episode is over
    is_first: AnyArray = False


def packed(turns: Sequence[Turn]) -> np.ndarray:
    """[lanes, fields, ...], since each array that is sent to the device has a fixed cost."""
    return np.array(turns, np.float32)


def unpacked(numbers: Array) -> Turn:
    """From one lane of `packed`. Each field gets the type of its default."""
    fields = zip(Turn._field_defaults.items(), numbers, strict=True)
    return Turn(**{name: value.astype(type(default)) for (name, default), value in fields})


def around_final_frame(turn: Turn) -> tuple[Turn, Turn]:
    """Splits a turn whose step met a time limit. The first part takes the frame after it, for a FINAL row."""
    before = turn._replace(flags=turn.flags & ~CUT, opens=True, is_first=False)
    return before, turn._replace(action=0, reward=0.0, flags=CUT | FINAL)


class Sample(NamedTuple):
    rows: Array  # [B]
    batch: Batch
    sequence: Sequences | None
    weights: Array  # [B] importance weights
    # False if the ring holds next to no transition, and so the batch is not to be trusted.
    is_whole: Array


@dataclasses.dataclass(frozen=True)
class Size:
    capacity: int  # rows, a multiple of `num_envs`
    num_envs: int = 1
    is_compressed: bool = False
    # A ring that will never be given more than so many takes memory for only so many frames.
    max_added_rows: int | None = None


@functools.cache
def bytes_needed(size: Size, spec: Spec) -> int:
    shapes = jax.eval_shape(lambda: empty(size, spec, prioritized=True))
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(shapes))


def empty(size: Size, spec: Spec, *, prioritized: bool) -> Ring:
    capacity = size.capacity
    num_frames = min(capacity, size.max_added_rows or capacity)
    frames: Array | Tiled
    if size.is_compressed:
        frames = compressed.empty(capacity, num_frames, size.num_envs)
    else:
        frames = jnp.zeros((num_frames, math.prod(spec.frame_shape)), spec.dtype)
    flags = jnp.full(capacity, CUT, jnp.uint8)
    columns = Columns(jnp.zeros(capacity, jnp.int32), jnp.zeros(capacity), flags)
    ranking = priorities.blank(capacity) if prioritized else None
    return Ring(frames, columns, ranking, jnp.arange(size.num_envs), jnp.int32(0))


def rows_added(turn: Turn, stack: int) -> AnyArray:
    return turn.opens * (1 + turn.is_first * (stack - 1))


def add(ring: Ring, turn: Turn, frames: Array, stack: int) -> Ring:
    """Adds each environment's turn, with its one of `frames` [E, *frame].

    One scatter for each array, always of several rows: XLA turns that of a single row into a copy of the ring.
    """
    capacity, num_envs = len(ring.columns.flags), len(ring.cursor)
    turn = Turn(*(jnp.broadcast_to(field, num_envs)[:, None] for field in turn))
    count, offsets = rows_added(turn, stack), jnp.arange(-1, stack)
    # The newest row, any blanks, and the frame's.
    numbers = (ring.cursor[:, None] + offsets * num_envs) % capacity
    is_closed, is_opened = (offsets < 0) & turn.closes, (offsets >= 0) & (offsets < count)
    has_frame = is_opened & (offsets == count - 1)

    flags = jnp.where(is_closed, turn.flags, CUT | FIRST * (has_frame & turn.is_first))
    columns = Columns(
        put(ring.columns.action, numbers, is_closed, turn.action),
        put(ring.columns.reward, numbers, is_closed, turn.reward),
        put(ring.columns.flags, numbers, is_closed | is_opened, flags),
    )
    held: Array | Tiled
    if isinstance(ring.frames, Tiled):
        held = ring.frames.with_frames(numbers, has_frame, frames)
    else:
        held = put(ring.frames, numbers, has_frame, frames.reshape(num_envs, 1, -1))
    ranking = ring.priorities
    if ranking is not None:
        # No update would ever lower a FINAL row's priority, and it would take more and more of the draws.
        is_set = is_opened | (is_closed & (turn.flags & FINAL > 0))
        values = has_frame.ravel() * ranking.largest
        ranking = priorities.put(ranking, numbers.ravel(), values, is_set.ravel())
    cursor = ring.cursor + count[:, 0] * num_envs
    held_rows = jnp.clip(cursor.max() // num_envs * num_envs, ring.held_rows, capacity)
    return Ring(held, columns, ranking, cursor % capacity, held_rows)


def sample(ring: Ring, spec: Spec, window: Window, key: Array, batch_size: int) -> Sample:
    """Draws with replacement; by priority, once from each of `batch_size` equal strata."""
    window = dataclasses.replace(window, stride=len(ring.cursor))
    tree = None if ring.priorities is None else priorities.sum_tree(ring.priorities)

    def draw(attempt: Array) -> tuple[Array, Array]:
        attempt_key = jax.random.fold_in(key, attempt)
        if tree is None:
            drawn = jax.random.randint(attempt_key, (batch_size,), 0, ring.held_rows)
        else:
            uniform = jax.random.uniform(attempt_key, (batch_size,))
            stratified = (jnp.arange(batch_size) + uniform) / batch_size
            drawn = priorities.find(tree, jnp.where(attempt == 0, stratified, uniform))
        return drawn, rows.has_transition(ring.columns.flags, drawn, window)

    drawn, is_valid = _in_turn(draw, batch_size) if compiling.for_cpu() else _all_at_once(draw)
    weights = jnp.ones(batch_size)
    if ring.priorities is not None and window.importance_weights:
        weights = priorities.importance_weights(ring.priorities.leaves[drawn])

    get, settle = _reader(ring, spec)
    batch, sequence = rows.minibatch(get, ring.columns, drawn, window, settle)
    return Sample(drawn, batch, sequence, weights, is_valid.all())


def _reader(ring: Ring, spec: Spec) -> tuple[GetFrames, Settle]:
    if isinstance(ring.frames, Tiled):
        return ring.frames.reader()
    shape = -1, *spec.frame_shape
    return lambda numbers: ring.frames[numbers].reshape(shape), compiling.cpu_barrier


def _in_turn(draw: Draw, batch_size: int) -> tuple[Array, Array]:
    """Each place's first valid row [B], and whether it got one. It stops as soon as all have."""

    def redraw(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        attempt, drawn, is_valid = carry
        fresh, is_fresh_valid = draw(attempt)
        return attempt + 1, jnp.where(is_valid, drawn, fresh), is_valid | is_fresh_valid

    def goes_on(carry: tuple[Array, Array, Array]) -> Array:
        attempt, _, is_valid = carry
        return (attempt < _MAX_DRAWS) & ~is_valid.all()

    none_yet = jnp.int32(0), jnp.zeros(batch_size, jnp.int32), jnp.zeros(batch_size, bool)
    return jax.lax.while_loop(goes_on, redraw, none_yet)[1:]


def _all_at_once(draw: Draw) -> tuple[Array, Array]:
    """The same rows as `_in_turn`. A GPU must ask the host whether to go round a loop again, and this has none."""
    drawn, is_valid = jax.vmap(draw)(jnp.arange(_MAX_DRAWS))  # [draws, B]
    first = is_valid.argmax(axis=0)
    return jnp.take_along_axis(drawn, first[None], axis=0)[0], is_valid.any(axis=0)


def prioritize(
    ranking: Priorities, drawn: Array, td_losses: Array, where: AnyArray = True
) -> Priorities:
    """Sets the priorities of the rows `drawn` [B] from their losses [B], if `where` holds."""
    return priorities.put(ranking, drawn, priorities.from_losses(td_losses), where)
