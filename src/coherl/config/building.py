"""From gin statements to frozen settings, with every name and type checked; and back to gin text."""

import dataclasses
import functools
import typing
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from coherl import games
from coherl.agents import torsos
from coherl.batch import Spec
from coherl.config import parts, values
from coherl.config.parts import BUILT_IN, Maker, gin_name, is_users
from coherl.errors import UserError, require
from coherl.gin_text import macros, presets
from coherl.gin_text.syntax import Binding, Import, Reference, Statement, from_text, to_text
from coherl.runs import identity
from coherl.settings import Environment, Settings

_FLAGS = {"Offline.data": "--data", "Environment.game": "--game"}
_PLAIN_TYPES = frozenset({bool, int, float, str, type(None)})
_hints = functools.cache(typing.get_type_hints)


class Made(NamedTuple):
    """A part, and the call that made it."""

    part: Any
    maker: Maker
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Bound:
    """What a list of statements binds, once later ones have overridden earlier ones."""

    settings: dict[tuple[Maker, str], Binding]  # by the class that it names, and the parameter
    macros: macros.Definitions
    modules: parts.Modules

    def maker(self, binding: Binding) -> Maker:
        return parts.lookup(binding.selector, self.modules, binding.where)

    def owner(self, maker: Maker, parameter: str) -> Maker | None:
        """The class whose binding gives `maker` this parameter: itself or a base. None if it is unbound."""
        for owner in parts.lineage(maker, parameter):
            if (owner, parameter) in self.settings:
                return owner
        return None


@dataclasses.dataclass(frozen=True)
class Config:
    """Settings, and what is needed to write them back as gin."""

    settings: Settings
    user_parts: tuple[Made, ...] = ()
    bound: Bound = dataclasses.field(default=Bound({}, {}, {}), compare=False, repr=False)
    # Owed a notice if idle.
    typed: tuple[Binding, ...] = dataclasses.field(default=(), compare=False, repr=False)
    # The preset that was read, which later bindings may have turned into another.
    started_from: str | None = dataclasses.field(default=None, compare=False, repr=False)
    named_agent: str | None = dataclasses.field(default=None, compare=False, repr=False)  # --agent
    # Values that a stored run or sweep began with, and keeps although coherl would now choose others.
    defaults: identity.Bindings = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def binding(self, name: str) -> Binding | None:
        """The one in force for a setting of coherl's own."""
        selector, _, parameter = name.rpartition(".")
        return self.bound.settings.get((BUILT_IN[selector], parameter))

    def is_chosen(self, name: str) -> bool:
        """Whether the user or a stored run set it, and not a default or a shipped file."""
        binding = self.binding(name)
        return name in self.defaults or (binding is not None and not binding.is_shipped)

    def unless_chosen(self, settings: Mapping[str, Any], where: str) -> "Config":
        """As `with_values`, for the settings that nobody has chosen."""
        ours = [name for name in settings if name.rpartition(".")[0] in BUILT_IN]
        return self.with_values({n: settings[n] for n in ours if not self.is_chosen(n)}, where)

    def with_values(self, settings: Mapping[str, Any], where: str) -> "Config":
        """With values that coherl has found for these gin names."""
        if not settings:
            return self
        fresh = [Binding.of(n, value, where, is_shipped=True) for n, value in settings.items()]
        added = {(self.bound.maker(binding), binding.parameter): binding for binding in fresh}
        bound = dataclasses.replace(self.bound, settings=self.bound.settings | added)
        built = _built(bound)
        return dataclasses.replace(
            self, settings=built.settings, user_parts=built.user_parts, bound=bound
        )

    def keeping(self, defaults: identity.Bindings) -> "Config":
        """With a stored run's or sweep's `defaults`, for the settings that the user has not chosen."""
        kept = {name: from_text(text) for name, text in defaults.items()}
        return dataclasses.replace(self.unless_chosen(kept, "the stored run"), defaults=defaults)

    def with_torso(self, spec: Spec) -> "Config":
        """If none is bound, the torso that suits these observations, with whatever is bound on its class."""
        if self.settings.agent.torso:
            return self
        torso = _Builder(self.bound).make(type(torsos.default_torso(spec)))
        agent = dataclasses.replace(self.settings.agent, torso=torso)
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, agent=agent))

    def makers(self) -> list[Maker]:
        """What made each section, and each part that is in use."""
        found: list[Maker] = []
        pending = [getattr(self.settings, name) for name in parts.SECTIONS]
        while pending:
            value = pending.pop()
            if made := self._origin(value):
                found.append(made.maker)
                pending += made.arguments.values()
            elif isinstance(value, tuple):
                pending += value
        return found

    def bindings(self) -> dict[str, str]:
        """Every setting in force: its gin name and its value as gin text."""
        found: dict[str, str] = {}
        for name in parts.SECTIONS:
            self._describe(getattr(self.settings, name), found)
        return found

    def preset(self) -> str | None:
        """The name of the preset that these settings are of, or are a modification of."""
        effective = identity.of_group(self.bindings(), is_offline=self.settings.is_offline)
        found = presets.nearest(effective, self.started_from)
        return found.name if found else None

    def text(self) -> str:
        """A gin file that gives these settings."""
        lines = [
            f"import {module}"
            for module in sorted({made.maker.__module__ for made in self.user_parts})
        ]
        previous = None
        for name, value in self.bindings().items():
            selector = name.rpartition(".")[0]
            if selector != previous:
                lines.append("")
            lines.append(f"{name} = {value}")
            previous = selector
        return "\n".join(lines).lstrip() + "\n"

    def _origin(self, value: Any) -> Made | None:
        """How `value` was made, if it is a section or a part."""
        # A user's function may return anything.
        if not self.user_parts and type(value) in _PLAIN_TYPES:
            return None
        for made in self.user_parts:
            if made.part is value:
                return made
        if dataclasses.is_dataclass(value):
            arguments = {
                field.name: getattr(value, field.name) for field in dataclasses.fields(value)
            }
            return Made(value, type(value), arguments)
        return None

    def _describe(self, value: Any, found: dict[str, str]) -> Any:
        """`value` with references in place of its parts, whose own settings are added to `found`."""
        if made := self._origin(value):
            name = gin_name(made.maker)
            nested: dict[str, str] = {}
            for key, item in made.arguments.items():
                found[f"{name}.{key}"] = to_text(self._describe(item, nested))
            found |= nested
            return Reference(name)
        if isinstance(value, tuple):
            return tuple(self._describe(item, found) for item in value)
        return value


def build(statements: Iterable[Statement]) -> Config:
    """Later bindings override earlier ones. Imports the modules that the statements import."""
    statements = list(statements)
    return dataclasses.replace(
        _built(_bound(statements)), started_from=presets.last_read(statements)
    )


def _built(bound: Bound) -> Config:
    builder = _Builder(bound)
    sections = {name: builder.make(section) for name, section in parts.SECTIONS.items()}
    sections["environment"] = _with_sticky_of_id(sections["environment"], bound)
    game, agent = sections["environment"].game, sections["agent"]
    if game and agent.clip_rewards is None:
        sections["agent"] = dataclasses.replace(agent, clip_rewards=bool(games.find(game)))
    return Config(Settings(**sections), tuple(builder.user_parts), bound)


def _bound(statements: list[Statement]) -> Bound:
    modules = {
        s.bound_to: parts.import_module(s)
        for s in statements
        if isinstance(s, Import) and is_users(s)
    }
    bindings = [statement for statement in statements if isinstance(statement, Binding)]
    settings = {}
    for binding in bindings:
        where, parameter = binding.where, binding.parameter
        if binding.selector.partition(".")[0] in ("sweep", "Slurm"):
            raise UserError(
                f"In {where}: {binding.selector}.{parameter} belongs to a sweep. Use `coherl sweep`."
            )
        if parameter:
            maker = parts.lookup(binding.selector, modules, where)
            if parameter not in parts.parameters(maker):
                hint = parts.nearest_setting(
                    parameter, [f"{gin_name(maker)}.{p}" for p in parts.parameters(maker)]
                )
                raise UserError(
                    f"In {where}: there is no setting {gin_name(maker)}.{parameter}.{hint}"
                )
            settings[maker, parameter] = binding
    used = macros.written_in([binding.value for binding in bindings])
    for binding in reversed(bindings):
        # Most likely a setting without its class.
        if not (binding.parameter or binding.is_shipped or binding.selector in used):
            name, hint = binding.selector, parts.nearest_setting(binding.selector, [])
            raise UserError(
                f"In {binding.where}: {name} is not a setting, and nothing uses %{name}.{hint}"
            )
    return Bound(settings, macros.definitions(bindings), modules)


def _with_sticky_of_id(environment: Environment, bound: Bound) -> Environment:
    """An id such as PongNoFrameskip-v4 sets sticky actions, unless the user has bound them too."""
    binding = bound.settings.get((Environment, "sticky"))
    sticky = games.sticky_of_id(environment.game or "")
    if sticky is None or (binding and not binding.is_shipped):
        return environment
    return dataclasses.replace(environment, sticky=sticky)


class _Builder:
    def __init__(self, bound: Bound) -> None:
        self._bound = bound
        self.user_parts: list[Made] = []

    def make(self, maker: Maker, within: tuple[Maker, ...] = ()) -> Any:
        require(maker not in within, f"@{gin_name(maker)}() is bound to one of its own settings.")
        arguments = {}
        for name, parameter in parts.parameters(maker).items():
            if owner := self._bound.owner(maker, name):
                arguments[name] = self._bound_value(owner, name, (*within, maker))
            elif part := _default_part(maker, name):
                arguments[name] = self.make(part, (*within, maker))
            elif parameter.default is parameter.empty:
                raise UserError(f"{gin_name(maker)}.{name} has no default. Bind it in gin.")
            elif values.is_literal(parameter.default):
                arguments[name] = parameter.default
        made = (
            maker(**arguments)
            if dataclasses.is_dataclass(maker)
            else _made_once(maker, **arguments)
        )
        if not parts.is_built_in(maker):
            require(
                isinstance(made, typing.Hashable),
                f"{gin_name(maker)} must be hashable to be compiled. Declare it with @dataclass(frozen=True).",
            )
            self.user_parts.append(Made(made, maker, arguments))
        return made

    def _bound_value(self, owner: Maker, parameter: str, within: tuple[Maker, ...]) -> Any:
        binding, setting = self._bound.settings[owner, parameter], f"{gin_name(owner)}.{parameter}"
        if macros.REQUIRED.name in macros.used_by(binding.value, self._bound.macros):
            raise UserError(
                f"{setting} is required by {binding.where}. Give {_FLAGS.get(setting, 'it a binding')}."
            )
        value = self._with_parts(
            macros.expand(binding.value, self._bound.macros, binding.where), binding.where, within
        )
        if parts.is_built_in(owner):
            return values.typed(value, _hints(owner)[parameter], setting, binding.where)
        return value

    def _with_parts(self, value: Any, where: str, within: tuple[Maker, ...]) -> Any:
        """`value` with each reference made into a part."""
        if isinstance(value, Reference):
            maker = parts.lookup(value.name, self._bound.modules, where)
            require(value.called, f"In {where}: write @{value.name}() with the parentheses.")
            return self.make(maker, within)
        if isinstance(value, tuple):
            return tuple(self._with_parts(item, where, within) for item in value)
        require(
            not isinstance(value, dict),
            f"In {where}: a dict cannot be frozen. Use a list of pairs.",
        )
        return value


@functools.lru_cache(maxsize=1024, typed=True)
def _made_once(maker: Maker, /, **arguments: Any) -> Any:
    """Such parts equal only themselves, and runs can share a pack only if their parts are equal."""
    return maker(**arguments)


def forget_parts() -> None:
    """Their makers may read values that have changed since."""
    for cached in (_made_once, parts.parameters, parts.lineage):
        cached.cache_clear()


def _default_part(maker: Any, parameter: str) -> Maker | None:
    """The part that one of our classes has where none is bound."""
    if not parts.is_built_in(maker):
        return None
    factory = maker.__dataclass_fields__[parameter].default_factory
    return None if factory is dataclasses.MISSING else factory
