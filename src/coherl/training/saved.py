"""Opening a trained run, ours or Dopamine's, and finding the states on which to probe it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from coherl import envs
from coherl.agents import Params, core
from coherl.batch import Spec
from coherl.config import building, parts
from coherl.data import alignment, dataset, formats
from coherl.data.formats.source import Source
from coherl.dopamine import checkpoints as dopamine_checkpoints
from coherl.envs import general
from coherl.envs.observations import OwnSpaces
from coherl.errors import UserError, require
from coherl.gin_text import syntax
from coherl.play import acting
from coherl.runs import checkpoints
from coherl.runs.folder import RunFolder
from coherl.settings import Environment, Evaluation, Probe, Settings
from coherl.support.messages import log
from coherl.training import code, from_dopamine, inputs, probing, recorded


@dataclasses.dataclass(frozen=True)
class SavedRun:
    folder: RunFolder
    record: dict[str, Any] | None  # None for one of Dopamine's checkpoints
    settings: Settings  # with the defaults in place of the parts that only training uses
    spec: Spec
    iteration: int | None
    params: Params
    allow_imports: bool
    has_users_parts: bool
    cannot_play: str | None = None  # why not
    target_params: Params | None = None  # if they were saved
    states: probing.ProbeStates | None = None  # the probe's, if they are at hand

    def at(self, iteration: int | None) -> "SavedRun":
        """With the weights after another of its iterations; for None, the newest."""
        require(self.record, f"{self.folder.path} is Dopamine's. Open it with iteration=.")
        assert self.record is not None
        checkpoint = checkpoint_of(self.folder, self.record["id"], iteration)
        if not checkpoint.notes["updates"]:
            log.warning(f"{checkpoint.path} is from before the first update, so it is untrained.")
        like = core.network_shapes(self.settings.agent, self.spec).params
        names = ("params", "target_params") if checkpoint.is_whole else ("params",)
        arrays = checkpoint.arrays(dict.fromkeys(names, like))
        params, target = arrays["params"], arrays.get("target_params")
        return dataclasses.replace(
            self, iteration=checkpoint.iteration, params=params, target_params=target
        )

    def target(self) -> Params:
        """The weights that the TD loss bootstraps from. Refuses a run whose own TD loss cannot be had."""
        path, recorded = self.folder.path, self.record["settings"] if self.record else {}
        require(
            self.settings.agent.bootstrap or recorded.get("Agent.bootstrap", "None") == "None",
            f"The TD loss of {path} needs its Agent.bootstrap. Pass that to coherl.load as bootstrap=.",
        )
        if self.settings.online.rollouts and recorded["Agent.target_period_updates"] != "None":
            return self.params
        require(
            self.target_params,
            f"Iteration {self.iteration} of {path} has no target network: only a run's checkpoints keep one.",
        )
        return self.target_params

    def policy(self) -> acting.Greedy:
        return acting.policy(self.settings.agent, self.spec, self.params)

    def evaluation(self, episodes: int, epsilon: float | None) -> Evaluation:
        own = self.settings.evaluation
        chosen = own.epsilon if epsilon is None else epsilon
        require(0 <= chosen <= 1, f"The epsilon must lie in [0, 1], not {chosen}.")
        return dataclasses.replace(own, episodes=episodes, epsilon=chosen)

    def environment(self) -> Environment:
        """The one to play in. Refuses a run that cannot be played as it was trained."""
        environment = self.settings.environment
        require(not self.cannot_play, str(self.cannot_play))
        require(environment.game, f"The data of {self.folder.path} names no environment to play.")
        if record := self.record:
            recorded.import_game(environment, self.folder, record, allow_imports=self.allow_imports)
        envs.register(environment)
        if (spec := envs.spec(environment)) != self.spec:
            raise UserError(f"The run was trained on {self.spec}, but its game has {spec}.")
        data_md5 = ((self.record or {}).get("dataset") or {}).get("rom_md5")
        # Training has settled the ROM of a run that evaluates.
        is_settled = self.settings.evaluation.steps > 0
        return inputs.with_rom(environment, data_md5, may_differ=is_settled)

    def own_spaces(self) -> OwnSpaces | None:
        """None where observations are frames already, and actions count from 0."""
        environment = self.settings.environment
        if self.record and self.record["spaces"]:
            return OwnSpaces.from_record(self.record["spaces"])
        if environment.is_atari or environment.game is None:
            return None
        return general.own_spaces(self.environment())


def open_run(
    path: str | Path,
    iteration: int | None = None,
    *,
    allow_imports: bool = False,
    game: str | None = None,
    gin: Sequence[syntax.Statement] = (),
    likely_game: str | None = None,
    rom: str | None = None,
    objects: Sequence[syntax.Statement] = (),
    just_trained: building.Config | None = None,
) -> SavedRun:
    """A run's settings and its weights after `iteration`, by default the newest. Loads no replay.

    The run may be Dopamine's. Its checkpoints hold no settings, so `game`, `gin` and `likely_game` supply them.
    `objects` are parts that the run was given as Python objects. A run that was `just_trained` has its parts there.
    `rom` is played in place of the run's own.
    """
    folder = RunFolder(Path(path).expanduser())
    given = [syntax.Binding.of("Environment.rom", rom, syntax.FLAGS)] if rom else []
    if not folder.is_run() and dopamine_checkpoints.recognize(folder.path):
        theirs = dopamine_checkpoints.read(folder.path, iteration)
        settings, spec, layers, doubt = from_dopamine.fit(
            theirs, [*gin, *given, *objects], game, likely_game
        )
        params, iteration = jax.device_put({"params": layers}), theirs.iteration
        is_users = any(isinstance(s, syntax.Import) for s in (*gin, *objects))
        return SavedRun(
            folder, None, settings, spec, iteration, params, allow_imports, is_users, doubt
        )
    record = folder.whole_record()
    require(not gin, f"{path} has its own config.gin. Only `coherl eval` changes its settings.")
    if game and envs.resolve(game) != record["game"]:
        raise UserError(f"{path} was trained on {record['game']}, not {game}.")
    for each in objects:
        if isinstance(each, syntax.Binding):
            name, now = each.typed_name, syntax.to_text(each.value)
            was = record["settings"].get(name, "unset")
            is_same = syntax.from_text(was) == each.value
            require(is_same, f"{path} was trained with {name} = {was}, not {now}.")
    defined = [statement for statement in objects if isinstance(statement, parts.Defined)]
    if just_trained:
        defined = parts.defined([made.maker for made in just_trained.user_parts])
    elif allow_imports:
        code.use_copy(folder, record)
    built = recorded.config(folder, [*given, *defined], allow_imports=allow_imports, to_act=True)
    if not just_trained:
        code.require_as_recorded(code.of(built), record["code"] | {"environment": {}}, folder)
    settings, spec, is_users = built.settings, Spec(**record["spec"]), bool(built.user_parts)
    return SavedRun(folder, record, settings, spec, None, None, allow_imports, is_users).at(
        iteration
    )


def checkpoint_of(folder: RunFolder, run_id: Any, iteration: int | None) -> checkpoints.Checkpoint:
    if iteration is None:
        if newest := checkpoints.newest(folder.checkpoints, run_id, arrays_only=True):
            return newest
        raise UserError(f"{folder.path} has no checkpoint yet. Let it finish an iteration first.")
    paths = [*checkpoints.kept(folder.weights), *checkpoints.kept(folder.checkpoints)]
    kept = {int(path.name): path for path in paths}
    require(
        iteration in kept,
        f"{folder.path} has not kept iteration {iteration}, only {sorted(kept)}. Run.keep_weights_every keeps more.",
    )
    return checkpoints.read(kept[iteration], run_id, arrays_only=True)


def probe_states(
    trained: SavedRun, source: Source | None, percent: float | None, count: int | None, layer: str
) -> probing.ProbeStates:
    """For each None, the run's own."""
    count = count or trained.settings.probe.states or Probe.states
    units = core.units(trained.settings.agent, trained.spec, layer)
    if source:
        source = inputs.for_game(source, trained.settings.environment, trained.spec)
        share, rom = 100.0 if percent is None else percent, trained.settings.environment.rom
        return probing.choose_in(source, share, count, units, rom)
    # An export has neither the run's data nor its states.
    record = None if trained.record and trained.record.get("is_export") else trained.record
    if record and record["probe_source"] == "own play":
        return probing.kept_states(
            trained.folder, record["id"], "own", count, units, percent or 100
        )
    if record and (record["dataset"] or record["probe_source"] == "dataset"):
        return _of_its_data(trained, record, percent, count, units)
    require(percent is None, "--percent is a part of a dataset. Name one with --data.")
    if record and count == trained.settings.probe.states and trained.folder.probe_states.exists():
        return probing.kept_states(trained.folder, record["id"], "random", count, units)
    return probing.of_random_play(trained.environment(), count, units)


def _of_its_data(
    trained: SavedRun, record: dict[str, Any], percent: float | None, count: int, units: int
) -> probing.ProbeStates:
    used = record["probe_dataset"] or record["dataset"]
    folder = used["path"]
    require(formats.exists(folder), f"The run has no states to probe at {folder}. Give --data.")
    environment = trained.settings.environment
    source = inputs.for_game(formats.open_source(folder), environment, trained.spec)
    share = used["percent"] if percent is None else percent
    if used == record["dataset"]:  # training has left it in the cache
        offline, source = trained.settings.offline, alignment.as_recorded(source, used["rewards"])
        data = dataset.from_source(source, share, offline.selection, offline.selection_seed)
        states = probing.choose(data, count, units)
    else:
        states = probing.choose_in(source, share, count, units, environment.rom)
    is_same = percent or states.dataset.fingerprint == used["fingerprint"]
    require(is_same, f"{folder} has changed since the run used it. Name the data with --data.")
    return states
