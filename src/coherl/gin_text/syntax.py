"""Gin text as plain values. This is the only module that touches gin, and it uses only gin's parser.

Gin's global registry stays empty, so loading one configuration can never affect another.
"""

import functools
import math
import re
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Self

import charset_normalizer
from gin import config_parser

from coherl.errors import UserError, require, suggest
from coherl.support.messages import log

SHIPPED = Path(str(resources.files("coherl") / "gin_configs"))
MAX_FILE_BYTES = 1 << 20
FLAGS = "the flags"  # where a short flag's binding is from
# A string or a comment, or else a space that only looks like one, as web pages and word processors leave.
_ODD_SPACE = re.compile(
    r"""('(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*"|#.*)|[\xa0\u2000-\u200b\u202f\u3000\ufeff]"""
)


@dataclass(frozen=True)
class Reference:
    """`@name()`, or the bare `@name`."""

    name: str
    called: bool = True


@dataclass(frozen=True)
class Macro:
    """`%name`."""

    name: str


@dataclass(frozen=True)
class Unreadable:
    """A setting's text that is no gin value, as in a damaged record."""

    text: str


@dataclass(frozen=True)
class Binding:
    """`selector.parameter = value`. Without a parameter, it defines the macro `selector`."""

    selector: str
    parameter: str
    value: Any
    where: str  # for error messages
    file: Path | None = None  # None on the command line
    is_shipped: bool = False  # a default that comes with coherl, and so not the user's own word
    dopamine_name: str | None = None  # the name that it was translated from

    @classmethod
    def of(cls, name: str, value: Any, where: str, *, is_shipped: bool = False) -> Self:
        selector, _, parameter = name.rpartition(".")
        return cls(selector, parameter, value, where, is_shipped=is_shipped)

    @property
    def name(self) -> str:
        """Without any module prefix."""
        return f"{self.selector.rpartition('.')[2]}.{self.parameter}"

    @property
    def typed_name(self) -> str:
        """As the user wrote it."""
        return self.dopamine_name or f"{self.selector}.{self.parameter}".rstrip(".")


@dataclass(frozen=True)
class Import:
    module: str
    bound_to: str  # the prefix by which bindings reach the module
    folder: Path  # of the gin file: the module may lie beside it
    where: str


Statement = Binding | Import


def to_text(value: Any) -> str:
    """A setting's value as config.gin and run.json hold it. `from_text` reads it back.

    >>> print(to_text((Reference("Adam"), 1e-5, ("it's",), None)))
    (@Adam(), 1e-05, ("it's",), None)
    """
    if isinstance(value, Reference):
        return f"@{value.name}()" if value.called else f"@{value.name}"
    if isinstance(value, tuple):
        items = ", ".join(map(to_text, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    return repr(value)


@functools.cache  # a sweep's or a report's thousands of runs repeat the same few texts
def from_text(text: str) -> Any:
    """The value of a setting's text. It never raises, so that one odd setting cannot stop a report.

    >>> from_text("(@Adam(), 1e-05)"), from_text("1 2")
    ((Reference(name='Adam', called=True), 1e-05), Unreadable(text='1 2'))
    """
    try:
        # The parser stops after one value. The brackets make it read on to the end.
        (value,) = config_parser.ConfigParser(f"[{text}]", _Delegate()).parse_value()
    except (SyntaxError, tokenize.TokenError, ValueError, TypeError, RecursionError):
        return Unreadable(text)
    return value


def is_literal(value: Any) -> bool:
    """Whether `value` comes back unchanged from its gin text."""
    if isinstance(value, tuple):
        return all(map(is_literal, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str | None)


def references_in(value: Any) -> list[Reference]:
    if isinstance(value, tuple | list):
        return [reference for item in value for reference in references_in(item)]
    return [value] if isinstance(value, Reference) else []


def read(files: Iterable[str | Path], bindings: Iterable[str]) -> list[Statement]:
    statements = [statement for file in files for statement in read_file(file)]
    return statements + [statement for binding in bindings for statement in read_binding(binding)]


def read_file(name: str | Path, including: tuple[Path, ...] = ()) -> list[Statement]:
    """A gin file's statements with its includes in place.

    A relative name is looked for beside the including file, in the working folder, then among the shipped files.
    """
    given = Path(name).expanduser()
    candidates = [*(file.parent / given for file in including[-1:]), given]
    if given.parent in (Path(), Path("gin_configs")):
        candidates.append(SHIPPED / given.name)
    if not (path := next(filter(Path.is_file, candidates), None)):
        hint = suggest(given.name, (file.name for file in SHIPPED.glob("*.gin")))
        raise UserError(f"The gin file {given} does not exist.{hint}")
    require(path.resolve() not in including, f"{path} includes itself.")
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is over 1 MiB, too large for gin.")
    # Code is not prose, so no reading is refused for looking untidy.
    encodings = ["utf_8", "utf_16", "cp1252"]
    reading = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=math.inf).best()
    require(reading is not None, f"{path} is not text in a usual encoding. Save it as UTF-8.")
    text = re.sub(r"\r\n?", "\n", str(reading))
    if not text.strip():
        log.warning(f"the gin file {path} is empty.")
    return list(_statements(text, path, (*including, path.resolve())))


def read_binding(text: str) -> list[Statement]:
    return list(_statements(text, None, ()))


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


def _statements(text: str, path: Path | None, including: tuple[Path, ...]) -> Iterator[Statement]:
    def where(line: int | None) -> str:
        return f"{path}, line {line}" if path else f"the binding {text.strip()!r}"

    spaced = _ODD_SPACE.sub(lambda match: match[1] or " ", text)
    try:
        parsed = list(config_parser.ConfigParser(spaced + "\n", _Delegate()))
    except SyntaxError as error:
        raise UserError(f"Cannot read {where(error.lineno)}: {_explain(error)}") from error
    except (tokenize.TokenError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"In {path or where(None)}: a bracket or a quote is left open.") from error
    file = including[-1] if including else None
    is_shipped = file is not None and file.parent == SHIPPED.resolve()
    for statement in parsed:
        place = where(statement.location.line_num)
        if isinstance(statement, config_parser.IncludeStatement):
            yield from read_file(statement.filename, including)
        elif isinstance(statement, config_parser.ImportStatement):
            has_own_name = statement.is_from or statement.alias
            bound_to = statement.bound_name() if has_own_name else statement.module
            yield Import(statement.module, bound_to, file.parent if file else Path.cwd(), place)
        elif isinstance(statement, config_parser.BindingStatement):
            scope, selector, parameter, value, _ = statement
            require(not scope, f"In {place}: coherl has no gin scopes. Drop '{scope}/'.")
            yield Binding(selector, parameter, value, place, file, is_shipped)


def _explain(error: SyntaxError) -> str:
    code = (error.text or "").partition("#")[0]
    name, equals, value = map(str.strip, code.partition("="))
    if equals and value and (value[0].isalpha() or value[0] in "/.~"):
        if value.lower() in ("true", "false", "none"):
            return f"write {value.capitalize()}, as in Python."
        return f"a string needs quotes, as in \"{name} = '{value}'\"."
    reason = error.msg.splitlines()[-1].strip().rstrip(".")
    return f"{reason}. A binding reads Name.setting = value."
