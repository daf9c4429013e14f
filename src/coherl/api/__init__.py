"""`coherl.train` and `coherl.load`. They import JAX when called, once they have set it up."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coherl.backend import jax_defaults
from coherl.gin_text import short_flags, syntax
from coherl.support import user_code

if TYPE_CHECKING:
    from coherl.training.trained import Run

AnyPath = str | os.PathLike[str]


def train(
    base_dir: AnyPath,
    *,
    agent: str | None = None,
    game: str | None = None,
    data: AnyPath | None = None,
    percent: float | None = None,
    selection: str | None = None,
    holdout: float | None = None,
    rom: AnyPath | None = None,
    alpha: float | None = None,
    seed: int | None = None,
    iterations: int | None = None,
    steps: int | None = None,
    num_envs: int | None = None,
    eval_steps: int | None = None,
    probe_states: int | None = None,
    probe_data: AnyPath | None = None,
    init_from: AnyPath | None = None,
    wandb: str | None = None,
    gin_files: AnyPath | Iterable[AnyPath] = (),
    gin_bindings: str | Iterable[str] = (),
    allow_imports: bool = False,
    measures: Iterable[Callable[["Run"], Any]] | None = None,
    on_iteration: Callable[[dict[str, Any]], object] | None = None,
    **parts: Any,
) -> "Run":
    """Trains an agent as `coherl train` does, and returns the run with its newest weights.

    The same call again resumes the run, and so does `base_dir` alone.
    A keyword that is None leaves its setting to the preset and the gin files.

    Args:
        base_dir: the run's folder.
        agent: a preset, such as "dqn_adam" or "iqn".
        game: an Atari game or a Gymnasium id. Offline, the data's by default.
        data: a dataset, which makes the run offline.
        percent: how much of the data to train on.
        selection: how that part is chosen; see docs/data.md.
        holdout: the share of the episodes to keep from training, and to measure the loss on.
        rom: the ROM to play in place of ale-py's, or a folder that has it.
        alpha: the penalty's weight, from 0 to 1.
        seed: of every random stream.
        iterations: how many the run has when it is finished.
        steps: agent steps in each iteration, or updates if the run is offline.
        eval_steps: agent steps in each evaluation. 0 turns it off.
        probe_states: how many states the probe measures. 0 turns it off.
        probe_data: a dataset to draw those states from.
        init_from: a run whose weights this one starts with.
        wandb: the Weights & Biases project to log to.
        gin_files: one or more files of settings, which override the preset.
        gin_bindings: one or more lines of gin, which override the files.
        allow_imports: lets it import the data's environment, or a resumed run's copy of the user's modules.
        measures: functions of a `Run`, each of which returns a dict of numbers to log at every iteration.
        on_iteration: is called with each new line of metrics, once that iteration is saved.
        **parts: objects for the agent's parts, by the names of its settings, such as `optimizer=`.

    Raises:
        UserError: for a mistake in the inputs, or if `base_dir` holds a run with other settings or code.
    """
    flags = {name: value for name, value in locals().items() if name in short_flags.SHORT_FLAGS}
    with _importing():
        from coherl import envs
        from coherl.backend import compiling
        from coherl.config import objects
        from coherl.training import launch, packs, recorded, saved
        from coherl.training.trained import Run, texts

        folder = Path(base_dir).expanduser()
        parts |= {} if measures is None else {"measures": measures}
        given = objects.statements(parts, recorded.text(folder))
        values = short_flags.values({name: objects.plain(value) for name, value in flags.items()})
        files, bindings = texts(gin_files), texts(gin_bindings)
        loaded = launch.configure(
            folder, agent, files, bindings, values, allow_imports=allow_imports, objects=given
        )
        if loaded.user_parts:  # they may read a value that has changed since they were traced
            compiling.forget()
        compiling.make_room(packs.pack_key(loaded.settings))
        launch.train(loaded, folder, on_iteration, allow_imports=allow_imports)
        opened = saved.open_run(folder, allow_imports=True, just_trained=loaded)
        # A run that did not evaluate has not imported its data's environment.
        may_import = allow_imports or envs.is_imported(opened.settings.environment)
        return Run(dataclasses.replace(opened, allow_imports=may_import))


def load(
    path: AnyPath,
    *,
    iteration: int | None = None,
    allow_imports: bool = False,
    rom: AnyPath | None = None,
    game: str | None = None,
    gin_files: AnyPath | Iterable[AnyPath] = (),
    gin_bindings: str | Iterable[str] = (),
    **parts: Any,
) -> "Run":
    """Opens a run, or a run or checkpoint of Dopamine's. It reads only the weights, and changes no file.

    Args:
        path: the run's folder, or Dopamine's checkpoint.
        iteration: the one whose weights to take. By default, the newest.
        allow_imports: lets it import the run's copy of the user's modules, and so run their code.
        rom: the ROM to evaluate on in place of the run's, or a folder that has it.
        game: for Dopamine's checkpoints, which hold no settings.
        gin_files: likewise, one or more files that they were trained with.
        gin_bindings: likewise, one or more lines of gin.
        **parts: any parts of the network that `train` was given as objects.

    Raises:
        UserError: if there are no such weights, or the network needs code that was not given or allowed.
    """
    with _importing():
        from coherl.backend import compiling
        from coherl.config import objects
        from coherl.report import dopamine
        from coherl.training import recorded, saved
        from coherl.training.trained import Run, texts

        if parts or allow_imports or gin_files or gin_bindings:  # any may bring a user's part
            compiling.forget()
        folder = Path(path).expanduser()
        opened = saved.open_run(
            folder,
            objects.plain(iteration),
            allow_imports=allow_imports,
            game=game,
            rom=os.fspath(rom) if rom else None,
            gin=syntax.read(texts(gin_files), texts(gin_bindings)),
            objects=objects.statements(parts, recorded.text(folder)),
        )
        compiling.make_room((opened.settings.agent, opened.spec))
        return Run(opened, None if opened.record else lambda: dopamine.lines_beside(folder))


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Sets JAX up before its import, and has the call see the user's code as it now is."""
    jax_defaults.apply()
    os.environ.update(jax_defaults.card_share())
    from coherl.config import building

    building.forget_parts()
    with user_code.scope():
        yield
