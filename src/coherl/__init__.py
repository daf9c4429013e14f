"""Value-based Atari agents that measure and regularize the effective dimension of their features."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coherl.api import load, train
    from coherl.api.results import results
    from coherl.api.sweep import sweep
    from coherl.errors import UserError
    from coherl.training.trained import Run

__version__ = "0.1.0"
__all__ = ["Run", "UserError", "load", "results", "sweep", "train"]

_HOMES = {"Run": "training.trained", "UserError": "errors", "load": "api", "train": "api"}
_HOMES |= {"results": "api.results", "sweep": "api.sweep"}


def __getattr__(name: str) -> Any:
    """Imports on first use, since every module of coherl imports this one."""
    if name not in _HOMES:
        raise AttributeError(f"module 'coherl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"coherl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
