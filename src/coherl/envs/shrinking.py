"""Atari's screens at 84 x 84. It sums in the order and the precision of OpenCV's INTER_AREA, so it rounds alike."""

import functools

import numpy as np

SIDE = 84
_LUMINANCE = np.array([0.2989, 0.587, 0.114], np.float32)  # as ale-py weighs red, green and blue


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
