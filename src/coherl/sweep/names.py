"""Readable names for runs, safe in a path and in a shell."""

import hashlib
import re
from typing import Any

from coherl import agents
from coherl.gin_text.syntax import Reference
from coherl.loops.settings import Settings

_UNSAFE = re.compile(r"[^A-Za-z0-9_.,+-]+")
_MAX_LABEL_CHARACTERS, _MAX_NAME_CHARACTERS = 40, 200


def name(settings: Settings, agent: str | None, further: dict[str, Any]) -> str:
    """The agent, game, alpha and seed, swept or not, then the `further` settings.

    >>> from coherl.loops.settings import Environment
    >>> name(Settings(environment=Environment("Pong")), None, {"Adam.learning_rate": 1e-4})
    'iqn_Pong_alpha=0_seed=0_Adam.learning_rate=0.0001'
    """
    game = _UNSAFE.sub("-", str(settings.environment.game).rpartition(":")[2])
    values = {"alpha": settings.run.alpha, "seed": settings.run.seed, **further}
    parts = [
        agent or _agent(settings.agent),
        game,
        *(f"{key}={_label(value)}" for key, value in values.items()),
    ]
    whole = "_".join(parts)
    return (
        whole if len(whole.encode()) <= _MAX_NAME_CHARACTERS else f"{whole[:150]}-{_digest(whole)}"
    )


def _agent(agent: agents.Agent) -> str:
    """The preset that an agent's parts come nearest to, for a sweep that names none."""
    if isinstance(agent.head, agents.Quantile):
        return "miqn" if agent.head.munchausen else "iqn"
    if isinstance(agent.head, agents.Scalar):
        return "dqn_adam" if isinstance(agent.optimizer, agents.Adam) else "dqn"
    return "rainbow" if isinstance(agent.head, agents.Categorical) else type(agent.head).__name__


def _label(value: Any) -> str:
    """Text that had to be changed ends in a hash, which keeps different values apart.

    >>> [_label(value) for value in (1e6, (64, 32), Reference("my.Penalty"), "it's $HOME", "it's; HOME")]
    ['1000000', '64,32', 'my.Penalty', 'it-s-HOME-0c9ab1', 'it-s-HOME-c3d87f']
    """
    if isinstance(value, tuple):
        text = ",".join(
            f"({_label(item)})" if isinstance(item, tuple) else _label(item) for item in value
        )
    elif isinstance(value, Reference):
        text = value.name
    else:
        text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    safe = _UNSAFE.sub("-", text)[-_MAX_LABEL_CHARACTERS:]
    return text if safe == text else f"{safe.strip('-')}-{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:6]
