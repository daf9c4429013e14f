"""A stored run's settings and code. Its folder may be a stranger's, so nothing that it names is imported unasked."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coherl import envs
from coherl.agents.definition import TRAINING_PARTS
from coherl.config import building, parts
from coherl.config.objects import UNNAMED
from coherl.envs import env_specs
from coherl.errors import UserError, require
from coherl.gin_text import syntax
from coherl.gin_text.syntax import Binding, Statement
from coherl.runs import identity
from coherl.runs.folder import RunFolder
from coherl.settings import Environment, Settings
from coherl.support.messages import log
from coherl.training import code

_ALLOW = "If you trust the run, add --allow_imports (in Python, allow_imports=True)."


def config(
    folder: RunFolder, given: Sequence[Statement], *, allow_imports: bool, to_act: bool = False
) -> building.Config:
    """The run's settings, with `given` on top. `to_act` leaves out the parts that only training uses."""
    record = folder.whole_record()
    own = _bindings(folder, record["settings"])
    typed = [statement for statement in given if isinstance(statement, Binding)]
    if any(
        binding.name == identity.MEASURES for binding in typed
    ):  # the old ones need not be at hand
        unused = identity.parts_of_measures(record["settings"]) - _parts_in(typed)
        own = [b for b in own if b.name != identity.MEASURES and b.selector not in unused]
    held = {parts.gin_name(m) for s in given if isinstance(s, parts.Defined) for m in s.makers}
    own = _for_acting(own, held | parts.BUILT_IN.keys()) if to_act else own
    imports = []
    for name in sorted(_parts_in(own) - held - parts.BUILT_IN.keys()):
        module, _, own_name = name.rpartition(".")
        is_here = module == "__main__" and hasattr(sys.modules[module], own_name)
        require(
            is_here or module not in ("__main__", UNNAMED),
            f"{folder.path} needs {name}, which was given as a Python object. Pass it to coherl.load or coherl.train.",
        )
        require(allow_imports, f"{folder.path} needs {name}, which is not part of coherl. {_ALLOW}")
        imports += [_import(module, folder, record)] if module else []
    return building.build([*imports, *own, *given])


def text(path: Path) -> str:
    """The values of the run's settings, if there is a run."""
    with contextlib.suppress(UserError):  # opening the run reports it
        return "\n".join(RunFolder(path).record()["settings"].values())
    return ""


def import_game(
    environment: Environment, folder: RunFolder, record: dict[str, Any], *, allow_imports: bool
) -> None:
    """A game that names no module may have been registered by any of the run's."""
    game, own = environment.game, record["code"]["environment"]
    is_loaded = code.is_loaded(record["code"])
    if game is None or (is_loaded and not envs.needs_an_import(environment)):
        return
    require(allow_imports, f"The run's game, {game}, needs a module imported. {_ALLOW}")
    if not is_loaded:
        code.use_copy(folder, record)
    for module in [game.rpartition(":")[0], *env_specs.modules(environment.env_spec), *own]:
        if module and not (is_loaded and module in own):
            parts.import_module(_import(module, folder, record))
    others = [*record["attempts"][-1]["module_folders"], *identity.user_modules(record["settings"])]
    for module in () if ":" in game or environment.env_spec else others:
        if module != UNNAMED and envs.needs_an_import(environment):
            parts.import_module(_import(module, folder, record))
    if not is_loaded:
        now = code.of(building.Config(Settings(environment=environment)))
        code.require_as_recorded(now, record["code"], folder)


def _bindings(folder: RunFolder, settings: identity.Bindings) -> list[Binding]:
    """Those of run.json. Of an edited config.gin, only the settings that may change count."""
    values = {name: syntax.from_text(each) for name, each in settings.items()}
    path = folder.config_path
    statements = syntax.read_file(path) if path.exists() else []
    written = {s.typed_name: s for s in statements if isinstance(s, Binding)}
    edited = {name for name, binding in written.items() if values.get(name, ...) != binding.value}
    if ignored := sorted(edited - identity.FREE):
        log.warning(f"{path} contradicts run.json at {', '.join(ignored)}. Using run.json.")
    if free := sorted(edited & identity.FREE):
        log.info(f"Taking {', '.join(free)} from {path}, where it differs from run.json.")
    own = [Binding.of(name, value, str(folder.record_path)) for name, value in values.items()]
    return own + [written[name] for name in free]


def _for_acting(bindings: list[Binding], at_hand: set[str]) -> list[Binding]:
    """The TD loss also needs the bootstrap, so that stays if its parts are `at_hand`."""
    training = {f"Agent.{name}" for name in (*TRAINING_PARTS, "target_period_updates")}
    if _parts_in([b for b in bindings if b.typed_name == "Agent.bootstrap"]) <= at_hand:
        training.remove("Agent.bootstrap")
    bindings = [b for b in bindings if b.typed_name not in (*training, identity.MEASURES)]
    used = {section.__name__ for section in parts.SECTIONS.values()}
    while unseen := _parts_in([b for b in bindings if b.selector in used]) - used:
        used |= unseen
    return [binding for binding in bindings if binding.selector in used]


def _parts_in(bindings: list[Binding]) -> set[str]:
    return {each.name for binding in bindings for each in syntax.references_in(binding.value)}


def _import(module: str, folder: RunFolder, record: dict[str, Any]) -> syntax.Import:
    """From the run's copy if that is in use, and else from where the run last found it."""
    home = record["attempts"][-1]["module_folders"].get(module, folder.path)
    return syntax.Import(module, module, Path(home), str(folder.record_path))
