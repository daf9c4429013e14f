"""Starting a run from a loaded configuration."""

import dataclasses
from pathlib import Path

from coherl.config.building import Config
from coherl.loops import inputs, training
from coherl.runs.folder import Metrics, RunFolder


def train(config: Config, base_dir: Path) -> list[Metrics]:
    """Checks the inputs, then starts or resumes the run in `base_dir`."""
    checked = inputs.check(config.settings)
    in_force = dataclasses.replace(config, settings=checked.settings)
    return training.train(checked, RunFolder(base_dir), in_force.bindings(), in_force.text())
