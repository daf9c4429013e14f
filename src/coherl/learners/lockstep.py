"""What the learners with many environments share. Their episodes run on from one iteration to the next."""

import contextlib
import time
import zlib
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from coherl.agents import TrainState
from coherl.backend import seeds
from coherl.batch import Spec
from coherl.data.rows import CUT, FIRST, LAST, TERMINAL
from coherl.learners import experience
from coherl.learners.devices import Device
from coherl.learners.learner import Lane, Learner, Work
from coherl.learners.sums import LossSums
from coherl.play import acting
from coherl.play.team import History, Round, Team
from coherl.runs.checkpoints import Checkpoint
from coherl.support import files, progress
from coherl.support.messages import log

_HISTORY = "environments.safetensors"


class LockstepLearner(Learner):
    """All lanes take the same steps in each round, and so make the same updates."""

    def __init__(self, device: Device, spec: Spec, runs: Sequence[Lane], state: TrainState) -> None:
        super().__init__(device, spec, runs, state)
        self._actors = [TeamActor(run, spec) for run in runs]
        self._steps = self._updates = 0  # steps are counted over all the environments

    def iterate(self, iteration: int) -> Work:
        start, first_step = time.perf_counter(), self._steps
        # An iteration that overshoots shortens the next.
        last_step = max((iteration + 1) * self._online.iteration_steps, first_step + 1)
        with contextlib.ExitStack() as stack:
            for actor in self._actors:
                stack.enter_context(actor.begin(iteration))
            sums = (yield from self._train(last_step, self._begin_sums())).fetch()
            self._tell(self._steps, sums)
            for actor in self._actors:
                actor.commit()
        rate = (self._steps - first_step) / (time.perf_counter() - start)
        return [
            actor.experience.outcome(own, self._steps, self._updates, rate)
            for actor, own in zip(self._actors, sums, strict=True)
        ]

    def _train(self, last_step: int, sums: LossSums) -> Generator[int, None, LossSums]:
        """Plays and learns until `last_step` is reached. It yields as `iterate` does."""
        raise NotImplementedError

    def _send(self, best: Any, epsilon: float) -> None:
        """Epsilon-greedy, from the `best` actions [lanes, E]."""
        for actor, own in zip(self._actors, np.asarray(best), strict=True):
            random = actor.rng.integers(self._spec.num_actions, size=len(own))
            actor.team.send(np.where(actor.rng.random(len(own)) < epsilon, random, own))
        self._steps += self._online.num_envs

    def _receive(self) -> list[Round]:
        return [actor.receive(self._steps) for actor in self._actors]

    def _have_all_failed(self, step: int, sums: LossSums) -> bool:
        """Also tells the losses. It waits for the device."""
        self._tell(step, so_far := sums.fetch())
        return all(actor.experience.has_failed(so_far[n]) for n, actor in enumerate(self._actors))

    def save(self, lane: int, folder: Path) -> dict[str, Any]:
        actor = self._actors[lane]
        files.write_arrays(folder / _HISTORY, actor.team.history()._asdict())
        return super().save(lane, folder) | {"steps": self._steps, "experience": actor.manifest}

    def restore(self, lane: int, checkpoint: Checkpoint) -> None:
        super().restore(lane, checkpoint)
        self._steps, self._updates = checkpoint.notes["steps"], checkpoint.notes["updates"]
        self._actors[lane].restore(checkpoint)


class TeamActor:
    """The host's side of one run: its environments, and the episodes that they play."""

    def __init__(self, run: Lane, spec: Spec) -> None:
        self._run, self._online, self._spec = run, run.settings.online, spec
        rng = seeds.generator(run.settings.run.seed, seeds.Purpose.ENVIRONMENTS)
        self.team = Team(run.settings.environment, self._online.num_envs, rng)
        self.manifest: Any = None  # of the log, up to its last whole episode
        self.is_restored = False  # whether a checkpoint's episodes go on
        # Each environment's episode in play, which the log takes when it ends. Its frames are compressed.
        self._unlogged: list[list[tuple[bytes, int, float, int]]] = [[] for _ in self.team.is_first]

    def begin(self, iteration: int) -> contextlib.ExitStack:
        """Returns what to close after the iteration."""
        self.rng = seeds.generator(self._run.settings.run.seed, seeds.Purpose.PLAY, iteration)
        self.experience = experience.Experience(self._run, self._spec, iteration, self.manifest)
        return self.experience.files

    def receive(self, step: int) -> Round:
        """What followed, as the learner takes it: a lost life may count as the episode's end."""
        played = self.team.receive()
        self._keep(played)
        for index in np.flatnonzero(played.flags & LAST):
            is_capped = bool(played.flags[index] & CUT)
            self.experience.score(step, float(played.returns[index]), is_capped)
            has_final_frame = is_capped and not self.team.is_atari
            self._write(index, played.next_observations[index, -1] if has_final_frame else None)
        if self._online.terminal_on_life_loss:
            return played._replace(flags=played.flags | TERMINAL * played.has_lost_life)
        return played

    def commit(self) -> None:
        """The log shows the episodes in play as cut. The next iteration takes them out, and logs them whole."""
        self.manifest = self.experience.commit()
        for index in np.flatnonzero(~self.team.is_first):
            self._write(index)
        self.experience.commit()

    def restore(self, checkpoint: Checkpoint) -> None:
        self.manifest = checkpoint.notes["experience"]
        if self._online.log_experience:
            experience.require_resumable(self._run, self._spec, self.manifest)
        history = History(**safetensors.numpy.load_file(checkpoint.path / _HISTORY))
        with progress.track("Returning to the episodes", history.actions.size, "steps") as advance:
            for played in self.team.retrace(history):
                self._keep(played)
                advance(len(played.actions))
        self.is_restored = bool(self.team.history().checksum == history.checksum)
        if not self.is_restored:
            log.warning(
                f"{self._run.settings.environment.game} gave other observations for the same seeds and actions, so "
                "the episodes that were in play are cut here, and left out of any log of experience."
            )
            self.team.start_over()

    def _keep(self, played: Round) -> None:
        for index, episode in enumerate(self._unlogged if self._online.log_experience else ()):
            flags = int(played.flags[index])
            if flags & FIRST:
                episode.clear()
            frame = zlib.compress(played.observations[index, -1].tobytes(), 1)
            episode.append((frame, played.actions[index], played.rewards[index], flags))

    def _write(self, index: Any, final_frame: np.ndarray | None = None) -> None:
        shape, dtype = self._spec.frame_shape, self._spec.dtype
        steps = [
            acting.Step(np.frombuffer(zlib.decompress(frame), dtype).reshape(shape), *rest)
            for frame, *rest in self._unlogged[index]
        ]
        if steps:
            self.experience.write([*steps[:-1], steps[-1]._replace(final_frame=final_frame)])
