"""Building and checking every cell of a grid, before any of them runs."""

import contextlib
import dataclasses
import functools

from coherl import config, envs, games
from coherl.batch import Spec
from coherl.config import notices, parts
from coherl.config.building import Config
from coherl.errors import UserError, require
from coherl.gin_text import presets
from coherl.gin_text.macros import REQUIRED
from coherl.gin_text.syntax import FLAGS, Binding, Import, Reference, Statement, from_text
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
    reached_axes: frozenset[str]  # the further axes whose part this run has
    idle: notices.Reasons  # of what was typed or swept


class Cells:
    """The distinct runs of a grid.

    `defaults` are those that the sweep's stored runs keep.
    With `allow_no_data`, a grid that requires --data and lacks it is checked in all but its data.
    """

    def __init__(
        self, grid: Grid, defaults: Bindings | None = None, *, allow_no_data: bool = False
    ) -> None:
        self.grid, self._shared, self._defaults = grid, grid.shared, defaults or {}
        data = [binding.value for binding in _bindings_of(DATA, grid.shared)]
        self.lacks_data = allow_no_data and data[-1:] == [REQUIRED] and DATA not in grid.swept
        if self.lacks_data:
            self._shared = [*grid.shared, Binding("Offline", "data", None, FLAGS)]
        self._swept, self._further = set(grid.swept), grid.further_axes
        self._statements = functools.cache(self._with_preset)
        self._unswept = functools.cache(self._without_further_axes)
        self._typed = notices.typed(grid.shared)
        points = list(grid.points())
        first = self._build(points[0])  # imports the user's modules, which may register games
        swept_games = [
            axis.value for axis in grid.axes.get(GAME, ()) if isinstance(axis.value, str)
        ]
        self.datasets = Datasets(
            [envs.resolve(game) for game in swept_games],
            prefer_first_run=first.settings.run.prefer_first_run,
        )
        self._sweeps_sticky = len(set(map(games.sticky_of_id, swept_games))) > 1

        with messages.each_once():
            every_cell = list(map(self._cell, points))
        distinct: dict[frozenset[tuple[str, str]], Cell] = {}
        for cell in every_cell:
            distinct.setdefault(self.identity(cell.bindings), cell)
        self.cells = list(distinct.values())
        for name in grid.further_axes:
            require(
                "." not in name or any(name in cell.reached_axes for cell in every_cell),
                f"In {grid.swept[name].where}: no run uses {name}, so sweeping it would change nothing.",
            )
        notices.warn_of_idle([cell.idle for cell in every_cell])
        for name in grid.axes:
            if all(name in arm for arm in grid.arms):
                log.warning(f"the axis of {name} has no effect on any run: every arm sets it.")
        if repeats := len(points) - len(self.cells):
            log.info(
                f"{repeats:,} of the grid's {len(points):,} cells repeat the settings of another: left out."
            )

    @property
    def imports(self) -> list[Import]:
        return [each for each in self._shared if isinstance(each, Import) and parts.is_users(each)]

    def identity(self, bindings: Bindings) -> frozenset[tuple[str, str]]:
        """What makes a run this run: the settings that may not change, those swept, and being offline."""
        has_data = from_text(bindings.get(DATA, "None")) is not None
        mode = "offline" if self.lacks_data or has_data else "online"
        return frozenset([("the mode", mode), *identity.fixed(bindings, self._swept).items()])

    def _cell(self, point: Point) -> Cell:
        built = self._build(point)
        if not self._defaults:  # stored runs go on as the agents that they are
            inputs.require_named_agent(built)
        notices.warn_of_game_id(built)
        notices.warn_of_subclasses(built)
        checked = inputs.check(
            self._with_data(built), self.datasets.open, allow_imports=self.grid.allow_imports
        )
        settings, agent = checked.settings, _agent(point)
        if self.lacks_data:
            given = built.settings.offline
            offline = dataclasses.replace(given, align_rewards=given.align_rewards is not False)
            settings = dataclasses.replace(settings, offline=offline)
        in_force = dataclasses.replace(checked.config, settings=settings)
        bindings = in_force.bindings()

        further = {name: point[name] for name in self._further if name in point}
        changed, reached_axes = {}, set()
        for name, binding in further.items():
            if not binding.parameter:  # a macro
                changed[name] = binding.value
            elif setting := notices.reached(in_force, binding):
                reached_axes.add(name)
                if bindings[setting] != self._unswept(agent, checked.spec).get(setting):
                    changed[name] = binding.value
        in_full = {name: binding.value for name, binding in further.items()}
        if self._sweeps_sticky:  # Pong-v0 and Pong-v4 are both named Pong
            in_full.setdefault("Environment.sticky", settings.environment.sticky)

        is_offline = self.lacks_data or settings.is_offline
        agent_name = agent or names.of_agent(in_force)
        return Cell(
            name=names.name(settings, agent_name, changed),
            full_name=names.name(settings, agent_name, in_full),
            config=in_force,
            bindings=bindings,
            spec=checked.spec,
            code=checked.code,
            is_offline=is_offline,
            reached_axes=frozenset(reached_axes),
            idle=notices.reasons(
                in_force, [*self._typed, *further.values()], is_offline=is_offline
            ),
        )

    def _build(self, point: Point) -> Config:
        swept = [binding for name, binding in point.items() if name != AGENT]
        built = config.build([*self._statements(_agent(point)), *swept]).keeping(self._defaults)
        return dataclasses.replace(built, named_agent=_agent(point), typed=tuple(self._typed))

    def _with_preset(self, agent: str | None) -> list[Statement]:
        preset = config.read(agent)
        for name in presets.DEFINING:
            ours, theirs = _bindings_of(name, preset), _bindings_of(name, self._shared)
            if ours and theirs and not self._is_a_kind_of(theirs[-1], ours[-1]):
                raise UserError(
                    f"In {theirs[-1].where}: {name} overrides the preset, so the runs named {agent} would be "
                    "of another agent.\nUse files that suit any agent, such as offline.gin, or name no agent."
                )
        return [*preset, *self._shared]

    def _is_a_kind_of(self, given: Binding, preset: Binding) -> bool:
        """Whether `given` binds what the preset does, or a subclass of it."""
        if not (isinstance(given.value, Reference) and isinstance(preset.value, Reference)):
            return given.value == preset.value
        modules = {statement.bound_to: parts.import_module(statement) for statement in self.imports}
        maker = parts.lookup(given.value.name, modules, given.where)
        return parts.BUILT_IN[preset.value.name] in (maker, *parts.bases(maker))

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


def _bindings_of(name: str, statements: list[Statement]) -> list[Binding]:
    return [
        s for s in statements if isinstance(s, Binding) and f"{s.selector}.{s.parameter}" == name
    ]


def _agent(point: Point) -> str | None:
    return point[AGENT].value if AGENT in point else None
