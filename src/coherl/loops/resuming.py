"""Holding a resumed run to the settings and data that it was started with."""

from typing import Any

from coherl.errors import require
from coherl.runs import checkpoints, sameness
from coherl.runs.folder import RunFolder


def earlier_record(folder: RunFolder, bindings: dict[str, str]) -> dict[str, Any] | None:
    """The folder's run.json, if the run has anything to resume. Refuses one with other settings."""
    if not checkpoints.kept(folder.checkpoints):
        require(
            not folder.metrics(),
            f"{folder.path} has lost its checkpoints, and starting over would erase its metrics. Choose a new "
            "--base_dir, or remove the folder.",
        )
        return None  # it has nothing to be inconsistent with, so it may start over with other settings
    earlier = folder.record()
    _require_same_settings(earlier["settings"], bindings, folder)
    return earlier


def has_same_paths(earlier: dict[str, Any], bindings: dict[str, str]) -> bool:
    return all(earlier["settings"][name] == bindings[name] for name in sameness.DATA_PATHS)


def _require_same_settings(before: dict[str, str], now: dict[str, str], folder: RunFolder) -> None:
    changed = sameness.differences(sameness.fixed(before), sameness.fixed(now))
    require(
        not changed,
        f"{folder.path} holds a run with other settings: {sameness.in_words(changed)}.\n"
        "Resume it with its own settings, or choose a new --base_dir.",
    )


def require_same_inputs(before: dict[str, Any], now: dict[str, Any], folder: RunFolder) -> None:
    for name in ("dataset", "probe_dataset"):
        was, is_now = (record[name] or {} for record in (before, now))
        require(
            was.get("fingerprint") == is_now.get("fingerprint"),
            f"{folder.path} holds a run whose {name.replace('_', ' ')} was {was.get('path', 'none')}, and "
            f"{is_now.get('path', 'none')} now holds other data.\nGive the same data, or choose a new --base_dir.",
        )
    require(before["rom_md5"] == now["rom_md5"], f"{folder.path} was started with another ROM of {now['game']}.")
