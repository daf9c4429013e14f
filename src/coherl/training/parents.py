"""Starting a run from the weights of another, its parent."""

from pathlib import Path
from typing import Any, NamedTuple

import jax

from coherl.agents import Params, core
from coherl.agents.definition import ACTING_PARTS, LOSS_PARAMS
from coherl.batch import Spec
from coherl.config import parts
from coherl.config.building import Config
from coherl.dopamine import checkpoints as dopamine_checkpoints
from coherl.errors import UserError, require
from coherl.gin_text.syntax import from_text, references_in
from coherl.runs import checkpoints, identity
from coherl.runs.folder import RunFolder
from coherl.training import from_dopamine


class Parent(NamedTuple):
    params: Params  # the network's variables
    record: dict[str, Any]  # for the child's run.json


def read(config: Config, spec: Spec) -> Parent:
    """The newest weights of `Run.init_from`, our run or Dopamine's. It imports nothing that the run names."""
    path, agent = str(config.settings.run.init_from), config.settings.agent
    folder = RunFolder(Path(path))
    if not folder.is_run() and dopamine_checkpoints.recognize(folder.path):
        theirs = dopamine_checkpoints.read(folder.path)
        stored = checkpoints.by_name({"params": theirs.layers})
        record: dict[str, Any] = {"path": path, "iteration": theirs.iteration}
    else:
        require(folder.is_run(), f"--init_from {path} is not a run. Name the --base_dir of one.")
        own = folder.whole_record()
        newest = checkpoints.newest(folder.checkpoints, own["id"], arrays_only=True)
        if newest is None:
            raise UserError(f"--init_from {path} has no checkpoint yet.")
        stored = {
            name.removeprefix("params/"): array
            for name, array in newest.stored().items()
            if name.startswith("params/") and not name.startswith(f"params/{LOSS_PARAMS}/")
        }
        kept = ("id", "mode", "game", "preset", "settings", "code", "parent")
        record = {"path": path, "iteration": newest.iteration} | {key: own.get(key) for key in kept}
    like = core.network_shapes(agent, spec).params
    wanted = checkpoints.by_name(like)
    for name in sorted(wanted.keys() | stored.keys()):
        there, here = (list(a[name].shape) if name in a else "absent" for a in (stored, wanted))
        if there != here:
            raise UserError(f"{path} does not fit: {name} is {there} there, and {here} here.")
    if record.get("settings"):
        _require_same_outputs(path, record["settings"], config)
    else:
        from_dopamine.require_fit_as_parent(theirs, config)
    params = jax.tree.unflatten(jax.tree.structure(like), [stored[name] for name in wanted])
    return Parent(params, record)


def _require_same_outputs(path: str, parents: identity.Bindings, config: Config) -> None:
    """Weights of the right shapes may still give other Q-values, as on another support."""
    ours, theirs = _meaning(config.bindings()), _meaning(parents)
    # A subclass that keeps its base's `q_values` only learns in another way.
    base: Any = parts.BUILT_IN.get(from_text(parents["Agent.head"]).name)
    head: Any = type(config.settings.agent.head)
    if base and getattr(head, "q_values", None) is base.q_values:
        ours = {name: ours.get(name, "unset") for name in theirs}
        ours["Agent.head"] = theirs["Agent.head"]
    if changes := identity.in_words(identity.differences(theirs, ours)):
        raise UserError(f"The weights of --init_from {path} would give other Q-values: {changes}.")


def _meaning(settings: identity.Bindings) -> identity.Bindings:
    """What turns weights into Q-values. Of coherl's own parts, all settings but a support show in the shapes."""
    found = {f"Agent.{name}": settings[f"Agent.{name}"] for name in ACTING_PARTS}
    used = {part.name for text in found.values() for part in references_in(from_text(text))}
    for name, text in settings.items():
        part, _, parameter = name.rpartition(".")
        if part in used and parameter in ("v_min", "v_max"):
            found[parameter] = text
        elif part in used and part not in parts.BUILT_IN:
            found[name] = text
    return found
