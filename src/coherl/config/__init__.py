"""Gin files and bindings in, frozen settings out."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from coherl import progress
from coherl.config import syntax, translation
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
    """The statements that `load` builds from, with Dopamine's names turned into ours.

    Values never pass through gin's parser, so text stays text.
    """
    preset = []
    if agent is not None:
        require(
            agent in AGENTS, f"There is no agent {agent!r}.{suggest(agent, AGENTS)} Choose from {', '.join(AGENTS)}."
        )
        preset = syntax.read_file(syntax.SHIPPED / f"{agent}.gin")
    given = syntax.read(files, bindings)
    given += [syntax.Binding.of(name, value, "the flags") for name, value in (values or {}).items()]
    statements, notices = translation.translate(preset, given)
    for notice in notices:
        progress.say(notice)
    return statements
