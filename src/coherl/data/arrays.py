"""Writing a dataset from a user's arrays, a chunk at a time."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coherl import games
from coherl.batch import AnyArray, Spec
from coherl.data import rows, store
from coherl.data.rows import Columns, Rows
from coherl.errors import UserError, require
from coherl.support import files, memory, progress, ranges
from coherl.support.messages import log

_CHUNK_ROWS, _CHUNK_VALUES = 1 << 16, 1 << 21
_SLOT_BITS = 21  # so the encoder of 84 x 84 frames takes at most 0.16 GB


class _Target(NamedTuple):
    """What the arrays become."""

    spec: Spec
    game: str | None
    origin: dict[str, Any]
    first_action: int = 0
    first_state: int | None = (
        None  # of an environment whose observations are one number, made one-hot
    )


def from_arrays(
    path: str | os.PathLike[str],
    observations: AnyArray,
    actions: AnyArray,
    rewards: AnyArray,
    terminals: AnyArray,
    timeouts: AnyArray = None,
    num_actions: int | None = None,
    game: str | None = None,
) -> Path:
    """Writes a dataset from a row for each step, in the order played, as d3rlpy's `MDPDataset` takes them.

    Arrays are read in chunks, so they may be memory maps or HDF5 datasets of any size.

    Args:
        path: a new folder. It appears only once it is whole.
        observations: [N, ...] what each action saw: vectors, or images with channels first or last. Images of
            uint8 are pixels, which the network divides by 255. Atari's are 84 x 84, single or in stacks.
        actions: [N] or [N, 1] whole numbers.
        rewards: [N] or [N, 1], that followed each action.
        terminals: [N] whether the action ended the episode, as booleans or as 0 and 1.
        timeouts: [N] whether a time limit did. A step that is both is terminal. The step of a time-out, or the last
            of an unfinished episode, is only a next state, since nothing tells what followed it.
        num_actions: by default the game's, or else the largest action plus one. On Atari, 18 is the full set.
        game: an Atari game or a Gymnasium id to evaluate in. Without one, runs do not evaluate.

    Returns:
        The folder, for `data=`.

    Raises:
        UserError: if the arrays do not fit each other or the game, or the folder exists.
    """
    folder = Path(path).expanduser()
    files.require_vacant(folder)
    given = {"actions": actions, "rewards": rewards, "terminals": terminals, "timeouts": timeouts}
    if timeouts is None:
        del given["timeouts"]
    observations = _numbers("observations", observations)
    steps = {name: _numbers(name, array) for name, array in given.items()}
    count = _common_length(observations, steps)

    lowest, highest, episodes = math.inf, -math.inf, 0
    for _, columns in _chunks(steps, _CHUNK_ROWS):  # checks them all before the long work
        lowest, highest = min(lowest, columns.action.min()), max(highest, columns.action.max())
        episodes += int(np.count_nonzero(columns.flags & rows.FIRST))
    is_count = num_actions is None or (
        isinstance(num_actions, int | np.integer) and num_actions > 0
    )
    require(is_count, f"num_actions must be a whole number above 0, not {num_actions!r}.")
    chunk_rows = max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // math.prod(observations.shape[1:])))
    sample = _read(observations, 0, chunk_rows)
    if game is None:
        target = _without_game(sample, int(num_actions or max(highest, 0) + 1))
    elif games.find(game):
        target = _of_atari(game, num_actions)
    else:
        target = _of_gymnasium(game, sample)
    spec = target.spec
    _require_actions(target, num_actions, int(lowest), int(highest))
    _frames(sample, 0, target)  # refuses the wrong shape before any folder is made

    with (
        files.new_folder(folder) as draft,
        store.Writer(draft, spec, target.game, slot_bits=_SLOT_BITS) as writer,
        progress.track(f"Writing {folder.name}", count, "steps") as advance,
    ):
        for start, columns in _chunks(steps, chunk_rows):
            before = min(start, 1)  # one more row, which a stack overlaps
            frames = _frames(
                _read(observations, start - before, start + chunk_rows), start - before, target
            )
            if spec.stack > 1:
                frames = _newest(frames, start - before, columns.flags[1 - before :])
            columns = columns._replace(action=columns.action - target.first_action)
            writer.append(Rows(frames[before:], columns))
            advance(len(columns.flags))
        writer.commit({"policy": "unknown"} | target.origin)
    log.info(
        f"Wrote {count:,} steps of {episodes:,} episodes to {folder}: "
        f"{spec.num_actions} actions, and frames of {spec.dtype} {spec.frame_shape}."
    )
    return folder


def _numbers(name: str, array: Any) -> AnyArray:
    """Something whose rows can be sliced. Large arrays stay where they are."""
    try:
        array = array if hasattr(array, "shape") else np.asarray(array)
        kind = np.asarray(array[:1]).dtype.kind
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise UserError(f"{name} must be one array, with a row for each step ({error}).") from error
    require(kind in "biuf", f"{name} must hold real numbers, not {array[:1]!r:.80}.")
    require(math.prod(array.shape), f"{name} is empty: its shape is {tuple(array.shape)}.")
    require(not np.ma.is_masked(array), f"{name} must have no masked values.")
    return array


def _common_length(observations: AnyArray, steps: dict[str, AnyArray]) -> int:
    count = observations.shape[0]
    require(count <= store.MAX_ROWS, f"{count:,} steps are more than 2^31 - 1.")
    for name, array in steps.items():
        shape = tuple(array.shape)
        require(
            shape[0] == count,
            f"The lengths differ: observations has {count:,} rows, and {name} {shape[0]:,}. "
            "Each needs a row for each step, without the observation that follows an episode's last.",
        )
        advice = " They must be discrete, and not one-hot." if name == "actions" else ""
        require(shape[1:] in ((), (1,)), f"{name} must be [N] or [N, 1], not {shape}.{advice}")
    return count


def _read(array: AnyArray, start: int, stop: int) -> np.ndarray:
    chunk = np.array(array[start:stop])
    memory.release_pages(array)
    return chunk


def _require_each(fits: np.ndarray, name: str, rule: str, values: np.ndarray, start: int) -> None:
    if not fits.all():
        place = np.unravel_index(fits.argmin(), fits.shape)
        raise UserError(f"{name} must be {rule}, but row {start + place[0]:,} has {values[place]}.")


def _as_float32(name: str, values: np.ndarray, start: int) -> np.ndarray:
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32)
    _require_each(np.isfinite(floats), name, "finite in float32, and not NaN", values, start)
    return floats


def _as_whole(name: str, values: np.ndarray, start: int) -> np.ndarray:
    floats = values.astype(np.float64)
    is_whole = (floats == np.rint(floats)) & (np.abs(floats) < 2**31)
    _require_each(is_whole, name, "whole numbers", values, start)
    return values.astype(np.int64)


def _as_bool(name: str, values: np.ndarray, start: int) -> np.ndarray:
    _require_each((values == 0) | (values == 1), name, "0 or 1", values, start)
    return values.astype(bool)


def _chunks(steps: dict[str, AnyArray], chunk_rows: int) -> Iterator[tuple[int, Columns]]:
    """The first row and the checked columns of each chunk."""
    count, has_ended = steps["actions"].shape[0], True
    for start in range(0, count, chunk_rows):
        part = {
            name: _read(each, start, start + chunk_rows).ravel() for name, each in steps.items()
        }
        terminal = _as_bool("terminals", part["terminals"], start)
        cut = _as_bool("timeouts", part.get("timeouts", np.zeros_like(terminal)), start)
        cut[-1] |= start + chunk_rows >= count
        ends = terminal | cut
        flags, has_ended = rows.flag(np.append(has_ended, ends[:-1]), terminal, cut), ends[-1]
        action = _as_whole("actions", part["actions"], start)
        yield start, Columns(action, _as_float32("rewards", part["rewards"], start), flags)


def _without_game(sample: np.ndarray, num_actions: int) -> _Target:
    from gymnasium import spaces  # slow to import, and only needed here

    from coherl.envs import observations

    kind: Any = sample.dtype.type if sample.dtype in (np.uint8, bool) else np.float32
    space = spaces.Box(0, 255 if kind is np.uint8 else 1, sample.shape[1:], kind)
    layout, top = observations.layout("The data", space), sample.max()
    if layout.dtype == np.uint8 and 0 < top < 16:
        log.warning(
            f"uint8 images are divided by 255, and these reach {top}. If no pixels, pass floats."
        )
    elif layout.dtype == np.float32 and sample.ndim > 2 and 16 <= top <= 255:
        log.warning(f"these images reach {top:g}. If they are pixels, pass uint8, which is scaled.")
    if _squeezed(layout.shape) == (84, 84):
        log.warning("without game=, a state is one frame. Name an Atari game to stack four.")
    return _Target(Spec(num_actions, layout.shape, str(layout.dtype), stack=1), None, {})


def _of_atari(name: str, num_actions: int | None) -> _Target:
    game, sticky = str(games.find(name)), games.sticky_of_id(name)
    if sticky is None:
        sticky = games.STICKY
        log.info(f"Taking {game} to have had sticky actions. If not, name {game}NoFrameskip-v4.")
    is_full = num_actions not in (None, games.spec(game).num_actions)
    protocol = {"sticky": sticky, "full_action_set": is_full}
    return _Target(games.spec(game, full_action_set=is_full), game, protocol)


def _of_gymnasium(name: str, sample: np.ndarray) -> _Target:
    from gymnasium import spaces

    from coherl import envs
    from coherl.envs import general

    game = envs.resolve(name)
    own = general.own_spaces(envs.Environment(game))
    space, spec = own.observation, own.spec(game, "auto")
    if len(spec.frame_shape) == 3 and len(set(spec.frame_shape)) == 1:
        log.warning(f"{game}'s frames are cubes, so their channels are taken to be last.")
    if isinstance(space, spaces.Box) and (
        sample.min() < space.low.min() or sample.max() > space.high.max()
    ):
        log.warning(f"the observations lie outside {game}'s bounds. Are they scaled as its own?")
    is_number = isinstance(space, spaces.Discrete) and sample[0].size == 1
    first_state = int(space.start) if is_number else None  # type: ignore[attr-defined]
    return _Target(spec, game, {"spaces": own.record()}, own.first_action, first_state)


def _require_actions(target: _Target, given: int | None, lowest: int, highest: int) -> None:
    count, first = target.spec.num_actions, target.first_action
    require(given in (None, count), f"{target.game} has {count} actions, not num_actions={given}.")
    require(count <= ranges.MAX_SIZE, f"{count:,} actions are too many. Number them from 0.")
    may_be_full = target.spec.stack > 1 and count <= highest < 18
    advice = " For Atari's full set, pass num_actions=18." if may_be_full else ""
    require(
        first <= lowest and highest < first + count,
        f"actions must lie from {first} to {first + count - 1}, but span {lowest} to {highest}.{advice}",
    )


def _frames(seen: np.ndarray, start: int, target: _Target) -> np.ndarray:
    """[B, *frame] of observations, or on Atari [B, 84, 84, the number that each stacks]."""
    spec, name = target.spec, "observations"
    if target.first_state is not None:
        states = _as_whole(name, seen.reshape(-1, 1), start) - target.first_state
        one_hot = states == np.arange(spec.frame_shape[0])
        _require_each(one_hot.any(axis=1), name, f"states of {target.game}", seen.ravel(), start)
        return one_hot
    shapes = [spec.frame_shape] if spec.stack == 1 else [(84, 84, k) for k in range(1, 5)]
    # As given, or with a first axis of channels or frames moved to the end.
    orders = (
        [seen]
        if seen.ndim < 4
        else [seen, np.moveaxis(seen, 1, 3).reshape(len(seen), *seen.shape[2:4], -1)]
    )
    fitting = [
        o.reshape(-1, *s) for o in orders for s in shapes if _squeezed(o.shape[1:]) == _squeezed(s)
    ]
    require(
        fitting and (spec.dtype != "uint8" or seen.dtype == np.uint8),
        f"The observations are {seen.dtype} {seen.shape[1:]}, but {target.game}'s frames are "
        f"{spec.dtype} {spec.frame_shape}.",
    )
    if spec.dtype == "uint8":
        return fitting[0]
    return (_as_bool if spec.dtype == "bool" else _as_float32)(name, fitting[0], start)


def _newest(stacks: np.ndarray, start: int, later_flags: np.ndarray) -> np.ndarray:
    """[B, 84, 84] of [B, 84, 84, K]. The older frames are dropped, so they must be those of the rows before."""
    if stacks.shape[-1] > 1:
        is_next = (stacks[1:, ..., -2] == stacks[:-1, ..., -1]).all(axis=(1, 2))
        if len(broken := np.flatnonzero(~is_next & (later_flags & rows.FIRST == 0))):
            raise UserError(
                f"The stack in row {start + 1 + broken[0]:,} does not continue the one before. Rows must be "
                "in the order played, with the newest frame last, and each episode's end marked."
            )
    return stacks[..., -1]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
