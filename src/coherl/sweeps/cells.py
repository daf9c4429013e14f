"""Building and checking every cell of a grid, before any of them runs."""

import contextlib
import dataclasses
import functools

from coherl import config, envs
from coherl.batch import Spec
from coherl.config import notices
from coherl.config.building import Config
from coherl.errors import UserError
from coherl.gin_text import presets
from coherl.gin_text.macros import REQUIRED
from coherl.gin_text.syntax import FLAGS, Binding, from_text
from coherl.runs import identity
from coherl.runs.identity import Bindings
from coherl.settings import Offline
from coherl.support import messages
from coherl.support.messages import log
from coherl.sweeps import names
from coherl.sweeps.datasets import Datasets
from coherl.sweeps.grid import AGENT, GAME, Grid, Point
from coherl.training import inputs
from coherl.training.code import Code

DATA = "Offline.data"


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

        agent_name = agent or names.of_agent(in_force)
        name = names.name(settings, agent_name, changed)
        full_name = names.name(settings, agent_name, {n: b.value for n, b in further.items()})
        return Cell(name, full_name, in_force, bindings, checked.spec, checked.code, is_offline)

    def _build(self, point: Point) -> Config:
        swept = [binding for name, binding in point.items() if name != AGENT]
        built = config.build([*self._statements(_agent(point)), *swept]).keeping(self._defaults)
        return dataclasses.replace(built, named_agent=_agent(point), typed=tuple(self._typed))

    def _require_kind(self, built: Config, preset: presets.Preset) -> None:
        """What defines an agent may be replaced for all runs only by a subclass."""
        replaced = [name for name in presets.DEFINING if built.binding(name) in self._shared]
        for name in replaced:
            if name in preset.departures(names.as_built_in(built.settings)):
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
