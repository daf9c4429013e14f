"""A run's game and data: checked against each other before any long work, and then loaded."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from coherl import envs, games, probe, replay
from coherl.agents import RandomShift, core, torsos
from coherl.batch import Spec
from coherl.config import notices, parts
from coherl.config.building import Config
from coherl.data import alignment, formats
from coherl.data.dataset import from_source
from coherl.data.formats.minari_data import Minari
from coherl.data.formats.source import Source
from coherl.envs import env_specs, general, observations, roms
from coherl.errors import UserError, require
from coherl.gin_text import presets
from coherl.gin_text.syntax import FLAGS
from coherl.runs import logged
from coherl.settings import Environment, Settings
from coherl.support.messages import log
from coherl.training import code, heldout, probing

_ATARI_SUPPORT = (-10, 10)
_ALLOW = "If you trust the data, add --allow_imports. To train without evaluation: --eval_steps 0."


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
        return probing.of_random_play(environment, count, self.inputs.units)

    @functools.cached_property
    def heldout(self) -> heldout.Samples:
        assert self.dataset is not None
        settings = self.inputs.settings
        return heldout.choose(
            self.dataset, settings.window(self.inputs.spec), settings.offline.holdout
        )

    @staticmethod
    def load(inputs: Inputs) -> "Data":
        offline, probe = inputs.settings.offline, inputs.settings.probe
        rom, dataset, states = inputs.settings.environment.rom, None, None
        if inputs.data:
            aligns = bool(offline.align_rewards)
            source = alignment.settled(
                inputs.data, align=aligns, rom=rom, undecided=offline.undecided_rewards
            )
            rule, seed = offline.selection, offline.selection_seed
            dataset = from_source(source, offline.percent, rule, seed)
        if inputs.probe_data:
            states = probing.choose_in(
                inputs.probe_data, probe.percent, probe.states, inputs.units, rom
            )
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
    require(offline.data or not offline.holdout, "--holdout needs --data, whose episodes it keeps.")
    if getattr(settings.agent.head, "is_offline_only", False) and not offline.data:
        head = parts.gin_name(type(settings.agent.head))
        raise UserError(f"{head} imitates logged actions, so it trains offline only. Give --data.")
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
    config, spec, spaces, data = settle_environment(config, data, allow_imports=allow_imports)
    settings, own_code = config.settings, code.of(config)
    if probe_data:
        probe_data = for_game(probe_data, settings.environment, spec)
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
        require(importlib.util.find_spec("wandb"), "--wandb needs: pip install 'coherl[wandb]'.")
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


def settle_environment(
    config: Config, data: Source | None, *, allow_imports: bool
) -> tuple[Config, Spec, dict[str, Any] | None, Source | None]:
    """Settles the game's standard name, its protocol and its ROM. Also gives the spec, the spaces' record and the data.

    A run on data that does not evaluate needs no environment, so nothing is imported for it.
    """
    typed = config.settings.environment.game
    require(typed or data, "Name a --game, or give --data.")
    game = data.game if data and typed in (None, data.game) else envs.resolve(str(typed))
    if data:
        data = _of_game(data, game)
        config = _with_protocol(config, data, game)
    plays = data is None or config.settings.evaluation.steps > 0
    environment = dataclasses.replace(config.settings.environment, game=game)
    may_differ = not plays or "Environment.rom" in config.defaults
    environment = with_rom(environment, data.rom_md5 if data else None, may_differ=may_differ)
    if plays:
        _require_playable(environment, is_typed=bool(typed), allow_imports=allow_imports)
    if environment.is_atari:
        spec, spaces = envs.spec(environment), None
    elif data and not plays:
        spec, spaces = _in_layout(data, environment).spec, data.spaces
    else:
        own = general.own_spaces(environment)
        spec, spaces = own.spec(str(game), environment.layout), own.record()
        for notice in observations.notices(str(game), own.observation, environment.layout):
            log.warning(notice)
    if data:
        data = for_game(data, environment, spec)
        require(
            data.spec.num_actions == spec.num_actions,
            f"{data.path} has {data.spec.num_actions} actions, and the run {spec.num_actions}. "
            f"Bind Environment.full_action_set = {not environment.full_action_set}.",
        )
    settings = dataclasses.replace(config.settings, environment=environment)
    return dataclasses.replace(config, settings=settings), spec, spaces, data


def with_rom(environment: Environment, data_md5: str | None, *, may_differ: bool) -> Environment:
    """With the file to play, or None for ale-py's. It must look like the data, unless the user named that very file."""
    game, given = str(environment.game), environment.rom
    file = roms.file_for(game, given, data_md5) if environment.is_atari else given
    roms.md5(game, file)  # refuses a file that is no ROM of the game
    if mismatch := roms.mismatch(game, data_md5, file):
        require(may_differ or (given and Path(given).expanduser().is_file()), mismatch)
        log.warning(mismatch)
    return dataclasses.replace(environment, rom=str(Path(file).absolute()) if file else None)


def for_game(source: Source, environment: Environment, spec: Spec) -> Source:
    """The source, told its game if it did not know. Refuses data of another game, or with other frames."""
    source = _in_layout(_of_game(source, environment.game), environment)
    # The probe reads no actions, so Atari's may be from either set.
    actions = source.spec.num_actions if environment.is_atari else spec.num_actions
    if source.spec != dataclasses.replace(spec, num_actions=actions):
        raise UserError(f"The data in {source.path} has {source.spec}, but the run has {spec}.")
    return source


def _of_game(source: Source, game: str | None) -> Source:
    if game and source.game and source.game.rpartition(":")[2] != game.rpartition(":")[2]:
        raise UserError(f"The data in {source.path} is from {source.game}, not {game}.")
    return source.of_game(game) if game else source


def _in_layout(source: Source, environment: Environment) -> Source:
    """Only Minari holds the observations themselves. Other formats hold frames."""
    if isinstance(source, Minari) and source.layout != environment.layout:
        return source.in_layout(environment.layout)
    return source


def _with_protocol(config: Config, data: Source, game: str | None) -> Config:
    """An agent is scored as its data was played, unless the user has chosen otherwise."""
    where, protocol = f"the data in {data.path}", dict(data.protocol)
    if game is None:
        is_atari = data.spec.stack > 1
        require(not is_atari, f"The data in {data.path} does not tell its game. Add --game.")
        log.info(f"{data.path} names no environment, so without --game there is no evaluation.")
        config = config.with_values({"Evaluation.steps": 0}, where)
    if protocol.get("sticky", 0) is None:
        del protocol["sticky"]
        by_id = games.sticky_of_id(config.settings.environment.game or "") is not None
        require(
            by_id or config.is_chosen("Environment.sticky"),
            f"The data in {data.path} does not record whether it had sticky actions. "
            "Bind Environment.sticky to 0.25 or 0. Minari's own Atari data has 0.",
        )
    recorded = {f"Environment.{name}": value for name, value in protocol.items()}
    fitted = config.unless_chosen({"Environment.game": game} | recorded, where)
    before, after = config.settings.environment, fitted.settings.environment
    for name, value in protocol.items():
        if (used := getattr(after, name)) != value:
            log.warning(f"the data has Environment.{name} = {value!r}, and this run {used!r}.")
        elif getattr(before, name) != value and name != "env_spec":  # which is too long to show
            log.info(f"Taking Environment.{name} = {value!r} from the data.")
    return fitted


def _require_playable(environment: Environment, *, is_typed: bool, allow_imports: bool) -> None:
    """What a dataset names is not the user's own word, so it imports nothing unasked."""
    if ":" in str(environment.game) and not (is_typed or allow_imports):
        raise UserError(f"The data's {environment.game} needs a module imported. {_ALLOW}")
    envs.register(environment)
    if (foreign := env_specs.foreign(environment.env_spec)) and not allow_imports:
        raise UserError(f"The data's environment needs {', '.join(foreign)} imported. {_ALLOW}")
    if environment.is_atari:
        env_specs.require_playable_on_atari(environment.env_spec)
