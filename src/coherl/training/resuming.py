"""A run's record in run.json, and holding a resumed run to the settings and data that it was started with."""

import dataclasses
import secrets
from typing import Any

from coherl.batch import Spec
from coherl.data.formats.source import Source, stamp
from coherl.envs import roms
from coherl.errors import require
from coherl.learners import devices
from coherl.replay import Dataset
from coherl.runs import attempts, checkpoints, identity
from coherl.runs.folder import RunFolder
from coherl.settings import Settings
from coherl.support.messages import log
from coherl.training import code
from coherl.training.inputs import Inputs

Record = dict[str, Any]


def earlier_record(
    folder: RunFolder, settings: Settings, bindings: identity.Bindings
) -> Record | None:
    """The folder's run.json, if the run has anything to resume. Refuses one with other settings."""
    if not checkpoints.kept(folder.checkpoints):
        require(
            not folder.metrics(),
            f"{folder.path} has lost its checkpoints, and starting over would erase its metrics. Choose a new "
            "--base_dir, or remove the folder.",
        )
        _require_nothing_to_overwrite(folder, settings)
        # It has nothing to be inconsistent with, so it may start over with other settings.
        return None
    earlier = folder.whole_record()
    was_offline = earlier["mode"] == "offline"
    require(
        settings.is_offline or not was_offline,
        f"{folder.path} holds an offline run on {earlier['settings']['Offline.data']}, and this command has no "
        f"--data.\nAdd it, or resume the run with its own settings: coherl train --base_dir {folder.path}",
    )
    require(
        was_offline or not settings.is_offline,
        f"{folder.path} holds an online run, and --data makes a run offline. Drop it, or choose a new --base_dir.",
    )
    changed = identity.differences(identity.fixed(earlier["settings"]), identity.fixed(bindings))
    require(
        not changed,
        f"{folder.path} holds a run with other settings: {identity.in_words(changed)}.\n"
        "Give only --base_dir to resume it with its own settings, or choose a new --base_dir.",
    )
    return earlier


def run_id(earlier: Record | None) -> str | None:
    """What marks a run's files as its own."""
    return earlier["id"] if earlier else secrets.token_hex(8)


def describe(
    inputs: Inputs, dataset: Dataset | None, probed: Dataset | None, bindings: identity.Bindings
) -> Record:
    settings = inputs.settings
    game = settings.environment.game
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
        "settings": bindings,
        "defaults": inputs.config.defaults,
    }


def with_attempt(
    earlier: Record | None,
    described: Record,
    own_code: code.Code,
    run_id: str | None,
    iteration: int,
    device: devices.Device,
    label: str,
) -> Record:
    """The whole record of a run that starts or resumes at `iteration`. Says where, and what has changed."""
    bindings = described["settings"]
    changes = identity.differences(earlier["settings"], bindings) if earlier else {}
    before = earlier["attempts"] if earlier else []
    checksums = code.checksums(own_code.sources)
    now = attempts.begin(
        iteration, devices.as_record(device), checksums, own_code.folders(), changes
    )
    log.info(f"{label}Training on {devices.in_words(device)}.")
    if device.platform == "cpu" and (warning := devices.idle_gpu_warning()):
        log.warning(warning)
    for notice in attempts.notices(before[-1], now) if before else ():
        log.warning(
            f"{label}from iteration {iteration} on, {notice}. run.json keeps each start's details."
        )
    first = [*before, now][0]
    origin = {"id": run_id, "versions": first["versions"], "device": first["device"]}
    return origin | described | {"code": own_code.record(), "attempts": [*before, now]}


def may_have_other_data(earlier: Record, inputs: Inputs, bindings: identity.Bindings) -> bool:
    """Whether the data has moved, or its files have been touched. It reads none of them."""
    if any(earlier["settings"][name] != bindings[name] for name in identity.DATA_PATHS):
        return True
    sources = {"dataset": inputs.data, "probe_dataset": inputs.probe_data}
    return any(
        source and (earlier[name] or {}).get("stamp") != stamp(source)
        for name, source in sources.items()
    )


def require_same_inputs(before: Record, now: Record, folder: RunFolder) -> None:
    for name, what in (("dataset", "data"), ("probe_dataset", "probe's data")):
        was, is_now = before[name] or {}, now[name] or {}
        own_play = "the run's own play"
        require(
            was.get("fingerprint") == is_now.get("fingerprint"),
            f"{folder.path} holds a run whose {what} was {was.get('path', own_play)}, and "
            f"{is_now.get('path', own_play)} now holds other data.\nGive the same data, or choose a new --base_dir.",
        )
    require(
        Spec(**before["spec"]) == Spec(**now["spec"]),
        f"{folder.path} was started on {Spec(**before['spec'])}, and now has {Spec(**now['spec'])}.",
    )
    has_not_played = before["mode"] == "offline" and before["settings"]["Evaluation.steps"] == "0"
    require(
        has_not_played or before["rom_md5"] == now["rom_md5"],
        f"{folder.path} was started with another ROM of {now['game']}.",
    )


def _data_record(dataset: Dataset | None, source: Source | None) -> Record | None:
    if dataset is None:
        return None
    if source is None:
        return dataset.record() | {"path": "random play", "rom_md5": None}
    return dataset.record() | {"stamp": stamp(source), "rom_md5": source.rom_md5}


def _require_nothing_to_overwrite(folder: RunFolder, settings: Settings) -> None:
    """In a folder that is not yet a run, whatever has the name of one of its parts is the user's."""
    if folder.is_run():
        return
    is_online = not settings.is_offline
    written = {
        folder.weights: settings.run.keep_weights_every,
        folder.experience: is_online and settings.online.log_experience,
        folder.probe_states: settings.probes_play,
    }
    for path, is_written in written.items():
        require(
            not (is_written and path.exists()),
            f"The run would overwrite {path}. Move it, or choose a new --base_dir.",
        )
