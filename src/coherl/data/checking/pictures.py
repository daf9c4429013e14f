"""Turning the console's screens into 84 x 84 grey frames, outside ale-py's own environments."""

import io
from collections.abc import Collection

import numpy as np
from PIL import Image

from coherl.envs.shrinking import shrunk


def frame(screen: np.ndarray, camera: Collection[str]) -> np.ndarray:
    """[84, 84] of a screen [H, W] or [H, W, 3], made as a dataset made its frames. `camera` lists which of these hold:

    pooled: each pixel is the brighter of a step's last two screens. This alone is Dopamine's way.
    colour: colour screens were stored, and turned grey afterwards.
    jpeg_before, jpeg_after: they were stored as JPEG, at the screen's size or at 84 x 84.
    """
    small = shrunk(_through_jpeg(screen) if "jpeg_before" in camera else screen)
    return _through_jpeg(small) if "jpeg_after" in camera else small


def _through_jpeg(picture: np.ndarray) -> np.ndarray:
    Image.fromarray(picture).save(content := io.BytesIO(), "JPEG")
    return np.asarray(Image.open(content))
