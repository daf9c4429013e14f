"""One run: its folder and history, and what follows each iteration of training: evaluate, probe, save and log."""

import contextlib
import dataclasses
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from coherl import replay
from coherl.agents import core
from coherl.backend import lanes, seeds
from coherl.data import alignment
from coherl.data.dataset import from_source
from coherl.errors import require
from coherl.learners import devices
from coherl.learners.learner import Lane, Learner, Outcome, initial_state
from coherl.learners.sums import diverged
from coherl.play import acting, evaluate
from coherl.runs import checkpoints, curves, identity, logged, tracking
from coherl.runs.claim import Claim
from coherl.runs.folder import Metrics, RunFolder
from coherl.support import user_code
from coherl.support.messages import log
from coherl.training import code, parents, probing, resuming
from coherl.training.inputs import Inputs


@dataclasses.dataclass(frozen=True)
class Request:
    """A run to start or resume."""

    inputs: Inputs
    folder: RunFolder
    bindings: identity.Bindings  # to hold a resumed run to
    config_text: str  # the same as a gin file
    preset: str | None = None  # that the settings are of
    on_iteration: Callable[[Metrics], object] | None = None


@dataclasses.dataclass(frozen=True)
class Data:
    """What runs that train together load once."""

    dataset: replay.Dataset | None
    probe_states: probing.ProbeStates | None

    @staticmethod
    def load(inputs: Inputs) -> "Data":
        settings, offline = inputs.settings, inputs.settings.offline
        dataset = None
        if inputs.data:
            aligns, rom = bool(offline.align_rewards), settings.environment.rom
            dataset = from_source(
                alignment.settled(
                    inputs.data, align=aligns, rom=rom, undecided=offline.undecided_rewards
                ),
                offline.percent,
                selection=offline.selection,
                selection_seed=offline.selection_seed,
            )
        if inputs.probe_data:
            percent, count = settings.probe.percent, settings.probe.states
            states = probing.choose_in(inputs.probe_data, percent, count, _units(inputs))
            return Data(dataset, states)
        if settings.probe.states and dataset is not None:
            return Data(dataset, probing.choose(dataset, settings.probe.states, _units(inputs)))
        if settings.probe.states:
            log.info(
                "The probe will use a fixed set of states from this run's own play. To compare runs on the same "
                "states, give them all the same --probe_data."
            )
        return Data(dataset, None)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """All that is needed of an iteration once its training is over, so that the learner can go on."""

    line: Metrics  # training's part of it
    state: core.TrainState  # on the host
    params: core.Params  # on the device
    draft: Path  # of the checkpoint, with the learner's files
    notes: dict[str, object]  # the learner's


class ActiveRun:
    """A run whose folder this process has claimed."""

    def __init__(
        self, request: Request, claim: Claim, load: Callable[[], Data], label: str = ""
    ) -> None:
        """Reads the folder, and refuses it if it holds another run. Writes nothing of a new run yet."""
        self._request, self._claim, self._label = request, claim, label
        self.settings, self.spec, self.folder = (
            request.inputs.settings,
            request.inputs.spec,
            request.folder,
        )
        self._has_started = False
        self._live_iteration: int | None = None  # whose file of live values has been begun
        self._trained = 0  # iterations, of which the last may not be in the history yet
        self._connections = contextlib.ExitStack()
        self._send: tracking.Send | None = None
        self._earlier = resuming.earlier_record(self.folder, self.settings, request.bindings)
        if self._earlier:
            code.require_as_recorded(request.inputs.code, self._earlier["code"], self.folder)
        self._id = resuming.run_id(self._earlier)
        self._checkpoint = checkpoints.newest(self.folder.checkpoints, self._id)
        self.history: list[Metrics] = self._checkpoint.notes["metrics"] if self._checkpoint else []
        self._announced = len(self.history)
        if self.is_finished:
            self._leave_finished(load)
            return
        devices.require_given_gpu(self.settings.run.require_gpu)
        self._parent = None
        if self.settings.run.init_from and not self.history:
            self._parent = parents.read(request.inputs.config, self.spec)
        self._probe_states = load().probe_states
        self._inputs = self._describe(load())

    @property
    def is_finished(self) -> bool:
        return len(self.history) >= self.settings.run.iterations

    def as_lane(self) -> Lane:
        return Lane(self.settings, self._claim, self._id, self._log_live)

    def state(self) -> core.TrainState:
        """Where training stands."""
        if not self.history:
            return initial_state(self.settings, self.spec, self._parent and self._parent.params)
        self._claim.require_held()
        if self._checkpoint is None:
            self._checkpoint = checkpoints.read(
                checkpoints.kept(self.folder.checkpoints)[-1], self._id
            )
        return core.TrainState(
            **self._checkpoint.arrays(core.shapes(self.settings.agent, self.spec)._asdict())
        )

    def start(self, learner: Learner, lane: int) -> None:
        """Takes a lane that holds `state()`. A run does so again when its pack is dealt anew."""
        if self._checkpoint:
            learner.restore(lane, self._checkpoint)
            if self._probe_states is None and self.history[-1]["d_eff"] is not None:
                self._use_own_play()
            log.info(f"Resuming {self.folder.path} after iteration {self._checkpoint.iteration}.")
        self._trained, self._live_iteration = len(self.history), None
        if self._has_started:
            return
        (device,) = learner.state.alpha.devices()
        own_code = self._request.inputs.code
        record = resuming.with_attempt(
            self._earlier, self._inputs, own_code, self._id, len(self.history), device, self._label
        )
        # A resumed run keeps its label, whatever presets there are by now.
        record["preset"] = self._earlier["preset"] if self._earlier else self._request.preset
        if parent := self._parent.record if self._parent else (self._earlier or {}).get("parent"):
            record["parent"] = parent
            if not self.history:
                log.info(f"{self._label}Starting from the weights of {parent['path']}.")
        self._claim.require_held()
        user_code.write_copy(own_code.sources, self.folder.saved_code)
        self._claim.write_start(self._request.config_text, record)
        self.folder.write_metrics(self.history)
        self._has_started = True
        self._connect()

    def announce(self) -> None:
        """Gives the caller's `on_iteration` each new line, in the caller's own thread."""
        while self._announced < len(self.history):
            self._announced += 1
            if self._request.on_iteration:
                self._request.on_iteration(dict(self.history[self._announced - 1]))

    def close(self) -> None:
        self._connections.close()

    def snapshot(self, trained: Outcome, learner: Learner, lane: int) -> Snapshot:
        """Takes what `finish` needs of the iteration that `learner` has just trained."""
        if isinstance(trained, Exception):
            raise trained
        iteration, state = len(self.history), lanes.take(learner.state, lane)
        on_host = jax.device_get(state)
        require(
            all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(on_host.params)),
            diverged(iteration),
        )
        self._claim.require_held()
        with self._cleaning_up():
            draft = checkpoints.begin(self.folder.checkpoints, iteration)
            notes = learner.save(lane, draft)
        line = dict.fromkeys(logged.ALWAYS) | {"iteration": iteration} | trained
        line["weight_norm"] = _weight_norm(on_host.params)
        self._trained = iteration + 1
        return Snapshot(line, on_host, state.params, draft, notes)

    def finish(self, snapshot: Snapshot) -> None:
        """Evaluates, probes, saves and logs. It may run in a thread of its own."""
        with self._cleaning_up():
            line = snapshot.line | self._evaluate(snapshot.params, snapshot.line["iteration"])
            if self._probe_states is None and self.settings.probe.states:
                self._keep_own_play(snapshot.draft)
            line |= self._probe(snapshot.params)
            history = [*self.history, line | {"unix_time": time.time()}]
            # First: the checkpoint is the truth that the logs are rebuilt from.
            self._save(history, snapshot)
        self.history, self._checkpoint = history, None
        self._tidy()
        if self._send:
            self._send(history)
        log.info(self._label + logged.summary(line, self.settings.run.iterations))

    def _log_live(self, step: int, values: Metrics) -> None:
        """If this cannot write, nor can the iteration's end, which then stops this run and no other."""
        path = self.folder.live_events(self._trained)
        if not self._claim.has_lock():
            return
        with contextlib.suppress(OSError):
            if self._live_iteration != self._trained and self._claim.is_held():
                curves.begin(path)
                self._live_iteration = self._trained
            if self._live_iteration == self._trained:
                curves.append(path, step, {f"live/{name}": value for name, value in values.items()})

    def _connect(self) -> None:
        if project := self.settings.run.wandb:
            connection = tracking.connected(project, self.folder, self._id, self._request.bindings)
            self._send = self._connections.enter_context(connection)
            self._send(self.history)

    def _leave_finished(self, load: Callable[[], Data]) -> None:
        assert self._earlier is not None
        earlier, bindings = self._earlier["settings"], self._request.bindings
        if resuming.may_have_other_data(self._earlier, self._request.inputs, bindings):
            # Only the new paths go on record: no iteration has run under any other change.
            moved = earlier | {name: bindings[name] for name in identity.DATA_PATHS}
            record = self._earlier | self._describe(load()) | {"settings": moved}
            self._claim.write_start(identity.rewritten(self._request.config_text, moved), record)
        self._tidy()
        self._connect()
        log.info(
            f"{self.folder.path} already has its {len(self.history)} iterations. Raise --iterations to go on."
        )
        if any(earlier[name] != bindings[name] for name in identity.EVALUATION):
            log.info(
                "Other evaluation settings apply only to further iterations. `coherl eval` scores the last."
            )

    def _describe(self, data: Data) -> dict[str, object]:
        probed = data.probe_states.dataset if data.probe_states else None
        described = resuming.describe(
            self._request.inputs, data.dataset, probed, self._request.bindings
        )
        if self._earlier:
            resuming.require_same_inputs(self._earlier, described, self.folder)
        return described

    def _evaluate(self, params: core.Params, iteration: int) -> Metrics:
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
        }

    def _probe(self, params: core.Params) -> Metrics:
        if self._probe_states is None:
            return {}
        agent, probe = self.settings.agent, self.settings.probe
        return self._probe_states.measure(agent, self.spec, params, probe)

    def _keep_own_play(self, draft: Path) -> None:
        self._claim.require_held()
        ring = replay.load(draft / checkpoints.REPLAY)
        units, folder = _units(self._request.inputs), self.folder.probe_states
        if len(ring.state_rows()) < units:
            log.info(f"The probe waits until the replay holds {units:,} states, one per feature.")
            return
        shutil.rmtree(folder, ignore_errors=True)  # from an iteration that was not saved
        probing.save_from_play(
            ring, self.settings.probe.states, self.settings.environment.game, folder, self._id
        )
        self._use_own_play()

    def _use_own_play(self) -> None:
        probing.require_own_play(self.folder.probe_states, self._id)
        own_play = replay.load(self.folder.probe_states)
        self._probe_states = probing.choose(
            own_play, self.settings.probe.states, _units(self._request.inputs)
        )

    def _save(self, history: list[Metrics], snapshot: Snapshot) -> None:
        period, notes = (
            self.settings.run.keep_weights_every,
            {"run_id": self._id, "updates": history[-1]["updates"]},
        )
        if period and len(history) % period == 0:
            self._claim.require_held()
            draft = checkpoints.begin(self.folder.weights, len(history) - 1)
            checkpoints.finish(draft, {"params": snapshot.state.params}, notes)
        self._claim.require_held()
        checkpoints.finish(
            snapshot.draft, snapshot.state._asdict(), notes | snapshot.notes | {"metrics": history}
        )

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


def _units(inputs: Inputs) -> int:
    return probing.most_units(inputs.settings.agent, inputs.spec, inputs.settings.probe)


def _weight_norm(params: core.Params) -> float:
    squares = [
        np.square(leaf, dtype=np.float64).sum() for leaf in jax.tree.leaves(params["params"])
    ]
    return float(np.sqrt(sum(squares)))
