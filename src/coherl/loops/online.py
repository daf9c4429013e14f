"""Training while playing, in Dopamine's order within a step: store, update, copy the target, act."""

import contextlib
import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from coherl import memory, progress
from coherl.agents import agent as agents
from coherl.batch import Batch, Spec
from coherl.errors import require
from coherl.loops import collect, play, seeds
from coherl.loops.learner import LossSums
from coherl.loops.settings import Settings
from coherl.replay import store
from coherl.replay.ring import Ring
from coherl.runs.checkpoints import Checkpoint
from coherl.runs.folder import Metrics

_CHECK_PERIOD_UPDATES = 250  # between looks at the loss, each of which waits for the device


class OnlineLearner:
    """An iteration plays whole episodes in a freshly seeded emulator, so no emulator state needs saving."""

    def __init__(self, settings: Settings, spec: Spec, experience_folder: Path) -> None:
        online = settings.online
        needed, free = Ring.bytes_needed(online.replay_frames, spec), memory.available_bytes()
        require(
            needed <= free,
            f"A replay of {online.replay_frames:,} frames needs {memory.describe(needed)}, and "
            f"{memory.describe(free)} are free.\nLower Online.replay_frames, or ask for more memory.",
        )
        self._min_rows = spec.stack + settings.agent.n_step  # the fewest that can hold a transition
        require(online.replay_frames > self._min_rows, f"Online.replay_frames must be above {self._min_rows}.")
        self._settings, self._spec, self._experience_folder = settings, spec, experience_folder
        self._key = seeds.key(settings.run.seed, seeds.Purpose.UPDATES)
        self.ring = Ring(online.replay_frames, spec, settings.window(spec), prioritized=online.prioritized)
        self._steps, self._updates = 0, 0
        self._experience: store.Manifest | None = None

    def iterate(self, state: agents.TrainState, iteration: int) -> tuple[agents.TrainState, Metrics]:
        settings, online = self._settings, self._settings.online
        play_rng = seeds.generator(settings.run.seed, seeds.Purpose.PLAY, iteration)
        batch_rng = seeds.generator(settings.run.seed, seeds.Purpose.BATCHES, iteration)
        first_step, first_update, start = self._steps, self._updates, time.perf_counter()
        sums, returns, episode_return, in_episode = LossSums.zero(), [], 0.0, False
        episode: list[tuple[np.ndarray, ...]] = []
        with (
            play.players(settings.environment, 1, play_rng) as players,
            self._experience_writer() as writer,
            progress.track(f"Iteration {iteration}", online.iteration_steps, "steps") as advance,
        ):
            while in_episode or self._steps - first_step < online.iteration_steps:
                is_warm = self.ring.added_rows > max(online.warmup_steps, self._min_rows)
                if is_warm and self._steps % online.update_period_steps == 0:
                    state, sums = self._learn(state, sums, batch_rng, iteration)
                self._steps += 1
                greedy = play.policy(settings.agent, self._spec, state.params)
                step = players.step(greedy, online.epsilon_at(self._steps))
                self.ring.add(step.frames[0], int(step.action[0]), float(step.reward[0]), int(step.flags[0]))
                episode_return += float(step.reward[0])
                in_episode = not step.ended[0]
                if writer:
                    episode.append(step.row(0))
                    if not in_episode:
                        collect.write_episode(writer, episode)
                if not in_episode:
                    returns.append(episode_return)
                    episode_return = 0.0
                advance(1)
        sums.require_finite(iteration)
        return state, sums.means(self._updates - first_update, settings.agent.regularizer is not None) | {
            "train_return": float(np.mean(returns)),
            "train_episodes": len(returns),
            "steps": self._steps,
            "updates": self._updates,
            "steps_per_second": (self._steps - first_step) / (time.perf_counter() - start),
        }

    def save(self, folder: Path) -> dict[str, Any]:
        self.ring.save(folder / "replay")
        return {"steps": self._steps, "updates": self._updates, "experience": self._experience}

    def restore(self, checkpoint: Checkpoint) -> None:
        self.ring.restore(checkpoint.path / "replay")
        notes = checkpoint.notes
        self._steps, self._updates, self._experience = notes["steps"], notes["updates"], notes["experience"]

    def _learn(
        self, state: agents.TrainState, sums: LossSums, rng: np.random.Generator, iteration: int
    ) -> tuple[agents.TrainState, LossSums]:
        agent, online = self._settings.agent, self._settings.online
        drawn, batch, weights = self.ring.sample(rng, agent.batch_size)
        # The clock runs through the warm-up too, so target copies fall on Dopamine's steps.
        tick = np.int32(self._steps // online.update_period_steps)
        state, sums, td_losses = _update(agent, self._spec, state, sums, batch, weights, self._key, tick)
        self._updates += 1
        if online.prioritized or self._updates % _CHECK_PERIOD_UPDATES == 0:
            sums.require_finite(iteration)
        if online.prioritized:
            self.ring.prioritize(drawn, np.asarray(td_losses))
        return state, sums

    @contextlib.contextmanager
    def _experience_writer(self) -> Iterator[store.Writer | None]:
        """Picks the log up where the last checkpoint left it, so that a resumed run repeats no row."""
        if not self._settings.online.log_experience:
            yield None
            return
        environment = self._settings.environment
        with store.Writer(self._experience_folder, self._spec, environment.game, self._experience) as writer:
            yield writer
            self._experience = writer.commit({"policy": "online training", **vars(environment)})


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def _update(
    agent: agents.Agent,
    spec: Spec,
    state: agents.TrainState,
    sums: LossSums,
    batch: Batch,
    weights: Array,
    key: Array,
    tick: Array,
) -> tuple[agents.TrainState, LossSums, Array]:
    state, losses = agents.update(agent, spec, state, batch, weights, jax.random.fold_in(key, tick), tick)
    return state, sums.add(losses), losses.td
