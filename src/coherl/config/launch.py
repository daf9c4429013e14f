"""Starting runs from loaded configurations."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from coherl.config.building import Config
from coherl.errors import require
from coherl.loops import inputs, training
from coherl.loops.run import Request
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
    return training.train(jobs)


def job(config: Config, base_dir: Path) -> Request:
    checked = inputs.check(config.settings)
    in_force = dataclasses.replace(config, settings=checked.settings)
    return Request(checked, RunFolder(base_dir), in_force.bindings(), in_force.text())
