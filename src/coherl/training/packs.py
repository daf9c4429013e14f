"""Whole runs, alone or packed together in one program. Started again, they resume."""

import contextlib
import dataclasses
import functools
import traceback
from collections import deque
from collections.abc import Hashable, Iterator, Sequence

import jax

from coherl import games
from coherl.agents.core import TrainState
from coherl.backend import lanes
from coherl.learners import devices, offline, tuning
from coherl.learners.learner import Learner, Outcome
from coherl.learners.online import OnlineLearner
from coherl.runs.claim import claim
from coherl.runs.folder import Metrics, RunFolder
from coherl.settings import Run, Settings
from coherl.support import memory, progress
from coherl.training.background import Background
from coherl.training.run import ActiveRun, Data, Request

Group = tuple[Learner, list[ActiveRun]]  # a learner, and the run in each of its lanes
Failures = dict[RunFolder, Exception]


def pack_key(settings: Settings) -> Hashable:
    """Runs can train together if this is equal: they differ only in `Run`, which holds the seed and alpha."""
    return dataclasses.replace(settings, run=Run())


def train(requests: Sequence[Request]) -> list[list[Metrics] | Exception]:
    """Runs the iterations that each folder still lacks. Returns each run's metrics, or what stopped it."""
    assert len({pack_key(request.inputs.settings) for request in requests}) == 1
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
        while pending := [
            run for run in runs.values() if not (run.is_finished or run.folder in failures)
        ]:
            # Runs that were stopped at different points train apart until those behind have caught up.
            done = min(len(run.history) for run in pending)
            behind = [run for run in pending if len(run.history) == done]
            stop = min(
                run.settings.run.iterations if run in behind else len(run.history)
                for run in pending
            )
            try:
                failures |= train_in_step(behind, data(), range(done, stop))
            except Exception as error:
                if not memory.has_run_out(error):
                    raise
                raise devices.explained(error, settings, len(behind)) from error
            for run in behind:
                run.announce()
            for failure in failures.values():
                _forget_variables(failure)
    failures = {
        folder: devices.explained(error, settings, len(requests))
        for folder, error in failures.items()
    }
    return [failures.get(request.folder) or runs[request.folder].history for request in requests]


def train_in_step(runs: list[ActiveRun], data: Data, iterations: range) -> Failures:
    """Returns early with any failures, so that the other runs can go on without those lanes."""
    failures: Failures = {}
    states = {}
    for run in runs:
        with _noting(failures, run.folder):
            states[run] = run.state()
    if failures:
        return failures
    groups = pack(states, data)
    states.clear()  # the learners have copies
    for learner, members in groups:
        for lane, run in enumerate(members):
            with _noting(failures, run.folder):
                run.start(learner, lane)
    return failures or run_iterations(groups, iterations)


def run_iterations(groups: list[Group], iterations: range) -> Failures:
    """Each iteration is evaluated, probed and saved while the next one trains."""
    runs = [run for _, members in groups for run in members]
    settings = runs[0].settings
    budget, unit = settings.online.iteration_steps, "steps"
    if settings.is_offline:
        budget, unit = settings.offline.iteration_updates, "updates"
    # Environments written in Python may share state, such as NumPy's global seed, so no two of them run at once.
    is_atari = bool(games.find(str(settings.environment.game)))
    may_overlap = is_atari or settings.is_offline
    failures: Failures = {}
    background = Background[RunFolder](threads=len(runs) if is_atari else 1)

    def conclude(run: ActiveRun, outcome: Outcome, learner: Learner, lane: int) -> None:
        if isinstance(outcome, Exception):
            raise outcome
        snapshot = run.snapshot(outcome, learner, lane)
        if may_overlap:
            background.start(run.folder, functools.partial(run.finish, snapshot))
        else:
            run.finish(snapshot)

    def advancing(advance: progress.Advance, done: int) -> None:
        advance(done)
        for run in runs:
            run.announce()

    with background:
        for iteration in iterations:
            with progress.track(f"Iteration {iteration}", budget * len(runs), unit) as advance:
                trained = iterate(groups, iteration, functools.partial(advancing, advance))
            failures |= background.wait()
            for (learner, members), outcomes in zip(groups, trained, strict=True):
                for lane, (run, outcome) in enumerate(zip(members, outcomes, strict=True)):
                    if run.folder not in failures:
                        with _noting(failures, run.folder):
                            conclude(run, outcome, learner, lane)
            if failures:
                break
        return failures | background.wait()


def pack(states: dict[ActiveRun, TrainState], data: Data) -> list[Group]:
    """Deals the runs out over the devices. Those on one device share its copy of the data."""
    runs = list(states)
    settings, spec = runs[0].settings, runs[0].spec
    available = jax.local_devices()[: len(runs)]
    tuning.keep_scratch_memory(settings.agent, spec, available[0].platform)
    groups: list[Group] = []
    for index, device in enumerate(available):
        hand = runs[index :: len(available)]
        if data.dataset is None:
            devices.require_room_for_replays(settings, spec, len(hand), device)
        else:
            feed = offline.feed(settings, spec, data.dataset, device)
        teams = (
            [hand]
            if tuning.shares_a_call(settings.agent, spec, device.platform)
            else [[run] for run in hand]
        )
        for members in teams:
            each, state = (
                [run.settings for run in members],
                lanes.stack([states[run] for run in members]),
            )
            if data.dataset is None:
                logs = [run.experience for run in members]
                groups.append((OnlineLearner(each, spec, state, logs, device), members))
            else:
                groups.append((offline.OfflineLearner(each, spec, state, feed), members))
    return groups


def iterate(groups: list[Group], iteration: int, advance: progress.Advance) -> list[list[Outcome]]:
    """Trains every group for one iteration. They take turns, so that all devices and emulators work at once."""
    outcomes = {}
    with contextlib.ExitStack() as stack:
        works = [
            stack.enter_context(contextlib.closing(learner.iterate(iteration)))
            for learner, _ in groups
        ]
        queue = deque(works)
        while queue:
            try:
                advance(next(queue[0]))
                queue.rotate(-1)
            except StopIteration as finished:
                outcomes[queue.popleft()] = finished.value
    return [outcomes[work] for work in works]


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
