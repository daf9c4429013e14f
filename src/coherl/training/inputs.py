"""A run's game and data: checked against each other before any long work, and then loaded."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from coherl import games, probe, replay
from coherl.agents import RandomShift, core, torsos
from coherl.batch import Spec
from coherl.config import notices, parts
from coherl.config.building import Config
from coherl.data import alignment, formats
from coherl.data.dataset import from_source
from coherl.data.formats.source import Source
from coherl.errors import UserError, require
from coherl.gin_text import presets
from coherl.gin_text.syntax import FLAGS
from coherl.runs import logged, tracking
from coherl.settings import Settings
from coherl.training import code, environments, played_states, probing

_ATARI_SUPPORT = (-10, 10)


@dataclasses.dataclass(frozen=True)
class Inputs:
    config: Config  # with the game's standard name, its protocol, the torso, and absolute paths
    spec: Spec
    spaces: dict[str, Any] | None  # see `OwnSpaces.record`
    data: Source | None
    probe_data: Source | None
    code: code.Code

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def units(self) -> int:
        """Of the widest layer that is probed."""
        return probing.most_units(self.settings.agent, self.spec, self.settings.probe)


@dataclasses.dataclass(frozen=True)
class Data:
    """What runs that train together load once."""

    inputs: Inputs
    dataset: replay.Dataset | None
    probe_states: probing.ProbeStates | None  # if they come from data

    @functools.cached_property
    def random_play(self) -> probing.ProbeStates:
        environment, count = self.inputs.settings.environment, self.inputs.settings.probe.states
        return played_states.of_random_play(environment, count, self.inputs.units)

    @staticmethod
    def load(inputs: Inputs) -> "Data":
        offline, probe = inputs.settings.offline, inputs.settings.probe
        dataset = states = None
        if inputs.data:
            aligns, rom = bool(offline.align_rewards), inputs.settings.environment.rom
            source = alignment.settled(
                inputs.data, align=aligns, rom=rom, undecided=offline.undecided_rewards
            )
            rule, seed = offline.selection, offline.selection_seed
            dataset = from_source(source, offline.percent, selection=rule, selection_seed=seed)
        if inputs.probe_data:
            states = probing.choose_in(inputs.probe_data, probe.percent, probe.states, inputs.units)
        elif probe.states and dataset is not None:
            states = probing.choose(dataset, probe.states, inputs.units)
        return Data(inputs, dataset, states)


def check(
    config: Config,
    open_source: Callable[[str], Source] | None = None,
    *,
    allow_imports: bool = False,
) -> Inputs:
    """Opens the data's headers, settles what depends on the game or the data, and refuses whatever cannot work."""
    settings = config.settings
    offline, probed = settings.offline, settings.probe
    if offline.percent != 100 and not offline.data:
        raise UserError("--percent needs --data. For the probe's data, bind Probe.percent.")
    open_source = open_source or functools.partial(
        formats.open_source, prefer_first_run=settings.run.prefer_first_run
    )
    data = open_source(offline.data) if offline.data else None
    probe_data = open_source(probed.data) if probed.data and probed.states else None
    is_allowed = settings.run.allow_missing_shards or "Run.allow_missing_shards" in config.defaults
    for source in filter(None, (data, probe_data)):
        advice = "bind Run.allow_missing_shards = True"
        formats.require_all_shards(source, advice, is_allowed=is_allowed)
    code.import_environment(settings.environment, data)
    config, spec, spaces, data = environments.settle(config, data, allow_imports=allow_imports)
    settings, own_code = config.settings, code.of(config)
    if probe_data:
        probe_data = environments.for_game(probe_data, settings.environment, spec)
    is_small_grid = isinstance(torsos.default_torso(spec), torsos.GridTorso)
    if is_small_grid and isinstance(settings.agent.augmentation, RandomShift):
        # Its default suits Atari's 84 pixels, and would push much of the grid out of view.
        config = config.unless_chosen({"RandomShift.pad_pixels": 1}, "the frames' size")
    agent = config.with_torso(spec).settings.agent
    _require_support(config, settings.environment.game or "this data")
    settings.require_countable()
    if config.user_parts:  # ours need no trial, which would slow the check of a large sweep
        logged.require_new(core.scalar_names(agent, spec))
    if probed.states:
        probe.require_enough_states(probed.states, probing.most_units(agent, spec, probed))
    if settings.run.wandb:
        tracking.require_client()
    aligns = data is not None and offline.align_rewards is not False
    if data and aligns and not offline.undecided_rewards:
        alignment.require_decidable(data, settings.environment.rom)
    play = probed.play if settings.probes_play else "random"  # unused, it must not tell runs apart
    settings = dataclasses.replace(
        settings,
        run=dataclasses.replace(settings.run, init_from=_absolute(settings.run.init_from)),
        agent=agent,
        offline=dataclasses.replace(offline, data=_absolute(offline.data), align_rewards=aligns),
        probe=dataclasses.replace(probed, data=_absolute(probed.data), play=play),
    )
    config = dataclasses.replace(config, settings=settings)
    return Inputs(config, spec, spaces, data, probe_data, own_code)


def require_named_agent(config: Config) -> None:
    """A gin file that defines an agent outranks --agent, so the two must name the same one."""
    if not (named := config.named_agent):
        return
    own = presets.get(named).statements
    defining = [config.binding(name) for name in presets.DEFINING]
    files = [b.file for b in defining if b and b.file and b not in own]
    found = config.preset()
    if found not in (named, None) and (files or config.started_from != named):
        raise UserError(
            f"The gin files make this a run of {found}, and --agent names {named}.\n"
            "Drop --agent, or give only files that suit any agent, such as offline.gin."
        )


def _require_support(config: Config, game: str) -> None:
    """Nothing tells what range of values another environment has, and a support that is too narrow caps them."""
    head: Any = config.settings.agent.head
    if games.find(game) or not hasattr(head, "v_max"):
        return
    edges = ("v_min", "v_max")
    bindings = [b for b in config.bound.settings.values() if b.parameter in edges]
    bindings = [b for b in bindings if notices.reached(config, b)]
    # A head that is given as an object binds all its fields, whether or not the user set them.
    is_ataris = (head.v_min, head.v_max) == _ATARI_SUPPORT
    is_chosen = any(not b.is_shipped and not (is_ataris and b.where == FLAGS) for b in bindings)
    is_kept = any(name.endswith(edges) for name in config.defaults)
    is_the_heads_own = not bindings and not is_ataris
    # cartpole.gin has a support for CartPole, and minatar.gin one for MinAtar.
    is_for_game = any(b.file and b.file.stem in game.lower() for b in bindings)
    name = parts.gin_name(type(head))
    require(
        is_chosen or is_kept or is_the_heads_own or is_for_game,
        f"{name} can only predict values in [{head.v_min:g}, {head.v_max:g}], a range that was not chosen for {game}.\n"
        f"Bind {name}.v_min and {name}.v_max to the lowest and the highest discounted return.",
    )


def _absolute(path: str | None) -> str | None:
    return path and formats.absolute(path)
