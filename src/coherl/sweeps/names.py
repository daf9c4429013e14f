"""Readable names for runs, safe in a path and in a shell."""

import hashlib
import re
from typing import Any

from coherl.config import parts
from coherl.config.building import Config
from coherl.gin_text import presets
from coherl.gin_text.syntax import Reference, to_text
from coherl.settings import Settings

_UNSAFE = re.compile(r"[^A-Za-z0-9_.,+-]+")
_MAX_LABEL_CHARACTERS, _MAX_NAME_CHARACTERS = 40, 200


def name(settings: Settings, agent: str, further: dict[str, Any]) -> str:
    """The agent, game, alpha and seed, swept or not, then the `further` settings.

    >>> from coherl.settings import Environment
    >>> name(Settings(environment=Environment("Pong")), "iqn", {"Adam.learning_rate": 1e-4})
    'iqn_Pong_alpha=0_seed=0_Adam.learning_rate=0.0001'
    """
    game = _UNSAFE.sub("-", (settings.environment.game or "data").rpartition(":")[2])
    values = {"alpha": settings.run.alpha, "seed": settings.run.seed, **further}
    labels = [f"{key}={_label(value)}" for key, value in values.items()]
    whole = "_".join([agent, game, *labels])
    if len(whole.encode()) > _MAX_NAME_CHARACTERS:
        return f"{whole[:150]}-{_digest(whole)}"
    return whole


def of_agent(config: Config) -> str:
    """For a sweep that names no agent: the nearest preset, or else the class of the head."""
    if not config.user_parts and (preset := config.preset()):
        return preset
    found = presets.nearest(as_built_in(config.settings), config.started_from)
    return found.name if found else type(config.settings.agent.head).__name__


def as_built_in(settings: Settings) -> dict[str, str]:
    """The settings by gin name, with each of a user's subclasses taken as our class behind it."""
    texts = {}
    pending = [getattr(settings, section) for section in parts.SECTIONS]
    while pending:
        part = pending.pop()
        base = _built_in_base(part)
        assert base is not None
        for parameter in parts.parameters(base):
            value = getattr(part, parameter, None)
            if inner := _built_in_base(value):
                pending.append(value)
                value = Reference(inner.__name__)
            texts[f"{base.__name__}.{parameter}"] = to_text(value)
    return texts


def _built_in_base(value: object) -> type | None:
    return next(filter(parts.is_built_in, type(value).__mro__), None)


def _label(value: Any) -> str:
    """Text that had to be changed ends in a hash, which keeps different values apart.

    >>> [_label(value) for value in (1e6, (64, 32), Reference("my.Penalty"), "it's $HOME", "it's; HOME")]
    ['1000000', '64,32', 'my.Penalty', 'it-s-HOME-0c9ab1', 'it-s-HOME-c3d87f']
    """
    if isinstance(value, tuple):
        items = [f"({_label(item)})" if isinstance(item, tuple) else _label(item) for item in value]
        text = ",".join(items)
    elif isinstance(value, Reference):
        text = value.name
    else:
        text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    safe = _UNSAFE.sub("-", text)[-_MAX_LABEL_CHARACTERS:]
    return text if safe == text else f"{safe.strip('-')}-{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:6]
