"""Splitting gin statements into the axes of a sweep, Slurm's settings, and what all runs share."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from coherl import config
from coherl.config.parts import BUILT_IN, is_users
from coherl.dopamine import translation
from coherl.errors import UserError, require
from coherl.gin_text import macros, syntax
from coherl.gin_text.syntax import Binding, Import, Statement
from coherl.support.messages import log
from coherl.sweeps.resources import Slurm

MAX_RUNS = 20_000
AGENT, GAME, ALPHA, SEED = "sweep.agents", "Environment.game", "Run.alpha", "Run.seed"
_ARMS = "sweep.arms"
_NAMED_AXES = {
    "sweep.agents": AGENT,
    "sweep.games": GAME,
    "sweep.alphas": ALPHA,
    "sweep.seeds": SEED,
}

Point = dict[str, Binding]  # one value of each axis, by the name of its setting


@dataclasses.dataclass(frozen=True)
class Grid:
    axes: dict[str, list[Binding]]  # by the name of their setting, or of their macro
    shared: list[Statement]
    slurm: Slurm
    # Each applies on top of every point of the axes; a single empty one if none are given.
    arms: list[Point]
    pack_runs: int = 1  # the most that train in one process
    allow_imports: bool = False  # of the environments that the datasets name

    @property
    def swept(self) -> dict[str, Binding]:
        """One of the bindings of each setting that an axis or an arm sets."""
        points = (*self.arms, next(self.points()))
        return {name: binding for point in points for name, binding in point.items()}

    @property
    def further_axes(self) -> list[str]:
        return sorted(self.swept.keys() - _NAMED_AXES.values())

    def points(self) -> Iterator[Point]:
        further = sorted(self.axes.keys() - _NAMED_AXES.values())
        names = [name for name in (AGENT, GAME, ALPHA, *further, SEED) if name in self.axes]
        for arm in self.arms:
            for bindings in itertools.product(*(self.axes[name] for name in names)):
                yield dict(zip(names, bindings, strict=True)) | arm


def read(
    agent: str | None = None,
    files: Iterable[str | Path] = (),
    bindings: Iterable[str] = (),
    values: Mapping[str, Any] | None = None,
) -> Grid:
    """As `config.read`, but each run gets its agent's preset later."""
    given = syntax.read(files, bindings)
    given += [Binding.of(name, value, syntax.FLAGS) for name, value in (values or {}).items()]
    swept = [s for s in given if isinstance(s, Binding) and s.name == AGENT]
    agents = [agent]
    if swept and agent is None:
        agents = [each.value for each in _axis(swept[-1], macros.definitions(given))]
    readings = []
    # What one of Dopamine's names means depends on the agent.
    for preset in map(config.read, agents):
        statements, notices = translation.translate(preset, given)
        readings.append(statements[len(preset) :])
    require(
        all(reading == readings[0] for reading in readings),
        "Dopamine's names mean different settings for the agents of this sweep. Use coherl's: see docs/dopamine.md.",
    )
    for notice in notices:
        log.info(notice)
    return _split(readings[0], agent)


def _split(statements: list[Statement], agent: str | None) -> Grid:
    """As everywhere in gin, the later statement wins: a plain binding after an axis narrows it to one value."""
    modules = {s.bound_to for s in statements if isinstance(s, Import) and is_users(s)}
    defined = macros.definitions(statements)
    axes: dict[str, list[Binding]] = {}
    shared: list[Statement] = []
    arms: list[Point] = [{}]
    slurm, pack_runs = Slurm(), 1
    for statement in statements:
        if isinstance(statement, Import):
            shared.append(statement)
        elif statement.selector == "Slurm":
            slurm = slurm.with_binding(_expanded(statement, defined))
        elif (name := _name(statement, modules)) == _ARMS:
            arms = _arms(statement, defined, modules)
        elif any(name in arm for arm in arms):
            raise UserError(f"In {statement.where}: {name} comes after {_ARMS}, which sets it.")
        elif name == "sweep.pack":
            pack_runs = _expanded(statement, defined).value
        elif statement.selector.partition(".")[0] == "sweep":
            axis = _axis(statement, defined)
            axes[_name(axis[0], modules)] = axis
        elif name in axes and statement.value != macros.REQUIRED:
            axes[name] = [_expanded(statement, defined)]
        else:
            shared.append(statement)
    require(type(pack_runs) is int and pack_runs > 0, "sweep.pack must be a whole number above 0.")
    if agent is not None:
        axes[AGENT] = [Binding("sweep", "agents", agent, syntax.FLAGS)]

    settings = [s for s in shared if isinstance(s, Binding) and s.parameter]
    needed = macros.used_by([binding.value for binding in settings], defined)
    for name, (first, *_) in axes.items():
        if not first.parameter and name not in needed:
            raise UserError(
                f"In {first.where}: sweep.{name} is not an axis. There are {', '.join(_NAMED_AXES)}, "
                f"{_ARMS}, and any setting by its full name, such as sweep.Adam.learning_rate."
            )
    runs = len(arms) * math.prod(map(len, axes.values()))
    require(runs <= MAX_RUNS, f"The grid has {runs:,} runs. A sweep is limited to {MAX_RUNS:,}.")
    # Left in, a macro that served only an axis would be refused as unused.
    taken = [s.value for s in statements if isinstance(s, Binding) and s not in shared]
    spent = macros.used_by(taken, defined) - needed
    shared = [s for s in shared if isinstance(s, Import) or s.parameter or s.selector not in spent]
    return Grid(axes, shared, slurm, arms, pack_runs)


def _expanded(binding: Binding, defined: macros.Definitions) -> Binding:
    return dataclasses.replace(binding, value=macros.expand(binding.value, defined, binding.where))


def _axis(statement: Binding, defined: macros.Definitions) -> list[Binding]:
    written, where = f"{statement.selector}.{statement.parameter}".rstrip("."), statement.where
    values = macros.expand(statement.value, defined, where)
    if not (isinstance(values, tuple) and values):
        raise UserError(f"In {where}: {written} must be a list with at least one value.")
    if written == AGENT and not all(isinstance(value, str) for value in values):
        raise UserError(f"In {where}: {AGENT} takes quoted names.")
    name = _NAMED_AXES.get(written, written.removeprefix("sweep."))
    if "." not in name:  # a macro
        return [Binding(name, "", value, where) for value in values]
    return [Binding.of(name, value, where) for value in values]


def _arms(statement: Binding, defined: macros.Definitions, modules: set[str]) -> list[Point]:
    arms, where = macros.expand(statement.value, defined, statement.where), statement.where
    is_valid = isinstance(arms, tuple) and arms and all(map(_is_arm, arms))
    require(is_valid, f"In {where}: {_ARMS} must be a list of dicts such as {{'Run.alpha': 0.1}}.")
    bindings = ([Binding.of(name, value, where) for name, value in arm.items()] for arm in arms)
    points = [{_name(binding, modules): binding for binding in arm} for arm in bindings]
    for name in itertools.chain(*points):
        if name == GAME or name.startswith("sweep."):
            raise UserError(f"In {where}: an arm cannot set {name}. Use an axis beside the arms.")
    return points


def _is_arm(arm: Any) -> bool:
    return isinstance(arm, dict) and all(isinstance(name, str) and "." in name for name in arm)


def _name(binding: Binding, modules: set[str]) -> str:
    """One spelling for each built-in setting: `agents.Agent.gamma` is `Agent.gamma`."""
    prefix, _, part = binding.selector.rpartition(".")
    is_built_in = part in BUILT_IN and prefix not in modules
    return f"{part if is_built_in else binding.selector}.{binding.parameter}".rstrip(".")
