"""Training from a replay while many environments play. One call to the network acts for all of them.

Only that call comes between two steps of the emulators. Storing and learning wait until the actions are sent.
"""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coherl.agents import Agent, Params, TrainState, core, heads
from coherl.backend import compiling, lanes
from coherl.batch import Spec
from coherl.data.rows import CUT, FINAL, FIRST, LAST
from coherl.learners.devices import Device
from coherl.learners.learner import Lane
from coherl.learners.lockstep import LockstepLearner
from coherl.learners.replays import ReplayLearner
from coherl.learners.sums import LossSums
from coherl.play.team import Round
from coherl.replay import ring
from coherl.runs.checkpoints import Checkpoint

_CHECK_PERIOD_STEPS = 4096  # between looks at the loss


class Rows(NamedTuple):
    """A row for each environment of each lane."""

    observations: list[np.ndarray]  # [E, stack, *frame], whose newest frames are stored
    turns: list[ring.Turn]


class ParallelLearner(LockstepLearner, ReplayLearner):
    def __init__(self, device: Device, spec: Spec, runs: Sequence[Lane], state: TrainState) -> None:
        super().__init__(device, spec, runs, state)
        # The steps of each environment since the replay's episode began. None until the lane has rows of them.
        self._ages: list[np.ndarray | None] = [None] * len(runs)
        # No update can come before each environment has a transition.
        fewest = self._online.num_envs * (self._agent.n_step + 1)
        self._warmup_steps = max(self._online.warmup_steps, fewest)

    def _train(self, last_step: int, sums: LossSums) -> Generator[int, None, LossSums]:
        num_envs, all_lanes = self._online.num_envs, range(len(self._runs))
        self._store_first_frames()
        unstored: list[Rows] = []
        while (steps := self._steps) < last_step:
            # Act, at random or as the network says.
            epsilon = self._online.epsilon_at(steps + 1)
            best = self._best() if epsilon < 1 else np.zeros((len(self._runs), num_envs), int)
            yield best.size
            self._send(best, epsilon)

            # While the emulators run, store the last round, and learn for each step that ends a period.
            self._store_rows(unstored)
            for step in range(max(steps, self._warmup_steps) + 1, steps + num_envs + 1):
                if step % self._online.update_period_steps == 0:
                    sums = self._learn(dict.fromkeys(all_lanes, (step, self._updates)), sums)
                    self._updates += self._online.updates_per_period
            unstored = self._rows_of(self._receive())

            # Now and then, tell the losses, and stop if they have all diverged.
            is_due = self._steps % _CHECK_PERIOD_STEPS < num_envs
            if is_due and self._have_all_failed(self._steps, sums):
                break
        self._store_rows(unstored)
        return sums

    def _best(self) -> Array:
        shown = np.array([actor.team.observations for actor in self._actors])
        seen = shown, np.array(self._ages, np.int32), self._keys, np.uint32(self._steps)
        return choose(self._agent, self._spec, self.state.params, *seen)

    def _store_first_frames(self) -> None:
        num_envs = self._online.num_envs
        starting = [np.full(num_envs, ages is None) for ages in self._ages]
        if np.any(starting):
            turns = [ring.Turn(opens=each, is_first=each) for each in starting]
            self._store_rows([Rows([actor.team.observations for actor in self._actors], turns)])
            self._ages = [np.zeros(num_envs, int) if ages is None else ages for ages in self._ages]

    def _rows_of(self, rounds: list[Round]) -> list[Rows]:
        """The outcomes, and the frames after them."""
        before, turns = [], []
        for lane, (played, ages) in enumerate(zip(rounds, self._ages, strict=True)):
            assert ages is not None
            flags = played.flags | FIRST * (ages == 0)
            is_first = flags & LAST > 0
            self._ages[lane] = np.where(is_first, 0, ages + 1)
            # The observation after a time limit gets a row of its own, except on Atari.
            final = (flags & CUT > 0) & (not self._actors[lane].team.is_atari)
            before.append(ring.Turn(final, played.actions, played.rewards, flags & ~CUT, final))
            step = played.actions * ~final, played.rewards * ~final
            turns.append(
                ring.Turn(True, *step, np.where(final, CUT | FINAL, flags), True, is_first)
            )
        newest = Rows([actor.team.observations for actor in self._actors], turns)
        finals = Rows([played.next_observations for played in rounds], before)
        return [finals, newest] if any(turn.opens.any() for turn in before) else [newest]

    def _store_rows(self, added: list[Rows]) -> None:
        for observations, turns in added:
            frames = np.array([each[:, -1] for each in observations])
            fields = ring.packed([ring.Turn(*np.broadcast_arrays(*turn)) for turn in turns])
            # As stacks of one frame, which get no blank rows.
            self._store(frames[:, :, None], fields, frames)

    def save(self, lane: int, folder: Path) -> dict[str, Any]:
        return super().save(lane, folder) | {"ages": np.array(self._ages[lane]).tolist()}

    def restore(self, lane: int, checkpoint: Checkpoint) -> None:
        super().restore(lane, checkpoint)
        if self._actors[lane].is_restored:
            self._ages[lane] = np.array(checkpoint.notes["ages"])


@compiling.jit(static=2)
def choose(
    agent: Agent,
    spec: Spec,
    params: Params,
    observations: Array,
    ages: Array,
    keys: Array,
    steps: Array,
) -> Array:
    """[lanes, E] the best actions for `observations` [lanes, E, stack, *frame], as the replay will hold them."""

    def one_lane(params: Params, observations: Array, ages: Array, key: Array) -> Array:
        # A lost life may start an episode of the replay, while the emulator's stack runs on.
        is_real = jnp.arange(spec.stack)[::-1] <= ages[:, None]  # [E, stack]
        is_real = is_real.reshape(*is_real.shape, *[1] * len(spec.frame_shape))
        states = jnp.moveaxis(jnp.where(is_real, observations, jnp.zeros((), spec.dtype)), 1, -1)
        key = jax.random.fold_in(core.key_for(key, "acting"), steps)
        return heads.best(agent.head, core.apply(agent, spec, params, states, key, True).values)[0]

    return lanes.each(one_lane, params, observations, ages, keys)
