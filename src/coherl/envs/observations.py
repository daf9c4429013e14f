"""An environment's own spaces, and turning any Gymnasium observation into one array that a torso can read.

Networks read uint8 as pixels and divide it by 255, so that type is kept for images only.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from coherl.batch import Spec
from coherl.errors import UserError, require

_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)
_MIN_PICTURE_SIDE = 36  # no image has so many channels, and the Nature torso starts here

# "pixels" is as "auto", but takes any uint8 grid for pixels. "as_given" does too, and moves or scales nothing else.
LayoutName = Literal["auto", "pixels", "as_given"]
Keys = tuple[Any, ...]  # the way to one entry of nested Dict and Tuple spaces


@dataclasses.dataclass(frozen=True)
class Layout:
    name: str  # of the environment
    shape: tuple[int, ...]
    dtype: np.dtype
    arrange: Callable[[Any], Any]  # from an observation to its numbers, in the order of `shape`

    def stack_of_one(self, observation: Any) -> np.ndarray:
        try:
            return np.asarray(self.arrange(observation), self.dtype).reshape(1, *self.shape)
        except (ValueError, TypeError, LookupError) as error:
            raise UserError(f"{self.name} does not fit its observation_space: {error}") from error


def layout(name: str, space: spaces.Space, kind: LayoutName = "auto") -> Layout:
    """Images get their channels last. Anything else is flattened, with any pixels in it scaled to [0, 1]."""
    plain = _plain(name, space, scales_boards=kind != "auto")
    entries = [entry for _, entry in _entries(space)]
    if kind == "as_given":
        return plain
    if isinstance(space, spaces.Box):
        return _with_channels_last(plain)
    if not any(map(is_pixels, entries)):
        return plain
    if len(entries) == 1:
        return _with_channels_last(Layout(name, entries[0].shape or (), _UINT8, plain.arrange))
    sizes = [spaces.flatdim(entry) for entry in entries]
    divisors = np.repeat([255 if is_pixels(e) else 1 for e in entries], sizes).astype(np.float32)
    # A row, so that a `Spec` tells it from the unscaled vector.
    return Layout(name, (1, *plain.shape), plain.dtype, lambda seen: plain.arrange(seen) / divisors)


def notices(name: str, space: spaces.Space, kind: LayoutName) -> Iterator[str]:
    """What a user should check about how these observations are read."""
    found, usual = layout(name, space, kind), layout(name, space)
    shape, read = found.shape, f"{name} is read as {found.dtype} {found.shape}"
    if (shape, found.dtype) != (usual.shape, usual.dtype):
        yield f"With Environment.layout = {kind!r}, {read}. Results do not compare with the default's."
    elif len(shape) > 1 and (shape != space.shape or _starts_shortest(shape)):
        yield f"{read}, with any channels last. If that is wrong, rearrange it in a wrapper."
    is_picture = isinstance(space, spaces.Box) and len(shape) > 1 and (space.high == 255).all()
    if is_picture and found.dtype == np.float32:
        yield f"{name} shows values up to 255 as {space.dtype}, and only uint8 is scaled to [0, 1]."


def is_observation(value: Any, space: spaces.Space) -> bool:
    """Whether `value` is one observation of the space. A Box's bounds do not count."""
    try:
        for keys, entry in _entries(space):
            found = functools.reduce(operator.getitem, keys, value)
            if isinstance(entry, spaces.Box):
                kinds = "biuf" if entry.dtype.kind == "f" else "biu"
                fits = np.shape(found) == entry.shape and np.asarray(found).dtype.kind in kinds
            else:
                fits = found in entry
            if not fits:
                return False
    except (LookupError, TypeError, ValueError):
        return False
    return True


def is_pixels(space: spaces.Space) -> bool:
    """A board of small counts may be uint8 too, and is left unscaled."""
    if not isinstance(space, spaces.Box):
        return False
    return space.dtype == np.uint8 and len(space.shape) > 1 and bool((space.high == 255).all())


def _plain(name: str, space: spaces.Space, *, scales_boards: bool) -> Layout:
    """A Box as it is, and anything else flattened. A Discrete becomes one-hot."""
    if isinstance(space, spaces.Box):
        kept = (np.bool_, np.uint8) if scales_boards or is_pixels(space) else (np.bool_,)
        dtype = space.dtype if len(space.shape) > 1 and space.dtype in kept else np.float32
        return Layout(name, space.shape or (1,), np.dtype(dtype), np.asarray)
    try:
        size = spaces.flatdim(space)
    except (NotImplementedError, ValueError) as error:
        raise UserError(
            f"{name}'s observations have no fixed size in numbers: {space!s:.300}\n"
            "Register it in a wrapper that drops that part, such as FilterObservation or MiniGrid's ImgObsWrapper."
        ) from error
    return Layout(name, (size,), _FLOAT32, lambda seen: spaces.flatten(space, seen))


def _with_channels_last(plain: Layout) -> Layout:
    """Moves a first axis of channels or stacked frames to the end, as PyTorch's layout and frame stacks need."""
    if not _starts_shortest(plain.shape):
        return plain
    first, height, width, *colours = plain.shape
    if min(height, width) < _MIN_PICTURE_SIDE and (height != width or colours):
        return plain

    def arrange(observation: Any) -> np.ndarray:
        return np.moveaxis(np.reshape(plain.arrange(observation), plain.shape), 0, 2)

    return Layout(plain.name, (height, width, first * math.prod(colours)), plain.dtype, arrange)


def _starts_shortest(shape: tuple[int, ...]) -> bool:
    return len(shape) in (3, 4) and shape[0] < min(shape[1:3])


def _entries(space: spaces.Space, keys: Keys = ()) -> Iterator[tuple[Keys, spaces.Space]]:
    """The spaces within nested Dicts and Tuples, in the order that Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _entries(inner, (*keys, key))
    else:
        yield keys, space


@dataclass(frozen=True)
class OwnSpaces:
    """Runs and datasets record them, so that using them needs no import."""

    observation: spaces.Space
    num_actions: int
    first_action: int  # the action that the network's first output stands for

    @staticmethod
    def of(name: str, env: Any) -> "OwnSpaces":
        """`env` is anything that has an `observation_space` and an `action_space`."""
        actions = env.action_space
        is_discrete = isinstance(actions, spaces.Discrete)
        require(is_discrete, f"{name} has actions {actions}, and the agents need Discrete ones.")
        return OwnSpaces(env.observation_space, int(actions.n), int(actions.start))

    @staticmethod
    def from_record(record: dict[str, Any]) -> "OwnSpaces":
        shown = _space(*record["observation"])
        return OwnSpaces(shown, record["num_actions"], record["first_action"])

    def record(self) -> dict[str, Any] | None:
        """For JSON. None if the observations are of a rare kind, such as text."""
        try:
            return vars(self) | {"observation": _described(self.observation)}
        except NotImplementedError:
            return None

    def spec(self, name: str, kind: LayoutName) -> Spec:
        found = layout(name, self.observation, kind)
        return Spec(self.num_actions, found.shape, str(found.dtype), stack=1)


def _described(space: spaces.Space) -> list[Any]:
    """All that a layout depends on. Of a Box's bounds, that is whether they are those of pixels."""
    match space:
        case spaces.Dict():
            return ["Dict", *([key, _described(inner)] for key, inner in space.spaces.items())]
        case spaces.Tuple():
            return ["Tuple", *map(_described, space.spaces)]
        case spaces.Box():
            return ["Box", list(space.shape), space.dtype.name, is_pixels(space)]
        case spaces.MultiBinary():
            return ["MultiBinary", list(space.shape)]
        case spaces.Discrete():
            return ["Discrete", int(space.n), int(space.start)]
        case spaces.MultiDiscrete():
            return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist()]
    raise NotImplementedError


def _space(kind: str, *parts: Any) -> spaces.Space:
    match kind, parts:
        case "Dict", _:
            return spaces.Dict([(key, _space(*inner)) for key, inner in parts])
        case "Tuple", _:
            return spaces.Tuple(_space(*inner) for inner in parts)
        case "Box", (shape, dtype, is_pixels):
            return spaces.Box(0, 255 if is_pixels else 1, shape, np.dtype(dtype).type)
        case "MultiBinary", (shape,):
            return spaces.MultiBinary(shape)
        case "Discrete", (count, start):
            return spaces.Discrete(count, start=start)
    counts, starts = parts
    return spaces.MultiDiscrete(counts, start=starts)
