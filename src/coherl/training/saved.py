"""Opening a trained run. A run's folder may be a stranger's, so nothing that it names is imported unasked."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from coherl import envs
from coherl.agents import Params, core
from coherl.agents.definition import TRAINING_PARTS
from coherl.batch import Spec
from coherl.config import building, notices, parts
from coherl.config import objects as python_objects
from coherl.dopamine import checkpoints as dopamine_checkpoints
from coherl.envs import env_specs, general
from coherl.envs.own_spaces import OwnSpaces
from coherl.errors import UserError, require
from coherl.gin_text import syntax
from coherl.play import acting, evaluate
from coherl.play.evaluate import Episodes
from coherl.runs import checkpoints, identity
from coherl.runs.folder import RunFolder
from coherl.settings import Environment, Evaluation, Settings
from coherl.support.messages import log
from coherl.training import code, environments, fitting

ALLOW = "If you trust the run, add --allow_imports (in Python, allow_imports=True)."


@dataclass(frozen=True)
class SavedRun:
    folder: RunFolder
    # None for one of Dopamine's checkpoints, which records nothing of its run.
    record: dict[str, Any] | None
    # With the defaults in place of the parts that only training uses.
    settings: Settings
    spec: Spec
    iteration: int | None
    params: Params
    allow_imports: bool
    cannot_play: str | None = None  # why not
    has_users_parts: bool = False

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
        require(
            environment.game,
            f"{self.folder.path} was trained on data that names no environment, so there is none to play in. "
            "To score such data, train with --game.",
        )
        _import_game(environment, self.folder, self.record, allow_imports=self.allow_imports)
        envs.register(environment)
        require(
            (spec := envs.spec(environment)) == self.spec,
            f"{self.folder.path} was trained on {self.spec}, but {environment.game} has {spec}.",
        )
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
        settings, spec, layers, doubt = fitting.fit(
            theirs, [*gin, *given, *objects], game, likely_game
        )
        params, iteration = jax.device_put({"params": layers}), theirs.iteration
        opened = SavedRun(folder, None, settings, spec, iteration, params, allow_imports, doubt)
        has_imports = any(isinstance(s, syntax.Import) for s in (*gin, *objects))
        return dataclasses.replace(opened, has_users_parts=has_imports)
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
        log.warning(
            f"{checkpoint.path} is from before the first update, so its weights are untrained."
        )
    _require_as_recorded(objects, record, folder)
    defined = [statement for statement in objects if isinstance(statement, parts.Defined)]
    if just_trained:
        defined = python_objects.defined([made.maker for made in just_trained.user_parts])
    elif allow_imports:
        code.use_copy(folder, record)
    statements = _for_acting([*own_statements(folder, record), *given, *defined])
    built = building.build(_with_needed_imports(statements, folder, allow_imports=allow_imports))
    if not just_trained:
        of_parts = record["code"] | {"environment": {}}
        code.require_as_recorded(code.of(built), of_parts, folder)
    settings, spec = built.settings, Spec(**record["spec"])
    params = checkpoint.arrays({"params": core.network_shapes(settings.agent, spec).params})[
        "params"
    ]
    opened = SavedRun(folder, record, settings, spec, checkpoint.iteration, params, allow_imports)
    return dataclasses.replace(opened, has_users_parts=bool(built.user_parts))


def own_config(
    folder: RunFolder, given: Sequence[syntax.Statement], *, allow_imports: bool
) -> building.Config:
    """The settings of the run in `folder`, with `given` on top, for resuming it."""
    record = folder.whole_record()
    statements = [*own_statements(folder, record), *given]
    built = building.build(_with_needed_imports(statements, folder, allow_imports=allow_imports))
    settings, environment = built.settings, built.settings.environment
    if not settings.is_offline or settings.evaluation.steps or ":" in (environment.game or ""):
        _import_game(environment, folder, record, allow_imports=allow_imports)
    return dataclasses.replace(
        built, typed=tuple(notices.typed(given)), defaults=record["defaults"]
    )


def recorded_text(path: Path) -> str:
    """The values of the settings of the run at `path`, if there is one."""
    with contextlib.suppress(UserError):  # opening the run reports it
        return "\n".join(RunFolder(path).record()["settings"].values())
    return ""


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
    modules = identity.user_modules(record["settings"])
    imports = [_import(module, folder, record) for module in modules]

    written = _written(folder)
    imports += [statement for statement in written if isinstance(statement, syntax.Import)]
    # The user's own parts are recorded with their modules, and ours without.
    last = {
        binding.typed_name if binding.typed_name in trained_with else binding.name: binding
        for binding in written
        if isinstance(binding, syntax.Binding)
    }
    edited = {
        name: binding
        for name, binding in last.items()
        if name not in trained_with or trained_with[name] != binding.value
    }
    if ignored := sorted(edited.keys() - identity.FREE):
        log.warning(
            f"{folder.config_path} contradicts run.json at {', '.join(ignored)}. Using run.json, which has "
            "the settings that the run was trained with."
        )
    if free := sorted(edited.keys() & identity.FREE):
        log.info(
            f"Taking {', '.join(free)} from {folder.config_path}, where it differs from run.json."
        )
    return [*imports, *recorded, *(edited[name] for name in free)]


def _written(folder: RunFolder) -> list[syntax.Statement]:
    return syntax.read_file(folder.config_path) if folder.config_path.exists() else []


def _import(module: str, folder: RunFolder, record: dict[str, Any]) -> syntax.Import:
    """From the run's copy if that is in use, and else from where the run last found it."""
    home = record["attempts"][-1]["module_folders"].get(module, folder.path)
    return syntax.Import(module, module, Path(home), str(folder.record_path))


def _import_game(
    environment: Environment,
    folder: RunFolder,
    record: dict[str, Any] | None,
    *,
    allow_imports: bool,
) -> None:
    """A game that names no module may have been registered by any of the run's."""
    game, own = environment.game, record["code"]["environment"] if record else {}
    is_loaded = code.is_loaded(own)
    if game is None or (is_loaded and not envs.needs_an_import(environment)):
        return
    require(allow_imports, f"The run's game, {game}, needs a module imported. {ALLOW}")
    if record is None:
        return
    named = [game.rpartition(":")[0], *env_specs.modules(environment.env_spec), *own]
    if not is_loaded:
        code.use_copy(folder, record)
    for module in filter(None, named):
        if not (is_loaded and module in own):
            parts.import_module(_import(module, folder, record))
    written = [s.module for s in _written(folder) if isinstance(s, syntax.Import)]
    others = [*record["attempts"][-1]["module_folders"], *written]
    for module in () if ":" in game or environment.env_spec else others:
        if module != python_objects.UNNAMED and envs.needs_an_import(environment):
            parts.import_module(_import(module, folder, record))
    if not is_loaded:
        now = code.of(building.Config(Settings(environment=environment)))
        code.require_as_recorded(now, record["code"], folder)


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


def _for_acting(statements: Sequence[syntax.Statement]) -> list[syntax.Statement]:
    """Without the parts that only training uses, and their settings."""
    training = {f"Agent.{name}" for name in (*TRAINING_PARTS, "target_period_updates")}
    bindings = [s for s in statements if isinstance(s, syntax.Binding)]
    bindings = [b for b in bindings if f"{b.selector}.{b.parameter}" not in training]
    used = {section.__name__ for section in parts.SECTIONS.values()}
    while unseen := _parts_in([b for b in bindings if b.selector in used]) - used:
        used |= unseen
    imports = [s for s in statements if isinstance(s, syntax.Import)]
    return [*imports, *(binding for binding in bindings if binding.selector in used)]


def _with_needed_imports(
    statements: Sequence[syntax.Statement], folder: RunFolder, *, allow_imports: bool
) -> list[syntax.Statement]:
    """Keeps the imports of the parts that are bound. Refuses a run whose parts it may not or cannot get."""
    bindings = [s for s in statements if isinstance(s, syntax.Binding)]
    defined = [s for s in statements if isinstance(s, parts.Defined)]
    held = {parts.gin_name(maker) for statement in defined for maker in statement.makers}
    recorded = [binding for binding in bindings if binding.where == str(folder.record_path)]
    needed = sorted(_parts_in(recorded) - held - parts.BUILT_IN.keys())
    for name in needed:
        module, _, own_name = name.rpartition(".")
        is_here = module == "__main__" and hasattr(sys.modules[module], own_name)
        require(
            is_here or module not in ("__main__", python_objects.UNNAMED),
            f"{folder.path} needs {name}, which it was given as a Python object. Pass the same to coherl.load "
            "or coherl.train, as it was passed then. The command line can reach only classes in a module.",
        )
        require(allow_imports, f"{folder.path} needs {name}, which is not part of coherl. {ALLOW}")
    modules = {name.rpartition(".")[0] for name in needed}
    own_files = (str(folder.record_path), str(folder.config_path))
    imports = [
        s
        for s in statements
        if type(s) is syntax.Import and (s.module in modules or not s.where.startswith(own_files))
    ]
    return [*imports, *defined, *bindings]


def _parts_in(bindings: Sequence[syntax.Binding]) -> set[str]:
    return {each.name for binding in bindings for each in syntax.references_in(binding.value)}


def _require_as_recorded(
    objects: Sequence[syntax.Statement], record: dict[str, Any], folder: RunFolder
) -> None:
    bindings = [s for s in objects if isinstance(s, syntax.Binding)]
    for binding in bindings:
        name = f"{binding.selector}.{binding.parameter}"
        recorded = record["settings"].get(name, "unset")
        require(
            syntax.from_text(recorded) == binding.value,
            f"{folder.path} was trained with {name} = {recorded}, not {syntax.to_text(binding.value)}.",
        )
