"""The host's side of an online run: its emulator, its exploration, its counters and its log of experience."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from coherl.batch import Spec
from coherl.data import rows, store
from coherl.learners.sums import Listener
from coherl.play import acting, collect
from coherl.replay import ring
from coherl.settings import Settings

# A tape longer than this ends with its game. Shorter ones are quicker to replay, but each loads the ROM anew.
_TAPE_STEPS = 5000


@dataclasses.dataclass
class Counters:
    """What an actor carries from one iteration to the next."""

    steps: int = 0
    updates: int = 0
    added_rows: int = 0  # to the replay, blank ones too
    experience: Any = None  # the log's manifest
    # With `Online.exact_steps`: the emulator's seed and the actions since, which lead back to where play stopped.
    tape_seed: int | None = None
    tape: list[int] = dataclasses.field(default_factory=list)


class Update(NamedTuple):
    # This clock runs through the warm-up too, so target copies fall on Dopamine's steps.
    tick: int
    number: int  # of updates before this one


class Actor:
    """Plays one iteration: whole games, until `Online.iteration_steps` are done, or else exactly so many steps.

    A *game* is what the environment ends, and what is scored and logged. An *episode* is what the replay sees. They
    differ only if a lost life ends an episode.
    """

    def __init__(
        self,
        settings: Settings,
        spec: Spec,
        counters: Counters,
        player: acting.Player,
        rng: np.random.Generator,
        log: store.Writer | None,
        listener: Listener | None = None,
    ) -> None:
        self._listener = listener
        self._online, self._stack, self._rng, self._log = settings.online, spec.stack, rng, log
        self._warmup_rows = max(settings.online.warmup_steps, min_rows(settings, spec))
        self.player, self.counters, self.at_start = player, counters, dataclasses.replace(counters)
        self.returns: list[float] = []
        self.capped_episodes = 0
        self.is_done = False
        self.seed = 0  # of this round's taus
        # Runs end their iterations on different steps. Waiting here puts their updates back in the same rounds.
        self._waiting_rounds = counters.steps % self._online.update_period_steps
        self._has_acted, self._is_acting, self._return = False, False, 0.0
        self._random_action: int | None = None
        self._game: list[acting.Step] = []
        self._episode_steps = self._owed_updates = 0
        if self._online.exact_steps:
            self._waiting_rounds = 0  # all runs stop on the same step
            self._replay_tape()

    @property
    def is_first(self) -> bool:
        """Whether the newest frame starts an episode."""
        return not self._episode_steps

    def earlier_frames(self) -> np.ndarray:
        """[stack, *frame]: the stack that becomes the state when the newest frame is pushed onto it."""
        stack = np.roll(self.player.observation, 1, axis=0)
        stack[: max(len(stack) - self._episode_steps, 1)] = 0
        return stack

    def observe(self) -> ring.Turn:
        """Takes the last action's outcome, and decides whether to act in this round, and whether at random."""
        self._is_acting = False
        if self._waiting_rounds or self.is_done:
            self._waiting_rounds = max(self._waiting_rounds - 1, 0)
            return ring.Turn()
        turn = ring.Turn()
        if self._has_acted:
            step = self.player.receive()
            flags = self._follow(step)
            self._record(step)
            # The emulator's state is not saved, so no transition relies on how it comes back.
            if self.is_done and not flags & rows.LAST:
                flags |= rows.CUT
            turn = ring.Turn(True, step.action, step.reward, flags)
        self._is_acting = not self.is_done
        turn = ring.Turn(*turn[:4], self._is_acting, self.is_first)
        self.counters.added_rows += ring.rows_added(turn, self._stack)
        self.counters.steps += self._is_acting
        is_due = self._is_acting and not self.counters.steps % self._online.update_period_steps
        if is_due and self.counters.added_rows > self._warmup_rows:
            self._owed_updates = self._online.updates_per_period
        self._random_action = self.player.random_action(
            self._online.epsilon_at(self.counters.steps), self._rng
        )
        self.seed = int(self._rng.random() * 2**24)  # cheaper than `integers`
        return turn

    @property
    def needs_network(self) -> bool:
        return self._is_acting and self._random_action is None

    def act(self, greedy_action: int) -> None:
        if self._is_acting:
            self.player.send(greedy_action if self._random_action is None else self._random_action)
            self._has_acted = True

    def claim_update(self) -> Update | None:
        """The next of the updates that must come before the next action, if any is left."""
        if not self._owed_updates:
            return None
        self._owed_updates -= 1
        self.counters.updates += 1
        periods = self.counters.steps // self._online.update_period_steps
        tick = periods * self._online.updates_per_period - self._owed_updates
        return Update(tick, self.counters.updates - 1)

    def _follow(self, step: acting.Step) -> int:
        """Moves the episode on, and gives the step's flags for the replay."""
        flags = step.flags | (rows.FIRST if self.is_first else 0)
        if self._online.terminal_on_life_loss and self.player.has_lost_life:
            flags |= rows.TERMINAL
        self._episode_steps = 0 if flags & rows.LAST else self._episode_steps + 1
        return flags

    def _record(self, step: acting.Step) -> None:
        self._return += step.reward
        if step.ended:
            self.returns.append(self._return)
            if self._listener:
                self._listener(self.counters.steps, {"episode_return": self._return})
            self._return = 0.0
            self.capped_episodes += step.is_capped
        if step.ended or self._online.exact_steps:
            self.is_done = self.counters.steps - self.at_start.steps >= self._online.iteration_steps
        if self._log:
            self._game.append(step)
            if step.ended or self.is_done:
                collect.write_episode(self._log, self._game)
        if self._online.exact_steps:
            self.counters.tape.append(step.action)
            if step.ended and len(self.counters.tape) > _TAPE_STEPS:
                self._begin_tape()

    def _begin_tape(self) -> None:
        self.counters.tape_seed, self.counters.tape = int(self._rng.integers(2**31)), []
        self.player.restart(self.counters.tape_seed)

    def _replay_tape(self) -> None:
        """Returns to the game in which the last iteration stopped, whether or not this process played it."""
        if self.counters.tape_seed is None:
            self._begin_tape()
            return
        self.player.restart(self.counters.tape_seed)
        for action in self.counters.tape:
            self.player.send(action)
            step = self.player.receive()
            self._follow(step)
            self._return = 0.0 if step.ended else self._return + step.reward


def min_rows(settings: Settings, spec: Spec) -> int:
    """The fewest that can hold a transition."""
    return spec.stack + settings.agent.n_step
