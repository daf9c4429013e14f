"""The host's side of one run that plays many environments. Their episodes run on from one iteration to the next."""

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from coherl.backend import seeds
from coherl.batch import Spec
from coherl.data import store
from coherl.data.rows import CUT, FIRST, LAST, TERMINAL
from coherl.errors import UserError
from coherl.learners import experience
from coherl.learners.learner import Lane
from coherl.play import acting, collect
from coherl.play.team import History, Round, Team
from coherl.runs.checkpoints import Checkpoint
from coherl.runs.folder import Metrics
from coherl.support import files, progress
from coherl.support.messages import log

_HISTORY = "environments.safetensors"


class Actors:
    """Steps are counted over all the environments."""

    def __init__(self, run: Lane, spec: Spec) -> None:
        self._run, self._online, self._spec = run, run.settings.online, spec
        rng = seeds.generator(run.settings.run.seed, seeds.Purpose.ENVIRONMENTS)
        self.team = Team(run.settings.environment, self._online.num_envs, rng)
        self.steps = 0
        self.failure: Exception | None = None
        self._manifest: Any = None  # of the log, up to its last whole episode
        self._log: store.Writer | None = None
        # Each environment's episode in play, which the log takes when it ends. Its frames are compressed.
        self._unlogged: list[list[tuple[bytes, int, float, int]]] = [[] for _ in self.team.is_first]

    @contextlib.contextmanager
    def iteration(self, number: int) -> Iterator[None]:
        """The block plays one iteration. A failure of the log goes to `failure`, and stops no other run."""
        self.rng = seeds.generator(self._run.settings.run.seed, seeds.Purpose.PLAY, number)
        self._returns: list[float] = []
        self._last_step = max((number + 1) * self._online.iteration_steps, self.steps + 1)
        self._capped_episodes = 0
        with contextlib.ExitStack() as stack:
            if self._online.log_experience:
                with self._noting():
                    writer = experience.writer(self._run, self._spec, self._manifest)
                    self._log = stack.enter_context(writer)
            yield
            with self._noting():
                self._commit()

    @property
    def is_done(self) -> bool:
        """Whether the run has the steps that are due by this iteration's end. One that overshoots shortens the next."""
        return self.steps >= self._last_step

    def send(self, best: np.ndarray, epsilon: float) -> None:
        """Epsilon-greedy, from the `best` actions [E]."""
        random = self.rng.integers(self._spec.num_actions, size=len(best))
        self.team.send(np.where(self.rng.random(len(best)) < epsilon, random, best))
        self.steps += len(best)

    def receive(self) -> Round:
        """What followed, as the learner takes it: a lost life may count as the episode's end."""
        played = self.team.receive()
        for index in np.flatnonzero(played.flags & LAST):
            self._returns.append(float(played.returns[index]))
            self._capped_episodes += bool(played.flags[index] & CUT)
            self._run.listener(self.steps, {"episode_return": self._returns[-1]})
        if self._log:
            with self._noting():
                self._keep(played)
        if self._online.terminal_on_life_loss:
            return played._replace(flags=played.flags | TERMINAL * played.has_lost_life)
        return played

    def scores(self) -> Metrics:
        """Of the episodes that ended in the last iteration."""
        return {
            "train_return": float(np.mean(self._returns)) if self._returns else None,
            "train_episodes": len(self._returns),
            "train_capped_episodes": self._capped_episodes,
            "steps": self.steps,
        }

    def save(self, folder: Path) -> dict[str, Any]:
        files.write_arrays(folder / _HISTORY, self.team.history()._asdict())
        return {"steps": self.steps, "experience": self._manifest}

    def restore(self, checkpoint: Checkpoint) -> bool:
        """Returns whether the episodes in play go on. If not, new ones have begun."""
        self.steps, self._manifest = checkpoint.notes["steps"], checkpoint.notes["experience"]
        if self._online.log_experience:
            experience.require_resumable(self._run, self._spec, self._manifest)
        history = History(**safetensors.numpy.load_file(checkpoint.path / _HISTORY))
        with progress.track("Returning to the episodes", history.actions.size, "steps") as advance:
            for played in self.team.retrace(history):
                if self._online.log_experience:
                    self._keep(played)
                advance(len(played.actions))
        if is_back := bool(self.team.history().checksum == history.checksum):
            return is_back
        log.warning(
            f"{self._run.settings.environment.game} gave other observations for the same seeds and actions, so the "
            "episodes that were in play are cut here."
        )
        self.team.start_over()
        return False

    def _keep(self, played: Round) -> None:
        for index, episode in enumerate(self._unlogged):
            flags = int(played.flags[index])
            if flags & FIRST:
                episode.clear()
            frame = zlib.compress(played.observations[index, -1].tobytes(), 1)
            episode.append((frame, played.actions[index], played.rewards[index], flags))
            if flags & LAST and self._log:
                has_final_frame = flags & CUT and not self.team.is_atari
                self._write(
                    episode, played.next_observations[index, -1] if has_final_frame else None
                )

    def _write(self, episode: list[Any], final_frame: np.ndarray | None = None) -> None:
        assert self._log is not None
        shape, dtype = self._spec.frame_shape, self._spec.dtype
        steps = [
            acting.Step(np.frombuffer(zlib.decompress(frame), dtype).reshape(shape), *rest)
            for frame, *rest in episode
        ]
        steps[-1] = steps[-1]._replace(final_frame=final_frame)
        collect.write_episode(self._log, steps)

    def _commit(self) -> None:
        """The log shows the episodes in play as cut. The next iteration takes them out, and logs them whole."""
        if self._log:
            self._manifest = experience.commit(self._run, self._log)
            for episode, is_over in zip(self._unlogged, self.team.is_first, strict=True):
                if not is_over:
                    self._write(episode)
            experience.commit(self._run, self._log)
        self._log = None

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError) as error:
            self.failure, self._log = error, None
