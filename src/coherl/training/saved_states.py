"""The states on which to probe a saved run."""

from typing import Any

from coherl import settings
from coherl.agents import inspecting
from coherl.data import alignment, dataset, formats
from coherl.data.formats.source import Source
from coherl.errors import require
from coherl.training import environments, played_states, probing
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
    # An export has neither the run's data nor its states.
    record = None if trained.record and trained.record.get("is_export") else trained.record
    if record and record["probe_source"] == "own play":
        return played_states.kept(trained.folder, record["id"], "own", count, units, percent or 100)
    if record and (record["dataset"] or record["probe_source"] == "dataset"):
        return _of_its_data(trained, record, percent, count, units)
    require(percent is None, "--percent is a part of a dataset. Name one with --data.")
    if record and count == trained.settings.probe.states and trained.folder.probe_states.exists():
        return played_states.kept(trained.folder, record["id"], "random", count, units)
    return played_states.of_random_play(trained.environment(), count, units)


def _of_its_data(
    trained: SavedRun, record: dict[str, Any], percent: float | None, count: int, units: int
) -> probing.ProbeStates:
    used = record["probe_dataset"] or record["dataset"]
    folder = used["path"]
    require(formats.exists(folder), f"The run has no states to probe at {folder}. Give --data.")
    environment = trained.settings.environment
    source = environments.for_game(formats.open_source(folder), environment, trained.spec)
    share = used["percent"] if percent is None else percent
    if used == record["dataset"]:  # training has left it in the cache
        offline, source = trained.settings.offline, alignment.as_recorded(source, used["rewards"])
        rule, seed = offline.selection, offline.selection_seed
        data = dataset.from_source(source, share, selection=rule, selection_seed=seed)
        states = probing.choose(data, count, units)
    else:
        states = probing.choose_in(source, share, count, units)
    is_same = percent or states.dataset.fingerprint == used["fingerprint"]
    require(is_same, f"{folder} has changed since the run used it. Name the data with --data.")
    return states
