"""The states on which to probe a saved run."""

from typing import Any

from coherl import probe, settings
from coherl.agents import inspecting
from coherl.data import alignment, dataset, formats
from coherl.data.formats.source import Source
from coherl.errors import require
from coherl.play import collect
from coherl.replay import Dataset
from coherl.support.messages import log
from coherl.training import environments, probing
from coherl.training.saved import SavedRun


def choose(
    trained: SavedRun, source: Source | None, percent: float | None, count: int | None, layer: str
) -> probing.ProbeStates:
    """For each None, the run's own."""
    count = count or trained.settings.probe.states or settings.Probe.states
    units = inspecting.units(trained.settings.agent, trained.spec, layer)
    if source:
        source = environments.for_game(source, trained.settings.environment, trained.spec)
        return probing.choose_in(source, 100.0 if percent is None else percent, count, units)
    if trained.record:
        return _own_states(trained, trained.record, percent, count, units)
    require(percent is None, "--percent is a part of a dataset. Name one with --data.")
    return probing.choose(_own_play(trained, count, units), count, units)


def _own_states(
    trained: SavedRun, record: dict[str, Any], percent: float | None, count: int, units: int
) -> probing.ProbeStates:
    """The states that the run was probed on."""
    used = record["probe_dataset"] or record["dataset"]
    folder, own_percent = (
        (used["path"], used["percent"]) if used else (trained.folder.probe_states, 100.0)
    )
    require(
        formats.exists(folder),
        f"The run has no states to probe at {folder}. Name a dataset with --data.",
    )
    if not used:
        probing.require_own_play(trained.folder.probe_states, record.get("id"))
    source = environments.for_game(
        formats.open_source(folder), trained.settings.environment, trained.spec
    )
    share = own_percent if percent is None else percent
    if used and used == record["dataset"]:  # training has left it in the cache
        chosen = used.get("selection", {"rule": "rows", "seed": 0})
        source = alignment.as_recorded(source, used.get("rewards"))
        data = dataset.from_source(
            source, share, selection=chosen["rule"], selection_seed=chosen["seed"]
        )
        states = probing.choose(data, count, units)
    else:
        states = probing.choose_in(source, share, count, units)
    require(
        percent or not used or states.dataset.fingerprint == used["fingerprint"],
        f"The data in {folder} has changed since the run used it. To probe it all the same, name it with --data.",
    )
    return states


def _own_play(trained: SavedRun, count: int, units: int) -> Dataset:
    """Fresh play at the training epsilon, which is what the agent's replay last held."""
    probe.require_enough_states(count, units)
    log.info(
        "The probe will use states from this agent's own play. To compare agents, give all the same --data."
    )
    return collect.temporary(
        trained.environment(), count, 0, trained.policy(), trained.settings.online.epsilon
    )
