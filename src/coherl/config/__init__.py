"""Gin files and bindings in, frozen settings out."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from coherl.config import notices
from coherl.config.building import Config, build
from coherl.dopamine import translation
from coherl.gin_text import presets, syntax
from coherl.support.messages import log

AGENTS = presets.NAMES


def load(
    agent: str | None = None,
    files: Iterable[str | Path] = (),
    bindings: Iterable[str] = (),
    values: Mapping[str, Any] | None = None,
    objects: Iterable[syntax.Statement] = (),
) -> Config:
    """Applies an agent's preset, then gin files, then bindings, then `values` by gin name, then `objects`."""
    statements = [*read(agent, files, bindings, values), *objects]
    built = build(statements)
    notices.warn_of_overridden(built, statements)
    notices.warn_of_game_id(built)
    notices.warn_of_subclasses(built)
    # Which of these have no effect shows only once the game is known, so `launch.request` tells.
    return dataclasses.replace(built, typed=tuple(notices.typed(statements)), named_agent=agent)


def read(
    agent: str | None = None,
    files: Iterable[str | Path] = (),
    bindings: Iterable[str] = (),
    values: Mapping[str, Any] | None = None,
) -> list[syntax.Statement]:
    """The statements that `load` builds from, with Dopamine's names turned into ours.

    Values never pass through gin's parser, so text stays text.
    """
    preset = [] if agent is None else list(presets.get(agent).statements)
    given = syntax.read(files, bindings)
    given += [syntax.Binding.of(*item, syntax.FLAGS) for item in (values or {}).items()]
    statements, surprises = translation.translate(preset, given)
    for notice in surprises:
        log.warning(notice)
    return statements
