"""Building, checking and naming every cell of a grid, before any of them runs."""

import contextlib
import dataclasses
import functools
import hashlib
import re
from typing import Any

from coherl import config, envs
from coherl.batch import Spec
from coherl.config import notices, parts
from coherl.config.building import Config
from coherl.errors import UserError
from coherl.gin_text import presets
from coherl.gin_text.macros import REQUIRED
from coherl.gin_text.syntax import FLAGS, Binding, Reference, from_text, to_text
from coherl.runs import identity
from coherl.runs.identity import Bindings
from coherl.settings import Offline, Settings
from coherl.support import messages
from coherl.support.messages import log
from coherl.sweeps.datasets import Datasets
from coherl.sweeps.grid import AGENT, GAME, Grid, Point
from coherl.training import inputs
from coherl.training.code import Code

DATA = "Offline.data"
_UNSAFE = re.compile(r"[^A-Za-z0-9_.,+-]+")
_MAX_LABEL_CHARACTERS, _MAX_NAME_CHARACTERS = 40, 200


@dataclasses.dataclass(frozen=True)
class Cell:
    name: str  # leaves out each further axis that has the value it would have anyway
    full_name: str
    config: Config
    bindings: Bindings
    spec: Spec
    code: Code
    is_offline: bool


class Cells:
    """The distinct runs of a grid.

    `defaults` are those that the sweep's stored runs keep.
    With `allow_no_data`, a grid that requires --data and lacks it is checked in all but its data.
    """

    def __init__(
        self, grid: Grid, defaults: Bindings | None = None, *, allow_no_data: bool = False
    ) -> None:
        self.grid, self._shared, self._defaults = grid, grid.shared, defaults or {}
        data = [s.value for s in grid.shared if isinstance(s, Binding) and s.name == DATA]
        self.lacks_data = allow_no_data and data[-1:] == [REQUIRED] and DATA not in grid.swept
        if self.lacks_data:
            self._shared = [*grid.shared, Binding("Offline", "data", None, FLAGS)]
        self._swept, self._further = set(grid.swept), grid.further_axes
        self._statements = functools.cache(lambda agent: [*config.read(agent), *self._shared])
        self._unswept = functools.cache(self._without_further_axes)
        self._typed = notices.typed(grid.shared)
        self._reached: set[str] = set()  # the further axes whose part some run has
        self._idle: list[notices.Reasons] = []  # for each run, of what was typed or swept
        points = list(grid.points())
        first = self._build(points[0])  # imports the user's modules, which may register games
        games = [axis.value for axis in grid.axes.get(GAME, ()) if isinstance(axis.value, str)]
        self.datasets = Datasets(map(envs.resolve, games), first.settings.run.prefer_first_run)

        distinct: dict[frozenset[tuple[str, str]], Cell] = {}
        with messages.each_once():
            for cell in map(self._cell, points):
                distinct.setdefault(self.identity(cell.bindings), cell)
        self.cells = list(distinct.values())
        for name in self._further:
            if "." in name and name not in self._reached:
                raise UserError(f"In {grid.swept[name].where}: no run uses {name}.")
        notices.warn_of_idle(self._idle)
        for name in grid.axes:
            if all(name in arm for arm in grid.arms):
                log.warning(f"the axis of {name} has no effect on any run: every arm sets it.")

    def identity(self, bindings: Bindings) -> frozenset[tuple[str, str]]:
        """What makes a run this run: the settings that may not change, those swept, and being offline."""
        has_data = from_text(bindings.get(DATA, "None")) is not None
        mode = "offline" if self.lacks_data or has_data else "online"
        return frozenset([("the mode", mode), *identity.fixed(bindings, self._swept).items()])

    def _cell(self, point: Point) -> Cell:
        built, agent = self._build(point), _agent(point)
        if agent:
            self._require_kind(built, presets.get(agent))
        if not self._defaults:  # stored runs go on as the agents that they are
            inputs.require_named_agent(built)
        notices.warn_of_game_id(built)
        notices.warn_of_subclasses(built)
        checked = inputs.check(
            self._with_data(built), self.datasets.open, allow_imports=self.grid.allow_imports
        )
        settings = checked.settings
        if self.lacks_data:
            given = built.settings.offline
            offline = dataclasses.replace(given, align_rewards=given.align_rewards is not False)
            settings = dataclasses.replace(settings, offline=offline)
        in_force = dataclasses.replace(checked.config, settings=settings)
        bindings = in_force.bindings()

        further = {name: point[name] for name in self._further if name in point}
        changed = {}
        for name, binding in further.items():
            if not binding.parameter:  # a macro
                changed[name] = binding.value
            elif setting := notices.reached(in_force, binding):
                self._reached.add(name)
                if bindings[setting] != self._unswept(agent, checked.spec).get(setting):
                    changed[name] = binding.value
        is_offline = self.lacks_data or settings.is_offline
        given_here = [*self._typed, *further.values()]
        self._idle.append(notices.reasons(in_force, given_here, is_offline=is_offline))

        agent_name = agent or _agent_name(in_force)
        name = run_name(settings, agent_name, changed)
        full_name = run_name(settings, agent_name, {n: b.value for n, b in further.items()})
        return Cell(name, full_name, in_force, bindings, checked.spec, checked.code, is_offline)

    def _build(self, point: Point) -> Config:
        swept = [binding for name, binding in point.items() if name != AGENT]
        built = config.build([*self._statements(_agent(point)), *swept]).keeping(self._defaults)
        return dataclasses.replace(built, named_agent=_agent(point), typed=tuple(self._typed))

    def _require_kind(self, built: Config, preset: presets.Preset) -> None:
        """What defines an agent may be replaced for all runs only by a subclass."""
        replaced = [name for name in presets.DEFINING if built.binding(name) in self._shared]
        for name in replaced:
            if name in preset.departures(as_built_in(built.settings)):
                raise UserError(
                    f"{name} overrides the preset, so the runs named {preset.name} would be of another agent.\n"
                    "Use files that suit any agent, such as offline.gin, or name no agent."
                )

    def _without_further_axes(self, agent: str | None, spec: Spec) -> Bindings:
        with contextlib.suppress(UserError):  # an axis gives a setting that has no default
            return config.build(self._statements(agent)).with_torso(spec).bindings()
        return {}

    def _with_data(self, built: Config) -> Config:
        """With the path of the game's own dataset, in place of the folder that holds every game's."""
        settings, found = built.settings, {}
        game = settings.environment.game and envs.resolve(settings.environment.game)
        if settings.offline.data:
            found[DATA] = self.datasets.find(settings.offline.data, game)
            game = game or self.datasets.open(found[DATA]).game
        if settings.probe.data and settings.probe.states:
            found["Probe.data"] = self.datasets.find(settings.probe.data, game)
        if self.lacks_data:
            found = {f"Offline.{name}": value for name, value in vars(Offline()).items()} | found
        return built.with_values(found, "the sweep")


def _agent(point: Point) -> str | None:
    return point[AGENT].value if AGENT in point else None


def run_name(settings: Settings, agent: str, further: dict[str, Any]) -> str:
    """The agent, game, alpha and seed, swept or not, then the `further` settings.

    >>> from coherl.settings import Environment
    >>> run_name(Settings(environment=Environment("Pong")), "iqn", {"Adam.learning_rate": 1e-4})
    'iqn_Pong_alpha=0_seed=0_Adam.learning_rate=0.0001'
    """
    game = _UNSAFE.sub("-", (settings.environment.game or "data").rpartition(":")[2])
    values = {"alpha": settings.run.alpha, "seed": settings.run.seed, **further}
    labels = [f"{key}={_label(value)}" for key, value in values.items()]
    whole = "_".join([agent, game, *labels])
    if len(whole.encode()) > _MAX_NAME_CHARACTERS:
        return f"{whole[:150]}-{_digest(whole)}"
    return whole


def _agent_name(config: Config) -> str:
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
