"""Value-based Atari agents that measure and regularize the effective dimension of their features."""

__version__ = "0.1.0"
