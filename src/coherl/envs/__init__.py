"""Vector environments: Atari as Dopamine preprocesses it, and any Gymnasium one with discrete actions.

Observations are [E, stack, *frame], newest frame last. Only Atari stacks frames; elsewhere stack is 1.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import ale_py
import gymnasium
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from coherl import games, progress, roms
from coherl.batch import Spec
from coherl.errors import UserError, require, suggest
from coherl.roms import RomPath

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
    rom: RomPath = None,
) -> VectorEnv:
    """A Gymnasium vector environment. On Atari, observations are [E, 4, 84, 84] uint8.

    Args:
        game: an Atari game in any usual spelling, or a Gymnasium id.
        num_envs: E.
        sticky: Atari's chance, at each frame, of repeating the last action.
        max_episode_steps: the cap. Reaching it sets `truncated`, never `terminated`.
        autoreset_mode: when an ended environment restarts, as in Gymnasium.
        rom: a file to play instead of the ROM that ale-py bundles.
    """
    game = resolve(game)
    require(num_envs >= 1, f"num_envs must be at least 1, not {num_envs}.")
    require(0 <= sticky <= 1, f"sticky is a probability, so it must lie in [0, 1], not {sticky}.")
    if not games.find(game):
        rom_md5(game, rom)  # refuses a ROM
        make_one = functools.partial(_gymnasium_env, game, max_episode_steps)
        return SyncVectorEnv([make_one] * num_envs, autoreset_mode=autoreset_mode)
    return _atari_env(game, num_envs, sticky, max_episode_steps, autoreset_mode, rom)


def screens(
    game: str,
    sticky: float,
    max_episode_steps: int,
    rng: np.random.Generator,
    actions: list[int],
    *,
    rom: RomPath = None,
) -> Iterator[np.ndarray]:
    """The [H, W, 3] pictures of an episode that `make` played with these actions after `reset(env, rng)`."""
    env: VectorEnv
    if is_atari := bool(games.find(game)):
        picture = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
        env = _atari_env(game, 1, sticky, max_episode_steps, AutoresetMode.NEXT_STEP, rom, **picture)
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


def rom_md5(game: str, rom: RomPath = None) -> str | None:
    """The checksum of the ROM that `make` would play. Refuses a file that is no ROM of the game."""
    atari = games.find(game)
    require(atari or rom is None, f"{game} is not an Atari game, so it takes no ROM.")
    return atari and roms.md5(atari, rom)


def warn_of_other_rom(game: str, data_md5: str | None, rom: RomPath = None) -> None:
    """Warns if data was made with another ROM than the one that would evaluate an agent trained on it."""
    played_md5 = rom_md5(game, rom)
    if not (data_md5 and played_md5) or data_md5 == played_md5:
        return
    if data_md5 == games.public_rom_md5(resolve(game)):
        made = f"the public data of {game} was made with another ROM (atari-py 0.2.5's, MD5 {data_md5})"
    else:
        made = f"this data of {game} was made with another ROM (MD5 {data_md5})"
    progress.say(
        f"Warning: {made} than {rom or 'the one that ale-py bundles'}, so frames and scores in evaluation may differ "
        "from the data's. To evaluate on the data's ROM, train with --rom FILE."
    )


def _atari_env(
    game: str,
    num_envs: int,
    sticky: float,
    max_episode_steps: int,
    autoreset_mode: AutoresetMode,
    rom: RomPath,
    **picture: Any,
) -> VectorEnv:
    with roms.substituted(game, rom):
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
