"""One run: its folder and history, and what follows each iteration of training: evaluate, probe, save and log."""

import contextlib
import functools
import math
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from coherl import replay
from coherl.agents import Params, TrainState, core
from coherl.agents.definition import LOSS_PARAMS
from coherl.backend import lanes, seeds
from coherl.errors import require
from coherl.learners import devices
from coherl.learners.learner import Lane, Learner, Outcome, initial_state
from coherl.learners.sums import diverged
from coherl.play import acting, evaluate
from coherl.runs import checkpoints, identity, logged, tracking
from coherl.runs.claim import Claim
from coherl.runs.folder import Metrics, RunFolder, append_point, begin_curves
from coherl.support import user_code
from coherl.support.messages import log
from coherl.training import measures, parents, probing, resuming
from coherl.training.inputs import Data, Inputs
from coherl.training.saved import SavedRun


class Request(NamedTuple):
    """A run to start or resume."""

    inputs: Inputs
    folder: RunFolder
    on_iteration: Callable[[Metrics], object] | None = None


class Snapshot(NamedTuple):
    """All that is needed of an iteration once its training is over, so that the learner can go on."""

    line: Metrics  # training's part of it
    state: TrainState  # on the host: as it is measured, before any reset that is due
    after_hooks: TrainState | None  # if one is due: the state that training goes on from
    params: Params  # of `state`, on the device
    draft: Path  # of the checkpoint, with the learner's files
    notes: dict[str, object]  # the learner's


class ActiveRun:
    """A run whose folder this process has claimed."""

    def __init__(
        self, request: Request, claim: Claim, load: Callable[[], Data], label: str = ""
    ) -> None:
        """Reads the folder, and refuses it if it holds another run. Writes nothing of a new run yet."""
        self._inputs, self.folder, self._on_iteration = request
        self._claim, self._load, self._label = claim, load, label
        self.settings, self.spec = self._inputs.settings, self._inputs.spec
        self._has_started = False
        self._live_iteration: int | None = None  # whose file of live values has been begun
        self._trained = 0  # iterations, of which the last may not be in the history yet
        self._connections = contextlib.ExitStack()
        self._send: tracking.Send | None = None
        self._earlier = resuming.earlier_record(self.folder, self._inputs)
        self._id = self._earlier["id"] if self._earlier else secrets.token_hex(8)  # marks its files
        self._checkpoint = checkpoints.newest(self.folder.checkpoints, self._id)
        self.history: list[Metrics] = self._checkpoint.notes["metrics"] if self._checkpoint else []
        self._announced = len(self.history)
        if self.is_finished:
            self._leave_finished()
            return
        devices.require_given_gpu(self.settings.run.require_gpu)
        self._parent = None
        if self.settings.run.init_from and not self.history:
            self._parent = parents.read(request.inputs.config, self.spec)
        if self._earlier:  # refuses other data before any of it goes to the device
            self._describe(self._probe_states)

    @property
    def is_finished(self) -> bool:
        return len(self.history) >= self.settings.run.iterations

    def as_lane(self) -> Lane:
        return Lane(self.settings, self._claim, self._id, self._log_live)

    def state(self) -> TrainState:
        """Where training stands."""
        if not self.history:
            return initial_state(self.settings, self.spec, self._parent and self._parent.params)
        self._claim.require_held()
        if self._checkpoint is None:
            newest = checkpoints.kept(self.folder.checkpoints)[-1]
            self._checkpoint = checkpoints.read(newest, self._id)
        like = core.shapes(self.settings.agent, self.spec)
        measured = state = TrainState(**self._checkpoint.arrays(like._asdict()))
        if self._checkpoint.notes["has_after_hooks"]:
            state = self._checkpoint.arrays({"after_hooks": like})["after_hooks"]
        has_rare_hooks = bool(self.settings.agent.rare_hook_periods)
        return state._replace(before_hooks=measured if has_rare_hooks else None)

    def start(self, learner: Learner, lane: int) -> None:
        """Takes a lane that holds `state()`. A run does so again when its pack is dealt anew."""
        if self._checkpoint:
            learner.restore(lane, self._checkpoint)
            log.info(f"Resuming {self.folder.path} after iteration {self._checkpoint.iteration}.")
        self._trained, self._live_iteration = len(self.history), None
        if self._has_started:
            return
        (device,) = learner.state.alpha.devices()
        start = resuming.with_attempt(
            self._earlier, self._inputs, self._trained, device, self._label
        )
        record = {"id": self._id} | self._describe(self._probe_states) | start
        if parent := self._parent.record if self._parent else (self._earlier or {}).get("parent"):
            record["parent"] = parent
        self._claim.require_held()
        user_code.write_copy(self._inputs.code.sources, self.folder.saved_code)
        self._claim.write_start(self._inputs.config.text(), record)
        self.folder.write_metrics(self.history)
        self._has_started = True
        self._connect()

    def announce(self) -> None:
        """Gives the caller's `on_iteration` each new line, in the caller's own thread."""
        while self._on_iteration and self._announced < len(self.history):
            self._announced += 1
            self._on_iteration(dict(self.history[self._announced - 1]))

    def close(self) -> None:
        self._connections.close()

    def snapshot(self, trained: Outcome, learner: Learner, lane: int) -> Snapshot:
        """Takes what `finish` needs of the iteration that `learner` has just trained."""
        if isinstance(trained, Exception):
            raise trained
        iteration, state = len(self.history), lanes.take(learner.state, lane)
        measured, after_hooks = state._replace(before_hooks=None), None
        periods = self.settings.agent.rare_hook_periods
        if any(trained["updates"] % period == 0 for period in periods):
            measured, after_hooks = state.before_hooks, jax.device_get(measured)
        on_host = jax.device_get(measured)
        is_finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(on_host.params))
        require(is_finite, diverged(iteration))
        self._claim.require_held()
        with self._cleaning_up():
            draft = checkpoints.begin(self.folder.checkpoints, iteration)
            notes = learner.save(lane, draft)
        line = dict.fromkeys(logged.ALWAYS) | {"iteration": iteration} | trained
        weights = jax.tree.leaves(on_host.params["params"])
        line["weight_norm"] = math.sqrt(sum(np.square(w, dtype=np.float64).sum() for w in weights))
        self._trained = iteration + 1
        return Snapshot(line, on_host, after_hooks, measured.params, draft, notes)

    def finish(self, snapshot: Snapshot) -> None:
        """Evaluates, probes, saves and logs. It may run in a thread of its own."""
        with self._cleaning_up():
            line = snapshot.line | self._evaluate(snapshot.params, snapshot.line["iteration"])
            if self.settings.probes_play and not self._has_probed:
                self._keep_played_states(snapshot.draft)
            line |= self._probe(snapshot.params) | self._held_out(snapshot)
            measured, failure = self._measure(snapshot, line)
            line |= measured
            history = [*self.history, line | {"unix_time": time.time()}]
            # First: the checkpoint is the truth that the logs are rebuilt from.
            self._save(history, snapshot)
        self.history, self._checkpoint = history, None
        self._tidy()
        if self._send:
            self._send(history)
        log.info(self._label + logged.summary(line, self.settings.run.iterations))
        if failure:  # only now, so that the iteration's training is not lost
            raise failure

    def _log_live(self, step: int, values: Metrics) -> None:
        """If this cannot write, nor can the iteration's end, which then stops this run and no other."""
        path = self.folder.live_events(self._trained)
        if not self._claim.has_lock():
            return
        with contextlib.suppress(OSError):
            if self._live_iteration != self._trained and self._claim.is_held():
                begin_curves(path)
                self._live_iteration = self._trained
            if self._live_iteration == self._trained:
                append_point(path, step, {f"live/{name}": value for name, value in values.items()})

    def _connect(self) -> None:
        if project := self.settings.run.wandb:
            bindings = self._inputs.config.bindings()
            connection = tracking.connected(project, self.folder, self._id, bindings)
            self._send = self._connections.enter_context(connection)
            self._send(self.history)

    def _leave_finished(self) -> None:
        assert self._earlier is not None
        earlier, bindings = self._earlier["settings"], self._inputs.config.bindings()
        if resuming.may_have_other_data(self._earlier, self._inputs):
            # Only the new paths go on record: no iteration has run under any other change.
            moved = earlier | {name: bindings[name] for name in identity.DATA_PATHS}
            record = self._earlier | self._describe(self._load().probe_states) | {"settings": moved}
            self._claim.write_start(identity.rewritten(self._inputs.config.text(), moved), record)
        self._tidy()
        self._connect()
        log.info(f"{self.folder.path} already has its {len(self.history)} iterations.")
        if any(earlier[name] != bindings[name] for name in identity.EVALUATION):
            log.info("Evaluation settings apply only to further iterations. Try `coherl eval`.")

    def _describe(self, states: probing.ProbeStates | None) -> dict[str, object]:
        is_own = self.settings.probe.play == "own"  # then they are no input
        probed = None if states is None or is_own else states.dataset
        described = resuming.describe(self._inputs, self._load().dataset, probed)
        if self._earlier:
            resuming.require_same_inputs(self._earlier, described, self.folder)
        return described

    def _evaluate(self, params: Params, iteration: int) -> Metrics:
        settings = self.settings
        if not settings.evaluation.steps:
            return {}
        greedy = acting.policy(settings.agent, self.spec, params)
        rng = seeds.generator(settings.run.seed, seeds.Purpose.EVALUATION, iteration)
        played = evaluate.evaluate(greedy, settings.environment, settings.evaluation, rng)
        return {
            "eval_return": float(np.mean(played.returns)),
            "eval_episodes": len(played.returns),
            "eval_capped_episodes": sum(played.capped),
            "eval_steps": sum(played.lengths),
            "eval_overestimation": evaluate.overestimation(played, settings),
        }

    def _probe(self, params: Params) -> Metrics:
        agent, probe, states = self.settings.agent, self.settings.probe, self._probe_states
        return states.measure(agent, self.spec, params, probe) if states else {}

    def _held_out(self, snapshot: Snapshot) -> Metrics:
        if not self.settings.offline.holdout:
            return {}
        return self._load().heldout.measure(self.settings.agent, self.spec, *self._both(snapshot))

    def _measure(self, snapshot: Snapshot, line: Metrics) -> tuple[Metrics, Exception | None]:
        if not self.settings.probe.measures:
            return {}, None
        params, target_params = self._both(snapshot)
        saved = SavedRun(
            self.folder,
            self.folder.whole_record(),
            self.settings,
            self.spec,
            line["iteration"],
            params,
            allow_imports=True,  # training has made every import
            has_users_parts=False,  # none can change before the measures return
            target_params=target_params,
            states=self._probe_states,
        )
        return measures.take(saved, [*self.history, line])

    def _both(self, snapshot: Snapshot) -> tuple[Params, Params]:
        """The online and the target network's variables, on the device, and without the losses' own layers."""
        names = snapshot.params.keys() - {LOSS_PARAMS}
        both = snapshot.params, snapshot.state.target_params
        (device,) = jax.tree.leaves(snapshot.params)[0].devices()
        return jax.device_put(tuple({name: each[name] for name in names} for each in both), device)

    @property
    def _has_probed(self) -> bool:
        return bool(self.history) and self.history[-1]["rank"] is not None

    @functools.cached_property
    def _probe_states(self) -> probing.ProbeStates | None:
        """None if the probe is off, or waits for the run's own play. Random play waits until the run is seen to fit."""
        if not self.settings.probes_play:
            return self._load().probe_states
        is_own = self.settings.probe.play == "own"
        if self._has_probed and (is_own or self.folder.probe_states.exists()):
            return self._kept_states()
        return None if is_own else self._load().random_play

    def _keep_played_states(self, draft: Path) -> None:
        self._claim.require_held()
        if self._probe_states:
            probing.keep_random_play(self._probe_states, self.folder, self._id)
            return
        own_play, units = replay.load(draft / checkpoints.REPLAY), self._inputs.units
        if len(own_play.state_rows()) < units:
            log.info(f"The probe waits until the replay holds {units:,} states, one per feature.")
            return
        probing.keep_own_play(own_play, self.settings.probe.states, self.folder, self._id)
        self._probe_states = self._kept_states()

    def _kept_states(self) -> probing.ProbeStates:
        probe, units = self.settings.probe, self._inputs.units
        return probing.kept_states(self.folder, self._id, probe.play, probe.states, units)

    def _save(self, history: list[Metrics], snapshot: Snapshot) -> None:
        period = self.settings.run.keep_weights_every
        notes = {"run_id": self._id, "updates": history[-1]["updates"]}
        if period and len(history) % period == 0:
            self._claim.require_held()
            draft = checkpoints.begin(self.folder.weights, len(history) - 1)
            checkpoints.finish(draft, {"params": snapshot.state.params}, notes)
        self._claim.require_held()
        arrays = snapshot.state._asdict() | {"after_hooks": snapshot.after_hooks}
        notes |= {"has_after_hooks": snapshot.after_hooks is not None, "metrics": history}
        checkpoints.finish(snapshot.draft, arrays, notes | snapshot.notes)

    def _tidy(self) -> None:
        """Brings the rest of the folder into line with the newest checkpoint."""
        self._claim.require_held()
        checkpoints.prune(
            self.folder.checkpoints, len(self.history) - 1, self.settings.run.keep_checkpoints
        )
        if self.is_finished and not self.settings.run.keep_final_replay:
            checkpoints.drop_replays(self.folder.checkpoints)
        self._claim.require_held()
        self.folder.write_metrics(self.history)

    @contextlib.contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        """Removes the drafts of a block that fails, unless the folder has become another process's."""
        try:
            yield
        except BaseException:
            if self._claim.is_held():
                checkpoints.remove_drafts(self.folder.checkpoints)
                checkpoints.remove_drafts(self.folder.weights)
            raise
