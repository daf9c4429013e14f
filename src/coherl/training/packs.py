"""Whole runs, alone or packed together in one program. Started again, they resume.

`train` takes runs from their folders to their ends. `_train_together` takes those that stand at the same iteration
as far as they can go side by side. `Pack.iterate` trains them for one iteration.
"""

import contextlib
import dataclasses
import functools
import threading
import traceback
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from concurrent import futures

import jax

from coherl import learners
from coherl.agents import TrainState
from coherl.backend import lanes
from coherl.errors import require
from coherl.learners import devices, tuning
from coherl.learners.learner import Learner, Outcome
from coherl.runs.claim import claim
from coherl.runs.folder import Metrics, RunFolder
from coherl.settings import Run, Settings
from coherl.support import memory, progress
from coherl.training.inputs import Data
from coherl.training.run import ActiveRun, Request, Snapshot

Failures = dict[RunFolder, Exception]


def pack_key(settings: Settings) -> Hashable:
    """Runs can train together if this is equal: they differ only in `Run`, which holds the seed and alpha."""
    return dataclasses.replace(settings, run=Run())


def train(requests: Sequence[Request]) -> list[list[Metrics] | Exception]:
    """Runs the iterations that each folder still lacks. Returns each run's metrics, or what stopped it."""
    keys = {pack_key(request.inputs.settings) for request in requests}
    require(len(keys) == 1, "Runs that train together may differ only in the settings of Run.")
    settings = requests[0].inputs.settings
    data = functools.cache(lambda: Data.load(requests[0].inputs))
    runs: dict[RunFolder, ActiveRun] = {}
    failures: Failures = {}
    with contextlib.ExitStack() as claims:
        for request in requests:
            folder = request.folder
            with _noting(failures, folder):
                label = f"{folder.path}: " if len(requests) > 1 else ""
                runs[folder] = ActiveRun(request, claims.enter_context(claim(folder)), data, label)
                claims.callback(runs[folder].close)
        while pending := [r for r in runs.values() if not (r.is_finished or r.folder in failures)]:
            # Those that have done the least go on, until one ends or they catch up with another.
            done = min(len(run.history) for run in pending)
            behind = [run for run in pending if len(run.history) == done]
            stops = [r.settings.run.iterations if r in behind else len(r.history) for r in pending]
            try:
                failures |= _train_together(behind, data(), range(done, min(stops)))
            except Exception as error:
                if not memory.has_run_out(error):
                    raise
                raise devices.explained(error, settings, len(behind)) from error
            for run in behind:
                run.announce()
            for failure in failures.values():
                _forget_variables(failure)
    errors = {f: devices.explained(error, settings, len(requests)) for f, error in failures.items()}
    return [errors.get(request.folder) or runs[request.folder].history for request in requests]


def may_overlap(settings: Settings, learner: Learner) -> bool:
    """Environments written in Python may share state, such as NumPy's global seed, so no two of them run at once."""
    return settings.environment.is_atari or not learner.plays


def _train_together(runs: list[ActiveRun], data: Data, iterations: range) -> Failures:
    """Returns at the first failures, so that the other runs can go on in a pack without those lanes."""
    failures: Failures = {}
    states = {}
    for run in runs:
        with _noting(failures, run.folder):
            states[run] = run.state()
    if failures:
        return failures
    pack = Pack(states, data)
    states.clear()  # the learners have copies
    for run in runs:
        with _noting(failures, run.folder):
            run.start(*pack.places[run])

    # Each iteration is finished in threads while the next one trains.
    learner, settings = pack.learners[0], runs[0].settings
    pool = futures.ThreadPoolExecutor(len(runs) if settings.environment.is_atari else 1)
    finishing: dict[RunFolder, futures.Future[None]] = {}
    cancelled, budget = threading.Event(), len(runs) * learner.iteration_length

    def finish(run: ActiveRun, snapshot: Snapshot) -> None:
        with progress.cancelled_by(cancelled):
            run.finish(snapshot)

    def wait() -> Failures:
        errors = {folder: future.exception() for folder, future in finishing.items()}
        return {folder: error for folder, error in errors.items() if isinstance(error, Exception)}

    try:
        for iteration in iterations:
            if failures:
                break
            with progress.track(f"Iteration {iteration}", budget, learner.unit) as advance:
                outcomes = pack.iterate(iteration, advance)
            failures |= wait()
            for run in [run for run in runs if run.folder not in failures]:
                with _noting(failures, run.folder):
                    snapshot = run.snapshot(outcomes[run], *pack.places[run])
                    if may_overlap(settings, learner):
                        finishing[run.folder] = pool.submit(finish, run, snapshot)
                    else:
                        run.finish(snapshot)
        return failures | wait()
    except Exception:
        wait()  # which saves the iteration before. Only a signal cuts that short
        raise
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


class Pack:
    """Runs that train side by side, dealt out over the devices and their learners."""

    def __init__(self, states: dict[ActiveRun, TrainState], data: Data) -> None:
        runs = list(states)
        settings, spec = runs[0].settings, runs[0].spec
        available = jax.local_devices()[: len(runs)]
        tuning.keep_scratch_memory(settings.agent, spec, available[0].platform)
        self.learners: list[Learner] = []
        self.places: dict[ActiveRun, tuple[Learner, int]] = {}  # with its lane there
        learner_type = learners.learner_type(settings)
        for index, device in enumerate(available):
            here = runs[index :: len(available)]
            make = learner_type.on_device(device, settings, spec, data.dataset, len(here))
            shares_a_call = tuning.shares_a_call(settings.agent, spec, device.platform)
            for together in [here] if shares_a_call else [[run] for run in here]:
                state = lanes.stack([states[run] for run in together])
                learner = make([run.as_lane() for run in together], state)
                self.learners.append(learner)
                self.places |= {run: (learner, lane) for lane, run in enumerate(together)}

    def iterate(self, iteration: int, advance: progress.Advance) -> dict[ActiveRun, Outcome]:
        """Trains for one iteration. The learners take turns, so that all devices and emulators work at once."""
        outcomes = {}
        with contextlib.ExitStack() as stack:
            queue = deque(
                (learner, stack.enter_context(contextlib.closing(learner.iterate(iteration))))
                for learner in self.learners
            )
            while queue:
                learner, work = queue.popleft()
                try:
                    done = next(work)
                except StopIteration as finished:
                    outcomes[learner] = finished.value
                    continue
                queue.append((learner, work))
                advance(done)
                for run in self.places:
                    run.announce()
        return {run: outcomes[learner][lane] for run, (learner, lane) in self.places.items()}


@contextlib.contextmanager
def _noting(failures: Failures, folder: RunFolder) -> Iterator[None]:
    """Whatever goes wrong with one run's folder stops no other run."""
    try:
        yield
    except Exception as error:
        failures[folder] = error


def _forget_variables(error: BaseException | None) -> None:
    """A traceback's frames hold the learners, whose replays must be gone before the other runs get new ones."""
    while error is not None:
        for innermost, _ in traceback.walk_tb(error.__traceback__):
            for frame, _ in traceback.walk_stack(innermost):  # each frame keeps its callers too
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
        error = error.__cause__ or error.__context__
