"""Opening a trained run. A run's folder may be a stranger's, so nothing that it names is imported unasked."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from coherl import envs
from coherl.agents import agent as agents
from coherl.batch import Spec
from coherl.config import building, fitting, notices
from coherl.dopamine import checkpoints as dopamine_checkpoints
from coherl.errors import UserError, require
from coherl.gin_text import syntax
from coherl.loops import play
from coherl.loops.settings import Environment, Settings
from coherl.runs import attempts, checkpoints, sameness
from coherl.runs.folder import RunFolder
from coherl.support import progress

ALLOW = "If you trust the run, add --allow_imports."


@dataclass(frozen=True)
class SavedRun:
    folder: RunFolder
    # None for one of Dopamine's checkpoints, which records nothing of its run.
    record: dict[str, Any] | None
    # Unless imports are allowed, with the default regularizer: acting never uses it.
    settings: Settings
    spec: Spec
    iteration: int | None
    params: agents.Params
    allow_imports: bool

    def policy(self) -> play.Greedy:
        return play.policy(self.settings.agent, self.spec, self.params)

    def environment(self) -> Environment:
        game = str(self.settings.environment.game)
        require(
            self.allow_imports or ":" not in game,
            f"The run's game, {game}, imports a module. {ALLOW}",
        )
        return dataclasses.replace(
            self.settings.environment, game=envs.as_recorded(envs.resolve(game), self.spec)
        )


def open_run(
    path: str | Path,
    iteration: int | None = None,
    *,
    allow_imports: bool = False,
    game: str | None = None,
    gin: Sequence[syntax.Statement] = (),
    likely_game: str | None = None,
) -> SavedRun:
    """A run's settings and its weights after `iteration`, by default the newest. Loads no replay.

    The run may be Dopamine's. Its checkpoints hold no settings, so `game`, `gin` and `likely_game` supply them.
    """
    folder = RunFolder(Path(path).expanduser())
    if not folder.is_run() and dopamine_checkpoints.recognize(folder.path):
        theirs = dopamine_checkpoints.read(folder.path, iteration)
        settings, spec = fitting.fit(theirs, list(gin), game, likely_game)
        params = jax.device_put({"params": theirs.layers})
        return SavedRun(folder, None, settings, spec, theirs.iteration, params, allow_imports)
    require(
        not (gin and folder.is_run()),
        f"{folder.path} has its own config.gin. Gin files and bindings go with Dopamine's checkpoints.",
    )
    record = folder.whole_record()
    require(
        game is None or envs.resolve(game) == record["game"],
        f"{path} was trained on {record['game']}, not {game}.",
    )
    checkpoint = _checkpoint(folder, record.get("id"), iteration)
    if not checkpoint.notes["updates"]:
        progress.say(
            f"Warning: {checkpoint.path} is from before the first update, so its weights are untrained."
        )
    statements = own_statements(folder, record)
    settings = building.build(
        statements if allow_imports else _without_user_code(statements, folder)
    ).settings
    spec = Spec(**record["spec"])
    shapes = agents.shapes(settings.agent, spec)
    params = checkpoint.arrays({"params": shapes.params})["params"]
    return SavedRun(folder, record, settings, spec, checkpoint.iteration, params, allow_imports)


def own_config(
    folder: RunFolder, given: Sequence[syntax.Statement], *, allow_imports: bool
) -> building.Config:
    """The settings of the run in `folder`, with `given` on top, for resuming it."""
    record = folder.whole_record()
    statements = own_statements(folder, record)
    modules = sameness.user_modules(record["settings"])
    require(
        allow_imports or not modules, f"{folder.path} needs {', '.join(modules)} imported. {ALLOW}"
    )
    if not allow_imports:
        statements = [
            statement for statement in statements if isinstance(statement, syntax.Binding)
        ]
    return dataclasses.replace(
        building.build([*statements, *given]), typed=tuple(notices.typed(given))
    )


def own_statements(folder: RunFolder, record: dict[str, Any]) -> list[syntax.Statement]:
    """The settings that a run was trained with, from run.json. Of an edited config.gin, only what is free counts."""
    trained_with = {name: syntax.from_text(text) for name, text in record["settings"].items()}
    damaged = [name for name, value in trained_with.items() if isinstance(value, syntax.Unreadable)]
    require(
        not damaged,
        f"{folder.record_path} is damaged (at {', '.join(damaged)}). Restore it from a copy.",
    )
    where = str(folder.record_path)
    recorded = [syntax.Binding.of(name, value, where) for name, value in trained_with.items()]
    homes = attempts.of(record)[-1].get("module_folders", {})
    imports = [
        syntax.Import(module, module, Path(homes.get(module, folder.path)), where)
        for module in sameness.user_modules(record["settings"])
    ]

    written = syntax.read_file(folder.config_path) if folder.config_path.exists() else []
    imports += [statement for statement in written if isinstance(statement, syntax.Import)]
    last = {binding.name: binding for binding in written if isinstance(binding, syntax.Binding)}
    edited = {
        name: binding
        for name, binding in last.items()
        if name not in trained_with or trained_with[name] != binding.value
    }
    if ignored := sorted(edited.keys() - sameness.FREE):
        progress.say(
            f"Warning: {folder.config_path} contradicts run.json at {', '.join(ignored)}. Using run.json, which has "
            "the settings that the run was trained with."
        )
    if free := sorted(edited.keys() & sameness.FREE):
        progress.say(
            f"Taking {', '.join(free)} from {folder.config_path}, where it differs from run.json."
        )
    return [*imports, *recorded, *(edited[name] for name in free)]


def _checkpoint(
    folder: RunFolder, run_id: str | None, iteration: int | None
) -> checkpoints.Checkpoint:
    if iteration is None:
        if newest := checkpoints.newest(folder.checkpoints, run_id, arrays_only=True):
            return newest
        raise UserError(f"{folder.path} has no checkpoint yet. Let it finish an iteration first.")
    kept = {
        int(path.name): path
        for root in (folder.checkpoints, folder.weights)
        for path in checkpoints.kept(root)
    }
    require(
        iteration in kept,
        f"{folder.path} has not kept iteration {iteration}, only {sorted(kept)}. Run.keep_weights_every keeps more.",
    )
    return checkpoints.read(kept[iteration], run_id, arrays_only=True)


def _without_user_code(
    statements: list[syntax.Statement], folder: RunFolder
) -> list[syntax.Statement]:
    kept: list[syntax.Statement] = []
    for binding in statements:
        if not isinstance(binding, syntax.Binding) or (
            binding.parameter and binding.selector not in building.BUILT_IN
        ):
            continue
        if (binding.selector, binding.parameter) != ("Agent", "regularizer"):
            name = binding.value.name if isinstance(binding.value, syntax.Reference) else None
            require(
                name in (None, *building.BUILT_IN),
                f"{folder.path} needs {name}, which is not part of coherl. {ALLOW}",
            )
            kept.append(binding)
    return kept
