"""Warnings for the settings that a user typed, and that have no effect on the run."""

import collections
import re
from collections.abc import Iterable, Sequence

from coherl import games, losses
from coherl.config import parts
from coherl.config.building import Config
from coherl.config.parts import Maker, gin_name
from coherl.gin_text import macros
from coherl.gin_text.syntax import FLAGS, Binding, Statement
from coherl.settings import Settings
from coherl.support.messages import log

_ATARI_ONLY = "Environment.(sticky|noop_frames|full_action_set|max_pool|mode|difficulty)|Online.terminal_on_life.*"
_CLOCKS = "Online.(update_period_steps|updates_per_period)"
_REPLAY_ONLY = f"Online.(replay_frames|compress_replay)|Agent.target_period_updates|{_CLOCKS}"
# --steps binds a setting for each mode, and --eval_steps clears the count of episodes.
_IMPLIED_BY_FLAGS = {"Online.iteration_steps", "Offline.iteration_updates", "Evaluation.episodes"}
# By an attribute of a part, the setting that chooses among it and its rivals.
_ROLES = {"learning_rate": "Agent.optimizer", "td_loss": "Agent.head", "width": "Agent.torso"}

# Why a setting has no effect, by its name as typed; None if it has one.
Reasons = dict[str, str | None]


def typed(statements: Iterable[Statement]) -> list[Binding]:
    """The bindings that were written for this run: not the shipped ones, nor those of a file that is shared.

    A shared file shows itself by binding what no one run can use, such as both Adam and RMSProp, or both
    Online and Offline. A run's config.gin is one, and so is each of Dopamine's files.
    """
    bindings = [s for s in statements if isinstance(s, Binding) and not s.is_shipped]
    selectors = collections.defaultdict(set)
    for binding in bindings:
        if binding.file and binding.name != "Offline.data":
            selectors[binding.file].add(binding.name.partition(".")[0])
    shared = {file for file, named in selectors.items() if _has_rivals(named)}
    # Offline too, the clocks turn Dopamine's steps into updates.
    if any(binding.dopamine_name for binding in bindings):
        bindings = [binding for binding in bindings if not re.fullmatch(_CLOCKS, binding.name)]
    bindings = [binding for binding in bindings if binding.file not in shared]
    return [b for b in bindings if not (b.where == FLAGS and b.name in _IMPLIED_BY_FLAGS)]


def reasons(config: Config, bindings: Iterable[Binding], *, is_offline: bool) -> Reasons:
    """For each of `bindings`, why it has no effect. The game and the torso of `config` must be settled."""
    found: Reasons = {}
    for binding in bindings:
        # One of Dopamine's names may bind several of ours, and has an effect if any of them does.
        reason = _why_idle(config, binding, is_offline)
        found[binding.typed_name] = reason and found.get(binding.typed_name, reason)
    return found


def is_atari_only(name: str) -> bool:
    return re.fullmatch(_ATARI_ONLY, name) is not None


def warn_of_idle(each_run: Sequence[Reasons]) -> None:
    """One warning for each setting that none of the runs uses."""
    on_what = " on any run" if len(each_run) > 1 else ""
    for name, why in collections.ChainMap(*each_run).items():
        if all(of_run.get(name, why) for of_run in each_run):
            log.warning(f"{name} has no effect{on_what}: {why}.")


def warn_of_game_id(config: Config) -> None:
    """If an id such as Pong-v4 and a binding disagree. `config` must still hold the game as it was typed."""
    environment, binding = config.settings.environment, config.binding("Environment.sticky")
    meant, used = games.sticky_of_id(environment.game or ""), environment.sticky
    if binding and meant not in (None, macros.expand_known(binding.value, config.bound.macros)):
        log.warning(f"the game's id and {binding.where} differ on sticky actions. Using {used}.")
    if meant is not None and games.id_skips_at_random(str(environment.game)):
        log.warning("the game's id means a random skip of 2 to 4 frames. coherl always skips 4.")


def warn_of_overridden(config: Config, statements: list[Statement]) -> None:
    """The order of the command line does not count: flags outrank bindings."""
    bindings = [s for s in statements if isinstance(s, Binding) and not (s.file or s.is_shipped)]
    flags = {binding.name: binding.value for binding in bindings if binding.where == FLAGS}
    for name, binding in {b.name: b for b in bindings if b.where != FLAGS}.items():
        if name in flags and flags[name] != macros.expand_known(binding.value, config.bound.macros):
            log.warning(f"{binding.where} has no effect: a flag sets {name} to {flags[name]!r}.")


def warn_of_subclasses(config: Config) -> None:
    """A subclass with an `__init__` of its own may have no way to take what a preset binds on its base."""
    for _, maker, _ in config.user_parts:
        for (owner, name), binding in config.bound.settings.items():
            is_inherited = binding.is_shipped and owner in parts.bases(maker)
            if is_inherited and name not in parts.parameters(maker):
                log.warning(f"{gin_name(maker)} does not inherit {binding.name}: see its __init__.")


def reached(config: Config, binding: Binding) -> str | None:
    """The setting in force that takes the value of `binding`: the one that it names, or that of a subclass."""
    named, parameter = config.bound.maker(binding), binding.parameter
    for _, maker, _ in config.in_use():
        if parameter in parts.parameters(maker) and config.bound.owner(maker, parameter) is named:
            return f"{gin_name(maker)}.{parameter}"
    return None


def _has_rivals(selectors: set[str]) -> bool:
    roles = [role for name in selectors if (role := _role(parts.BUILT_IN.get(name)))]
    return selectors >= {"Online", "Offline"} or len(set(roles)) < len(roles)


def _role(maker: Maker | None) -> str | None:
    if maker and maker in vars(losses).values():
        return "Agent.regularizer"
    return next((role for attribute, role in _ROLES.items() if hasattr(maker, attribute)), None)


def _why_idle(config: Config, binding: Binding, is_offline: bool) -> str | None:
    bound = config.bound
    if not binding.parameter:
        uses = {key: macros.used_by(b.value, bound.macros) for key, b in bound.settings.items()}
        users = [bound.settings[key] for key in uses if binding.selector in uses[key]]
        is_idle = all(_why_idle(config, user, is_offline) for user in users)
        return "no setting that has an effect uses this macro" if is_idle else None
    maker = bound.maker(binding)
    if maker in parts.SECTIONS.values():
        cause = _ruled_out_by(config.settings, binding.name, is_offline)
    elif reached(config, binding):
        return None
    elif not (cause := _role(maker)):
        return "no part that is in use takes it"
    return cause and f"{cause} is {config.bindings()[cause]}"


def _ruled_out_by(settings: Settings, name: str, is_offline: bool) -> str | None:
    """The setting because of which training would not read `name`."""
    online, offline, evaluation = settings.online, settings.offline, settings.evaluation
    rules = [  # the names, when they are not read, and the cause
        ("Online.*", is_offline, "Offline.data"),
        ("Offline.(?!data$).*", not is_offline, "Offline.data"),
        ("Offline.selection.*", offline.percent == 100, "Offline.percent"),
        ("Offline.selection_seed", "random" not in offline.selection, "Offline.selection"),
        ("Offline.device_bytes", offline.placement == "stream", "Offline.placement"),
        ("Evaluation.steps", evaluation.steps and evaluation.episodes, "Evaluation.episodes"),
        ("Evaluation.episodes", evaluation.episodes and not evaluation.steps, "Evaluation.steps"),
        ("Evaluation.(epsilon|max_envs)", not evaluation.steps, "Evaluation.steps"),
        ("Probe.(?!states|measures).*", not settings.probe.states, "Probe.states"),
        ("Probe.play", settings.probe.data, "Probe.data"),
        ("Probe.play", is_offline, "Offline.data"),
        ("Probe.percent", not settings.probe.data, "Probe.data"),
        (f"{_REPLAY_ONLY}|Online.exact_steps", online.rollouts, "Online.rollouts"),
        ("Online.exact_steps", online.num_envs > 1, "Online.num_envs"),
        ("Agent.sequence_steps", not (settings.agent.losses or settings.run.alpha), "Agent.losses"),
        ("Online.importance_weights", not online.prioritized, "Online.prioritized"),
        (_ATARI_ONLY, not settings.environment.is_atari, "Environment.game"),
        ("Agent.(penalty_scale|alpha_schedule)", not settings.run.alpha, "Run.alpha"),
    ]
    causes = (cause for names, holds, cause in rules if holds and re.fullmatch(names, name))
    return next(causes, None)
