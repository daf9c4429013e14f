"""Parts that are given as Python objects, turned into the gin statements that would make them.

A dataclass becomes its name and its fields. Anything else, such as a function or an optax optimizer,
shows no settings. It is named by a digest of its code and of the values that it holds, so that a run
cannot resume with another.
"""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import optax

from coherl import upgrade
from coherl.agents.definition import ACTING_PARTS, TRAINING_PARTS
from coherl.config import digests, parts
from coherl.errors import UserError, require, suggest
from coherl.gin_text import short_flags
from coherl.gin_text.syntax import FLAGS, Binding, Reference, Statement, is_literal
from coherl.support import contracts

UNNAMED = "python_object"  # stands as the module of whatever is not a dataclass


def statements(given: Mapping[str, Any], recorded: str = "") -> list[Statement]:
    """For parts by the names of `Agent`'s settings, and measures. `recorded` has the settings of their run."""
    bindings: dict[str, Binding] = {}
    makers: list[parts.Maker] = []

    def bind(name: str, value: Any) -> None:
        binding = Binding.of(name, in_gin(value), FLAGS)
        is_same = bindings.setdefault(name, binding) == binding
        require(is_same, f"Two parts of one class differ in {name}. Make one a subclass.")

    def in_gin(value: Any) -> Any:
        value = plain(value)
        if type(value) in (list, tuple):
            return tuple(map(in_gin, value))
        if is_literal(value):
            return value
        if isinstance(value, type) and dataclasses.is_dataclass(value):
            raise UserError(f"{value.__name__} is a class. Pass an instance: {value.__name__}().")
        maker: Any = type(value) if _is_its_fields(value) else _giving(value, recorded)
        for parameter in parts.parameters(maker):
            bind(f"{parts.gin_name(maker)}.{parameter}", getattr(value, parameter))
        if not parts.is_built_in(maker):
            makers.append(maker)
        return Reference(parts.gin_name(maker))

    known = (*ACTING_PARTS, *TRAINING_PARTS, "measures")
    for name, part in given.items():
        hint = suggest(name, [*known, *short_flags.SHORT_FLAGS]) or " Settings go in gin_bindings."
        require(name in known, f"There is no flag or part named {name}.{hint}")
        bind("Probe.measures" if name == "measures" else f"Agent.{name}", part)
    return [*parts.defined(makers), *bindings.values()]


def plain(value: Any) -> Any:
    """A path as text, and NumPy's numbers as Python's."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def _is_its_fields(value: Any) -> bool:
    """Whether gin can make its like. It would lose an attribute that was set afterwards."""
    maker: Any = type(value)
    if not dataclasses.is_dataclass(value) or parts.is_built_in(maker):
        return parts.is_built_in(maker)
    made = maker(**{name: getattr(value, name) for name in parts.parameters(maker)})
    has_gin_name = all(word.isidentifier() for word in parts.gin_name(maker).split("."))
    return has_gin_name and digests.of(made) == digests.of(value)


def _giving(value: Any, recorded: str) -> parts.Maker:
    def maker() -> Any:
        return value

    name = "optax" if isinstance(value, optax.GradientTransformation) else contracts.name_of(value)
    digest = upgrade.digest_in(recorded, value) or digests.of(value)
    maker.__module__, maker.__name__ = UNNAMED, re.sub(r"\W", "_", f"{name}_{digest}")
    return maker
