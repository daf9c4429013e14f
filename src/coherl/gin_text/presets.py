"""The agents that `--agent` names. All that is known of one comes from its gin file.

To add a preset, write gin_configs/NAME.gin with a first line of `# Title: ...`, and put NAME at the
end of `NAMES`.
"""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from coherl.errors import require, suggest
from coherl.gin_text import macros, syntax
from coherl.gin_text.syntax import Binding, Statement, from_text

# In the order in which reports show them.
NAMES = (
    "dqn",
    "dqn_adam",
    "rainbow",
    "iqn",
    "miqn",
    "qr_dqn",
    "full_rainbow",
    "der",
    "drq_eps",
    "pqn",
    "spr",
    "bc",
    "bcq",
)
# A run that departs from a preset in one of these is another agent, and not a modified one.
DEFINING = ("Agent.head", "Quantile.munchausen", "Online.rollouts")
_OPTIMIZER = "Agent.optimizer"

Texts = Mapping[str, str]  # a run's settings: each one's gin name, and its value as gin text


@dataclass(frozen=True, eq=False)
class Preset:
    name: str
    title: str  # as reports show it
    statements: tuple[Statement, ...]
    values: Mapping[str, Any]  # what it binds, by gin name

    def departures(self, settings: Texts) -> dict[str, str]:
        """Those of `settings` that this preset binds to another value."""
        return {
            name: settings[name]
            for name, value in self.values.items()
            if name in settings and from_text(settings[name]) != value
        }

    def agreements(self, settings: Texts) -> set[str]:
        """The names of the `settings` that have this preset's value."""
        return (self.values.keys() & settings.keys()) - self.departures(settings).keys()


@functools.cache
def get(name: str) -> Preset:
    hint = f"{suggest(name, NAMES)} Choose from {', '.join(NAMES)}."
    require(name in NAMES, f"There is no agent {name!r}.{hint}")
    path = syntax.SHIPPED / f"{name}.gin"
    first_line = path.read_text(encoding="utf-8").partition("\n")[0]
    title = first_line.removeprefix("# ").partition(":")[0]
    statements = syntax.read_file(path)
    defined = macros.definitions(statements)
    values = {
        statement.name: macros.expand(statement.value, defined, statement.where)
        for statement in statements
        if isinstance(statement, Binding) and statement.parameter
    }
    return Preset(name, title, tuple(statements), values)


def last_read(statements: Iterable[Statement]) -> str | None:
    """The preset that `statements` start from, whether by --agent, --gin_files or an include."""
    shipped = [s.file for s in statements if isinstance(s, Binding) and s.is_shipped and s.file]
    return next((file.stem for file in reversed(shipped) if file.stem in NAMES), None)


def nearest(
    settings: Texts, started_from: str | None = None, among: Collection[str] | None = None
) -> Preset | None:
    """The preset that a run is of, or is a modification of. None if no preset is of its kind.

    The settings decide, since bindings can turn one preset into another. Between presets with the
    same parts, the run stays of the one that it `started_from`, unless another tells all of it.
    """
    allowed = [get(name) for name in NAMES if among is None or name in among]
    kind = [from_text(settings.get(name, "None")) for name in DEFINING]
    alike = [preset for preset in allowed if list(map(preset.values.get, DEFINING)) == kind]
    candidates = [each for each in alike if _OPTIMIZER not in each.departures(settings)] or alike
    if not candidates:
        return None

    def distance(preset: Preset) -> tuple[int, int]:
        return len(preset.departures(settings)), -len(preset.agreements(settings))

    best = min(candidates, key=distance)
    origin = next((preset for preset in candidates if preset.name == started_from), best)
    is_exact = not best.departures(settings)
    tells_all = is_exact and best.agreements(settings) >= origin.agreements(settings)
    return best if tells_all and distance(best) < distance(origin) else origin
