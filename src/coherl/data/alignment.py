"""RL Unplugged's published files hold each reward one row early. Loading checks for that, and mends it."""

import dataclasses
import importlib.metadata
from typing import TYPE_CHECKING, Any

from coherl import games
from coherl.data import cache
from coherl.data.formats.episodes import Episodes
from coherl.data.formats.native import Native
from coherl.data.formats.source import Source
from coherl.errors import require
from coherl.support.messages import log

if TYPE_CHECKING:
    from coherl.envs.roms import RomPath


def settled(source: Source, *, align: bool, rom: "RomPath" = None) -> Source:
    """The source with the rewards to train on. Says what it did, and leaves all but RL Unplugged alone."""
    if not isinstance(source, Episodes | Native):
        return source
    if source.rewards == "moved":
        require(
            align,
            f"{source.path} was converted with its rewards aligned, so it cannot give them as RL Unplugged stores "
            "them.\nUse the original data, or convert it again with --stored_rewards.",
        )
        log.info(f"The rewards in {source.path} were aligned when it was converted.")
        return source
    is_in_doubt = source.rewards in ("unchecked", "undecided")
    if is_in_doubt and align:
        return _aligned(source, _checked(source, rom))
    if is_in_doubt:
        log.info(
            f"Keeping the rewards in {source.path} as stored (Offline.align_rewards = False). The published files of "
            "RL Unplugged hold each reward one row early."
        )
        return source.with_rewards("unchecked")
    if align and _has_lost_its_origin(source):
        found = _checked(source, rom)
        if found["shift"] == 1:
            return _aligned(source, found)
    return source


def as_recorded(source: Source, rewards: str | None) -> Source:
    """The source with the `rewards` of a run's `Dataset.record`, to compare their fingerprints."""
    if rewards == "moved" and isinstance(source, Episodes | Native):
        return source.with_rewards("moved")
    return source


def _aligned(source: Episodes | Native, found: dict[str, Any]) -> Source:
    checked = f"Checked the rewards in {source.path} against the emulator: {found['words']}"
    if found["shift"] == 0:
        log.info(f"{checked}.")
        return source.with_rewards("aligned")
    if found["shift"] == 1:
        log.info(
            f"{checked}. Moving every reward one row later, to the step that earns it. To compare with results on "
            "the rewards as stored, set Offline.align_rewards = False."
        )
        return source.with_rewards("moved")
    log.warning(
        f"could not align the rewards in {source.path}: {found['words']}. They stay as stored, and the "
        "published files of RL Unplugged hold each reward one row early. `coherl data check` looks further."
    )
    return source.with_rewards("undecided")


def _checked(source: Source, rom: "RomPath") -> dict[str, Any]:
    # Only now, so that importing coherl.replay does not load the emulator.
    from coherl import envs
    from coherl.data import checking

    def check() -> dict[str, Any]:
        return dataclasses.asdict(checking.check_rewards(source, rom))

    rom_md5 = source.game and envs.rom_md5(source.game, rom)
    emulator = [rom_md5, importlib.metadata.version("ale-py")]
    return cache.value(source, "check of the rewards", emulator, check)


def _has_lost_its_origin(source: Source) -> bool:
    """Of Atari data that the first release converted twice, nothing tells whether it was RL Unplugged."""
    if not (isinstance(source, Native) and games.find(source.game or "")):
        return False
    origin = source.stored.manifest["origin"]
    return origin.get("converted_from") == source.format and "rewards" not in origin
