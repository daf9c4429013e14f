"""Comparing logged play with the emulator. Unlike the rest of `coherl.data`, importing this loads ale-py."""

from coherl.data.checking.full import check
from coherl.data.checking.rewards import check_rewards

__all__ = ["check", "check_rewards"]
