"""Acting in environments: the step loop that training, evaluation and recording share."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from coherl import envs
from coherl.agents import agent as agents
from coherl.batch import Spec
from coherl.loops.settings import Environment
from coherl.replay import rows

Greedy = Callable[[np.ndarray, np.uint32], np.ndarray]  # (observations [E, stack, *frame], seed) -> [E]


class Step(NamedTuple):
    """One row from each of E environments."""

    frames: np.ndarray  # [E, *frame] the newest frame that the action saw
    action: np.ndarray
    reward: np.ndarray  # unclipped
    flags: np.ndarray

    @property
    def ended(self) -> np.ndarray:
        return self.flags & rows.LAST > 0

    def row(self, env: int) -> tuple[np.ndarray, ...]:
        """A copy, which does not keep every environment's stack alive."""
        return tuple(field[env].copy() for field in self)


class Players:
    """E environments, each of which starts a new episode as soon as one ends."""

    def __init__(self, environment: Environment, num_envs: int, rng: np.random.Generator) -> None:
        assert environment.game is not None
        self._env = envs.make(
            environment.game,
            num_envs,
            environment.sticky,
            max_episode_steps=environment.max_episode_steps,
            autoreset_mode=AutoresetMode.SAME_STEP,
            rom=environment.rom,
        )
        self._rng, self._num_actions = rng, envs.spec(environment.game).num_actions
        self._observations = envs.reset(self._env, rng)
        self._first = np.ones(num_envs, bool)

    def step(self, greedy: Greedy | None, epsilon: float, counted: np.ndarray | bool = True) -> Step:
        """Acts epsilon-greedily. Environments that are not `counted` act at random, which costs no network."""
        num_envs = len(self._first)
        action = self._rng.integers(self._num_actions, size=num_envs, dtype=np.int32)
        choosing = np.flatnonzero(counted & (self._rng.random(num_envs) >= epsilon))
        if greedy is not None and len(choosing):
            # Padding to a power of two bounds the number of shapes to compile.
            padded = np.resize(choosing, min(1 << (len(choosing) - 1).bit_length(), num_envs))
            best = greedy(self._observations[padded], self._rng.integers(2**32, dtype=np.uint32))
            action[choosing] = np.asarray(best)[: len(choosing)]
        frames = self._observations[:, -1]
        self._observations, reward, terminated, truncated, _ = self._env.step(action)
        step = Step(frames, action, reward, rows.flag(self._first, terminated, truncated))
        self._first = terminated | truncated
        return step

    def close(self) -> None:
        self._env.close()


@contextlib.contextmanager
def players(environment: Environment, num_envs: int, rng: np.random.Generator) -> Iterator[Players]:
    with contextlib.closing(Players(environment, num_envs, rng)) as opened:
        yield opened


def policy(agent: agents.Agent, spec: Spec, params: agents.Params) -> Greedy:
    return functools.partial(agents.greedy, agent, spec, params)
