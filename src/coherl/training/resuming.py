"""A run's record in run.json, and holding a resumed run to the settings and data that it was started with."""

import dataclasses
from typing import Any

from coherl.batch import Spec
from coherl.data.formats.source import Source, stamp
from coherl.envs import roms
from coherl.errors import UserError, require
from coherl.learners import devices
from coherl.replay import Dataset
from coherl.runs import checkpoints, identity
from coherl.runs.folder import RunFolder
from coherl.support.messages import log
from coherl.training import code
from coherl.training.inputs import Inputs

Record = dict[str, Any]
_NEW = "choose a new --base_dir"


def earlier_record(folder: RunFolder, inputs: Inputs) -> Record | None:
    """The folder's run.json, if the run has anything to resume. Refuses one with other settings or code."""
    settings, path = inputs.settings, folder.path
    if not checkpoints.kept(folder.checkpoints):
        require(not folder.metrics(), f"{path} has lost its checkpoints. Remove it, or {_NEW}.")
        written = {
            folder.weights: settings.run.keep_weights_every,
            folder.experience: settings.online.log_experience and not settings.is_offline,
            folder.probe_states: settings.probes_play,
        }
        for part, is_written in written.items():
            # In a folder that is not yet a run, whatever has such a name is the user's.
            if is_written and part.exists() and not folder.is_run():
                raise UserError(f"The run would overwrite {part}. Move it, or {_NEW}.")
        return None  # so it may start over with other settings
    earlier = folder.whole_record()
    advice = f"Give only --base_dir to resume it with its own settings, or {_NEW}."
    if (earlier["mode"] == "offline") != settings.is_offline:
        raise UserError(f"{path} holds an {earlier['mode']} run, which --data decides.\n{advice}")
    was, now = identity.fixed(earlier["settings"]), identity.fixed(inputs.config.bindings())
    if changes := identity.in_words(identity.differences(was, now)):
        raise UserError(f"{path} holds a run with other settings: {changes}.\n{advice}")
    code.require_as_recorded(inputs.code, earlier["code"], folder)
    return earlier


def describe(inputs: Inputs, dataset: Dataset | None, probed: Dataset | None) -> Record:
    settings, game = inputs.settings, inputs.settings.environment.game
    probe_source = f"{settings.probe.play} play" if settings.probes_play else "dataset"
    return {
        "mode": "offline" if settings.is_offline else "online",
        "game": game,
        "spec": dataclasses.asdict(inputs.spec),
        "spaces": inputs.spaces,
        "rom_md5": roms.md5(game, settings.environment.rom),
        "dataset": _data_record(dataset, inputs.data),
        "probe_dataset": _data_record(probed, inputs.probe_data or inputs.data),
        "probe_source": probe_source if settings.probe.states else None,
        "settings": inputs.config.bindings(),
        "defaults": inputs.config.defaults,
    }


def with_attempt(
    earlier: Record | None, inputs: Inputs, iteration: int, device: devices.Device, label: str
) -> Record:
    """The record's entries for a start at `iteration`. Says where it trains, and what has changed."""
    changes = identity.differences(earlier["settings"], inputs.config.bindings()) if earlier else {}
    before = earlier["attempts"] if earlier else []
    checksums, folders = code.checksums(inputs.code.sources), inputs.code.folders()
    now = identity.new_start(iteration, devices.as_record(device), checksums, folders, changes)
    log.info(f"{label}Training on {devices.in_words(device)}.")
    if device.platform == "cpu" and (warning := devices.idle_gpu_warning()):
        log.warning(warning)
    for change in identity.changes_between(before[-1], now) if before else ():
        log.warning(f"{label}from iteration {iteration} on, {change}.")
    first = {key: [*before, now][0][key] for key in ("versions", "device")}
    # A resumed run keeps its label, whatever presets there are by now.
    preset = earlier["preset"] if earlier else inputs.config.preset()
    return first | {"preset": preset, "code": inputs.code.record(), "attempts": [*before, now]}


def may_have_other_data(earlier: Record, inputs: Inputs) -> bool:
    """Whether the data has moved, or its files have been touched. It reads none of them."""
    bindings = inputs.config.bindings()
    sources = {"dataset": inputs.data, "probe_dataset": inputs.probe_data}
    return any(earlier["settings"][name] != bindings[name] for name in identity.DATA_PATHS) or any(
        source and (earlier[name] or {}).get("stamp") != stamp(source)
        for name, source in sources.items()
    )


def require_same_inputs(before: Record, now: Record, folder: RunFolder) -> None:
    for name in ("dataset", "probe_dataset"):
        was, is_now = (record[name] or {"path": "its own play"} for record in (before, now))
        require(
            was.get("fingerprint") == is_now.get("fingerprint"),
            f"{folder.path} used {was.get('path')}, and {is_now['path']} now holds other data. Restore it, or {_NEW}.",
        )
    first, spec = Spec(**before["spec"]), Spec(**now["spec"])
    require(first == spec, f"{folder.path} was started on {first}, and now has {spec}.")
    has_played = before["mode"] == "online" or before["settings"]["Evaluation.steps"] != "0"
    if has_played and before["rom_md5"] != now["rom_md5"]:
        raise UserError(f"{folder.path} was started with another ROM of {now['game']}.")


def _data_record(dataset: Dataset | None, source: Source | None) -> Record | None:
    if dataset is None:
        return None
    if source is None:
        return dataset.record() | {"path": "random play", "rom_md5": None}
    return dataset.record() | {"stamp": stamp(source), "rom_md5": source.rom_md5}
