"""From gin statements to frozen settings, with every name and type checked; and back to gin text."""

import dataclasses
import functools
import itertools
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from coherl import games
from coherl.agents import torsos
from coherl.batch import Spec
from coherl.config import parts
from coherl.config.parts import BUILT_IN, Maker, gin_name, is_users
from coherl.errors import UserError, require
from coherl.gin_text import macros, presets, syntax
from coherl.gin_text.syntax import Binding, Import, Reference, Statement, from_text, to_text
from coherl.runs import identity
from coherl.settings import Environment, Settings

_FLAGS = {"Offline.data": "--data", "Environment.game": "--game"}
_hints = functools.cache(typing.get_type_hints)


class Made(NamedTuple):
    """A part, and the call that made it."""

    part: Any
    maker: Maker
    arguments: dict[str, Any]


class Bound(NamedTuple):
    """What a list of statements binds, once later ones have overridden earlier ones."""

    settings: dict[tuple[Maker, str], Binding]  # by the class that it names, and the parameter
    macros: macros.Definitions
    modules: parts.Modules

    def maker(self, binding: Binding) -> Maker:
        return parts.lookup(binding.selector, self.modules, binding.where)

    def owner(self, maker: Maker, parameter: str) -> Maker | None:
        """The class whose binding gives `maker` this parameter: itself or a base. None if it is unbound."""
        owners = parts.lineage(maker, parameter)
        return next((owner for owner in owners if (owner, parameter) in self.settings), None)

    def make(self, maker: Any, user_parts: list[Made], within: tuple[Maker, ...] = ()) -> Any:
        """Calls `maker` with what is bound on it. Each part of the user's is added to `user_parts`."""
        title, is_ours = gin_name(maker), parts.is_built_in(maker)
        require(maker not in within, f"@{title}() is bound to one of its own settings.")

        def with_parts(value: Any, where: str) -> Any:
            if isinstance(value, Reference):
                part = parts.lookup(value.name, self.modules, where)
                require(value.called, f"In {where}: write @{value.name}() with the parentheses.")
                return self.make(part, user_parts, (*within, maker))
            if isinstance(value, tuple):
                return tuple(with_parts(item, where) for item in value)
            require(not isinstance(value, dict), f"In {where}: use a list of pairs for a dict.")
            return value

        arguments = {}
        for name, parameter in parts.parameters(maker).items():
            if owner := self.owner(maker, name):
                value, where = self.settings[owner, name].value, self.settings[owner, name].where
                if macros.REQUIRED.name in macros.used_by(value, self.macros):
                    flag = _FLAGS.get(f"{title}.{name}", "it a binding")
                    raise UserError(f"{title}.{name} is required by {where}. Give {flag}.")
                value = with_parts(macros.expand(value, self.macros, where), where)
                if parts.is_built_in(owner):
                    value = parts.typed(value, _hints(owner)[name], f"{title}.{name}", where)
                arguments[name] = value
            elif is_ours and callable(part := maker.__dataclass_fields__[name].default_factory):
                arguments[name] = self.make(part, user_parts, (*within, maker))
            elif parameter.default is parameter.empty:
                raise UserError(f"{title}.{name} has no default. Bind it in gin.")
            elif syntax.is_literal(parameter.default):
                arguments[name] = parameter.default
        is_dataclass = dataclasses.is_dataclass(maker)
        made = maker(**arguments) if is_dataclass else _made_once(maker, **arguments)
        if not is_ours:
            if not isinstance(made, typing.Hashable):
                raise UserError(f"{title} must be hashable. Declare it @dataclass(frozen=True).")
            user_parts.append(Made(made, maker, arguments))
        return made


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    """Settings, and what is needed to write them back as gin."""

    settings: Settings
    user_parts: tuple[Made, ...] = ()
    bound: Bound = dataclasses.field(default=Bound({}, {}, {}), repr=False)
    typed: tuple[Binding, ...] = ()  # these get a warning if they have no effect
    started_from: str | None = None  # the preset that was read; bindings may have made it another
    named_agent: str | None = None  # --agent
    # Values that a stored run or sweep began with, and keeps although coherl would now choose others.
    defaults: identity.Bindings = dataclasses.field(default_factory=dict)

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
        bound = self.bound._replace(settings=self.bound.settings | added)
        built, user_parts = _built(bound)
        return dataclasses.replace(self, settings=built, user_parts=user_parts, bound=bound)

    def keeping(self, defaults: identity.Bindings) -> "Config":
        """With a stored run's or sweep's `defaults`, for the settings that the user has not chosen."""
        kept = {name: from_text(text) for name, text in defaults.items()}
        return dataclasses.replace(self.unless_chosen(kept, "the stored run"), defaults=defaults)

    def with_torso(self, spec: Spec) -> "Config":
        """If none is bound, the torso that suits these observations, with whatever is bound on its class."""
        if self.settings.agent.torso:
            return self
        torso = self.bound.make(type(torsos.default_torso(spec)), [])
        agent = dataclasses.replace(self.settings.agent, torso=torso)
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, agent=agent))

    def in_use(self) -> Iterator[Made]:
        """Each section, followed by its parts."""
        return self._within(tuple(getattr(self.settings, name) for name in parts.SECTIONS))

    def bindings(self) -> dict[str, str]:
        """Every setting in force: its gin name and its value as gin text."""
        return {
            f"{gin_name(made.maker)}.{name}": to_text(self._with_references(value))
            for made in self.in_use()
            for name, value in made.arguments.items()
        }

    def preset(self) -> str | None:
        """The name of the preset that these settings are of, or are a modification of."""
        effective = identity.of_group(self.bindings(), is_offline=self.settings.is_offline)
        found = presets.nearest(effective, self.started_from)
        return found.name if found else None

    def text(self) -> str:
        """A gin file that gives these settings."""
        modules = sorted({made.maker.__module__ for made in self.user_parts})
        lines, bindings = [f"import {module}" for module in modules], self.bindings()
        for _, names in itertools.groupby(bindings, lambda name: name.rpartition(".")[0]):
            lines += ["", *(f"{name} = {bindings[name]}" for name in names)]
        return "\n".join(lines).lstrip() + "\n"

    def _origin(self, value: Any) -> Made | None:
        """How `value` was made, if it is a section or a part. A user's function may return anything."""
        for made in self.user_parts:
            if made.part is value:
                return made
        if not dataclasses.is_dataclass(value):
            return None
        arguments = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return Made(value, type(value), arguments)

    def _within(self, value: Any) -> Iterator[Made]:
        if made := self._origin(value):
            yield made
            value = tuple(made.arguments.values())
        for item in value if isinstance(value, tuple) else ():
            yield from self._within(item)

    def _with_references(self, value: Any) -> Any:
        if made := self._origin(value):
            return Reference(gin_name(made.maker))
        return tuple(map(self._with_references, value)) if isinstance(value, tuple) else value


def build(statements: Sequence[Statement]) -> Config:
    """Later bindings override earlier ones. Imports the modules that the statements import."""
    imports = [s for s in statements if isinstance(s, Import) and is_users(s)]
    modules = {statement.bound_to: parts.import_module(statement) for statement in imports}
    bindings = [statement for statement in statements if isinstance(statement, Binding)]
    bound = Bound({}, macros.definitions(bindings), modules)
    used = macros.written_in([binding.value for binding in bindings])
    for binding in bindings:
        where, name, parameter = binding.where, binding.selector, binding.parameter
        if name.partition(".")[0] in ("sweep", "Slurm"):
            raise UserError(f"In {where}: {binding.typed_name} is for a sweep. Use `coherl sweep`.")
        if parameter:
            maker = bound.maker(binding)
            if parameter not in parts.parameters(maker):
                hint = parts.nearest_setting(parameter, maker)
                raise UserError(f"In {where}: there is no setting {name}.{parameter}.{hint}")
            bound.settings[maker, parameter] = binding
        elif not (binding.is_shipped or name in used):  # most likely a setting without its class
            hint = parts.nearest_setting(name)
            raise UserError(f"In {where}: {name} is not a setting, and nothing uses %{name}.{hint}")
    return Config(*_built(bound), bound, started_from=presets.last_read(statements))


def forget_parts() -> None:
    """Their makers may read values that have changed since."""
    for cached in (_made_once, parts.parameters, parts.lineage):
        cached.cache_clear()


def _built(bound: Bound) -> tuple[Settings, tuple[Made, ...]]:
    user_parts: list[Made] = []
    sections = {name: bound.make(section, user_parts) for name, section in parts.SECTIONS.items()}
    environment, agent = sections["environment"], sections["agent"]
    game, binding = environment.game or "", bound.settings.get((Environment, "sticky"))
    # An id such as PongNoFrameskip-v4 sets sticky actions, unless the user has bound them too.
    if (sticky := games.sticky_of_id(game)) is not None and (not binding or binding.is_shipped):
        sections["environment"] = dataclasses.replace(environment, sticky=sticky)
    if game and agent.clip_rewards is None:
        sections["agent"] = dataclasses.replace(agent, clip_rewards=bool(games.find(game)))
    return Settings(**sections), tuple(user_parts)


@functools.lru_cache(maxsize=1024, typed=True)
def _made_once(maker: Maker, /, **arguments: Any) -> Any:
    """Such parts equal only themselves, and runs can share a pack only if their parts are equal."""
    return maker(**arguments)
