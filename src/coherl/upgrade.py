"""Reading what earlier releases stored. No other file knows that there were any.

Each kind of file has a format version, and a migration from each version to the next. They run as a file is read,
so the file stays as it is until coherl next writes it. When a file's content changes, add a migration, which raises
its version, and add that release's folder to tests/fixtures/released.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coherl import games
from coherl.errors import UserError
from coherl.gin_text.syntax import from_text, references_in
from coherl.support import files

Content = dict[str, Any]  # of a JSON file
Bindings = dict[str, str]  # gin names, and their values as gin text


@dataclass(frozen=True)
class Format:
    # The first takes version 1 to version 2. Each also gets the file's path.
    migrations: tuple[Callable[[Content, Path], Content], ...] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def read(self, path: Path) -> Content:
        """The file as this release would have written it. Refuses one from a later release."""
        content = files.read_versioned(path, self.version)
        upgraded = self.migrated(content, content["format_version"], path)
        return upgraded | {"format_version": self.version}

    def write(self, path: Path, content: Content) -> None:
        files.write_json(path, {"format_version": 0, **content} | {"format_version": self.version})

    def migrated(self, content: Content, version: int, path: Path) -> Content:
        try:
            for migrate in self.migrations[version - 1 :]:
                content = migrate(content, path)
        except (AttributeError, LookupError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
        return content


# Version 1 is that of releases cccc799 and d1cebcb. The second wrote more, so these fill in only what is missing.

# Each setting that a run of version 1 may lack, with the value that behaves as that run did.
ADDED_IN_2: Bindings = {
    "Run.allow_missing_shards": "False",
    "Run.keep_final_replay": "True",
    "Run.require_gpu": "None",
    "Run.init_from": "None",
    "Run.wandb": "None",
    "Environment.noop_frames": "0",
    "Environment.full_action_set": "False",
    "Environment.max_pool": "True",
    "Environment.env_spec": "None",
    "Environment.layout": "'auto'",
    "Agent.activation": "None",
    "Agent.dense_layer": "None",
    "Agent.feature_layer": "None",
    "Agent.output_layer": "None",
    "Agent.losses": "()",
    "Agent.alpha_schedule": "None",
    "Agent.bootstrap": "None",
    "Agent.augmentation": "None",
    "Agent.hooks": "()",
    "Offline.align_rewards": "False",
    "Online.exact_steps": "False",
    "Online.terminal_on_life_loss": "False",
    "Online.updates_per_period": "1",
    "Online.importance_weights": "True",
    "Probe.layers": "()",
}


def _defaults_of_1(settings: Bindings) -> Bindings:
    """The settings that today's defaults might give other values, at the values that the run has."""
    names = ["Environment.rom"]
    if not games.find(str(from_text(settings["Environment.game"]))):
        names += ["Agent.clip_rewards", "RandomShift.pad_pixels", "Environment.layout"]
        for head in references_in(from_text(settings["Agent.head"])):
            names += [f"{head.name}.v_min", f"{head.name}.v_max"]
    if settings["Offline.data"] != "None":
        rules = [
            "sticky",
            "noop_frames",
            "full_action_set",
            "max_episode_steps",
            "max_pool",
            "env_spec",
        ]
        names += ["Offline.align_rewards", *(f"Environment.{rule}" for rule in rules)]
        if settings["Run.iterations"] == "200":  # as alpha_sweep.gin had it
            names.append("Run.iterations")
    return {name: settings[name] for name in names if name in settings}


def _layout_of_1(spec: Content) -> str:
    """The layout in which frames of these shapes were made.

    cccc799 left channels first, and flattened a Dict's pixels unscaled. Both releases took a uint8 board for pixels.
    """
    shape = spec["frame_shape"]
    has_channels_first = len(shape) in (3, 4) and shape[0] < min(shape[1:3])
    return "as_given" if len(shape) == 1 or has_channels_first else "pixels"


def _with_settings_of_2(content: Content, layout_text: str) -> Content:
    settings = ADDED_IN_2 | {"Environment.layout": layout_text} | content["settings"]
    return content | {"settings": settings, "defaults": _defaults_of_1(settings)}


def _run_from_1(record: Content, path: Path) -> Content:
    layout = "auto" if games.find(record["game"]) else _layout_of_1(record["spec"])
    record = {"id": None, "preset": None, "spaces": None} | _with_settings_of_2(
        record, repr(layout)
    )
    for used in filter(None, (record["dataset"], record["probe_dataset"])):
        is_public = used.get("format") in ("dqn-replay", "rl-unplugged", "tfds")
        used["rom_md5"] = games.public_rom_md5(record["game"]) if is_public else None
    # cccc799 kept only the versions and the device of the last start.
    only_start = {"versions": record.get("versions", {}), "device": record.get("device", {})}
    record.setdefault("attempts", [only_start])
    ancestor = record
    while (ancestor := ancestor.get("parent") or {}).get("settings"):
        ancestor["settings"] = ADDED_IN_2 | ancestor["settings"]
    return record


def _checkpoint_from_1(notes: Content, path: Path) -> Content:
    if "steps" in notes:  # of an online run
        notes["emulator_seed"] = notes.pop("tape_seed", None)
        notes["actions_since_seed"] = notes.pop("tape", [])
    return {"run_id": None} | notes


def _dataset_from_1(manifest: Content, path: Path) -> Content:
    """Version 2 may also hold FINAL rows."""
    origin = manifest["origin"]
    if manifest["spec"]["stack"] == 1:
        origin["layout"] = _layout_of_1(manifest["spec"])
    elif origin.get("converted_from") == "minari":
        origin |= {"sticky": None, "max_pool": "pooled" in origin["camera"]}  # it was not kept
    return manifest


def _job_from_1(job: Content, path: Path) -> Content:
    of_run = ADDED_IN_2
    with contextlib.suppress(UserError, OSError):  # the run may not have started
        of_run = RUN.read(path.with_name("run.json"))["settings"]
    upgraded = _with_settings_of_2(job, of_run["Environment.layout"])
    added = upgraded["settings"].items() - job["settings"].items()
    lines = [f"{name} = {text}\n" for name, text in sorted(added)]
    return upgraded | {"config": job["config"] + "".join(lines)}


RUN = Format((_run_from_1,))  # run.json
CHECKPOINT = Format(
    (_checkpoint_from_1,)
)  # checkpoint.json has the version, notes.json the content
DATASET = Format((_dataset_from_1,))  # dataset.json
JOB = Format((_job_from_1,))  # job.json
ATTEMPT = Format()  # attempt.json
