"""RL Unplugged's published files hold each reward one row early. Loading checks for that, and moves them."""

import importlib.metadata
from typing import TYPE_CHECKING, Any, Literal, get_args

from coherl.data import cache
from coherl.data.formats.source import Source
from coherl.errors import require
from coherl.support.messages import log

if TYPE_CHECKING:
    from coherl.envs.roms import RomPath

# What to do where the check cannot decide. "skip" keeps the rewards too, and spares the check its long look.
Answer = Literal["move", "keep", "skip"]
_SETTING = "Offline.undecided_rewards"


def settled(
    source: Source,
    *,
    align: bool,
    rom: "RomPath" = None,
    undecided: Answer | None = None,
    setting: str = _SETTING,
) -> Source:
    """The source with the rewards to train on. Says what it did, and leaves all but RL Unplugged alone.

    `undecided` is the user's answer, under the name `setting`. With None, a check that cannot decide stops.
    """
    is_answer = undecided in (None, *get_args(Answer))
    require(is_answer, f"{setting} must be 'move' or 'keep', not {undecided!r}.")
    if source.rewards in (None, "aligned"):
        return source
    if source.rewards == "moved":
        require(align, f"{source.path} was converted with its rewards aligned. Use the original.")
        return source
    is_suspect = source.rewards != "unknown"
    if not align:
        if is_suspect:
            log.info(f"Keeping the rewards in {source.path} as stored, perhaps one row early.")
        return source.with_rewards("unchecked") if is_suspect else source
    found = _checked(source, rom, persist=undecided != "skip")
    checked = f"Checked the rewards in {source.path} against the emulator: {found['words']}."
    if found["shift"] == 1:
        log.info(f"{checked} Moving every reward one row later, to the step that earns it.")
        return source.with_rewards("moved")
    if not is_suspect:
        return source
    if found["shift"] == 0:
        log.info(checked)
        return source.with_rewards("aligned")
    require(undecided, _question(source, found, setting))
    doing = "Moving them one row later" if undecided == "move" else "Keeping them as stored"
    log.info(f"{checked} {doing}, as {setting} says.")
    return source.with_rewards("moved" if undecided == "move" else "undecided")


def require_decidable(source: Source, rom: "RomPath") -> None:
    """Stops now if `settled` would, so that a sweep asks before it starts any run."""
    if source.rewards in ("unchecked", "undecided"):
        found = _checked(source, rom)
        require(found["shift"] is not None, _question(source, found, _SETTING))


def rows_early(source: Source, rom: "RomPath") -> int | None:
    """How far ahead of their steps the rewards of `source` stand: 0 or 1. None if the check cannot decide."""
    return 0 if source.rewards in (None, "aligned", "moved") else _checked(source, rom)["shift"]


def as_recorded(source: Source, rewards: str | None) -> Source:
    """The source with the `rewards` of a run's `Dataset.record`, to compare their fingerprints."""
    return source.with_rewards("moved") if rewards == "moved" else source


def _question(source: Source, found: dict[str, Any], setting: str) -> str:
    return (
        f"Cannot tell whether the rewards in {source.path} are one row early: {found['words']}.\nSet {setting} to "
        "'move' if this is RL Unplugged as published, or to 'keep'. It applies only where the check fails."
    )


def _checked(source: Source, rom: "RomPath", *, persist: bool = True) -> dict[str, Any]:
    """The check's `words`, and its `shift`: 0, 1 or None. Data that is not suspect gets the benefit of the doubt."""
    # Only now, so that importing coherl.replay does not load the emulator.
    from coherl.data.checking import rewards
    from coherl.envs import roms

    is_suspect = source.rewards != "unknown"
    persist = persist and is_suspect

    def check() -> dict[str, Any]:
        # A sweep waits for this before it starts.
        part = source.sample(rewards.LONG.shards, rewards.LONG.rows) if persist else source
        return rewards.check_rewards(part, rom, persist=persist)._asdict()

    rom_md5 = source.game and roms.md5(source.game, rom)
    made_of = [rom_md5, importlib.metadata.version("ale-py"), persist]
    found = cache.value(source, "check of the rewards", made_of, check)
    return found if found["shift"] in (0, 1) else found | {"shift": None if is_suspect else 0}
