"""Holding logged play against the emulator. Unlike the rest of `coherl.replay`, importing this loads ale-py."""

from coherl.replay.checking.full import check
from coherl.replay.checking.short import check_rewards

__all__ = ["check", "check_rewards"]
