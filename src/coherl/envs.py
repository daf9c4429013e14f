"""Vector environments: Atari as Dopamine preprocesses it, and any Gymnasium one with discrete actions.

Observations are [E, stack, *frame], newest frame last. Only Atari stacks frames; elsewhere stack is 1.
"""

import contextlib
import functools
import hashlib
import importlib
from collections.abc import Iterator
from typing import Any

import ale_py
import gymnasium
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from coherl import games
from coherl.batch import Spec
from coherl.errors import UserError, require, suggest

__all__ = ["make", "resolve"]

FRAMES_PER_STEP = 4
MAX_EPISODE_STEPS = 27_000

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def make(
    game: str,
    num_envs: int = 1,
    sticky: float = 0.25,
    *,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    autoreset_mode: AutoresetMode = AutoresetMode.NEXT_STEP,
) -> VectorEnv:
    """A Gymnasium vector environment. On Atari, observations are [E, 4, 84, 84] uint8.

    Args:
        game: an Atari game in any usual spelling, or a Gymnasium id.
        num_envs: E.
        sticky: Atari's chance, at each frame, of repeating the last action.
        max_episode_steps: the cap. Reaching it sets `truncated`, never `terminated`.
        autoreset_mode: when an ended environment restarts, as in Gymnasium.
    """
    game = resolve(game)
    require(num_envs >= 1, f"num_envs must be at least 1, not {num_envs}.")
    require(0 <= sticky <= 1, f"sticky is a probability, so it must lie in [0, 1], not {sticky}.")
    if not games.find(game):
        make_one = functools.partial(_gymnasium_env, game, max_episode_steps)
        return SyncVectorEnv([make_one] * num_envs, autoreset_mode=autoreset_mode)
    return _atari_env(game, num_envs, sticky, max_episode_steps, autoreset_mode)


def screens(
    game: str, sticky: float, max_episode_steps: int, rng: np.random.Generator, actions: list[int]
) -> Iterator[np.ndarray]:
    """The [H, W, 3] pictures of an episode that `make` played with these actions after `reset(env, rng)`."""
    env: VectorEnv
    if is_atari := bool(games.find(game)):
        picture = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
        env = _atari_env(game, 1, sticky, max_episode_steps, AutoresetMode.NEXT_STEP, **picture)
    else:
        env = SyncVectorEnv([lambda: _gymnasium_env(game, max_episode_steps, render_mode="rgb_array")])
    with contextlib.closing(env):
        shown = reset(env, rng)
        for action in actions:
            try:
                image = shown[0, 0] if is_atari else np.asarray(env.render())[0]
            except (gymnasium.error.Error, NotImplementedError) as error:
                raise UserError(f"{game} cannot be drawn: {error}") from error
            require(np.ndim(image) == 3, f"{game} draws no pictures, so it cannot be recorded.")
            yield image if image.dtype == np.uint8 else np.round(255 * image).astype(np.uint8)
            shown = env.step(np.array([action], np.int32))[0]


def resolve(name: str) -> str:
    """The standard name of an Atari game or a Gymnasium environment. `module:Id` imports the module."""
    if game := games.find(name):
        return game
    module, _, env_id = name.rpartition(":")
    try:
        if module:
            importlib.import_module(module)
        elif env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gymnasium.registry:
            importlib.import_module("minatar.gym").register_envs()
    except ImportError as error:
        fix = "Put the module on PYTHONPATH." if module else "Install the extra: pip install '.[minatar]'."
        raise UserError(f"Cannot load {name}: {error}. {fix}") from error
    known = [*games.names(), *(other for other in gymnasium.registry if not games.find(other))]
    require(env_id in known, f"{name!r} is neither an Atari game nor a Gymnasium id.{suggest(env_id, known)}")
    return name


def spec(game: str) -> Spec:
    """The shapes of a resolved game."""
    if games.find(game):
        return games.spec(game)
    with _gymnasium_env(game, MAX_EPISODE_STEPS) as env:
        shown, accepted = env.observation_space, env.action_space
    assert isinstance(shown, spaces.Box)
    assert isinstance(accepted, spaces.Discrete)
    return Spec(int(accepted.n), shown.shape[1:], str(shown.dtype), stack=1)


def reset(env: VectorEnv, rng: np.random.Generator) -> np.ndarray:
    """Seeds each environment on its own: one seed `s` would give `s + i`, which the next run would share."""
    seeds: Any = rng.integers(2**31, size=env.num_envs)
    return env.reset(seed=seeds if isinstance(env, AtariVectorEnv) else seeds.tolist())[0]


def rom_md5(game: str) -> str | None:
    path = roms.get_rom_path(games.rom(game)) if games.find(game) else None
    return hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() if path else None


def _atari_env(
    game: str, num_envs: int, sticky: float, max_episode_steps: int, autoreset_mode: AutoresetMode, **picture: Any
) -> VectorEnv:
    env = AtariVectorEnv(
        games.rom(game),
        num_envs,
        repeat_action_probability=sticky,
        max_num_frames_per_episode=FRAMES_PER_STEP * max_episode_steps,
        noop_max=0,
        use_fire_reset=False,
        reward_clipping=False,
        autoreset_mode=autoreset_mode,
        **picture,
    )
    env.metadata = {"autoreset_mode": autoreset_mode}  # ale-py shares one dict between all instances
    return env


def _gymnasium_env(name: str, max_episode_steps: int, **options: Any) -> gymnasium.Env:
    try:
        env = gymnasium.make(name, disable_env_checker=True, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise UserError(f"Gymnasium cannot make {name}: {error}") from error
    actions = env.action_space
    if not isinstance(actions, spaces.Discrete):
        raise UserError(f"{name} has actions {actions}, and value-based agents need Discrete ones.")
    env = wrappers.TransformAction(env, lambda action: int(action + actions.start), spaces.Discrete(actions.n))
    if not isinstance(env.observation_space, spaces.Box):
        require(env.observation_space.is_np_flattenable, f"{name}'s observations have no fixed size.")
        env = wrappers.FlattenObservation(env)  # a Discrete observation becomes one-hot
    shown = env.observation_space
    assert isinstance(shown, spaces.Box)
    # Networks read uint8 as pixels, so it is kept for images only.
    is_image = len(shown.shape) > 1 and shown.dtype in (np.uint8, np.bool_)
    dtype = shown.dtype if is_image else np.dtype(np.float32)
    shape = (1, *(shown.shape or (1,)))
    low, high = (0, 255 if dtype == np.uint8 else 1) if is_image else (-np.inf, np.inf)
    env = wrappers.TransformObservation(
        env, lambda frame: np.asarray(frame, dtype).reshape(shape), spaces.Box(low, high, shape, dtype.type)
    )
    return wrappers.TimeLimit(env, max_episode_steps)
