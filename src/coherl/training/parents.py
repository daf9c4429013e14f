"""Starting a run from the weights of another, its parent."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from coherl.agents import core
from coherl.agents.definition import LOSS_PARAMS
from coherl.batch import Spec
from coherl.dopamine import checkpoints as dopamine_checkpoints
from coherl.errors import UserError, require
from coherl.runs import checkpoints
from coherl.runs.folder import RunFolder


@dataclass(frozen=True)
class Parent:
    params: core.Params  # the network's variables
    record: dict[str, Any]  # for the child's run.json


def read(path: str, agent: core.Agent, spec: Spec) -> Parent:
    """The newest weights of a run, ours or Dopamine's. It imports nothing that the run names."""
    folder = RunFolder(Path(path))
    if not folder.is_run() and dopamine_checkpoints.recognize(folder.path):
        theirs = dopamine_checkpoints.read(folder.path)
        stored = checkpoints.by_name({"params": theirs.layers})
        record: dict[str, Any] = {"path": path, "iteration": theirs.iteration}
    else:
        require(folder.is_run(), f"--init_from {path} is not a run. Name the --base_dir of one.")
        own = folder.whole_record()
        newest = checkpoints.newest(folder.checkpoints, own.get("id"), arrays_only=True)
        if newest is None:
            raise UserError(
                f"--init_from {path} has no checkpoint yet. Let it finish an iteration."
            )
        stored = {
            name.removeprefix("params/"): array
            for name, array in newest.stored().items()
            if name.startswith("params/") and not name.startswith(f"params/{LOSS_PARAMS}/")
        }
        kept = ("id", "mode", "game", "preset", "settings", "parent")
        record = {"path": path, "iteration": newest.iteration} | {key: own.get(key) for key in kept}
    like = core.network_shapes(agent, spec).params
    wanted = checkpoints.by_name(like)
    for name in sorted(wanted.keys() | stored.keys()):
        there, here = (_in_words(arrays.get(name)) for arrays in (stored, wanted))
        require(
            there == here,
            f"--init_from {path} has another network: {name} is {there} there, and {here} here.\n"
            "Give this run the same --agent, game and network as that one.",
        )
    params = jax.tree.unflatten(jax.tree.structure(like), [stored[name] for name in wanted])
    return Parent(params, record)


def _in_words(array: np.ndarray | None) -> str:
    return "absent" if array is None else str(list(array.shape))
