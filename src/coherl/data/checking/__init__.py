"""Holding logged play against the emulator. Unlike the rest of `coherl.replay`, importing this loads ale-py."""

from coherl.data.checking.full import check
from coherl.data.checking.short import check_rewards

__all__ = ["check", "check_rewards"]
