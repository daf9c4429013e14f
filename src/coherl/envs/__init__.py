"""Vector environments: Atari as Dopamine preprocesses it, and any Gymnasium one with discrete actions.

Observations are [E, stack, *frame], newest frame last. Only Atari stacks frames; elsewhere stack is 1.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any, NoReturn

import ale_py
import gymnasium
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from coherl import games
from coherl.batch import Spec
from coherl.envs import observations, roms
from coherl.envs.roms import RomPath
from coherl.errors import UserError, require, suggest
from coherl.support.messages import log

__all__ = ["make", "resolve"]

FRAMES_PER_STEP = 4
MAX_EPISODE_STEPS = 27_000

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


class _InFirstLayout(str):
    """A game's name, marked to be shown as the first release showed it. It is saved and compared as the plain name."""


def make(
    game: str,
    num_envs: int = 1,
    sticky: float | None = None,
    *,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    autoreset_mode: AutoresetMode = AutoresetMode.NEXT_STEP,
    rom: RomPath = None,
    noop_frames: int = 0,
    full_action_set: bool = False,
) -> VectorEnv:
    """A Gymnasium vector environment. On Atari, observations are [E, 4, 84, 84] uint8.

    Args:
        game: an Atari game in any usual spelling, or a Gymnasium id.
        num_envs: E.
        sticky: Atari's chance, at each frame, of repeating the last action. By default it is 0.25, or what
            an id such as PongNoFrameskip-v4 stands for.
        max_episode_steps: the cap. Reaching it sets `truncated`, never `terminated`.
        autoreset_mode: when an ended environment restarts, as in Gymnasium.
        rom: a file to play instead of the ROM that ale-py bundles.
        noop_frames: an Atari game starts with a random number of idle frames, fewer than this.
        full_action_set: whether Atari offers all of the joystick's actions, or only those of the game.
    """
    if sticky is None:
        sticky = games.sticky_of_id(game)
    if sticky is None:
        sticky = games.STICKY
    game = resolve(game)
    require(num_envs >= 1, f"num_envs must be at least 1, not {num_envs}.")
    require(0 <= sticky <= 1, f"sticky is a probability, so it must lie in [0, 1], not {sticky}.")
    require(noop_frames >= 0, f"noop_frames must not be negative: {noop_frames}.")
    if not games.find(game):
        rom_md5(game, rom)  # refuses a ROM
        make_one = functools.partial(_gymnasium_env, game, max_episode_steps)
        return SyncVectorEnv([make_one] * num_envs, autoreset_mode=autoreset_mode)
    rules = {"noop_max": noop_frames, "full_action_space": full_action_set}
    return _atari_env(game, num_envs, sticky, max_episode_steps, autoreset_mode, rom, **rules)


def screens(
    game: str,
    sticky: float,
    max_episode_steps: int,
    rng: np.random.Generator,
    actions: list[int],
    *,
    rom: RomPath = None,
    noop_frames: int = 0,
    full_action_set: bool = False,
) -> Iterator[np.ndarray]:
    """The [H, W, 3] pictures of an episode that `make` played with these actions after `reset(env, rng)`."""
    env: VectorEnv
    if is_atari := bool(games.find(game)):
        picture = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
        rules = {"noop_max": noop_frames, "full_action_space": full_action_set}
        env = _atari_env(
            game, 1, sticky, max_episode_steps, AutoresetMode.NEXT_STEP, rom, **rules, **picture
        )
    else:
        env = SyncVectorEnv(
            [lambda: _gymnasium_env(game, max_episode_steps, render_mode="rgb_array")]
        )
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
        fix = "Install the extra: pip install '.[minatar]'."
        if module:
            fix = "Put the module on PYTHONPATH."
        raise UserError(f"Cannot load {name}: {error}. {fix}") from error
    # The user's own may be named Pong-v1.
    if module and env_id in gymnasium.registry and not _is_ales(env_id):
        return name
    known = [*games.names(), *(other for other in gymnasium.registry if not games.find(other))]
    require(
        env_id in known,
        f"{name!r} is neither an Atari game nor a Gymnasium id.{suggest(env_id, known)}",
    )
    return name


def needs_an_import(game: str) -> bool:
    """Whether the game names a module, or is one that no module has registered yet."""
    is_known = games.find(game) or game.startswith("MinAtar/") or game in gymnasium.registry
    return ":" in game or not is_known


def users_module(game: str) -> str | None:
    """The module that defines a resolved game, unless coherl knows the game without it."""
    if game not in gymnasium.registry or games.find(game):
        return None
    maker = gymnasium.registry[game].entry_point
    module = maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "")
    return None if module.partition(".")[0] in ("gymnasium", "minatar", "") else module


def spec(game: str, *, full_action_set: bool = False) -> Spec:
    """The shapes of a resolved game."""
    return examine(game, full_action_set=full_action_set)[0]


def examine(game: str, *, full_action_set: bool = False) -> tuple[Spec, tuple[str, ...]]:
    """The shapes of a resolved game, and notices on how its observations are read."""
    if games.find(game):
        return games.spec(game, full_action_set=full_action_set), ()
    with _registered_env(game) as env:
        layout, actions = _layout(game, env.observation_space), env.action_space
    assert isinstance(actions, spaces.Discrete)
    notices = (layout.notice,) if layout.notice else ()
    return Spec(int(actions.n), layout.shape, str(layout.dtype), stack=1), notices


def as_recorded(game: str, recorded: Spec) -> str:
    """A resolved game, to be shown as it was to the run or the dataset that has the shapes `recorded`.

    Weights and frames are of no use in another layout, so what the first release made keeps the layout that it had.
    """
    if recorded != spec(game) and recorded == spec(_InFirstLayout(game)):
        return _InFirstLayout(game)
    return game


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
    log.warning(
        f"{made} than {rom or 'the one that ale-py bundles'}, so frames and scores in evaluation may differ "
        "from the data's. To evaluate on the data's ROM, train with --rom FILE."
    )


def _is_ales(env_id: str) -> bool:
    return str(gymnasium.registry[env_id].entry_point).startswith("ale_py")


def _atari_env(
    game: str,
    num_envs: int,
    sticky: float,
    max_episode_steps: int,
    autoreset_mode: AutoresetMode,
    rom: RomPath,
    **options: Any,
) -> VectorEnv:
    with roms.substituted(game, rom):
        env = AtariVectorEnv(
            games.rom(game),
            num_envs,
            repeat_action_probability=sticky,
            max_num_frames_per_episode=FRAMES_PER_STEP * max_episode_steps,
            use_fire_reset=False,
            reward_clipping=False,
            autoreset_mode=autoreset_mode,
            **options,
        )
    # ale-py shares one dict between all instances.
    env.metadata = {"autoreset_mode": autoreset_mode}
    return env


def _gymnasium_env(name: str, max_episode_steps: int, **options: Any) -> gymnasium.Env:
    env = _registered_env(name, **options)
    actions = env.action_space
    assert isinstance(actions, spaces.Discrete)
    layout = _layout(name, env.observation_space)
    env = wrappers.TransformAction(
        env, lambda action: int(action + actions.start), spaces.Discrete(actions.n)
    )
    env = wrappers.TransformObservation(env, layout.stack_of_one, layout.space)
    return _Finite(wrappers.TimeLimit(env, max_episode_steps), name)


def _registered_env(name: str, **options: Any) -> gymnasium.Env:
    try:
        env = gymnasium.make(name, disable_env_checker=True, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise UserError(f"Gymnasium cannot make {name}: {error}") from error
    require(
        isinstance(env.action_space, spaces.Discrete),
        f"{name} has actions {env.action_space}, and value-based agents need Discrete ones.",
    )
    return env


def _layout(name: str, space: spaces.Space) -> observations.Layout:
    if isinstance(name, _InFirstLayout):
        return observations.first_layout(name, space)
    return observations.layout(name, space)


class _Finite(gymnasium.Wrapper):
    """Stops at a NaN or an infinity, which would otherwise show much later as a loss that diverged."""

    def __init__(self, env: gymnasium.Env, name: str) -> None:
        super().__init__(env)
        self._name, self._steps = name, 0

    def reset(self, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        self._steps = 0
        self._check(observation)
        return observation, info

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        if not np.isfinite(np.asarray(reward, float)).all():
            self._refuse(f"a reward of {reward}")
        if not (terminated or truncated):  # no agent sees an episode's last observation
            self._check(observation)
        return observation, reward, terminated, truncated, info

    def _check(self, observation: np.ndarray) -> None:
        if observation.dtype == np.float32 and not np.isfinite(observation).all():
            self._refuse(f"an observation that holds {observation[~np.isfinite(observation)][0]}")

    def _refuse(self, what: str) -> NoReturn:
        raise UserError(
            f"{self._name} gave {what} at step {self._steps:,} of an episode. Rewards and observations must be "
            "finite: mend the environment, or clip them in a wrapper."
        )
