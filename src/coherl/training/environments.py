"""Settling which environment a run plays: the one that the user names, by the rules that its data recorded."""

import dataclasses
from pathlib import Path
from typing import Any

from coherl import envs, games
from coherl.batch import Spec
from coherl.config.building import Config
from coherl.data.formats.minari_data import Minari
from coherl.data.formats.source import Source
from coherl.envs import env_specs, general, observations, roms
from coherl.errors import UserError, require
from coherl.settings import Environment
from coherl.support.messages import log

_ALLOW = "If you trust the data, add --allow_imports. To train without evaluation: --eval_steps 0."


def settle(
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
