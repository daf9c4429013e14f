"""Recording one episode as a video."""

import contextlib
import copy
import importlib.util
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from coherl import envs
from coherl.errors import require
from coherl.play import acting
from coherl.settings import Environment
from coherl.support import files

_STEPS_PER_SECOND = 15  # Atari's real speed
_MIN_HEIGHT = 400  # smaller pictures are enlarged by a whole factor


def require_writable(path: Path) -> None:
    suffix = path.suffix.lower()
    require(suffix in (".gif", ".mp4"), f"The video {path.name} must end in .gif or .mp4.")
    require(path.parent.is_dir(), f"The video's folder {path.parent} does not exist.")
    has_writer = suffix == ".gif" or importlib.util.find_spec("imageio_ffmpeg")
    require(has_writer, "Writing .mp4 needs pip install '.[video]'. A .gif needs nothing more.")


def record(
    path: Path,
    greedy: acting.Greedy,
    environment: Environment,
    epsilon: float,
    rng: np.random.Generator,
) -> float:
    """Plays an episode, films a replay of its actions from the same seed, and returns its score."""
    replay_rng, score = copy.deepcopy(rng), 0.0
    actions: list[int] = []
    with acting.players(environment, [rng]) as (player,):
        while not actions or not player.is_first:
            acting.act([player], greedy, epsilon, rng)
            step = player.receive()
            actions.append(step.action)
            score += step.reward
    screens = envs.screens(environment, replay_rng, actions)
    write = _write_gif if path.suffix.lower() == ".gif" else _write_mp4
    with files.staged_file(path) as partial:
        write(partial, map(Image.fromarray, screens))
    return score


def _enlarged(image: Image.Image, min_height: int) -> Image.Image:
    factor = -(-min_height // image.height)
    return image.resize((factor * image.width, factor * image.height), Image.Resampling.NEAREST)


def _write_gif(path: Path, images: Iterator[Image.Image]) -> None:
    # Pillow holds every frame in memory.
    images = (_enlarged(image, _MIN_HEIGHT // 2) for image in images)
    next(images).save(
        path, "GIF", save_all=True, append_images=images, duration=1000 / _STEPS_PER_SECOND, loop=0
    )


def _write_mp4(path: Path, images: Iterator[Image.Image]) -> None:
    import imageio_ffmpeg

    # Otherwise it forks, which is unsafe beside JAX's threads.
    os.environ["IMAGEIO_FFMPEG_NO_PREVENT_SIGINT"] = "1"
    images = (_enlarged(image, _MIN_HEIGHT) for image in images)
    first = next(images)
    options = {"fps": _STEPS_PER_SECOND, "macro_block_size": 2, "output_params": ["-f", "mp4"]}
    writer = imageio_ffmpeg.write_frames(path.absolute(), first.size, **options)
    with contextlib.closing(writer):
        writer.send(None)
        for image in itertools.chain([first], images):
            writer.send(image.tobytes())
