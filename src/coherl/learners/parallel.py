"""Training from a replay while many environments play. One call to the network acts for all of them."""

import contextlib
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from coherl.agents import Agent, Params, TrainState, core
from coherl.backend import compiling, lanes
from coherl.batch import Spec
from coherl.data.rows import CUT, FINAL, FIRST, LAST
from coherl.learners.actors import Actors
from coherl.learners.devices import Device
from coherl.learners.learner import Lane, Work
from coherl.learners.replays import ReplayLearner
from coherl.learners.sums import LossSums, Watch
from coherl.play.team import Round
from coherl.replay import ring
from coherl.runs.checkpoints import Checkpoint

_CHECK_PERIOD_STEPS = 4096  # between looks at the loss


class ParallelLearner(ReplayLearner):
    """All lanes take the same steps in each round, and so make the same updates."""

    def __init__(self, device: Device, spec: Spec, runs: Sequence[Lane], state: TrainState) -> None:
        super().__init__(device, spec, runs, state)
        self._actors = [Actors(run, spec) for run in runs]
        self._updates = 0
        # Whether each environment's newest row starts an episode of the replay. None until the lane has such rows.
        self._is_first: list[np.ndarray | None] = [None] * len(runs)
        # No update can come before each environment has a transition.
        fewest = self._online.num_envs * (self._agent.n_step + 1)
        self._warmup_steps = max(self._online.warmup_steps, fewest)

    def iterate(self, iteration: int) -> Work:
        start, first_step = time.perf_counter(), self._actors[0].steps
        with contextlib.ExitStack() as stack:
            for actors in self._actors:
                stack.enter_context(actors.iteration(iteration))
            sums = (yield from self._play(iteration)).fetch()
        rate = (self._actors[0].steps - first_step) / (time.perf_counter() - start)
        done = {"updates": self._updates, "steps_per_second": rate}
        return [
            actors.failure or lane.failure(iteration) or lane.means() | actors.scores() | done
            for actors, lane in zip(self._actors, sums, strict=True)
        ]

    def _play(self, iteration: int) -> Generator[int, None, LossSums]:
        agent, spec, num_envs = self._agent, self._spec, self._online.num_envs
        sums = LossSums.zero(agent, spec, len(self._runs), self._device)
        watches = [Watch(run.listener) for run in self._runs]
        self._store_first_frames()
        while not self._actors[0].is_done:
            # Act, at random or as the network says.
            steps = self._actors[0].steps
            epsilon = self._online.epsilon_at(steps + 1)
            best = np.zeros((len(self._runs), num_envs), int)
            if epsilon < 1:
                best = choose(
                    agent, spec, self.state.params, self._rings, self._keys, np.uint32(steps)
                )
            yield best.size
            for actors, actions in zip(self._actors, np.asarray(best), strict=True):
                actors.send(actions, epsilon)

            # While the emulators run, learn once for each of these steps that ends a period.
            for step in range(max(steps, self._warmup_steps) + 1, steps + num_envs + 1):
                if step % self._online.update_period_steps == 0:
                    sums = self._learn(
                        dict.fromkeys(range(len(self._runs)), (step, self._updates)), sums
                    )
                    self._updates += self._online.updates_per_period

            # Store the outcomes, and the frames after them.
            self._store_round([actors.receive() for actors in self._actors])

            # Now and then, tell the losses, and stop if they have all diverged.
            if (steps + num_envs) % _CHECK_PERIOD_STEPS < num_envs or self._actors[0].is_done:
                so_far = sums.fetch()
                for watch, lane in zip(watches, so_far, strict=True):
                    watch.losses(steps + num_envs, lane)
                if all(lane.failure(iteration) for lane in so_far):
                    break
        return sums

    def _store_first_frames(self) -> None:
        all_envs = np.ones(self._online.num_envs, bool)
        starting = [all_envs & (is_first is None) for is_first in self._is_first]
        if np.any(starting):
            turns = [ring.Turn(opens=each, is_first=each) for each in starting]
            self._store_newest([actors.team.observations for actors in self._actors], turns)
            self._is_first = [all_envs if each is None else each for each in self._is_first]

    def _store_round(self, rounds: list[Round]) -> None:
        before, turns = [], []
        for lane, played in enumerate(rounds):
            flags = played.flags | FIRST * self._is_first[lane]  # type: ignore[operator]
            self._is_first[lane] = is_first = flags & LAST > 0
            # The observation after a time limit gets a row of its own, except on Atari.
            final = (flags & CUT > 0) & (not self._actors[lane].team.is_atari)
            before.append(ring.Turn(final, played.actions, played.rewards, flags & ~CUT, final))
            outcome = (
                played.actions * ~final,
                played.rewards * ~final,
                np.where(final, CUT | FINAL, flags),
            )
            turns.append(ring.Turn(True, *outcome, opens=True, is_first=is_first))
        if any(turn.opens.any() for turn in before):
            self._store_newest([played.next_observations for played in rounds], before)
        self._store_newest([actors.team.observations for actors in self._actors], turns)

    def _store_newest(self, observations: list[np.ndarray], turns: list[ring.Turn]) -> None:
        frames = np.array([each[:, -1] for each in observations])
        fields = ring.packed([ring.Turn(*np.broadcast_arrays(*turn)) for turn in turns])
        # As stacks of one frame, which get no blank rows.
        self._store(frames[:, :, None], fields, frames)

    def save(self, lane: int, folder: Path) -> dict[str, Any]:
        super().save(lane, folder)
        return self._actors[lane].save(folder) | {
            "is_first": np.array(self._is_first[lane]).tolist()
        }

    def restore(self, lane: int, checkpoint: Checkpoint) -> None:
        super().restore(lane, checkpoint)
        self._updates = checkpoint.notes["updates"]
        if self._actors[lane].restore(checkpoint):
            self._is_first[lane] = np.array(checkpoint.notes["is_first"])


@compiling.jit(static=2)
def choose(
    agent: Agent, spec: Spec, params: Params, rings: ring.Ring, keys: Array, steps: Array
) -> Array:
    """[lanes, E] the best action in each environment's newest state."""

    def one_lane(params: Params, replay: ring.Ring, key: Array) -> Array:
        key = jax.random.fold_in(core.key_for(key, "acting"), steps)
        outputs = core.apply(agent, spec, params, ring.newest_states(replay, spec), key, True)
        return agent.head.q_values(outputs.values).argmax(axis=1)

    return lanes.each(one_lane, params, rings, keys)
