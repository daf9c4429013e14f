"""Atari in another mode or difficulty, which ale-py's vector environment lacks.

It follows that environment's preprocessed_env.cpp step by step, so a seed gives the same play in both.
"""

import functools
from pathlib import Path
from typing import Any

import ale_py
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from coherl import games
from coherl.envs import roms, shrinking
from coherl.envs.environment import FRAMES_PER_STEP, Environment
from coherl.errors import require


def require_variant(environment: Environment) -> None:
    """Refuses a mode or a difficulty that the game lacks."""
    for name, value in environment.variant.items():
        offered = _offered(roms.playable(str(environment.game), environment.rom))[name]
        require(
            value in offered,
            f"{environment.game} has no {name} {value}. "
            f"Environment.{name} can be {', '.join(map(str, offered))}.",
        )


@functools.cache
def _offered(rom: Path) -> dict[str, list[int]]:
    ale = ale_py.ALEInterface()
    ale.loadROM(rom)
    return {"mode": ale.getAvailableModes(), "difficulty": ale.getAvailableDifficulties()}


def load(ale: ale_py.ALEInterface, environment: Environment) -> None:
    """Inserts the game's ROM. The variant holds from the next reset on."""
    ale.loadROM(roms.playable(str(environment.game), environment.rom))
    if environment.mode is not None:
        ale.setMode(environment.mode)
    if environment.difficulty is not None:
        ale.setDifficulty(environment.difficulty)


class _Emulator:
    """One game. Its `observation` is [4, 84, 84], or in colour the one screen [1, H, W, 3]."""

    def __init__(self, environment: Environment, seed: int, in_colour: bool) -> None:
        self._environment, self._in_colour = environment, in_colour
        self._noop_rng = np.random.RandomState(seed)  # is C++'s mt19937
        self.ale = ale = ale_py.ALEInterface()
        ale.setFloat("repeat_action_probability", environment.sticky)
        ale.setInt("random_seed", seed)
        load(ale, environment)
        is_full = environment.full_action_set
        self._actions = ale.getLegalActionSet() if is_full else ale.getMinimalActionSet()
        self._screen: Any = ale.getScreenRGB if in_colour else ale.getScreenGrayscale

    def reset(self) -> None:
        self.ale.reset_game()
        # As GCC's uniform_int_distribution scales a draw.
        noops = int(self._noop_rng.randint(2**32)) * self._environment.noop_frames >> 32
        for _ in range(noops):
            self.ale.act(ale_py.Action.NOOP)
            if self.ale.game_over():
                self.ale.reset_game()
        screen = self._screen()
        self._screens = [screen, np.zeros_like(screen)]  # a step's last, and the one before
        self._frames, self.is_terminal, self.is_cut = 0, False, False
        frame = self._frame()
        self.observation = np.zeros((1 if self._in_colour else 4, *frame.shape), np.uint8)
        self.observation[-1] = frame

    def step(self, action: int) -> int:
        """Returns the reward."""
        require(0 <= action < len(self._actions), f"The game has no action {action}.")
        reward, max_frames = 0, FRAMES_PER_STEP * self._environment.max_episode_steps
        for frames_left in reversed(range(FRAMES_PER_STEP)):
            reward += self.ale.act(self._actions[action])
            self._frames += 1
            self.is_terminal = self.ale.game_over()
            self.is_cut = self._frames >= max_frames and not self.is_terminal
            if self.is_terminal or self.is_cut:
                break  # so an episode's last observation shows earlier screens
            if frames_left < 2:
                self._screens[frames_left] = self._screen()
        self.observation = np.concatenate([self.observation[1:], self._frame()[None]])
        return reward

    def _frame(self) -> np.ndarray:
        if self._environment.max_pool:
            self._screens[0] = np.maximum(*self._screens)
        return self._screens[0] if self._in_colour else shrinking.shrunk(self._screens[0])


class VariantVectorEnv(VectorEnv):
    """Has the methods of `AtariVectorEnv`, but no threads: the emulators run in `recv`, one after another."""

    def __init__(
        self,
        environment: Environment,
        num_envs: int,
        autoreset_mode: AutoresetMode,
        *,
        in_colour: bool = False,
    ) -> None:
        require_variant(environment)
        require(autoreset_mode != AutoresetMode.DISABLED, "Atari always restarts by itself.")
        self._start = functools.partial(_Emulator, environment, in_colour=in_colour)
        self._emulators: list[Any] = [None] * num_envs  # until the first reset
        self._restarts_at_once = autoreset_mode == AutoresetMode.SAME_STEP
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": autoreset_mode}
        spec = games.spec(str(environment.game), full_action_set=environment.full_action_set)
        self.single_action_space = spaces.Discrete(spec.num_actions)
        self.single_observation_space = spaces.Box(0, 255, (4, *spec.frame_shape), np.uint8)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """`seed` has a number for each environment that is reset, or is the first of consecutive ones."""
        which = np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs)))
        if seed is None and None in self._emulators:
            seed = self.np_random.integers(2**31, size=len(which))
        if seed is not None:
            seeds = seed if np.ndim(seed) else range(seed, seed + len(which))
            for index, its_seed in zip(which, seeds, strict=True):
                self._emulators[index] = self._start(int(its_seed))
        for index in which:
            self._emulators[index].reset()
        return self._all("observation"), self._info()

    def send(self, actions: np.ndarray) -> None:
        self._sent = np.asarray(actions).tolist()

    def recv(self) -> Any:
        rewards = np.zeros(self.num_envs, np.int32)
        for index, (emulator, action) in enumerate(zip(self._emulators, self._sent, strict=True)):
            if emulator.is_terminal or emulator.is_cut:
                emulator.reset()
            else:
                rewards[index] = emulator.step(action)
        terminated, truncated, final = self._all("is_terminal"), self._all("is_cut"), {}
        if self._restarts_at_once and (ended := terminated | truncated).any():
            final = {"final_obs": self._all("observation")}
            for index in np.flatnonzero(ended).tolist():
                self._emulators[index].reset()
        return self._all("observation"), rewards, terminated, truncated, self._info() | final

    def step(self, actions: np.ndarray) -> Any:
        self.send(actions)
        return self.recv()

    def _all(self, name: str) -> np.ndarray:
        return np.array([getattr(emulator, name) for emulator in self._emulators])

    def _info(self) -> dict[str, np.ndarray]:
        ales = [emulator.ale for emulator in self._emulators]
        counts = [(a.lives(), a.getFrameNumber(), a.getEpisodeFrameNumber()) for a in ales]
        names = "lives", "frame_number", "episode_frame_number"
        info = dict(zip(names, np.array(counts, np.int32).T, strict=True))
        return info | {"env_id": np.arange(self.num_envs, dtype=np.int32)}
