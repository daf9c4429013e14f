"""A whole run: each iteration trains, evaluates, probes, saves and logs. Started again, it resumes."""

import dataclasses
import importlib.metadata
import platform
import shutil
import time
from typing import Any

import jax
import numpy as np

from coherl import __version__, envs, progress, replay
from coherl.agents import agent as agents
from coherl.errors import require
from coherl.loops import evaluate, play, probing, seeds
from coherl.loops.inputs import Inputs
from coherl.loops.learner import Learner, diverged
from coherl.loops.offline import OfflineLearner
from coherl.loops.online import OnlineLearner
from coherl.replay.dataset import from_source
from coherl.runs import checkpoints
from coherl.runs.folder import Metrics, RunFolder

_DATA_SETTINGS = ("Offline.data", "Probe.data")
# Settings that a resumed run may change. The data and the ROM may move, since their checksums are compared.
FREE_SETTINGS = frozenset({
    "Run.iterations", "Run.keep_checkpoints", "Run.keep_weights_every", "Environment.rom",
    "Offline.placement", "Offline.device_bytes", "Offline.dispatch_updates", *_DATA_SETTINGS,
})  # fmt: skip

_ALWAYS_LOGGED = (
    "iteration", "train_return", "eval_return", "td_loss", "penalty", "d_eff", "rank", "coherence",
    "steps", "updates", "steps_per_second",
)  # fmt: skip
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "scipy", "ale-py", "gymnasium")


def train(inputs: Inputs, folder: RunFolder, bindings: dict[str, str], config_text: str) -> list[Metrics]:
    """Runs the iterations that `folder` still lacks, and returns the metrics of all.

    Args:
        inputs: the checked settings and data.
        folder: where the run lives.
        bindings: each setting's gin name and value, to hold a resumed run to.
        config_text: the same as a gin file.
    """
    settings = inputs.settings
    with folder.claim():
        has_checkpoint = bool(checkpoints.kept(folder.checkpoints))
        require(
            has_checkpoint or not folder.metrics(),
            f"{folder.path} has lost its checkpoints, and starting over would erase its metrics. Choose a new "
            "--base_dir, or remove the folder.",
        )
        # A run that saved nothing has nothing to be inconsistent with, so it may start over with other settings.
        earlier = folder.record() if has_checkpoint else None
        if earlier:
            _require_same_settings(earlier["settings"], bindings, folder)
        checkpoint = checkpoints.newest(folder.checkpoints)
        history: list[Metrics] = checkpoint.notes["metrics"] if checkpoint else []
        same_paths = earlier and all(earlier["settings"][name] == bindings[name] for name in _DATA_SETTINGS)
        if len(history) >= settings.run.iterations and same_paths:
            checkpoints.prune(folder.checkpoints, len(history) - 1, settings.run.keep_checkpoints)
            folder.write_metrics(history)
            progress.say(f"{folder.path} already has its {len(history)} iterations. Raise --iterations to go on.")
            return history

        trainer = _Trainer(inputs, folder)
        record = trainer.record() | {"settings": bindings}
        if earlier:
            _require_same_inputs(earlier, record, folder)
        if checkpoint:
            trainer.restore(checkpoint)
            progress.say(f"Resuming {folder.path} after iteration {checkpoint.iteration}.")
        folder.write_start(config_text, record)
        folder.write_metrics(history)
        for iteration in range(len(history), settings.run.iterations):
            history.append(trainer.iterate(iteration))
            trainer.save(history)  # first: the checkpoint is the truth that the logs are rebuilt from
            folder.write_metrics(history)
            progress.say(_summary(history[-1], settings.run.iterations))
        return history


class _Trainer:
    """A run's data and state in memory."""

    def __init__(self, inputs: Inputs, folder: RunFolder) -> None:
        self._settings = settings = inputs.settings
        self._spec, self._folder = inputs.spec, folder
        self._units = settings.agent.network(inputs.spec).torso.width
        offline = settings.offline
        self._dataset = None
        if inputs.data:
            self._dataset = from_source(
                inputs.data, offline.percent, selection=offline.selection, selection_seed=offline.selection_seed
            )
        self._probe_data = self._dataset
        if inputs.probe_data:
            self._probe_data = from_source(inputs.probe_data, settings.probe.percent)
        self._probe_states = None
        if settings.probe.states and self._probe_data is not None:
            self._probe_states = probing.choose(self._probe_data, settings.probe.states, self._units)
        elif settings.probe.states:
            progress.say(
                "The probe will use a fixed set of states from this run's own play. To compare runs on the same "
                "states, give them all the same --probe_data."
            )
        self._learner: Learner
        if self._dataset is None:
            self._learner = OnlineLearner(settings, inputs.spec, folder.experience)
        else:
            self._learner = OfflineLearner(settings, inputs.spec, self._dataset)
        key = seeds.key(settings.run.seed, seeds.Purpose.INIT)
        self._state: agents.TrainState = agents.init(settings.agent, inputs.spec, key, settings.run.alpha)

    def record(self) -> dict[str, Any]:
        game, device = str(self._settings.environment.game), jax.local_devices()[0]
        versions = {package: importlib.metadata.version(package) for package in _PACKAGES}
        probed = self._probe_states.dataset.record() if self._probe_states else None
        return {
            "mode": "offline" if self._settings.is_offline else "online",
            "game": game,
            "spec": dataclasses.asdict(self._spec),
            "versions": {"coherl": __version__, "python": platform.python_version(), **versions},
            "device": {"platform": device.platform, "kind": device.device_kind},
            "rom_md5": envs.rom_md5(game, self._settings.environment.rom),
            "dataset": None if self._dataset is None else self._dataset.record(),
            "probe_dataset": probed,
            "probe_source": "dataset" if probed else "own play" if self._settings.probe.states else None,
        }

    def iterate(self, iteration: int) -> Metrics:
        self._state, trained = self._learner.iterate(self._state, iteration)
        require(all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(self._state.params)), diverged(iteration))
        line = dict.fromkeys(_ALWAYS_LOGGED) | {"iteration": iteration} | trained
        return line | self._evaluate(iteration) | self._probe() | {"unix_time": time.time()}

    def save(self, history: list[Metrics]) -> None:
        run, folder, iteration = self._settings.run, self._folder, len(history) - 1
        if run.keep_weights_every and len(history) % run.keep_weights_every == 0:
            notes = {"updates": history[-1]["updates"]}
            with checkpoints.saving(folder.weights, iteration, {"params": self._state.params}, notes):
                pass
        notes = {"metrics": history, "updates": history[-1]["updates"]}
        with checkpoints.saving(folder.checkpoints, iteration, self._state._asdict(), notes) as scratch:
            notes.update(self._learner.save(scratch))
        checkpoints.prune(folder.checkpoints, iteration, run.keep_checkpoints)

    def restore(self, checkpoint: checkpoints.Checkpoint) -> None:
        self._state = agents.TrainState(**checkpoint.arrays(self._state._asdict()))
        self._learner.restore(checkpoint)
        if self._probe_states is None and checkpoint.notes["metrics"][-1]["d_eff"] is not None:
            self._use_own_play()

    def _evaluate(self, iteration: int) -> Metrics:
        settings = self._settings
        if not settings.evaluation.steps:
            return {}
        greedy = play.policy(settings.agent, self._spec, self._state.params)
        rng = seeds.generator(settings.run.seed, seeds.Purpose.EVALUATION, iteration)
        returns, lengths = evaluate.evaluate(greedy, settings.environment, settings.evaluation, rng)
        return {"eval_return": float(np.mean(returns)), "eval_episodes": len(returns), "eval_steps": sum(lengths)}

    def _probe(self) -> Metrics:
        settings = self._settings
        if self._probe_states is None and settings.probe.states:
            assert isinstance(self._learner, OnlineLearner)
            ring = self._learner.ring
            if len(ring.state_rows()) < self._units:
                progress.say(f"The probe waits until the replay holds {self._units:,} states, one per feature.")
                return {}
            shutil.rmtree(self._folder.probe_states, ignore_errors=True)  # from an iteration that was not saved
            probing.save_from_play(
                ring, settings.probe.states, self._spec, settings.environment.game, self._folder.probe_states
            )
            self._use_own_play()
        if self._probe_states is None:
            return {}
        return self._probe_states.measure(
            settings.agent, self._spec, self._state.params, settings.probe.cutoff
        ).summary()

    def _use_own_play(self) -> None:
        own_play = replay.load(self._folder.probe_states)
        self._probe_states = probing.choose(own_play, self._settings.probe.states, self._units)


def _require_same_settings(before: dict[str, str], now: dict[str, str], folder: RunFolder) -> None:
    changed = [
        f"{name} was {before.get(name, 'unset')}, is now {now.get(name, 'unset')}"
        for name in sorted((before.keys() | now.keys()) - FREE_SETTINGS)
        if before.get(name) != now.get(name)
    ]
    require(
        not changed,
        f"{folder.path} holds a run with other settings: {'; '.join(changed)}.\n"
        "Resume it with its own settings, or choose a new --base_dir.",
    )


def _require_same_inputs(before: dict[str, Any], now: dict[str, Any], folder: RunFolder) -> None:
    for name in ("dataset", "probe_dataset"):
        was, is_now = (record[name] or {} for record in (before, now))
        require(
            was.get("fingerprint") == is_now.get("fingerprint"),
            f"{folder.path} holds a run whose {name.replace('_', ' ')} was {was.get('path', 'none')}, and "
            f"{is_now.get('path', 'none')} now holds other data.\nGive the same data, or choose a new --base_dir.",
        )
    require(before["rom_md5"] == now["rom_md5"], f"{folder.path} was started with another ROM of {now['game']}.")


def _summary(line: Metrics, iterations: int) -> str:
    shown = {
        "train_return": "train return {:.2f}", "eval_return": "eval return {:.2f}", "td_loss": "TD loss {:.4g}",
        "d_eff_fraction": "d_eff/N {:.3f}", "rank": "rank {}", "steps_per_second": "{:,.1f} steps/s",
    }  # fmt: skip
    values = [form.format(line[name]) for name, form in shown.items() if line.get(name) is not None]
    return f"Iteration {line['iteration']} done ({line['iteration'] + 1} of {iterations}): {', '.join(values)}"
