"""`coherl.train` and `coherl.load`. They import JAX when called, once they have set it up."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coherl.backend import jax_defaults
from coherl.gin_text import short_flags, syntax

if TYPE_CHECKING:
    from coherl.api.run import Run

AnyPath = str | os.PathLike[str]


def train(
    base_dir: AnyPath,
    *,
    agent: str | None = None,
    game: str | None = None,
    data: AnyPath | None = None,
    percent: float | None = None,
    selection: str | None = None,
    rom: AnyPath | None = None,
    alpha: float | None = None,
    seed: int | None = None,
    iterations: int | None = None,
    steps: int | None = None,
    eval_steps: int | None = None,
    probe_states: int | None = None,
    probe_data: AnyPath | None = None,
    init_from: AnyPath | None = None,
    wandb: str | None = None,
    gin_files: AnyPath | Iterable[AnyPath] = (),
    gin_bindings: str | Iterable[str] = (),
    allow_imports: bool = False,
    on_iteration: Callable[[dict[str, Any]], object] | None = None,
    **parts: Any,
) -> "Run":
    """Does what `coherl train` does with the flags of these names, and returns the trained run.

    The same call again resumes the run, and so does `base_dir` alone. A mistake raises `UserError`.

    Args:
        on_iteration: is called with each new line of metrics, once that iteration is saved.
        parts: objects for the agent's parts, by the names of its settings, such as `optimizer=`.
    """
    flags = {name: value for name, value in locals().items() if name in short_flags.SHORT_FLAGS}
    _set_up_jax()
    from coherl.api.run import Run
    from coherl.config import objects
    from coherl.training import launch, saved

    folder = Path(base_dir).expanduser()
    given = objects.statements(parts)
    values = short_flags.values({name: objects.plain(value) for name, value in flags.items()})
    loaded = launch.configure(
        folder,
        agent,
        _texts(gin_files),
        _texts(gin_bindings),
        values,
        allow_imports=allow_imports,
        objects=given,
    )
    launch.train(loaded, folder, on_iteration)
    return Run(saved.open_run(folder, allow_imports=True, objects=given))


def load(
    path: AnyPath,
    *,
    iteration: int | None = None,
    allow_imports: bool = False,
    game: str | None = None,
    gin_files: AnyPath | Iterable[AnyPath] = (),
    gin_bindings: str | Iterable[str] = (),
    **parts: Any,
) -> "Run":
    """Opens a run, or a run or checkpoint of Dopamine's, with its weights after `iteration` or the newest.

    Args:
        allow_imports: lets it import the modules of the user's own parts.
        game: for Dopamine's checkpoints, which hold no settings. So are the gin files and bindings.
        parts: any parts of the network that `train` was given as objects.
    """
    _set_up_jax()
    from coherl.api.run import Run
    from coherl.config import objects
    from coherl.training import saved

    return Run(
        saved.open_run(
            Path(path),
            objects.plain(iteration),
            allow_imports=allow_imports,
            game=game,
            gin=syntax.read(_texts(gin_files), _texts(gin_bindings)),
            objects=objects.statements(parts),
        )
    )


def _set_up_jax() -> None:
    jax_defaults.apply()
    os.environ.update(jax_defaults.card_share())


def _texts(given: AnyPath | Iterable[AnyPath]) -> list[str]:
    several = [given] if isinstance(given, str | os.PathLike) else given
    return [os.fspath(each) for each in several]
