"""Training from a replay while many environments play. One call to the network acts for all of them."""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import jax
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


class ParallelLearner(LockstepLearner, ReplayLearner):
    def __init__(self, device: Device, spec: Spec, runs: Sequence[Lane], state: TrainState) -> None:
        super().__init__(device, spec, runs, state)
        # Whether each environment's newest row starts an episode of the replay. None until the lane has such rows.
        self._is_first: list[np.ndarray | None] = [None] * len(runs)
        # No update can come before each environment has a transition.
        fewest = self._online.num_envs * (self._agent.n_step + 1)
        self._warmup_steps = max(self._online.warmup_steps, fewest)

    def _train(self, last_step: int, sums: LossSums) -> Generator[int, None, LossSums]:
        agent, spec, num_envs = self._agent, self._spec, self._online.num_envs
        all_lanes = range(len(self._runs))
        self._store_first_frames()
        while (steps := self._steps) < last_step:
            # Act, at random or as the network says.
            epsilon = self._online.epsilon_at(steps + 1)
            best = np.zeros((len(self._runs), num_envs), int)
            if epsilon < 1:
                params = self.state.params
                best = choose(agent, spec, params, self._rings, self._keys, np.uint32(steps))
            yield best.size
            self._send(best, epsilon)

            # While the emulators run, learn once for each of these steps that ends a period.
            for step in range(max(steps, self._warmup_steps) + 1, steps + num_envs + 1):
                if step % self._online.update_period_steps == 0:
                    sums = self._learn(dict.fromkeys(all_lanes, (step, self._updates)), sums)
                    self._updates += self._online.updates_per_period

            # Store the outcomes, and the frames after them.
            self._store_round(self._receive())

            # Now and then, tell the losses, and stop if they have all diverged.
            is_due = self._steps % _CHECK_PERIOD_STEPS < num_envs
            if is_due and self._have_all_failed(self._steps, sums):
                break
        return sums

    def _store_first_frames(self) -> None:
        all_envs = np.ones(self._online.num_envs, bool)
        starting = [all_envs & (is_first is None) for is_first in self._is_first]
        if np.any(starting):
            turns = [ring.Turn(opens=each, is_first=each) for each in starting]
            self._store_newest([actor.team.observations for actor in self._actors], turns)
            self._is_first = [all_envs if each is None else each for each in self._is_first]

    def _store_round(self, rounds: list[Round]) -> None:
        before, turns = [], []
        for lane, played in enumerate(rounds):
            flags = played.flags | FIRST * self._is_first[lane]  # type: ignore[operator]
            self._is_first[lane] = is_first = flags & LAST > 0
            # The observation after a time limit gets a row of its own, except on Atari.
            final = (flags & CUT > 0) & (not self._actors[lane].team.is_atari)
            before.append(ring.Turn(final, played.actions, played.rewards, flags & ~CUT, final))
            step = played.actions * ~final, played.rewards * ~final
            turns.append(
                ring.Turn(True, *step, np.where(final, CUT | FINAL, flags), True, is_first)
            )
        if any(turn.opens.any() for turn in before):
            self._store_newest([played.next_observations for played in rounds], before)
        self._store_newest([actor.team.observations for actor in self._actors], turns)

    def _store_newest(self, observations: list[np.ndarray], turns: list[ring.Turn]) -> None:
        frames = np.array([each[:, -1] for each in observations])
        fields = ring.packed([ring.Turn(*np.broadcast_arrays(*turn)) for turn in turns])
        # As stacks of one frame, which get no blank rows.
        self._store(frames[:, :, None], fields, frames)

    def save(self, lane: int, folder: Path) -> dict[str, Any]:
        return super().save(lane, folder) | {"is_first": np.array(self._is_first[lane]).tolist()}

    def restore(self, lane: int, checkpoint: Checkpoint) -> None:
        super().restore(lane, checkpoint)
        if self._actors[lane].is_restored:
            self._is_first[lane] = np.array(checkpoint.notes["is_first"])


@compiling.jit(static=2)
def choose(
    agent: Agent, spec: Spec, params: Params, rings: ring.Ring, keys: Array, steps: Array
) -> Array:
    """[lanes, E] the best action in each environment's newest state."""

    def one_lane(params: Params, replay: ring.Ring, key: Array) -> Array:
        key = jax.random.fold_in(core.key_for(key, "acting"), steps)
        outputs = core.apply(agent, spec, params, ring.newest_states(replay, spec), key, True)
        return heads.best(agent.head, outputs.values)[0]

    return lanes.each(one_lane, params, rings, keys)
