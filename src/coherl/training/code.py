"""The user's code that a run trains with: its checksums, and the copy that the run keeps."""

import contextlib
import dataclasses
import functools
import hashlib
import sys
from typing import Any, NamedTuple

from coherl import envs
from coherl.config import digests, objects, parts
from coherl.config.building import Config
from coherl.data.formats.source import Source
from coherl.errors import UserError
from coherl.runs import identity
from coherl.runs.folder import RunFolder
from coherl.runs.identity import Checksums
from coherl.settings import Environment
from coherl.support import user_code
from coherl.support.messages import log
from coherl.support.user_code import Sources

_AS_WRITTEN = "as written"  # in place of a digest, for a part that is just what its files say


class Code(NamedTuple):
    parts: dict[str, Checksums]  # by gin name
    environment: dict[str, Checksums]  # by each module that defines or registers it
    sources: Sources  # to copy

    def record(self) -> dict[str, Any]:
        return {"parts": self.parts, "environment": self.environment, "is_copied": True}

    def folders(self) -> dict[str, str]:
        """Where each module was written."""
        return {name: str(source.home) for name, source in self.sources.items()}


def of(config: Config) -> Code:
    """Take it before the parts are traced, which may change the values that they read."""
    code = Code({}, {}, {})
    for module in config.bound.modules.values():
        code.sources.update(user_code.as_imported(module.__name__))
    measures = identity.parts_of_measures(config.bindings()) if config.user_parts else ()
    for maker in dict.fromkeys(made.maker for made in config.user_parts):
        if parts.gin_name(maker) in measures:
            continue  # so that one which fails can be mended, and the run resumed
        if maker.__module__ == objects.UNNAMED or not digests.is_users(maker):
            continue  # its name tells all
        name, sources = parts.gin_name(maker), user_code.as_imported(maker.__module__)
        if sources and _is_as_written(maker, sources):
            code.parts[name] = checksums(sources) | {name: _AS_WRITTEN}
            code.sources.update(sources)
        else:
            code.parts[name] = {name: digests.of(maker)}
    for name in _modules_of(config.settings.environment):
        sources = user_code.as_imported(name)  # none if it is installed, but its name is needed
        code.environment[name] = checksums(sources)
        code.sources.update(sources)
    return code


def import_environment(environment: Environment, data: Source | None) -> None:
    """Gymnasium would go on with the module that it has, whatever has become of the file."""
    typed = (environment.game or "").rpartition(":")[0]
    if data and environment.game in (None, data.game):  # then it is not the user's own word
        environment, typed = dataclasses.replace(environment, game=data.game), ""
    for module in filter(None, [typed, *_modules_of(environment)]):
        try:
            if user_code.find(module):
                user_code.load(module)
        except (ImportError, SyntaxError) as error:
            raise UserError(f"Cannot load {environment.game}: {error}.") from error


def checksums(sources: Sources) -> Checksums:
    return {name: hashlib.sha256(source.text).hexdigest() for name, source in sources.items()}


def use_copy(folder: RunFolder, record: dict[str, Any]) -> None:
    """Imports then run the folder's code, so the user must have allowed it."""
    homes = record["attempts"][-1]["module_folders"]
    user_code.use_copy(user_code.read_copy(folder.saved_code, homes))


def require_as_recorded(now: Code, before: dict[str, Any], folder: RunFolder) -> None:
    """`before` is the "code" that is on record for the run in `folder`."""
    changed = identity.changed_code(before, now.record())
    path, names = folder.path, ", ".join(changed)
    if edited := ", ".join(name for name in changed if name in now.parts):
        raise UserError(f"{path} was trained with another {edited}. Pass it as it was then.")
    if changed and before["is_copied"]:
        fix = "To use its copy, add --allow_imports, or else choose a new --base_dir."
        raise UserError(f"{path} has other code in {names}. {fix}")
    if changed:
        log.warning(f"your code has changed (in {names}), and {path} has no copy of its own.")


def is_loaded(recorded: dict[str, Any]) -> bool:
    """Whether this process has the modules of a recorded environment, as they were then."""
    if not all(map(user_code.is_imported, recorded["environment"])):
        return False
    now = {name: checksums(user_code.as_imported(name)) for name in recorded["environment"]}
    return not identity.changed_code(recorded, Code({}, now, {}).record())


def _modules_of(environment: Environment) -> list[str]:
    """Those that are imported: a dataset may name others, which must not even be looked for."""
    game = environment.game or ""
    named = [game.rpartition(":")[0], user_code.registered_by.get(game, "")]
    found = [*(name for name in named if name in sys.modules), *envs.users_modules(environment)]
    return list(dict.fromkeys(found))


def _is_as_written(maker: parts.Maker, sources: Sources) -> bool:
    """The caller may have set a global of its module, or edited the file without reloading it."""
    module = maker.__module__
    if user_code.is_fresh(module) and getattr(sys.modules.get(module), maker.__name__, 0) is maker:
        return True
    return digests.of(maker) == _digest_as_written(module, maker.__name__, tuple(sources.items()))


@functools.lru_cache(64)
def _digest_as_written(module: str, name: str, sources: tuple[tuple[str, Any], ...]) -> Any:
    with contextlib.suppress(Exception), user_code.scope():  # the file may be half edited
        user_code.use_copy({n: dataclasses.replace(s, is_copy=True) for n, s in sources})
        return digests.of(getattr(user_code.load(module), name))
    return None
