"""Acting in environments: the step that training, evaluation and recording share."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium.vector import AutoresetMode

from coherl import envs
from coherl.agents import Agent, Params, core
from coherl.batch import Spec
from coherl.data import rows
from coherl.settings import Environment

# (observations [E, stack, *frame], seed) -> actions [E], and their values [E]
Greedy = Callable[[np.ndarray, np.uint32], tuple[np.ndarray, np.ndarray]]

MAKING = threading.Lock()  # a ROM of the user's reaches ale-py through a global


class Step(NamedTuple):
    frame: np.ndarray  # the newest that the action saw
    action: int
    reward: float  # unclipped
    flags: int
    # What followed, if a time limit ended the episode. Atari gives none, since Dopamine drops that step.
    final_frame: np.ndarray | None = None

    @property
    def ended(self) -> bool:
        return bool(self.flags & rows.LAST)

    @property
    def is_capped(self) -> bool:
        """Whether a limit on its steps ended the episode."""
        return bool(self.flags & rows.CUT)


class Player:
    """One environment, which starts a new episode as soon as one ends.

    An Atari emulator has a thread of its own, so it runs between `send` and `receive` while the caller does other work.
    """

    def __init__(self, environment: Environment, rng: np.random.Generator) -> None:
        self._environment = environment
        self._start(rng)

    def restart(self, seed: int) -> None:
        """Starts over in a new environment, so that all that follows depends on `seed` and the actions alone."""
        self.close()
        self._start(np.random.default_rng(seed))

    def _start(self, rng: np.random.Generator) -> None:
        with MAKING:
            self._env: Any = envs.start(self._environment, autoreset_mode=AutoresetMode.SAME_STEP)
        self.has_thread = hasattr(self._env, "recv")
        self.num_actions = int(self._env.single_action_space.n)  # type: ignore[attr-defined]
        self.observation = envs.reset(self._env, rng)[0]  # [stack, *frame]
        self.is_first = True
        self.has_lost_life = False  # on the last step, in an Atari episode that goes on
        self._lives = 0  # unknown until the first step, which is too early to lose one
        self._action = np.zeros(1, np.int32)  # the last one sent
        self.predicted_value = math.nan  # of that action, if the network chose it

    def explores(self, epsilon: float, rng: np.random.Generator) -> bool:
        """Epsilon-greedy: with chance `epsilon`, sends a random action. If not, the caller sends the best one."""
        is_random = rng.random() < epsilon
        if is_random:
            self.send(int(rng.integers(self.num_actions)))
        return is_random

    def send(self, action: int, predicted_value: float = math.nan) -> None:
        self._action, self.predicted_value = np.array([action], np.int32), predicted_value
        if self.has_thread:
            self._env.send(self._action)

    def receive(self) -> Step:
        """Waits for the outcome of the action sent, and moves `observation` on."""
        action = self._action
        observations, reward, terminated, truncated, info = (
            self._env.recv() if self.has_thread else self._env.step(action)
        )
        flags, final_frame = rows.FIRST if self.is_first else 0, None
        if terminated[0]:  # also if it falls on the time limit
            flags |= rows.TERMINAL
        elif truncated[0]:
            flags |= rows.CUT
            final_frame = None if self.has_thread else info["final_obs"][0][-1].copy()
        frame = self.observation[-1].copy()
        step = Step(frame, int(action[0]), float(reward[0]), flags, final_frame)
        self.observation, self.is_first = observations[0], step.ended
        if self.has_thread:
            before, self._lives = self._lives, int(info["lives"][0])
            self.has_lost_life = self._lives < before and not step.ended
        return step

    def close(self) -> None:
        self._env.close()


@contextlib.contextmanager
def players(
    environment: Environment, rngs: Sequence[np.random.Generator]
) -> Iterator[list[Player]]:
    """One for each generator, seeded from it."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Player(environment, rng))) for rng in rngs]


def act(
    team: Sequence[Player], greedy: Greedy | None, epsilon: float, rng: np.random.Generator
) -> None:
    """Sends each player an epsilon-greedy action, with one call to the network. Without `greedy`, all are random."""
    choosing = [player for player in team if not player.explores(epsilon if greedy else 1.0, rng)]
    if greedy and choosing:
        # Padding to a power of two bounds the number of shapes to compile.
        padded = (choosing * 2)[: 1 << (len(choosing) - 1).bit_length()]
        observations = np.stack([player.observation for player in padded])
        best = greedy(observations, rng.integers(2**32, dtype=np.uint32))
        actions, values = (array.tolist() for array in jax.device_get(best))
        for player, action, value in zip(choosing, actions, values, strict=False):
            player.send(action, value)


def policy(agent: Agent, spec: Spec, params: Params) -> Greedy:
    return functools.partial(core.greedy, agent, spec, params)
