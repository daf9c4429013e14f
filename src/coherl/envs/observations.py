"""Turning any Gymnasium observation into one array that a torso can read.

Networks read uint8 as pixels and divide it by 255, so that type is kept for images only.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from coherl.errors import UserError

_MIN_PICTURE_SIDE = 36  # no image has so many channels, and the Nature torso starts here

Keys = tuple[Any, ...]  # the way to one entry of nested Dict and Tuple spaces


@dataclasses.dataclass(frozen=True)
class Layout:
    """Two layouts of one space differ in shape or type, so the `Spec` of a run or a dataset tells which it has."""

    name: str  # of the environment
    shape: tuple[int, ...]
    dtype: np.dtype
    arrange: Callable[[Any], Any]  # from an observation to its numbers, in the order of `shape`
    notice: str | None = None

    @property
    def space(self) -> spaces.Box:
        """Of `stack_of_one`."""
        bounds = {"uint8": (0, 255), "bool": (0, 1), "float32": (-np.inf, np.inf)}
        return spaces.Box(*bounds[self.dtype.name], (1, *self.shape), self.dtype.type)

    def stack_of_one(self, observation: Any) -> np.ndarray:
        try:
            return np.asarray(self.arrange(observation), self.dtype).reshape(1, *self.shape)
        except (ValueError, TypeError, LookupError) as error:
            raise UserError(
                f"{self.name} gave an observation that does not fit its observation_space: {error}"
            ) from error


def layout(name: str, space: spaces.Space) -> Layout:
    """Images get their channels last. Anything else is flattened, with any pixels in it scaled to [0, 1]."""
    plain = _plain(name, space)
    entries = dict(_entries(space))
    if isinstance(space, spaces.Box):
        return _with_channels_last(plain, space)
    if not any(map(_is_pixels, entries.values())):
        return plain
    if len(entries) == 1:
        (image,) = entries.values()
        lone = dataclasses.replace(plain, shape=image.shape or (), dtype=np.dtype(np.uint8))
        return _with_channels_last(lone, image)
    divisors = np.concatenate(
        [
            np.full(spaces.flatdim(entry), 255 if _is_pixels(entry) else 1, np.float32)
            for entry in entries.values()
        ]
    )
    return Layout(
        name,
        (1, *plain.shape),  # a row, which sets it apart from the unscaled vector of `first_layout`
        plain.dtype,
        lambda observation: plain.arrange(observation) / divisors,
        f"{name} shows pixels beside other entries, so all are flattened, with the pixels divided by 255. "
        "For convolutions, wrap it to show the image alone.",
    )


def first_layout(name: str, space: spaces.Space) -> Layout:
    """As the first release read every space, for the runs and datasets that it made."""
    notice = (
        f"Warning: this run or its data is from an earlier coherl, which read the images of {name} wrongly: with their "
        "channels first, or unscaled. It keeps that layout, so do not compare it with new runs. "
        "A new run, on newly recorded data if it is offline, reads them rightly."
    )
    return dataclasses.replace(_plain(name, space), notice=notice)


def _plain(name: str, space: spaces.Space) -> Layout:
    """A Box as it is, and anything else flattened. A Discrete becomes one-hot."""
    if isinstance(space, spaces.Box):
        is_image = len(space.shape) > 1 and space.dtype in (np.uint8, np.bool_)
        return Layout(
            name, space.shape or (1,), np.dtype(space.dtype if is_image else np.float32), np.asarray
        )
    for keys, entry in _entries(space):
        if not _has_fixed_size(entry):
            place = "".join(f"[{key!r}]" for key in keys)
            raise UserError(
                f"{name}'s observation{place} is a {type(entry).__name__}, which has no fixed size in numbers.\n"
                "Register it in a wrapper that drops that, such as FilterObservation or MiniGrid's ImgObsWrapper."
            )
    return Layout(
        name,
        (spaces.flatdim(space),),
        np.dtype(np.float32),
        lambda shown: spaces.flatten(space, shown),
    )


def _with_channels_last(plain: Layout, image: spaces.Space) -> Layout:
    """Moves a first axis of channels or stacked frames to the end, as PyTorch's layout and frame stacks need."""
    shape = plain.shape
    if len(shape) not in (3, 4) or shape[0] >= min(shape[1:3]):
        return _with_notice_of_scale(plain, image)
    first, height, width, *colours = shape
    is_picture = min(height, width) >= _MIN_PICTURE_SIDE
    if not is_picture and (height != width or colours):
        notice = (
            f"{plain.name}'s observations of {shape} are taken as they are, with any channels last. "
            "If the channels come first, move them in a wrapper."
        )
        return dataclasses.replace(plain, notice=notice)
    moved = Layout(
        plain.name,
        (height, width, first * math.prod(colours)),
        plain.dtype,
        lambda observation: np.moveaxis(np.reshape(plain.arrange(observation), shape), 0, 2),
        f"Reading {plain.name}'s observations of {shape} as images of {height} x {width}, with the channels first.",
    )
    return _with_notice_of_scale(moved, image)


def _with_notice_of_scale(found: Layout, image: spaces.Space) -> Layout:
    assert isinstance(image, spaces.Box)
    if found.dtype == np.float32 and len(found.shape) > 1 and (image.high == 255).all():
        notice = f"Warning: {found.name} shows values up to 255 as {image.dtype}, and only uint8 is scaled to [0, 1]."
        return dataclasses.replace(found, notice=f"{found.notice or ''} {notice}".strip())
    return found


def _entries(space: spaces.Space, keys: Keys = ()) -> Iterator[tuple[Keys, spaces.Space]]:
    """The spaces within nested Dicts and Tuples, in the order that Gymnasium flattens them."""
    if isinstance(space, spaces.Dict):
        for key, inner in space.spaces.items():
            yield from _entries(inner, (*keys, key))
    elif isinstance(space, spaces.Tuple):
        for index, inner in enumerate(space.spaces):
            yield from _entries(inner, (*keys, index))
    else:
        yield keys, space


def _is_pixels(space: spaces.Space) -> bool:
    """A board of small counts may be uint8 too, and is left unscaled."""
    if not isinstance(space, spaces.Box):
        return False
    return space.dtype == np.uint8 and len(space.shape) > 1 and bool((space.high == 255).all())


def _has_fixed_size(space: spaces.Space) -> bool:
    try:
        return space.is_np_flattenable and spaces.flatdim(space) >= 0
    except NotImplementedError:  # a library's own kind of space, such as MiniGrid's mission
        return False
