"""What a Minari dataset is of, and how its observations become our frames."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coherl import games
from coherl.batch import Spec
from coherl.data.checking import pictures
from coherl.envs import env_specs, observations
from coherl.envs.env_specs import Recorded
from coherl.envs.observations import LayoutName
from coherl.envs.own_spaces import OwnSpaces
from coherl.errors import require
from coherl.support.messages import log

_SCREEN_WIDTH = 160


class View(NamedTuple):
    game: str | None
    spec: Spec
    # An episode's observations, as minari gives them, and a step -> that step's frame
    frame_at: Callable[[Any, int], np.ndarray]
    protocol: dict[str, Any]
    spaces: dict[str, Any] | None = None
    camera: tuple[str, ...] = ()


def view(folder: Path, storage: Any, told_game: str | None, layout: LayoutName) -> View:
    """Of minari's `storage`. `told_game` counts only if the data names no environment."""
    metadata, own = storage.metadata, OwnSpaces.of(str(folder), storage)
    played = json.loads(metadata.get("env_spec") or "{}")
    scored = json.loads(metadata.get("eval_env_spec") or "{}") or played
    if env := played or scored:
        name = env["id"]
        if games.find(name) and not env_specs.is_atari(env):  # a user's own may be named Tennis-v0
            name = f"{env['entry_point'].partition(':')[0]}:{name}"
    else:
        shows_pictures = len(own.observation.shape or ()) > 1
        name = told_game or (games.named_in(folder) if shows_pictures else None)
    if game := games.find(name or ""):
        return _atari(folder, game, played, scored, storage)
    to_frame = observations.layout(name or folder.name, own.observation, layout).stack_of_one

    def frame_at(shown: Any, step: int) -> np.ndarray:
        return to_frame(at(shown, step))[0]

    protocol = env_specs.protocol(scored) if scored else {}
    return View(name, own.spec(name or folder.name, layout), frame_at, protocol, own.record())


def at(shown: Any, step: int) -> Any:
    """One observation of an episode's, which minari nests as their space is nested."""
    if isinstance(shown, dict):
        return {key: at(inner, step) for key, inner in shown.items()}
    if isinstance(shown, tuple):
        return tuple(at(inner, step) for inner in shown)
    return shown[step]


def _atari(folder: Path, game: str, played: Recorded, scored: Recorded, storage: Any) -> View:
    from minari.dataset.minari_storage import is_image_space

    space, num_actions = storage.observation_space, storage.action_space.n
    is_full_set = num_actions != games.spec(game).num_actions
    spec = games.spec(game, full_action_set=is_full_set)
    require(num_actions == spec.num_actions, f"{folder} has {num_actions} actions, unlike {game}.")
    require(
        games.find(scored.get("id", game)) == game,
        f"{folder} holds play of {game}, but its eval_env is {scored.get('id')}. Record it without one.",
    )
    shape = tuple(space.shape or ())
    is_screen = shape[1:] in ((_SCREEN_WIDTH,), (_SCREEN_WIDTH, 3))
    is_stack = shape[1:] == spec.frame_shape
    is_frame = shape in (spec.frame_shape, (*spec.frame_shape, 1))
    require(
        space.dtype == np.uint8 and (is_screen or is_stack or is_frame),
        f"{folder} shows {game} as {space.dtype} {shape}. coherl needs uint8 screens, or 84 x 84 grey frames.",
    )

    def frame_at(shown: np.ndarray, step: int) -> np.ndarray:
        if is_screen:
            return pictures.shrunk(shown[step])
        return shown[step, -1] if is_stack else shown[step].reshape(spec.frame_shape)

    if is_jpeg := storage.jpeg_encoding and is_image_space(space):
        log.warning(f"{folder} holds JPEG pictures, which differ a little from the game's.")
    traits = {
        "pooled": played and env_specs.protocol(played)["max_pool"],
        "colour": shape[1:] == (_SCREEN_WIDTH, 3),
        "jpeg_before": is_jpeg and is_screen,
        "jpeg_after": is_jpeg and not is_screen,
    }
    rules = env_specs.protocol(scored) if scored else {"sticky": None}  # unknown
    protocol = {**rules, "full_action_set": bool(is_full_set)}
    camera = tuple(trait for trait, is_so in traits.items() if is_so)
    return View(game, spec, frame_at, protocol, camera=camera)
