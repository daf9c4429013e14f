"""Training from a replay while one environment plays, in Dopamine's order: store, update, copy the target, act.

An update never samples the outcome of the action before it, since the frame that follows is not yet stored. So it
starts as soon as that action is sent, and runs while the emulator does.
"""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coherl.agents import Agent, Params, TrainState, core
from coherl.backend import compiling, lanes, seeds
from coherl.batch import Spec
from coherl.data import rows
from coherl.learners import experience
from coherl.learners.devices import Device
from coherl.learners.learner import Lane, Outcome, Work
from coherl.learners.replays import ReplayLearner
from coherl.learners.sums import LossSums, Sums
from coherl.play import acting
from coherl.replay import ring
from coherl.runs.checkpoints import Checkpoint

_CHECK_PERIOD_ROUNDS = 1000  # between looks at the loss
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
    """The host's side of one run, for one iteration.

    It plays whole episodes until `Online.iteration_steps` are done, or else exactly so many steps.
    With `Online.terminal_on_life_loss`, the replay takes each life for an episode. Scores and the log never do.
    """

    def __init__(self, run: Lane, spec: Spec, counters: Counters, iteration: int) -> None:
        self._online, self._spec = run.settings.online, spec
        self._rng = seeds.generator(run.settings.run.seed, seeds.Purpose.PLAY, iteration)
        self.player = acting.Player(run.settings.environment, self._rng)
        self.counters, self._first_step = counters, counters.steps
        self.final_frame: np.ndarray | None = None  # if a time limit ended the step just observed
        self.seed = 0  # of this step's taus and noise
        self._return = 0.0
        self._replay_steps = 0  # since the replay's episode began
        self._unlogged: list[acting.Step] = []
        if self._online.exact_steps:
            self._return_to_last_step()
        self.experience = experience.Experience(run, spec, iteration, counters.experience)
        self.is_done = self.experience.failure is not None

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
            turn = ring.Turn(True, step.action, step.reward, flags, not self.is_done, self.is_first)
        self.counters.added_rows += ring.rows_added(turn, self._spec.stack)
        self.counters.steps += turn.opens
        return turn

    def explores(self) -> bool:
        """As `Player.explores`, at this step's epsilon."""
        is_random = self.player.explores(self._online.epsilon_at(self.counters.steps), self._rng)
        self.seed = int(self._rng.random() * 2**24)  # cheaper than `integers`
        return is_random

    def finish(self, sums: Sums, seconds: float) -> Outcome:
        counters = self.counters
        if not self.experience.has_failed(sums):
            counters.experience = self.experience.commit()
        return self.experience.outcome(sums, counters.steps, counters.updates, self.steps / seconds)

    def close(self) -> None:
        self.experience.files.close()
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
            self.experience.score(self.counters.steps, self._return, step.is_capped)
            self._return = 0.0
        if step.ended or self._online.exact_steps:
            self.is_done = self.steps >= self._online.iteration_steps
        if self._online.log_experience:
            self._unlogged.append(step)
            if step.ended or self.is_done:
                self.experience.write(self._unlogged)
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


class OnlineLearner(ReplayLearner):
    """Each iteration plays in a newly made emulator, so no emulator state needs saving."""

    def __init__(self, device: Device, spec: Spec, runs: Sequence[Lane], state: TrainState) -> None:
        super().__init__(device, spec, runs, state)
        self._warmup_rows = max(self._online.warmup_steps, spec.stack + self._agent.n_step)
        self._counters = [Counters() for _ in runs]

    def iterate(self, iteration: int) -> Work:
        start = time.perf_counter()
        with contextlib.ExitStack() as stack:
            actors = [
                stack.enter_context(contextlib.closing(Actor(run, self._spec, counters, iteration)))
                for run, counters in zip(self._runs, self._counters, strict=True)
            ]
            sums = yield from self._play(actors)
            seconds = time.perf_counter() - start
            return [actor.finish(lane, seconds) for actor, lane in zip(actors, sums, strict=True)]

    def _play(self, actors: list[Actor]) -> Generator[int, None, list[Sums]]:
        """In each round, every run that is still playing takes one step."""
        agent, spec, period = self._agent, self._spec, self._online.update_period_steps
        sums = self._begin_sums()
        earlier = np.array([actor.earlier_frames()[None] for actor in actors])
        stacks = jax.device_put(earlier, self._device)
        # Runs end their iterations on different steps. Starting late puts their updates back in the same rounds.
        phases = [actor.counters.steps % period for actor in actors]
        first_rounds = [phase - min(phases) for phase in phases]
        for round_ in itertools.count():
            # Observe the outcome of the last action, and the frame after it.
            turns = [
                ring.Turn() if actor.is_done or round_ < first else actor.observe()
                for actor, first in zip(actors, first_rounds, strict=True)
            ]
            stepping = [lane for lane, turn in enumerate(turns) if turn.opens]

            # Act, at random or as the network says. Each emulator runs as soon as it has its action.
            greedy = [lane for lane in stepping if not actors[lane].explores()]
            frames = np.array([actor.player.observation[-1:] for actor in actors])
            cues = np.array([(actor.seed, actor.is_first) for actor in actors], np.uint32)
            params = self.state.params if greedy else None
            stacks, best = look(agent, spec, stacks, params, frames, cues)
            yield len(stepping)
            for lane in greedy:
                actors[lane].player.send(np.asarray(best)[lane])

            # Store what was observed, and learn if the step ends a period.
            turns = self._store_final_frames(actors, turns)
            self._store(stacks, ring.packed(turns), frames)
            if due := [lane for lane in stepping if self._is_due(self._counters[lane])]:
                sums = self._learn_in(due, sums)

            # Now and then, tell the losses, and stop a run whose loss has diverged.
            if (round_ + 1) % _CHECK_PERIOD_ROUNDS == 0 or all(actor.is_done for actor in actors):
                so_far = sums.fetch()
                self._tell([actor.counters.steps for actor in actors], so_far)
                for actor, own in zip(actors, so_far, strict=True):
                    actor.is_done |= actor.experience.has_failed(own) is not None
                if all(actor.is_done for actor in actors):
                    break
        return so_far

    def _store_final_frames(self, actors: list[Actor], turns: list[ring.Turn]) -> list[ring.Turn]:
        """Gives the frame after a time limit a row of its own. Returns what is then left of each turn."""
        first, rest, finals = [ring.Turn()] * len(turns), list(turns), {}
        for lane, actor in enumerate(actors):
            if turns[lane].closes and actor.final_frame is not None:
                first[lane], rest[lane] = ring.around_final_frame(turns[lane])
                finals[lane] = actor.final_frame
        if finals:
            stacks = np.array([actor.player.observation[None] for actor in actors])
            stacks[list(finals), 0, -1] = list(finals.values())
            self._store(jax.device_put(stacks, self._device), ring.packed(first), stacks[:, :, -1])
        return rest

    def _is_due(self, counters: Counters) -> bool:
        ends_a_period = counters.steps % self._online.update_period_steps == 0
        return ends_a_period and counters.added_rows > self._warmup_rows

    def _learn_in(self, due: list[int], sums: LossSums) -> LossSums:
        clocks = {lane: (self._counters[lane].steps, self._counters[lane].updates) for lane in due}
        for lane in due:
            self._counters[lane].updates += self._online.updates_per_period
        return self._learn(clocks, sums)

    def save(self, lane: int, folder: Path) -> dict[str, Any]:
        return super().save(lane, folder) | dataclasses.asdict(self._counters[lane])

    def restore(self, lane: int, checkpoint: Checkpoint) -> None:
        super().restore(lane, checkpoint)
        names = [field.name for field in dataclasses.fields(Counters)]
        self._counters[lane] = own = Counters(**{name: checkpoint.notes[name] for name in names})
        if self._online.log_experience:
            experience.require_resumable(self._runs[lane], self._spec, own.experience)


@compiling.jit(static=2, donate=2)
def look(
    agent: Agent, spec: Spec, stacks: Array, params: Params | None, frames: Array, cues: Array
) -> tuple[Array, Array | None]:
    """Pushes each lane's frame onto its stack [1, stack, *frame]. Given parameters, also gives its best action."""

    def one_lane(stack: Array, params: Any, frame: Array, cue: Array) -> tuple[Array, Array | None]:
        seed, is_first = cue
        earlier = jnp.where(is_first, jnp.zeros_like(frame), stack[:, 1:])
        stack = jnp.concatenate([earlier, frame[:, None]], axis=1)
        if params is None:
            return stack, None
        best, _ = core.greedy.function(agent, spec, params, stack, seed, exploring=True)
        return stack, best[0]

    return lanes.each(one_lane, stacks, params, frames, cues)
