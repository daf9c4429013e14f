"""Building and checking every cell of a grid, before any of them runs."""

import contextlib
import dataclasses
import functools

from coherl import config, envs, progress
from coherl.config.building import Config, is_users
from coherl.config.syntax import Binding, Import, Statement
from coherl.errors import UserError, require
from coherl.loops import inputs
from coherl.loops.settings import Offline, Settings
from coherl.replay import ring
from coherl.runs import sameness
from coherl.sweep import names
from coherl.sweep.datasets import Datasets
from coherl.sweep.grid import AGENT, GAME, REQUIRED, Grid, Point

Bindings = dict[str, str]  # every setting in force, as `Config.bindings` gives them
DATA = "Offline.data"
_WHAT_MAKES_AN_AGENT = (("Agent", "head"), ("Quantile", "munchausen"))


@dataclasses.dataclass(frozen=True)
class Cell:
    name: str  # leaves out each further axis that has the value it would have anyway
    full_name: str
    config: Config
    bindings: Bindings
    replay_bytes: int


class Cells:
    """The distinct runs of a grid.

    With `allow_no_data`, a grid that requires --data and lacks it is checked in all but its data.
    """

    def __init__(self, grid: Grid, *, allow_no_data: bool = False) -> None:
        self.grid, self._shared = grid, grid.shared
        data = [s.value for s in grid.shared if isinstance(s, Binding) and f"{s.selector}.{s.parameter}" == DATA]
        self.lacks_data = allow_no_data and data[-1:] == [REQUIRED] and DATA not in grid.swept
        if self.lacks_data:
            self._shared = [*grid.shared, Binding("Offline", "data", None, "the flags")]
        self._free, self._further = sameness.FREE - grid.swept.keys(), grid.further_axes
        self._statements = functools.cache(self._with_preset)
        self._unswept = functools.cache(self._without_further_axes)
        points = list(grid.points())
        self._build(points[0])  # imports the user's modules, which may register games
        swept_games = [axis.value for axis in grid.axes.get(GAME, ()) if isinstance(axis.value, str)]
        self.datasets = Datasets([envs.resolve(game) for game in swept_games])

        distinct: dict[frozenset[tuple[str, str]], Cell] = {}
        for cell in map(self._cell, points):
            distinct.setdefault(self.identity(cell.bindings), cell)
        self.cells = list(distinct.values())
        for name in grid.further_axes:
            require(
                "." not in name or any(_in_force(name, cell.bindings) for cell in self.cells),
                f"In {grid.swept[name].where}: no run uses {name}, so sweeping it would change nothing.",
            )
        if repeats := len(points) - len(self.cells):
            progress.say(f"{repeats:,} of the grid's {len(points):,} cells repeat the settings of another: left out.")

    @property
    def imports(self) -> list[Import]:
        return [statement for statement in self._shared if isinstance(statement, Import) and is_users(statement)]

    def identity(self, bindings: Bindings) -> frozenset[tuple[str, str]]:
        """What makes a run this run: the settings that resuming holds it to, those swept, and being offline."""
        mode = "offline" if self.lacks_data or bindings.get(DATA, "None") != "None" else "online"
        return frozenset([("the mode", mode), *(item for item in bindings.items() if item[0] not in self._free)])

    def _cell(self, point: Point) -> Cell:
        built = self._build(point)
        checked = inputs.check(self._with_data(built.settings), self.datasets.open)
        settings, agent = checked.settings, _agent(point)
        if self.lacks_data:
            settings = dataclasses.replace(settings, offline=built.settings.offline)
        in_force = dataclasses.replace(built, settings=settings)
        bindings = in_force.bindings()
        further = {name: point[name].value for name in self._further if name in point}
        changed = {
            name: value
            for name, value in further.items()
            if "." not in name or _in_force(name, bindings) not in (None, _in_force(name, self._unswept(agent)))
        }
        replay_bytes = 0 if settings.is_offline else ring.bytes_needed(settings.online.replay_frames, checked.spec)
        short, full = (names.name(settings, agent, values) for values in (changed, further))
        return Cell(short, full, in_force, bindings, replay_bytes)

    def _build(self, point: Point) -> Config:
        swept = [binding for name, binding in point.items() if name != AGENT]
        return config.build([*self._statements(_agent(point)), *swept])

    def _with_preset(self, agent: str | None) -> list[Statement]:
        preset = config.read(agent)
        for key in _WHAT_MAKES_AN_AGENT:
            ours, theirs = (
                [s for s in statements if isinstance(s, Binding) and (s.selector, s.parameter) == key]
                for statements in (preset, self._shared)
            )
            if ours and theirs and ours[-1].value != theirs[-1].value:
                raise UserError(
                    f"In {theirs[-1].where}: {'.'.join(key)} overrides the preset, so the runs named {agent} would be "
                    "of another agent.\nUse files that suit any agent, such as offline.gin, or name no agent."
                )
        return [*preset, *self._shared]

    def _without_further_axes(self, agent: str | None) -> Bindings:
        with contextlib.suppress(UserError):  # an axis gives a setting that has no default
            return config.build(self._statements(agent)).bindings()
        return {}

    def _with_data(self, settings: Settings) -> Settings:
        game = settings.environment.game and envs.resolve(settings.environment.game)
        offline, probe = Offline() if self.lacks_data else settings.offline, settings.probe
        if offline.data:
            offline = dataclasses.replace(offline, data=self.datasets.find(offline.data, game))
            game = game or self.datasets.open(offline.data).game
        if probe.data and probe.states:
            probe = dataclasses.replace(probe, data=self.datasets.find(probe.data, game))
        return dataclasses.replace(settings, offline=offline, probe=probe)


def _agent(point: Point) -> str | None:
    return point[AGENT].value if AGENT in point else None


def _in_force(name: str, bindings: Bindings) -> str | None:
    """A setting's value. A user's class may be named without its module, or through an alias."""
    ending = "." + ".".join(name.split(".")[-2:])
    return bindings.get(name) or next((value for other, value in bindings.items() if other.endswith(ending)), None)
