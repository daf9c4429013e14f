"""Checking a run's game and data against each other, before any long work."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

from coherl import envs, games, probe
from coherl.agents import core, torsos
from coherl.batch import Spec
from coherl.data import formats
from coherl.data.formats.source import Source
from coherl.errors import UserError, require
from coherl.runs import logged, tracking
from coherl.runs.folder import RunFolder
from coherl.settings import Settings
from coherl.training import limits, probing

# A sweep checks many runs of each game.
_warn_of_other_rom_once = functools.cache(envs.warn_of_other_rom)
_check_bundled_rom_once = functools.cache(envs.rom_md5)


@dataclasses.dataclass(frozen=True)
class Inputs:
    settings: Settings  # with the game's standard name, the torso chosen, and absolute paths
    spec: Spec
    data: Source | None
    probe_data: Source | None
    notices: tuple[str, ...] = ()  # on the data, and on how the game's observations are read


def check(
    settings: Settings,
    open_source: Callable[[str], Source] = formats.open_source,
    *,
    torso_for: Callable[[Spec], torsos.Torso] = torsos.default_torso,
    begun_with: Spec | None = None,
) -> Inputs:
    """Opens the data's headers, settles the game, and refuses whatever cannot work.

    Args:
        settings: as the user gave them.
        open_source: opens a dataset.
        torso_for: gives the torso, if the settings name none.
        begun_with: the shapes that the run has trained on, if it is being resumed.
    """
    offline, probed = settings.offline, settings.probe
    require(
        offline.data or offline.percent == 100,
        "--percent selects part of --data, and this run has none. For the probe's data, bind Probe.percent.",
    )
    data = open_source(offline.data) if offline.data else None
    probe_data = open_source(probed.data) if probed.data and probed.states else None
    for source in filter(None, (data, probe_data)):
        if not settings.run.allow_missing_shards:
            formats.require_all_shards(source, "bind Run.allow_missing_shards = True")
    name = settings.environment.game or (data and data.game)
    require(
        name,
        f"The data in {offline.data} does not tell its game. Add --game."
        if data
        else "Name a --game, or give --data.",
    )
    # A name from a dataset is not the user's own word, so it must not import a module.
    require(
        settings.environment.game or ":" not in str(name),
        f"The data is from {name}, which needs a module imported. Allow that with --game {name}.",
    )
    game = envs.resolve(str(name))
    if recorded := begun_with or (data and data.spec):
        game = envs.as_recorded(game, recorded)
    spec, notices = envs.examine(game, full_action_set=settings.environment.full_action_set)
    notices += (*_of_growing_log(data), *_of_growing_log(probe_data))
    rom = _absolute(settings.environment.rom)
    if rom:
        envs.rom_md5(game, rom)
    else:
        _check_bundled_rom_once(game)
    if data:
        data = for_game(data, game, spec)
        _require_same_actions(data, game, spec)
        _warn_of_other_rom_once(game, data.rom_md5, rom)
    agent = dataclasses.replace(settings.agent, torso=settings.agent.torso or torso_for(spec))
    limits.check(dataclasses.replace(settings, agent=agent))
    if _has_users_parts(agent):  # ours need no trial, which would slow the check of a large sweep
        logged.require_new(core.scalar_names(agent, spec))
    if probed.states:
        probe.require_enough_states(probed.states, probing.most_units(agent, spec, probed))
    if settings.run.wandb:
        tracking.require_client()
    # An online run has no stored rewards, and records what the first release would have.
    aligns = data is not None and offline.align_rewards is not False
    settings = dataclasses.replace(
        settings,
        run=dataclasses.replace(settings.run, init_from=_absolute(settings.run.init_from)),
        environment=dataclasses.replace(settings.environment, game=game, rom=rom),
        agent=agent,
        offline=dataclasses.replace(offline, data=_absolute(offline.data), align_rewards=aligns),
        probe=dataclasses.replace(probed, data=_absolute(probed.data)),
    )
    return Inputs(settings, spec, data, probe_data and for_game(probe_data, game, spec), notices)


def for_game(source: Source, game: str, spec: Spec) -> Source:
    """The source, told its game if it did not know. Refuses data of another game, or with other frames."""
    require(
        source.game is None or source.game.rpartition(":")[2] == game.rpartition(":")[2],
        f"The data in {source.path} is from {source.game}, not {game}. Change --game or the data.",
    )
    source = source.of_game(game)
    # The probe reads no actions, so Atari's may be from either set.
    actions = source.spec.num_actions if games.find(game) else spec.num_actions
    require(
        source.spec == dataclasses.replace(spec, num_actions=actions),
        f"The data in {source.path} has {source.spec}, but the run sees {game} as {spec}. Record the data again.",
    )
    return source


def _require_same_actions(data: Source, game: str, spec: Spec) -> None:
    recorded, advice = data.spec.num_actions, "Record the data again."
    for is_full in (True, False):
        if games.find(game) and games.spec(game, full_action_set=is_full).num_actions == recorded:
            advice = f"Bind Environment.full_action_set = {is_full}."
    require(
        recorded == spec.num_actions,
        f"The data in {data.path} has {recorded} actions, but the run gives {game} {spec.num_actions}. {advice}",
    )


def _has_users_parts(value: object) -> bool:
    if type(value) is tuple:
        return any(map(_has_users_parts, value))
    if type(value).__module__.startswith("coherl."):
        return _has_users_parts(tuple(vars(value).values()))
    return not isinstance(value, int | float | str | None)


def _of_growing_log(source: Source | None) -> Iterator[str]:
    if source is None or source.path != (logger := RunFolder(source.path.parent)).experience:
        return
    with contextlib.suppress(UserError, KeyError, ValueError):  # the log can do without its run
        done, planned = len(logger.metrics()), int(logger.record()["settings"]["Run.iterations"])
        if done < planned:
            yield (
                f"Warning: the run that logs {source.path} has done {done} of its {planned} iterations. Once the log "
                "grows, runs that read it now cannot resume."
            )


def _absolute(path: str | None) -> str | None:
    return path and formats.absolute(path)
