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
from coherl.backend import compiling, lanes
from coherl.batch import Spec
from coherl.learners import experience
from coherl.learners.actor import Actor, Counters
from coherl.learners.devices import Device
from coherl.learners.learner import Lane, Outcome, Work
from coherl.learners.replays import ReplayLearner
from coherl.learners.sums import LossSums, Sums, Watch
from coherl.replay import ring
from coherl.runs.checkpoints import Checkpoint

_CHECK_PERIOD_ROUNDS = 1000  # between looks at the loss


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
            sums = yield from self._play(actors, iteration)
            seconds = time.perf_counter() - start
            return [_outcome(*lane, seconds) for lane in zip(actors, sums, strict=True)]

    def _play(self, actors: list[Actor], iteration: int) -> Generator[int, None, list[Sums]]:
        """In each round, every run that is still playing takes one step."""
        agent, spec, period = self._agent, self._spec, self._online.update_period_steps
        sums = LossSums.zero(agent, spec, len(actors), self._device)
        watches = [Watch(run.listener) for run in self._runs]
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
                for actor, watch, so_far in zip(actors, watches, sums.fetch(), strict=True):
                    watch.losses(actor.counters.steps, so_far)
                    actor.failure = actor.failure or so_far.failure(iteration)
                    actor.is_done |= actor.failure is not None
                if all(actor.is_done for actor in actors):
                    break
        return sums.fetch()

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
        super().save(lane, folder)
        return dataclasses.asdict(self._counters[lane])

    def restore(self, lane: int, checkpoint: Checkpoint) -> None:
        super().restore(lane, checkpoint)
        names = [field.name for field in dataclasses.fields(Counters)]
        self._counters[lane] = Counters(**{name: checkpoint.notes[name] for name in names})
        if self._online.log_experience:
            experience.require_resumable(
                self._runs[lane], self._spec, self._counters[lane].experience
            )


def _outcome(actor: Actor, sums: Sums, seconds: float) -> Outcome:
    played = actor.failure or actor.finish()
    if isinstance(played, Exception):
        return played
    return sums.means() | played | {"steps_per_second": actor.steps / seconds}


@compiling.jit(static=2, donate=2)
def look(
    agent: Agent,
    spec: Spec,
    stacks: Array,
    params: Params | None,
    frames: Array,
    cues: Array,
) -> tuple[Array, Array | None]:
    """Pushes each lane's frame onto its stack [1, stack, *frame]. Given parameters, also gives its best action."""

    def one_lane(stack: Array, params: Any, frame: Array, cue: Array) -> tuple[Array, Array | None]:
        seed, is_first = cue
        earlier = jnp.where(is_first, jnp.zeros_like(frame), stack[:, 1:])
        stack = jnp.concatenate([earlier, frame[:, None]], axis=1)
        if params is None:
            return stack, None
        best = core.greedy.function(agent, spec, params, stack, seed, exploring=True)
        return stack, best[0]

    return lanes.each(one_lane, stacks, params, frames, cues)
