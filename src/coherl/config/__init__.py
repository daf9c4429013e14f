"""Gin files and bindings in, frozen settings out."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from coherl.config import syntax
from coherl.config.building import Config, build
from coherl.errors import require, suggest

AGENTS = ("dqn", "dqn_adam", "rainbow", "iqn", "miqn")


def load(
    agent: str | None = None,
    files: Iterable[str | Path] = (),
    bindings: Iterable[str] = (),
    values: Mapping[str, Any] | None = None,
) -> Config:
    """Applies an agent's preset, then gin files, then bindings, then `values` by gin name."""
    return build(read(agent, files, bindings, values))


def read(
    agent: str | None = None,
    files: Iterable[str | Path] = (),
    bindings: Iterable[str] = (),
    values: Mapping[str, Any] | None = None,
) -> list[syntax.Statement]:
    """The statements that `load` builds from. Values never pass through gin's parser, so text stays text."""
    if agent is not None:
        require(
            agent in AGENTS, f"There is no agent {agent!r}.{suggest(agent, AGENTS)} Choose from {', '.join(AGENTS)}."
        )
        files = [syntax.SHIPPED / f"{agent}.gin", *files]
    statements = [statement for file in files for statement in syntax.read_file(file)]
    statements += [statement for binding in bindings for statement in syntax.read_binding(binding)]
    for name, value in (values or {}).items():
        selector, _, parameter = name.rpartition(".")
        statements.append(syntax.Binding(selector, parameter, value, "the flags"))
    return statements
