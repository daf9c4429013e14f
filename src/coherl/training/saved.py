"""Opening a trained run, ours or Dopamine's."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from coherl import envs
from coherl.agents import Params, core
from coherl.batch import Spec
from coherl.config import building, parts
from coherl.dopamine import checkpoints as dopamine_checkpoints
from coherl.envs import general
from coherl.envs.own_spaces import OwnSpaces
from coherl.errors import UserError, require
from coherl.gin_text import syntax
from coherl.play import acting, evaluate
from coherl.play.evaluate import Episodes
from coherl.runs import checkpoints
from coherl.runs.folder import RunFolder
from coherl.settings import Environment, Evaluation, Settings
from coherl.support.messages import log
from coherl.training import code, environments, from_dopamine, recorded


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

    def policy(self) -> acting.Greedy:
        return acting.policy(self.settings.agent, self.spec, self.params)

    def evaluation(self, episodes: int, epsilon: float | None) -> Evaluation:
        own = self.settings.evaluation
        chosen = own.epsilon if epsilon is None else epsilon
        require(0 <= chosen <= 1, f"The epsilon must lie in [0, 1], not {chosen}.")
        return dataclasses.replace(own, episodes=episodes, epsilon=chosen)

    def evaluate(self, episodes: int, epsilon: float | None, rng: np.random.Generator) -> Episodes:
        evaluation = self.evaluation(episodes, epsilon)
        return evaluate.evaluate(self.policy(), self.environment(), evaluation, rng)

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
        return environments.with_rom(environment, data_md5, may_differ=is_settled)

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
    require(not gin, f"{path} has its own config.gin. Only Dopamine's checkpoints take gin.")
    if game and envs.resolve(game) != record["game"]:
        raise UserError(f"{path} was trained on {record['game']}, not {game}.")
    checkpoint = checkpoint_of(folder, record["id"], iteration)
    if not checkpoint.notes["updates"]:
        log.warning(f"{checkpoint.path} is from before the first update, so it is untrained.")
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
    like = core.network_shapes(settings.agent, spec).params
    params, iteration = checkpoint.arrays({"params": like})["params"], checkpoint.iteration
    return SavedRun(folder, record, settings, spec, iteration, params, allow_imports, is_users)


def checkpoint_of(folder: RunFolder, run_id: Any, iteration: int | None) -> checkpoints.Checkpoint:
    if iteration is None:
        if newest := checkpoints.newest(folder.checkpoints, run_id, arrays_only=True):
            return newest
        raise UserError(f"{folder.path} has no checkpoint yet. Let it finish an iteration first.")
    paths = [*checkpoints.kept(folder.checkpoints), *checkpoints.kept(folder.weights)]
    kept = {int(path.name): path for path in paths}
    require(
        iteration in kept,
        f"{folder.path} has not kept iteration {iteration}, only {sorted(kept)}. Run.keep_weights_every keeps more.",
    )
    return checkpoints.read(kept[iteration], run_id, arrays_only=True)
