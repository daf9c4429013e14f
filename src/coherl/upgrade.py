"""Reading what earlier releases stored. No other file knows that there were any.

Each kind of file has a format version, and a migration from each version to the next. They run as a file is read,
so the file stays as it is until coherl next writes it. When a file's content changes, add a migration, which raises
its version, and add that release's folder to tests/fixtures/released.
"""

import contextlib
import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coherl import games
from coherl.errors import UserError
from coherl.gin_text import presets
from coherl.gin_text.syntax import from_text, is_literal, references_in
from coherl.support import contracts, files, user_code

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
    "Run.prefer_first_run": "False",
    "Run.keep_final_replay": "True",
    "Run.require_gpu": "None",
    "Run.init_from": "None",
    "Run.wandb": "None",
    "Environment.noop_frames": "0",
    "Environment.full_action_set": "False",
    "Environment.max_pool": "True",
    "Environment.mode": "None",
    "Environment.difficulty": "None",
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
    "Agent.sequence_steps": "0",
    "Offline.holdout": "0.0",
    "Offline.align_rewards": "False",
    "Offline.undecided_rewards": "None",
    "Online.num_envs": "1",
    "Online.rollouts": "None",
    "Online.compress_replay": "True",
    "Online.exact_steps": "False",
    "Online.terminal_on_life_loss": "False",
    "Online.updates_per_period": "1",
    "Online.importance_weights": "True",
    "Agent.padding": "'SAME'",
    "Probe.layers": "()",
    "Probe.measures": "()",
    "Probe.play": "'random'",  # but 'own' for a run that used it
}
_PROTOCOL = "sticky", "noop_frames", "full_action_set", "max_episode_steps", "max_pool", "env_spec"


def _defaults_of_1(settings: Bindings) -> Bindings:
    """The settings that today's defaults might give other values, at the values that the run has."""
    names = ["Environment.rom", "Probe.cutoff"]
    if not games.find(str(from_text(settings["Environment.game"]))):
        names += ["Agent.clip_rewards", "RandomShift.pad_pixels", "Environment.layout"]
        for head in references_in(from_text(settings["Agent.head"])):
            names += [f"{head.name}.v_min", f"{head.name}.v_max"]
    if settings["Offline.data"] != "None":
        names += ["Offline.align_rewards", *(f"Environment.{rule}" for rule in _PROTOCOL)]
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
    kept = _for_data_of_1(content)
    has_no_data = settings["Offline.data"] == settings["Probe.data"] == "None"
    if has_no_data and settings["Probe.states"] != "0":
        kept["Probe.play"] = "'own'"
    return content | {"settings": settings | kept, "defaults": _defaults_of_1(settings) | kept}


def _for_data_of_1(content: Content) -> Bindings:
    """What lets a run or job go on with data that would now be refused, passed over or moved."""
    settings, kept = content["settings"], {}
    has_data = {settings["Offline.data"], settings["Probe.data"]} != {"None"}
    if has_data and settings["Environment.game"] == "'Asterix'":
        kept["Run.prefer_first_run"] = "True"
    if (content.get("dataset") or {}).get("rewards") == "undecided":
        kept["Offline.undecided_rewards"] = "'skip'"
    for used in filter(None, (content.get("dataset"), content.get("probe_dataset"))):
        num_shards = len({span["shard"] for span in used.get("rows", ())})
        whole = {"dqn-replay": 51, "rl-unplugged": 49}.get(used.get("format"), 0)
        if num_shards < whole or Path(used.get("path", "")).resolve().name == "experience":
            kept["Run.allow_missing_shards"] = "True"
    return kept


def _run_from_1(record: Content, path: Path) -> Content:
    layout = "auto" if games.find(record["game"]) else _layout_of_1(record["spec"])
    unnamed = dict.fromkeys(["id", "preset", "spaces"])
    record = unnamed | _with_settings_of_2(record, repr(layout))
    for used in filter(None, (record["dataset"], record["probe_dataset"])):
        is_public = used.get("format") in ("dqn-replay", "rl-unplugged", "tfds")
        used["rom_md5"] = games.public_rom_md5(record["game"]) if is_public else None
        # cccc799 took all rewards as stored, and did not record what converted data came from.
        by_format = {"rl-unplugged": "unchecked", "tfds": "unchecked", "coherl": "unknown"}
        used.setdefault("rewards", by_format.get(used.get("format")))
    # It recorded no preset either, and had only the first five.
    nearest = presets.nearest(record["settings"], among=presets.NAMES[:5])
    record["preset"] = record["preset"] or (nearest and nearest.name)
    # cccc799 kept only the versions and the device of the last start.
    only_start = {"versions": record.get("versions", {}), "device": record.get("device", {})}
    unknown: Content = {"module_sha256": {}, "module_folders": {}, "changed_settings": {}}
    record["attempts"] = [unknown | start for start in record.get("attempts", [only_start])]
    record["code"] = _code_of_1(record)
    ancestor = record
    while (ancestor := ancestor.get("parent") or {}).get("settings"):
        ancestor["settings"] = ADDED_IN_2 | ancestor["settings"]
    return record


def _code_of_1(record: Content) -> Content:
    """It has no copy, and one list of checksums for all of the user's modules that its last start had loaded."""
    last = record["attempts"][-1]
    folders = last["module_folders"]
    own = {name for name in folders if not user_code.is_installed(folders[name])} - {"__main__"}
    others = {name.partition(".")[0] for name in folders.keys() - own}
    checksums = {n: c for n, c in last["module_sha256"].items() if n.split(".")[0] not in others}
    named = [r.name for text in record["settings"].values() for r in references_in(from_text(text))]
    parts = {name: checksums for name in named if name.rpartition(".")[0] in own}
    of_game = own - {name.rpartition(".")[0] for name in parts}
    return {"parts": parts, "environment": dict.fromkeys(of_game, checksums), "is_copied": False}


def digest_in(settings_text: str, part: Any) -> str | None:
    """The digest under which version 1 recorded an object, if a run's settings name one so."""
    if not re.search(r"@python_object\.\w+_[0-9a-f]{8}\(", settings_text):
        return None
    digest = hashlib.sha256("\n".join(_contents_in_1(part, {})).encode()).hexdigest()[:8]
    return digest if f"_{digest}(" in settings_text else None


def _contents_in_1(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    if is_literal(value) or isinstance(value, float | bytes):
        yield repr(value)
    elif isinstance(value, frozenset | set):
        yield from sorted(map(repr, value))
    elif isinstance(value, type) or inspect.ismodule(value):
        yield value.__name__
    elif hasattr(value, "__array__"):
        yield np.asarray(value).tobytes().hex()
    elif id(value) not in seen:
        seen[id(value)] = value
        yield contracts.name_of(value)
        for held in _held_in_1(value):
            yield from _contents_in_1(held, seen)


def _held_in_1(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | Mapping):
        return list(value.items() if isinstance(value, Mapping) else value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.iscode(value):
        return [value.co_code, value.co_consts, value.co_names]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if not inspect.isfunction(value):
        return [getattr(value, "__dict__", None)]
    closed_over = [cell.cell_contents for cell in value.__closure__ or ()]
    held = [value.__defaults__, value.__kwdefaults__, closed_over]
    if value.__module__.partition(".")[0] in ("optax", "jax", "flax"):
        return held
    return [*held, value.__code__, [value.__globals__.get(n) for n in _names_in(value.__code__)]]


def _names_in(code: Any) -> list[str]:
    inner = [name for each in code.co_consts if inspect.iscode(each) for name in _names_in(each)]
    return [*code.co_names, *inner]


def _checkpoint_from_1(notes: Content, path: Path) -> Content:
    if "steps" in notes:  # of an online run
        notes["emulator_seed"] = notes.pop("tape_seed", None)
        notes["actions_since_seed"] = notes.pop("tape", [])
    return {"run_id": None, "has_after_hooks": False} | notes  # its hooks have run


def _dataset_from_1(manifest: Content, path: Path) -> Content:
    """Version 2 may also hold FINAL rows."""
    origin = manifest["origin"]
    if manifest["spec"]["stack"] == 1:
        origin["layout"] = _layout_of_1(manifest["spec"])
    elif origin.get("converted_from") == "minari":
        origin |= {"sticky": None, "max_pool": "pooled" in origin["camera"]}  # it was not kept
    came_from = origin.get("converted_from")
    if came_from in ("dqn-replay", "rl-unplugged", "tfds"):
        origin |= {"sticky": games.STICKY, "noop_frames": 0}
    # cccc799 did not check the rewards. Of data that it converted twice, nothing tells what it came from.
    if came_from in ("rl-unplugged", "tfds"):
        origin.setdefault("rewards", "unchecked")
    elif came_from == "coherl" and games.find(manifest["game"] or ""):
        origin.setdefault("rewards", "unknown")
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
CHECKPOINT = Format((_checkpoint_from_1,))  # notes.json, whose version is in checkpoint.json
DATASET = Format((_dataset_from_1,))  # dataset.json
JOB = Format((_job_from_1,))  # job.json
ATTEMPT = Format()  # attempt.json
