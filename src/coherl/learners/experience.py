"""What an online run has played: the scores of its episodes, and its log of every step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from coherl import upgrade
from coherl.batch import Spec
from coherl.data import store
from coherl.errors import UserError, require
from coherl.learners.learner import Lane, Outcome
from coherl.learners.sums import Sums
from coherl.play import acting, collect


def require_resumable(run: Lane, spec: Spec, manifest: store.Manifest) -> None:
    """Refuses a log that cannot be picked up where a checkpoint's `manifest` left it."""
    folder = run.claim.folder.experience
    require(
        (folder / store.MANIFEST).is_file(),
        f"{folder} is missing, and the run logs its experience there. Restore it, or choose a new --base_dir.",
    )
    origin = upgrade.DATASET.read(folder / store.MANIFEST).get("origin")
    require(
        isinstance(origin, dict) and origin.get("run_id") == run.run_id,
        f"{folder} belongs to another run. Put this run's own back, or choose a new --base_dir.",
    )
    store.require_resumable(folder, spec, manifest)


class Experience:
    """Of one iteration. If the log cannot be written, that goes to `failure`, and stops no other run."""

    def __init__(self, run: Lane, spec: Spec, iteration: int, manifest: Any) -> None:
        """Drops what the log has after `manifest`, so that a resumed run repeats no row."""
        self._run, self._iteration, self._capped_episodes = run, iteration, 0
        self._returns: list[float] = []
        self._log: store.Writer | None = None
        self.files = contextlib.ExitStack()  # for the caller to close
        self.failure: Exception | None = None
        if run.settings.online.log_experience:
            with self._noting():
                run.claim.require_held()
                if manifest:
                    require_resumable(run, spec, manifest)
                folder, game = run.claim.folder.experience, run.settings.environment.game
                self._log = self.files.enter_context(store.Writer(folder, spec, game, manifest))

    def score(self, step: int, episode_return: float, is_capped: bool) -> None:
        self._returns.append(episode_return)
        self._capped_episodes += is_capped
        self._run.listener(step, {"episode_return": episode_return})

    def write(self, episode: list[acting.Step]) -> None:
        """As `collect.write_episode`."""
        if self._log:
            with self._noting():
                collect.write_episode(self._log, episode)

    def commit(self) -> store.Manifest | None:
        if self._log:
            with self._noting():
                self._run.claim.require_held()
                origin = {"policy": "online training", "run_id": self._run.run_id}
                return self._log.commit(origin | collect.protocol(self._run.settings.environment))
        return None

    def has_failed(self, sums: Sums) -> Exception | None:
        return self.failure or sums.failure(self._iteration)

    def outcome(self, sums: Sums, steps: int, updates: int, steps_per_second: float) -> Outcome:
        return self.has_failed(sums) or sums.means() | {
            "train_return": float(np.mean(self._returns)) if self._returns else None,
            "train_episodes": len(self._returns),
            "train_capped_episodes": self._capped_episodes,
            "steps": steps,
            "updates": updates,
            "steps_per_second": steps_per_second,
        }

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError) as error:
            self.failure, self._log = error, None
