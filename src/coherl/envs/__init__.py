"""Vector environments: Atari as Dopamine preprocesses it, and any Gymnasium one with discrete actions.

Observations are [E, stack, *frame], newest frame last. Only Atari stacks frames; elsewhere stack is 1.
"""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import ale_py
import gymnasium
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from coherl import games
from coherl.batch import Spec
from coherl.envs import env_specs, general, roms
from coherl.envs.environment import FRAMES_PER_STEP, Environment
from coherl.envs.variants import VariantVectorEnv, require_variant
from coherl.errors import UserError, require, suggest

__all__ = ["make", "resolve"]

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def make(
    game: str,
    num_envs: int = 1,
    sticky: float | None = None,
    *,
    autoreset_mode: AutoresetMode = AutoresetMode.NEXT_STEP,
    **rules: Any,
) -> VectorEnv:
    """A Gymnasium vector environment. On Atari, observations are [E, 4, 84, 84] uint8.

    Args:
        game: an Atari game in any usual spelling, or a Gymnasium id.
        num_envs: E.
        sticky: Atari's chance, at each frame, of repeating the last action. By default it is 0.25, or what
            an id such as PongNoFrameskip-v4 stands for.
        autoreset_mode: when an ended environment restarts, as in Gymnasium.
        rules: the other settings of `Environment`, such as `mode`, `max_episode_steps` and `rom`.
    """
    require(num_envs >= 1, f"num_envs must be at least 1, not {num_envs}.")
    if sticky is None:
        sticky = games.sticky_of_id(game)
    environment = Environment(resolve(game), games.STICKY if sticky is None else sticky, **rules)
    return start(environment, num_envs, autoreset_mode)


def start(
    environment: Environment,
    num_envs: int = 1,
    autoreset_mode: AutoresetMode = AutoresetMode.NEXT_STEP,
) -> VectorEnv:
    """As `make`, for a game that has its standard name."""
    if environment.is_atari:
        return _atari(environment, num_envs, autoreset_mode)
    roms.md5(environment.game, environment.rom)  # refuses a ROM
    makers = [lambda: general.make(environment)] * num_envs
    return SyncVectorEnv(makers, autoreset_mode=autoreset_mode)


def reset(env: VectorEnv, rng: np.random.Generator) -> np.ndarray:
    """Seeds each environment on its own: one seed `s` would give `s + i`, which the next run would share."""
    seeds: Any = rng.integers(2**31, size=env.num_envs)
    return env.reset(seed=seeds if isinstance(env, AtariVectorEnv) else seeds.tolist())[0]


def screens(
    environment: Environment, rng: np.random.Generator, actions: list[int]
) -> Iterator[np.ndarray]:
    """The [H, W, 3] pictures of an episode that `start` played with these actions after `reset(env, rng)`."""
    game = environment.game
    if environment.is_atari:
        env = _atari(environment, 1, AutoresetMode.NEXT_STEP, in_colour=True)
    else:
        env = SyncVectorEnv([lambda: general.make(environment, render_mode="rgb_array")])
    with contextlib.closing(env):
        shown = reset(env, rng)
        for action in actions:
            try:
                image = shown[0, 0] if environment.is_atari else np.asarray(env.render())[0]
            except (gymnasium.error.Error, NotImplementedError) as error:
                raise UserError(f"{game} cannot be drawn: {error}") from error
            require(np.ndim(image) == 3, f"{game} draws no pictures, so it cannot be recorded.")
            yield image if image.dtype == np.uint8 else np.round(255 * image).astype(np.uint8)
            shown = env.step(np.array([action], np.int32))[0]


def spec(environment: Environment) -> Spec:
    """The shapes of what it shows and accepts. Refuses a mode or a difficulty that the game lacks."""
    if environment.is_atari:
        require_variant(environment)
        return games.spec(str(environment.game), full_action_set=environment.full_action_set)
    return general.own_spaces(environment).spec(str(environment.game), environment.layout)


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
        fix = "Put it on PYTHONPATH." if module else "Install the extra: pip install '.[minatar]'."
        raise UserError(f"Cannot load {name}: {error}. {fix}") from error
    # The user's own may be named Pong-v0.
    if module and env_id in gymnasium.registry and not _maker_module(env_id).startswith("ale_py"):
        return name
    known = [*games.names(), *(other for other in gymnasium.registry if not games.find(other))]
    hint = suggest(env_id, known)
    require(env_id in known, f"{name!r} is neither an Atari game nor a Gymnasium id.{hint}")
    return name


def register(environment: Environment) -> None:
    """As `resolve`, but a game that has its `env_spec` need not be one that Gymnasium knows."""
    game = str(environment.game)
    if not environment.env_spec or ":" in game or game.startswith("MinAtar/"):
        resolve(game)


def needs_an_import(environment: Environment) -> bool:
    """Whether it names a module or foreign code, or is a game that no module has registered yet."""
    game = str(environment.game)
    if ":" in game:
        return True
    if game.startswith("MinAtar/"):
        resolve(game)
    if environment.env_spec:
        return bool(env_specs.foreign(environment.env_spec))
    return not (environment.is_atari or game in gymnasium.registry)


def is_imported(environment: Environment) -> bool:
    """Whether playing it would reach no code that this process has not been given already."""
    module = str(environment.game).rpartition(":")[0]
    return (not module or module in sys.modules) and not env_specs.foreign(environment.env_spec)


def users_modules(environment: Environment) -> list[str]:
    """The imported modules that define it, apart from those that coherl knows."""
    modules = [name for name in env_specs.modules(environment.env_spec) if name in sys.modules]
    if environment.game in gymnasium.registry and not environment.is_atari:
        modules.append(_maker_module(environment.game))
    known = ("gymnasium", "ale_py", "minatar", "")
    return [module for module in modules if module.partition(".")[0] not in known]


def _maker_module(env_id: str) -> str:
    return env_specs.entry_point(gymnasium.registry[env_id]).partition(":")[0]


def _atari(
    environment: Environment, num_envs: int, autoreset_mode: AutoresetMode, in_colour: bool = False
) -> VectorEnv:
    game = str(environment.game)
    env_specs.require_playable_on_atari(environment.env_spec)
    if environment.variant:
        return VariantVectorEnv(environment, num_envs, autoreset_mode, in_colour=in_colour)
    picture: Any = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
    with roms.loading(roms.playable(game, environment.rom)):
        env = AtariVectorEnv(
            games.rom(game),
            num_envs,
            repeat_action_probability=environment.sticky,
            max_num_frames_per_episode=FRAMES_PER_STEP * environment.max_episode_steps,
            noop_max=environment.noop_frames,
            full_action_space=environment.full_action_set,
            maxpool=environment.max_pool,
            use_fire_reset=False,
            reward_clipping=False,
            autoreset_mode=autoreset_mode,
            **(picture if in_colour else {}),
        )
    # ale-py shares one dict between all instances.
    env.metadata = {"autoreset_mode": autoreset_mode}
    return env
