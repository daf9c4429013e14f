"""The host's side of an online run: its emulator, its exploration, its counters and its log of experience."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from coherl.batch import Spec
from coherl.loops import collect, play
from coherl.loops.settings import Settings
from coherl.loops.sums import Listener
from coherl.replay import ring, store


@dataclasses.dataclass
class Counters:
    """What an actor carries from one iteration to the next."""

    steps: int = 0
    updates: int = 0
    added_rows: int = 0  # to the replay, blank ones too
    experience: Any = None  # the log's manifest


class Update(NamedTuple):
    # This clock runs through the warm-up too, so target copies fall on Dopamine's steps.
    tick: int
    number: int  # of updates before this one


class Actor:
    """Plays one iteration: whole episodes, until `Online.iteration_steps` are done."""

    def __init__(
        self,
        settings: Settings,
        spec: Spec,
        counters: Counters,
        player: play.Player,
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
        self._episode: list[play.Step] = []

    def observe(self) -> ring.Turn:
        """Takes the last action's outcome, and decides whether to act in this round, and whether at random."""
        self._is_acting = False
        if self._waiting_rounds or self.is_done:
            self._waiting_rounds = max(self._waiting_rounds - 1, 0)
            return ring.Turn()
        turn = ring.Turn()
        if self._has_acted:
            step = self.player.receive()
            self._record(step)
            turn = ring.Turn(True, step.action, step.reward, step.flags)
        self._is_acting = not self.is_done
        turn = ring.Turn(*turn[:4], self._is_acting, self.player.is_first)
        self.counters.added_rows += ring.rows_added(turn, self._stack)
        self.counters.steps += self._is_acting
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
        """The update that must come before the next action, if there is one."""
        tick, remainder = divmod(self.counters.steps, self._online.update_period_steps)
        if remainder or not self._is_acting or self.counters.added_rows <= self._warmup_rows:
            return None
        self.counters.updates += 1
        return Update(tick, self.counters.updates - 1)

    def _record(self, step: play.Step) -> None:
        self._return += step.reward
        if self._log:
            self._episode.append(step)
        if step.ended:
            self.returns.append(self._return)
            if self._listener:
                self._listener(self.counters.steps, {"episode_return": self._return})
            self._return = 0.0
            self.capped_episodes += step.is_capped
            self.is_done = self.counters.steps - self.at_start.steps >= self._online.iteration_steps
            if self._log:
                collect.write_episode(self._log, self._episode)


def min_rows(settings: Settings, spec: Spec) -> int:
    """The fewest that can hold a transition."""
    return spec.stack + settings.agent.n_step
