"""Starting runs from loaded configurations."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from coherl import config
from coherl.config import notices
from coherl.config.building import Config
from coherl.errors import UserError
from coherl.gin_text.syntax import Binding, Statement
from coherl.runs import checkpoints
from coherl.runs.folder import Metrics, RunFolder
from coherl.training import code, inputs, packs, recorded
from coherl.training.run import Request


def configure(
    base_dir: Path,
    agent: str | None,
    files: Sequence[str],
    bindings: Sequence[str],
    values: Mapping[str, Any],
    *,
    allow_imports: bool = False,
    objects: Sequence[Statement] = (),
) -> Config:
    """As `config.load`. But where nothing says what to train, the run in `base_dir` supplies its own settings."""
    folder = RunFolder(base_dir)
    if allow_imports and (stored := _stored(folder)):
        code.use_copy(folder, stored)
    if folder.is_run() and not agent and not files:
        given = config.read(None, (), bindings, values)
        named = {statement.name for statement in given if isinstance(statement, Binding)}
        if not named & {"Environment.game", "Offline.data"}:
            given += objects
            own = recorded.config(folder, given, allow_imports=allow_imports)
            record, environment = folder.record(), own.settings.environment
            plays = not own.settings.is_offline or own.settings.evaluation.steps
            if plays or ":" in (environment.game or ""):
                recorded.import_game(environment, folder, record, allow_imports=allow_imports)
            typed = tuple(notices.typed(given))
            return dataclasses.replace(own, typed=typed, defaults=record["defaults"])
    return config.load(agent, files, bindings, values, objects)


def train(
    loaded: Config,
    base_dir: Path,
    on_iteration: Callable[[Metrics], object] | None = None,
    *,
    allow_imports: bool = False,
) -> list[Metrics]:
    """Checks the inputs, then starts or resumes the run in `base_dir`."""
    asked = request(loaded, base_dir, allow_imports=allow_imports)
    (outcome,) = packs.train([asked._replace(on_iteration=on_iteration)])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def train_together(runs: Sequence[tuple[Config, Path]]) -> list[list[Metrics] | Exception]:
    """Trains runs that have one `packs.pack_key` in one program. Returns each one's metrics, or its failure.

    What would stop all of them, such as unreadable data, may be raised instead.
    """
    # The sweep has checked what each run's data would import.
    return packs.train([request(loaded, folder, allow_imports=True) for loaded, folder in runs])


def request(loaded: Config, base_dir: Path, *, allow_imports: bool = False) -> Request:
    folder = RunFolder(base_dir)
    if stored := _stored(folder):
        if stored.get("is_export"):
            raise UserError(f"{base_dir} is an export, and cannot train. Give it as --init_from.")
        loaded = loaded.keeping(stored["defaults"])
    else:
        inputs.require_named_agent(loaded)
    checked = inputs.check(loaded, allow_imports=allow_imports)
    in_force, is_offline = checked.config, checked.settings.is_offline
    notices.warn_of_idle([notices.reasons(in_force, loaded.typed, is_offline=is_offline)])
    return Request(checked, folder)


def _stored(folder: RunFolder) -> Any:
    """The record of the run in `folder`, or None if it has not trained."""
    with contextlib.suppress(UserError):  # resuming reports a damaged record, for that run alone
        if checkpoints.kept(folder.checkpoints):
            return folder.whole_record()
    return None
