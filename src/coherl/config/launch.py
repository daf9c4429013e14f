"""Starting runs from loaded configurations."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from coherl import progress
from coherl.batch import Spec
from coherl.config import notices
from coherl.config.building import Config
from coherl.errors import require
from coherl.loops import inputs, training
from coherl.loops.run import Job
from coherl.runs import checkpoints
from coherl.runs.folder import Metrics, RunFolder


def train(config: Config, base_dir: Path) -> list[Metrics]:
    """Checks the inputs, then starts or resumes the run in `base_dir`."""
    (outcome,) = train_together([(config, base_dir)])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def train_together(runs: Sequence[tuple[Config, Path]]) -> list[list[Metrics] | Exception]:
    """Trains runs that have one `training.pack_key` in one program. Returns each one's metrics, or its failure.

    What would stop all of them, such as unreadable data, may be raised instead.
    """
    jobs = [job(config, base_dir) for config, base_dir in runs]
    require(
        len({training.pack_key(each.inputs.settings) for each in jobs}) == 1,
        "Runs that train together may differ only in the settings of Run, such as the seed and alpha.",
    )
    # A run that the first release began may see its environment in another layout than a new run does.
    outcomes: dict[RunFolder, list[Metrics] | UserError] = {}
    for spec in dict.fromkeys(each.inputs.spec for each in jobs):
        alike = [each for each in jobs if each.inputs.spec == spec]
        outcomes.update(zip([each.folder for each in alike], training.train(alike), strict=True))
    return [outcomes[each.folder] for each in jobs]


def job(config: Config, base_dir: Path) -> Job:
    folder = RunFolder(base_dir)
    checked = inputs.check(config.settings, torso_for=config.default_torso, begun_with=_begun_with(folder))
    in_force = dataclasses.replace(config, settings=checked.settings)
    idle = notices.reasons(in_force, config.typed, is_offline=checked.settings.is_offline)
    for notice in (*checked.notices, *notices.of_idle([idle])):
        progress.say(notice)
    return Job(checked, folder, in_force.bindings(), in_force.text())


def _begun_with(folder: RunFolder) -> Spec | None:
    """The shapes that the run in `folder` has trained on, if it has trained."""
    with contextlib.suppress(UserError, KeyError, TypeError):  # resuming reports a damaged record, for that run alone
        if checkpoints.kept(folder.checkpoints):
            return Spec(**folder.record()["spec"])
    return None
