"""How a Minari dataset's observations become our frames, and how its play differs from ours."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coherl import games
from coherl.batch import Spec
from coherl.errors import require
from coherl.support.messages import log

_SCREEN_WIDTH = 160
_HARMLESS_WRAPPERS = {"AtariPreprocessing", "FrameStackObservation", "RecordEpisodeStatistics"}

EnvSpec = dict[str, Any]  # Gymnasium's, from JSON; empty if the dataset has none
# An episode's observations, as minari gives them, and how many to keep -> [T, *frame]
ToFrames = Callable[[Any, int], np.ndarray]


class View(NamedTuple):
    game: str | None
    spec: Spec
    to_frames: ToFrames
    camera: tuple[str, ...] = ()


def view(folder: Path, env: EnvSpec, storage: Any) -> View:
    """`storage` is minari's, of a dataset with discrete actions."""
    game = None
    # The id alone does not tell: Blackjack-v1 is Gymnasium's own game.
    if str(env.get("entry_point")).endswith(":AtariEnv"):
        game = games.find(env["id"])
    elif not env and len(storage.observation_space.shape or ()) > 1:
        game = games.named_in(folder)
    return _atari(folder, game, env, storage) if game else _other(folder, env, storage)


def _other(folder: Path, env: EnvSpec, storage: Any) -> View:
    from coherl.envs import observations

    name = env.get("id")
    layout = observations.layout(name or folder.name, storage.observation_space)

    def to_frames(shown: Any, count: int) -> np.ndarray:
        return np.concatenate([layout.stack_of_one(_at(shown, step)) for step in range(count)])

    options = sorted(set(env.get("kwargs") or {}) - {"render_mode"})
    if changes := [*_wrappers(env), *options]:
        log.warning(
            f"{folder} was recorded in {name} with {', '.join(changes)}. Runs are evaluated in {name} as it "
            "is registered."
        )
    spec = Spec(int(storage.action_space.n), layout.shape, str(layout.dtype), stack=1)
    return View(name, spec, to_frames)


def _at(shown: Any, step: int) -> Any:
    """One observation of an episode's, which minari nests as their space is nested."""
    if isinstance(shown, dict):
        return {key: _at(inner, step) for key, inner in shown.items()}
    if isinstance(shown, tuple):
        return tuple(_at(inner, step) for inner in shown)
    return shown[step]


def _atari(folder: Path, game: str, env: EnvSpec, storage: Any) -> View:
    from minari.dataset.minari_storage import is_image_space

    from coherl.data.checking import pictures

    space, spec = storage.observation_space, games.spec(game)
    require(
        storage.action_space.n == spec.num_actions,
        f"{folder} has {storage.action_space.n} actions, and coherl plays {game} with its minimal set of "
        f"{spec.num_actions}. Record it without full_action_space.",
    )
    shape = tuple(space.shape or ())
    is_screen = shape[1:] in ((_SCREEN_WIDTH,), (_SCREEN_WIDTH, 3))
    is_stack = shape[1:] == spec.frame_shape
    is_frame = shape in (spec.frame_shape, (*spec.frame_shape, 1))
    require(
        space.dtype == np.uint8 and (is_screen or is_stack or is_frame),
        f"{folder} shows {game} as {space.dtype} {shape}. coherl needs uint8 screens, or 84 x 84 grey frames.",
    )

    def to_frames(shown: np.ndarray, count: int) -> np.ndarray:
        if is_screen:
            return np.array([pictures.shrunk(screen) for screen in shown[:count]])
        if is_stack:
            return shown[:count, -1]
        return shown[:count].reshape(-1, *spec.frame_shape)

    is_jpeg = storage.jpeg_encoding and is_image_space(space)
    is_pooled = _preprocessing(env).get("frame_skip", 1) > 1
    differences = []
    if is_screen:
        differences.append(
            f"its screens of {shape[0]} x {shape[1]} are brought to 84 x 84 grey here"
        )
    if is_jpeg:
        differences.append("its pictures were stored as JPEG, which changes pixels")
    if env and not is_pooled:
        differences.append("its frames are not max-pooled")
    differences += _other_play(env)
    if differences:
        log.warning(
            f"{folder} differs from coherl's Atari protocol, under which runs are evaluated: "
            f"{'; '.join(differences)}."
        )
    traits = {
        "pooled": is_pooled,
        "colour": shape[1:] == (_SCREEN_WIDTH, 3),
        "jpeg_before": is_jpeg and is_screen,
        "jpeg_after": is_jpeg and not is_screen,
    }
    return View(game, spec, to_frames, tuple(trait for trait, is_so in traits.items() if is_so))


def _other_play(env: EnvSpec) -> Iterator[str]:
    if not env:
        yield "it does not record its frame skip, max-pooling or sticky actions"
        return
    options, preprocessing = env.get("kwargs") or {}, _preprocessing(env)
    if (sticky := options.get("repeat_action_probability", games.STICKY)) != games.STICKY:
        yield f"its sticky actions are {sticky:g}, not {games.STICKY} (Environment.sticky sets ours)"
    skip = options.get("frameskip", 4)
    if not isinstance(skip, int):
        yield "its frame skip is random, not 4"
    elif (frames := skip * preprocessing.get("frame_skip", 1)) != 4:
        yield f"its frame skip is {frames}, not 4"
    if preprocessing.get("noop_max"):
        yield "its episodes start with no-ops"
    if preprocessing.get("terminal_on_life_loss"):
        yield "its episodes end with each life"
    for option in ("mode", "difficulty"):
        if options.get(option):
            yield f"its {option} is {options[option]}"
    if others := sorted(_wrappers(env).keys() - _HARMLESS_WRAPPERS):
        yield f"it was played through {', '.join(others)}"


def _preprocessing(env: EnvSpec) -> dict[str, Any]:
    return _wrappers(env).get("AtariPreprocessing", {})


def _wrappers(env: EnvSpec) -> dict[str, dict[str, Any]]:
    """The arguments of each wrapper, by its name."""
    return {each["name"]: each["kwargs"] or {} for each in env.get("additional_wrappers") or ()}
