"""The host's side of one online run for one iteration: its emulator, its episodes and its log of experience."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from coherl.backend import seeds
from coherl.batch import Spec
from coherl.data import rows, store
from coherl.errors import UserError
from coherl.learners import experience
from coherl.learners.learner import Lane
from coherl.play import acting, collect
from coherl.replay import ring
from coherl.runs.folder import Metrics

# After so many steps, the next episode gets a new emulator. Fewer are quicker to repeat, but each loads the ROM anew.
_RESEED_STEPS = 5000


@dataclasses.dataclass
class Counters:
    """What a run carries from one iteration to the next."""

    steps: int = 0
    updates: int = 0
    added_rows: int = 0  # to the replay, with the blank ones but not the FINAL ones
    experience: Any = None  # the log's manifest
    # With `Online.exact_steps`, these lead back to where play stopped.
    emulator_seed: int | None = None
    actions_since_seed: list[int] = dataclasses.field(default_factory=list)


class Actor:
    """Plays whole episodes until `Online.iteration_steps` are done, or else exactly so many steps.

    With `Online.terminal_on_life_loss`, the replay takes each life for an episode. Scores and the log never do.
    """

    def __init__(self, run: Lane, spec: Spec, counters: Counters, iteration: int) -> None:
        self._run, self._online, self._spec = run, run.settings.online, spec
        self._rng = seeds.generator(run.settings.run.seed, seeds.Purpose.PLAY, iteration)
        self.player = acting.Player(run.settings.environment, self._rng)
        self.counters, self._first_step = counters, counters.steps
        self.is_done = False
        self.failure: Exception | None = None
        self.final_frame: np.ndarray | None = None  # if a time limit ended the step just observed
        self.seed = 0  # of this step's taus and noise
        self._returns: list[float] = []
        self._return, self._capped_episodes = 0.0, 0
        self._replay_steps = 0  # since the replay's episode began
        self._unlogged: list[acting.Step] = []
        self._files = contextlib.ExitStack()
        self._log: store.Writer | None = None
        if self._online.exact_steps:
            self._return_to_last_step()
        if self._online.log_experience:
            try:
                writer = experience.writer(run, spec, counters.experience)
                self._log = self._files.enter_context(writer)
            except (UserError, OSError) as error:
                self.failure, self.is_done = error, True

    @property
    def is_first(self) -> bool:
        """Whether the newest frame starts an episode of the replay."""
        return not self._replay_steps

    @property
    def steps(self) -> int:
        """Of this iteration."""
        return self.counters.steps - self._first_step

    def earlier_frames(self) -> np.ndarray:
        """[stack, *frame]: the stack that becomes the state when the newest frame is pushed onto it."""
        stack = np.roll(self.player.observation, 1, axis=0)
        stack[: max(len(stack) - self._replay_steps, 1)] = 0
        return stack

    def observe(self) -> ring.Turn:
        """Waits for the last action's outcome. If the turn `opens`, a step has begun, and needs an action."""
        turn = ring.Turn(opens=True, is_first=self.is_first)
        if self.steps:
            step = self.player.receive()
            flags = self._follow(step)
            self._record(step)
            # The emulator's state is not saved, so no transition relies on how it comes back.
            if self.is_done and not flags & rows.LAST:
                flags |= rows.CUT
            self.final_frame = step.final_frame
            turn = ring.Turn(
                closes=True,
                action=step.action,
                reward=step.reward,
                flags=flags,
                opens=not self.is_done,
                is_first=self.is_first,
            )
        self.counters.added_rows += ring.rows_added(turn, self._spec.stack)
        self.counters.steps += turn.opens
        return turn

    def explores(self) -> bool:
        """As `Player.explores`, at this step's epsilon."""
        is_random = self.player.explores(self._online.epsilon_at(self.counters.steps), self._rng)
        self.seed = int(self._rng.random() * 2**24)  # cheaper than `integers`
        return is_random

    def finish(self) -> Metrics | Exception:
        """Commits the log, and gives the iteration's scores."""
        try:
            if self._log:
                self.counters.experience = experience.commit(self._run, self._log)
        except (UserError, OSError) as error:
            return error
        return {
            "train_return": float(np.mean(self._returns)) if self._returns else None,
            "train_episodes": len(self._returns),
            "train_capped_episodes": self._capped_episodes,
            "steps": self.counters.steps,
            "updates": self.counters.updates,
        }

    def close(self) -> None:
        self._files.close()
        self.player.close()

    def _follow(self, step: acting.Step) -> int:
        """Moves the replay's episode on, and gives the step's flags for the replay."""
        flags = step.flags | (rows.FIRST if self.is_first else 0)
        if self._online.terminal_on_life_loss and self.player.has_lost_life:
            flags |= rows.TERMINAL
        self._replay_steps = 0 if flags & rows.LAST else self._replay_steps + 1
        return flags

    def _record(self, step: acting.Step) -> None:
        self._return += step.reward
        if step.ended:
            self._returns.append(self._return)
            self._run.listener(self.counters.steps, {"episode_return": self._return})
            self._return = 0.0
            self._capped_episodes += step.is_capped
        if step.ended or self._online.exact_steps:
            self.is_done = self.steps >= self._online.iteration_steps
        if self._log:
            self._unlogged.append(step)
            if step.ended or self.is_done:
                collect.write_episode(self._log, self._unlogged)
        if self._online.exact_steps:
            self.counters.actions_since_seed.append(step.action)
            if step.ended and len(self.counters.actions_since_seed) > _RESEED_STEPS:
                self._reseed()

    def _reseed(self) -> None:
        seed = int(self._rng.integers(2**31))
        self.counters.emulator_seed, self.counters.actions_since_seed = seed, []
        self.player.restart(seed)

    def _return_to_last_step(self) -> None:
        """Repeats the actions that led to where the last iteration stopped, whether or not this process played it."""
        if self.counters.emulator_seed is None:
            self._reseed()
            return
        self.player.restart(self.counters.emulator_seed)
        for action in self.counters.actions_since_seed:
            self.player.send(action)
            step = self.player.receive()
            self._follow(step)
            self._return = 0.0 if step.ended else self._return + step.reward
