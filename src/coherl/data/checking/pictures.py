"""Turning the console's screens into 84 x 84 grey frames, outside ale-py's own environments."""

import functools
import io
from collections.abc import Collection

import numpy as np
from PIL import Image

SIDE = 84
_LUMINANCE = np.array([0.2989, 0.587, 0.114], np.float32)  # as ale-py weighs red, green and blue


def frame(screen: np.ndarray, camera: Collection[str]) -> np.ndarray:
    """[84, 84] of a screen [H, W] or [H, W, 3], made as a dataset made its frames. `camera` lists which of these hold:

    pooled: each pixel is the brighter of a step's last two screens. This alone is Dopamine's way.
    colour: colour screens were stored, and turned grey afterwards.
    jpeg_before, jpeg_after: they were stored as JPEG, at the screen's size or at 84 x 84.
    """
    small = shrunk(_through_jpeg(screen) if "jpeg_before" in camera else screen)
    return _through_jpeg(small) if "jpeg_after" in camera else small


def shrunk(screen: np.ndarray) -> np.ndarray:
    """[84, 84] uint8 of [H, W] or [H, W, 3]. Each pixel is the mean of the area that it covers, as in Dopamine.

    >>> shrunk(np.tile(np.uint8([[0], [0], [100], [200], [200]]), (42, 160)))[:2, 0].tolist()
    [20, 180]
    """
    grey = np.rint(screen @ _LUMINANCE) if screen.ndim == 3 else screen
    narrow = _shrunk_rows(grey.T.astype(np.float32, order="C"))
    return np.rint(_shrunk_rows(np.ascontiguousarray(narrow.T))).astype(np.uint8)


def _shrunk_rows(pixels: np.ndarray) -> np.ndarray:
    rows, shares = _areas(len(pixels))
    return (pixels[rows] * shares).sum(axis=0)


@functools.cache
def _areas(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows [K, 84] that each new row covers, and the share [K, 84, 1] of each."""
    edges = np.arange(SIDE + 1) * size / SIDE
    starts = np.floor(edges[:-1]).astype(int)
    rows = starts + np.arange(int((np.ceil(edges[1:]) - starts).max()))[:, None]
    overlap = np.minimum(rows + 1, edges[1:]) - np.maximum(rows, edges[:-1])
    shares = overlap.clip(0) * SIDE / size
    return rows.clip(max=size - 1), shares[..., None].astype(np.float32)


def _through_jpeg(picture: np.ndarray) -> np.ndarray:
    Image.fromarray(picture).save(content := io.BytesIO(), "JPEG")
    return np.asarray(Image.open(content))
