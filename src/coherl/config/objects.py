"""Parts that are given as Python objects, turned into the gin statements that would make them.

A dataclass becomes its name and its fields. Anything else, such as a function or an optax optimizer,
shows no settings. It is named by a digest of its code and of the values that it holds, so that a run
cannot resume with another.
"""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optax

from coherl import upgrade
from coherl.agents.definition import ACTING_PARTS, TRAINING_PARTS
from coherl.config import digests, parts, values
from coherl.errors import require, suggest
from coherl.gin_text import short_flags
from coherl.gin_text.syntax import FLAGS, Binding, Reference, Statement
from coherl.support import contracts

UNNAMED = "python_object"  # stands as the module of whatever is not a dataclass


def statements(given: Mapping[str, Any], recorded: str = "") -> list[Statement]:
    """For parts by the names of `Agent`'s settings. `recorded` has the settings of the run that they are for."""
    known, found = (*ACTING_PARTS, *TRAINING_PARTS), _Found(recorded)
    for name, part in given.items():
        require(
            name in known,
            f"There is no flag or part named {name}.{suggest(name, [*known, *short_flags.SHORT_FLAGS])} "
            "Other settings go in gin_bindings.",
        )
        found.bind(f"Agent.{name}", part)
    return [*defined(found.makers), *found.bindings.values()]


def defined(makers: Sequence[parts.Maker]) -> list[parts.Defined]:
    """The statements by which gin's names reach these makers."""
    return [
        parts.Defined(m, m, Path.cwd(), FLAGS, tuple(e for e in makers if e.__module__ == m))
        for m in dict.fromkeys(maker.__module__ for maker in makers)
    ]


def plain(value: Any) -> Any:
    """A path as text, and NumPy's numbers as Python's."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


class _Found:
    def __init__(self, recorded: str) -> None:
        self._recorded = recorded
        self.bindings: dict[str, Binding] = {}
        self.makers: list[parts.Maker] = []

    def bind(self, name: str, value: Any) -> None:
        binding = Binding.of(name, self._in_gin(value), FLAGS)
        require(
            self.bindings.setdefault(name, binding) == binding,
            f"Two parts of one class differ in {name}, and a run records one value. Make one a subclass.",
        )

    def _in_gin(self, value: Any) -> Any:
        value = plain(value)
        if type(value) in (list, tuple):
            return tuple(map(self._in_gin, value))
        if values.is_literal(value):
            return value
        require(
            not (isinstance(value, type) and dataclasses.is_dataclass(value)),
            f"{contracts.name_of(value)} is a class. Pass an instance: {contracts.name_of(value)}().",
        )
        maker: Any = type(value)
        if _is_its_fields(value):
            for parameter in parts.parameters(maker):
                self.bind(f"{parts.gin_name(maker)}.{parameter}", getattr(value, parameter))
        else:
            maker = _giving(value, self._recorded)
        if not parts.is_built_in(maker):
            self.makers.append(maker)
        return Reference(parts.gin_name(maker))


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
