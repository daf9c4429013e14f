"""Warnings for the settings that a user typed, and that have no effect on the run."""

import collections
from collections.abc import Iterable, Sequence
from pathlib import Path

from coherl import games, losses
from coherl.config import parts
from coherl.config.building import Config
from coherl.config.parts import Maker, gin_name
from coherl.gin_text import macros, syntax
from coherl.gin_text.syntax import Binding, Statement
from coherl.settings import Environment, Settings
from coherl.support.messages import log

_ATARI_ONLY = {
    "Environment.sticky", "Environment.noop_frames", "Environment.full_action_set",
    "Environment.max_pool", "Online.terminal_on_life_loss",
}  # fmt: skip
_CLOCKS = {"Online.update_period_steps", "Online.updates_per_period"}
_REPLAY_ONLY = {
    "Online.replay_frames", "Online.compress_replay", "Agent.target_period_updates", *_CLOCKS,
}  # fmt: skip
_MODES = {"Online", "Offline"}
_STEPS_FLAG = {"Online.iteration_steps", "Offline.iteration_updates"}

# Why a setting has no effect, by its name as typed; None if it has one.
Reasons = dict[str, str | None]


def typed(statements: Iterable[Statement]) -> list[Binding]:
    """The bindings that were written for this run: not the shipped ones, nor those of a file that is shared.

    A shared file shows itself by binding what no one run can use, such as both Adam and RMSProp, or both
    Online and Offline. A run's config.gin is one, and so is each of Dopamine's files.
    """
    bindings = [s for s in statements if isinstance(s, Binding) and not s.is_shipped]
    selectors: dict[Path, set[str]] = collections.defaultdict(set)
    for binding in bindings:
        if binding.file and binding.name != "Offline.data":
            selectors[binding.file].add(binding.name.partition(".")[0])
    shared = {file for file, named in selectors.items() if _has_rivals(named)}
    flags = {binding.name for binding in bindings if binding.where == syntax.FLAGS}

    def is_implied_by_a_flag(binding: Binding) -> bool:
        """--steps binds a setting for each mode, and --eval_steps clears the count of episodes."""
        is_steps = binding.name in _STEPS_FLAG and flags >= _STEPS_FLAG
        return binding.where == syntax.FLAGS and (is_steps or binding.value is None)

    # Offline too, they turn Dopamine's steps into updates.
    if any(binding.dopamine_name for binding in bindings):
        bindings = [binding for binding in bindings if binding.name not in _CLOCKS]
    return [
        binding
        for binding in bindings
        if binding.file not in shared and not is_implied_by_a_flag(binding)
    ]


def reasons(config: Config, bindings: Iterable[Binding], *, is_offline: bool) -> Reasons:
    """For each of `bindings`, why it has no effect. The game and the torso of `config` must be settled."""
    found: Reasons = {}
    for binding in bindings:
        name = binding.typed_name
        if binding.parameter:
            reason = _why_idle(config, binding, is_offline)
        else:
            reason = _why_macro_is_idle(config, binding.selector, is_offline)
        # One of Dopamine's names may bind several of ours, and has an effect if any of them does.
        if name not in found or reason is None:
            found[name] = reason
    return found


def warn_of_idle(each_run: Sequence[Reasons]) -> None:
    """One warning for each setting that none of the runs uses."""
    by_name: dict[str, list[str | None]] = collections.defaultdict(list)
    for of_run in each_run:
        for name, reason in of_run.items():
            by_name[name].append(reason)
    on_what = " on any run" if len(each_run) > 1 else ""
    for name, why in by_name.items():
        if all(why):
            log.warning(f"{name} has no effect{on_what}: {why[0]}.")


def warn_of_game_id(config: Config) -> None:
    """What an id such as Pong-v4 does here. `config` must still hold the game as it was typed."""
    environment = config.settings.environment
    name = environment.game or ""
    sticky = games.sticky_of_id(name)
    if sticky is None:
        return
    if sticky != environment.sticky:
        where = config.bound.settings[Environment, "sticky"].where
        log.warning(
            f"the game's id means sticky actions at {sticky}, but {where} sets them to {environment.sticky}."
        )
    elif not sticky:
        log.info(
            f"An id in -v4 turns sticky actions off. To play with them, bind Environment.sticky = {games.STICKY}."
        )
    elif (preset := config.bound.settings.get((Environment, "sticky"))) and preset.value == 0:
        log.warning(
            f"this run has sticky actions at {sticky}, as the game's id means, although {preset.where} "
            "has none. To play without them, give the game's plain name, such as Pong."
        )
    if games.id_skips_at_random(name):
        log.warning(
            "the game's id means a random skip of 2 to 4 frames, but coherl always skips 4."
        )


def warn_of_overridden(config: Config, statements: list[Statement]) -> None:
    """The order of the command line does not count: flags outrank bindings."""
    bindings = [s for s in statements if isinstance(s, Binding) and s.parameter]
    flags = {binding.name: binding.value for binding in bindings if binding.where == syntax.FLAGS}
    on_the_line = {
        b.name: b for b in bindings if not (b.file or b.is_shipped or b.where == syntax.FLAGS)
    }
    for name, binding in on_the_line.items():
        if name in flags and flags[name] != macros.expand_known(binding.value, config.bound.macros):
            log.warning(f"{binding.where} has no effect: a flag sets {name} to {flags[name]!r}.")


def warn_of_subclasses(config: Config) -> None:
    """A subclass with an `__init__` of its own may have no way to take what a preset binds on its base."""
    for made in config.user_parts:
        lost = [
            binding.name
            for (owner, parameter), binding in config.bound.settings.items()
            if binding.is_shipped
            and owner in parts.bases(made.maker)
            and parameter not in parts.parameters(made.maker)
        ]
        if lost:
            log.warning(
                f"{gin_name(made.maker)} does not inherit {', '.join(lost)}: its __init__ must name them."
            )


def reached(config: Config, binding: Binding) -> str | None:
    """The setting in force that takes the value of `binding`: the one that it names, or that of a subclass."""
    named, parameter = config.bound.maker(binding), binding.parameter
    for maker in config.makers():
        if parameter in parts.parameters(maker) and config.bound.owner(maker, parameter) is named:
            return f"{gin_name(maker)}.{parameter}"
    return None


def _has_rivals(selectors: set[str]) -> bool:
    roles = [role for name in selectors if (role := _role(parts.BUILT_IN.get(name)))]
    return selectors >= _MODES or len(set(roles)) < len(roles)


def _role(maker: Maker | None) -> str | None:
    """The setting that chooses among this part and its rivals, of which a run has one."""
    if hasattr(maker, "learning_rate"):
        return "Agent.optimizer"
    if hasattr(maker, "td_loss"):
        return "Agent.head"
    if hasattr(maker, "width"):
        return "Agent.torso"
    return "Agent.regularizer" if maker in vars(losses).values() and maker else None


def _why_macro_is_idle(config: Config, name: str, is_offline: bool) -> str | None:
    users = [
        b
        for b in config.bound.settings.values()
        if name in macros.used_by(b.value, config.bound.macros)
    ]
    if all(_why_idle(config, binding, is_offline) for binding in users):
        return "only settings that are overridden or have no effect use this macro"
    return None


def _why_idle(config: Config, binding: Binding, is_offline: bool) -> str | None:
    maker = config.bound.maker(binding)
    if maker in parts.SECTIONS.values():
        return _why_unread(config.settings, gin_name(maker), binding.parameter, is_offline)
    return None if reached(config, binding) else _why_unreached(config, maker, binding.parameter)


def _why_unreached(config: Config, maker: Maker, parameter: str) -> str:
    for other in config.makers():
        if maker in parts.bases(other):
            if parameter in parts.parameters(other):
                return f"{gin_name(other)}.{parameter} has a binding or a default of its own, so bind that"
            return f"{gin_name(other)} takes no {parameter}"
    if role := _role(maker):
        return f"{role} is {config.bindings()[role]}"
    return f"nothing in use is bound to @{gin_name(maker)}()"


def _why_unread(settings: Settings, section: str, parameter: str, is_offline: bool) -> str | None:
    """Why training would not read this setting of one of the sections."""
    name, offline, evaluation = f"{section}.{parameter}", settings.offline, settings.evaluation
    if section == "Online" and is_offline:
        return "training is offline"
    if section == "Offline" and parameter != "data" and not is_offline:
        return "without --data, training is online"
    if name in ("Offline.selection", "Offline.selection_seed") and offline.percent == 100:
        return "Offline.percent is 100, which keeps all the data"
    if name == "Offline.selection_seed" and not offline.selection.startswith("random"):
        return f"the selection {offline.selection!r} draws nothing at random"
    if name == "Offline.device_bytes" and offline.placement == "stream":
        return "Offline.placement is 'stream'"
    if name == "Evaluation.steps" and evaluation.steps and evaluation.episodes:
        return f"Evaluation.episodes is {evaluation.episodes}. Bind it to None, or use --eval_steps"
    if name == "Evaluation.episodes" and evaluation.episodes and not evaluation.steps:
        return "Evaluation.steps is 0, which turns evaluation off"
    if name in ("Evaluation.epsilon", "Evaluation.max_envs") and not evaluation.steps:
        return "Evaluation.steps is 0, so only a later `coherl eval` would read it"
    if section == "Probe" and parameter != "states" and not settings.probe.states:
        return "Probe.states is 0, which turns the probe off"
    if name == "Probe.play" and not settings.probes_play:
        return "the probe takes its states from data"
    if name == "Probe.percent" and not settings.probe.data:
        return "it selects part of --probe_data, which is not given"
    if name in _REPLAY_ONLY and settings.online.rollouts:
        return "Online.rollouts has no replay and no target network"
    if name == "Online.exact_steps" and (settings.online.num_envs > 1 or settings.online.rollouts):
        return "these episodes run on across iterations anyway"
    if name == "Online.importance_weights" and not settings.online.prioritized:
        return "Online.prioritized is False"
    if name in _ATARI_ONLY and not games.find(str(settings.environment.game)):
        return f"{settings.environment.game} is not an Atari game"
    if name in ("Agent.penalty_scale", "Agent.alpha_schedule") and not settings.run.alpha:
        return "Run.alpha is 0"
    return None
