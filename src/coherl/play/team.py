"""Many environments that step in lockstep, and that can be brought back to where they stood."""

import weakref
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from coherl import envs
from coherl.data.rows import CUT, FIRST, TERMINAL
from coherl.play import acting
from coherl.settings import Environment

# An environment is seeded anew at the first end of an episode after so many of its steps. A resumed run repeats
# only the steps since then. Seeding loads the ROM again, which costs as much as 200 steps.
RESEED_STEPS = 20_000


class Round(NamedTuple):
    """One step of each of E environments."""

    observations: np.ndarray  # [E, stack, *frame] that the actions saw
    actions: np.ndarray  # [E]
    rewards: np.ndarray  # [E] unclipped
    flags: np.ndarray  # [E] FIRST, TERMINAL and CUT
    has_lost_life: np.ndarray  # [E] in an Atari episode that goes on
    next_observations: np.ndarray  # where an episode ended, its last one
    returns: np.ndarray  # [E] of each episode so far


class History(NamedTuple):
    """All that leads to where a team stands. The emulator's own state cannot be saved."""

    seeds: np.ndarray  # [E]
    steps_since_seed: np.ndarray  # [E]
    actions: np.ndarray  # [the most of those steps, E], the newest last
    checksum: np.ndarray  # of the observations


class Team:
    """Each environment starts a new episode as soon as one ends. Atari's run between `send` and `receive`."""

    def __init__(self, environment: Environment, size: int, rng: np.random.Generator) -> None:
        with acting.MAKING:
            self._env: Any = envs.start(environment, size, autoreset_mode=AutoresetMode.SAME_STEP)
        weakref.finalize(self, self._env.close)
        self.is_atari = hasattr(self._env, "recv")
        self._seeds = rng.integers(2**31, size=size)
        self._steps_since_seed, self._lives = np.zeros((2, size), np.int64)
        self._returns, self.is_first = np.zeros(size), np.ones(size, bool)
        self._actions: deque[np.ndarray] = deque()
        self._restart(np.ones(size, bool))

    def send(self, actions: np.ndarray) -> None:
        self._actions.append(actions.astype(np.int32))
        if self.is_atari:
            self._env.send(self._actions[-1])

    def receive(self) -> Round:
        """Waits for the outcome of the actions sent, and moves `observations` on."""
        played = self._outcome()
        if (due := self.is_first & (self._steps_since_seed >= RESEED_STEPS)).any():
            for index in np.flatnonzero(due):
                self._seeds[index] = np.random.default_rng(self._seeds[index]).integers(2**31)
            self._restart(due)
            while len(self._actions) > self._steps_since_seed.max():
                self._actions.popleft()
        return played

    def history(self) -> History:
        actions = np.array(self._actions, np.int32).reshape(-1, len(self._seeds))
        checksum = np.array([zlib.crc32(self.observations.tobytes())])
        return History(self._seeds.copy(), self._steps_since_seed.copy(), actions, checksum)

    def retrace(self, history: History) -> Iterator[Round]:
        """Plays `history` again. Each environment joins so late that all arrive together."""
        self._seeds, total = history.seeds.copy(), len(history.actions)
        self._actions.clear()
        for done in range(total + 1):
            if (joining := history.steps_since_seed == total - done).any():
                self._restart(joining)
            if done < total:
                self.send(history.actions[done])
                yield self._outcome()

    def start_over(self) -> None:
        """Drops the episodes in play."""
        self._actions.clear()
        self._restart(np.ones(len(self._seeds), bool))

    def _restart(self, which: np.ndarray) -> None:
        """From here on, those environments [E] depend on their seeds and their actions alone."""
        seeds = self._seeds[which] if self.is_atari else self._seeds.tolist()
        options = None if which.all() else {"reset_mask": which}
        self.observations: np.ndarray = self._env.reset(seed=seeds, options=options)[0]
        self.is_first = self.is_first | which
        self._steps_since_seed[which] = self._lives[which] = 0

    def _outcome(self) -> Round:
        seen, actions, was_first = self.observations, self._actions[-1], self.is_first
        shown, rewards, terminated, truncated, info = (
            self._env.recv() if self.is_atari else self._env.step(actions)
        )
        self.observations, self.is_first = shown, terminated | truncated
        self._steps_since_seed += 1
        self._returns = np.where(was_first, 0, self._returns) + rewards
        if self.is_first.any():
            shown = shown.copy()
            shown[self.is_first] = np.stack(info["final_obs"][self.is_first])
        lives = info["lives"].astype(np.int64) if self.is_atari else self._lives
        has_lost_life, self._lives = (lives < self._lives) & ~self.is_first, lives
        flags = FIRST * was_first + np.where(terminated, TERMINAL, CUT * truncated)
        return Round(seen, actions, rewards, flags, has_lost_life, shown, self._returns)
