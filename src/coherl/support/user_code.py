"""Importing the user's modules from source that is held in memory, so that what ran is known and can be copied.

Python keeps one module for each name, and never looks at its file again. Here an edited file, a namesake in another
folder or a run's copy takes that place, until the end of the enclosing `scope`.
"""

import ast
import contextlib
import dataclasses
import functools
import importlib.abc
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from coherl.support import files

_OURS = Path(__file__).parents[1]
_PYTHONS = sysconfig.get_path("stdlib")


@dataclasses.dataclass(frozen=True)
class Source:
    text: bytes
    path: Path  # as in lab/nets.py
    # The folder that it was written in. A copy's `__file__` lies there too, with any data that it reads.
    home: Path
    is_copy: bool
    read_from: Path = dataclasses.field(compare=False)  # for tracebacks


Sources = dict[str, Source]  # by module


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """It keeps no bytecode, which would miss a quick edit and put paths into a run's copy."""

    def __init__(self, sources: Sources, before: dict[str, ModuleType]) -> None:
        self.sources = sources
        self.before = before  # `sys.modules` when the scope began
        self.replaced: set[str] = set()  # top-level names

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if not (source := self.sources.get(name)):
            return None
        file = source.home / source.path
        spec = ModuleSpec(name, self, origin=str(file), loader_state=dict(self.sources))
        spec.has_location = True
        spec.submodule_search_locations = [str(file.parent)] if file.stem == "__init__" else None
        return spec

    def get_filename(self, name: str) -> str:
        return str(self.sources[name].read_from)

    def get_data(self, path: str) -> bytes:
        held = {str(source.read_from): source.text for source in self.sources.values()}
        return held[path] if path in held else Path(path).read_bytes()

    def replace(self, sources: Sources) -> None:
        self.sources |= sources
        self.replaced |= set(map(_top, sources))
        _forget(set(map(_top, sources)))


_importers = [_Importer({}, {})]  # one for each open scope, the innermost last
registered_by: dict[str, str] = {}  # for a Gymnasium id, the module whose import registered it


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Afterwards, the modules and Gymnasium ids that were replaced within the block are back."""
    importer, games = _Importer({}, dict(sys.modules)), dict(_registry())
    _importers.append(importer)
    sys.meta_path.insert(0, importer)
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        _importers.remove(importer)
        _forget(importer.replaced)
        for name, module in importer.before.items():
            sys.modules.setdefault(name, module)
        _registry().update(games)


def load(module: str, folder: Path | None = None) -> ModuleType:
    """Imports the module as its file now stands, or from the copy that is in use. `folder` is searched first."""
    importer, sources = _importers[-1], find(module, folder)
    if any(_is_stale(name, sources) for name in sources):
        importer.replace(sources)
    importer.sources |= sources
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))
        importlib.invalidate_caches()
    sys.meta_path.insert(0, importer)  # also outside any scope
    try:
        with _registering(module) if module not in sys.modules else contextlib.nullcontext():
            imported = importlib.import_module(module)
    finally:
        sys.meta_path.remove(importer)
    for name in sources.keys() & sys.modules.keys():
        if spec := sys.modules[name].__spec__:
            spec.loader_state = spec.loader_state or sources
    return imported


@contextlib.contextmanager
def _registering(module: str) -> Iterator[None]:
    """Around a module's import, hands it the Gymnasium ids of its earlier self. Gymnasium would warn of each."""
    importer, before = _importers[-1], dict(_registry())
    earlier = {
        game: _registry().pop(game)
        for game, entry in before.items()
        if importer.sources.keys() & {registered_by.get(game), _module_of(entry.entry_point)}
    }
    try:
        yield
    finally:
        new = [game for game, entry in _registry().items() if entry is not before.get(game)]
        registered_by.update(dict.fromkeys(new, module))
        for game, entry in earlier.items():  # another file, such as the main script, registered it
            maker = entry.entry_point
            if callable(maker) and _module_of(maker) == module:
                maker = getattr(sys.modules.get(module), maker.__name__, maker)
            _registry().setdefault(game, dataclasses.replace(entry, entry_point=maker))


def _module_of(entry_point: Any) -> str:
    is_text = isinstance(entry_point, str)
    return entry_point.partition(":")[0] if is_text else getattr(entry_point, "__module__", "")


def use_copy(sources: Sources) -> None:
    """Until the scope ends, these stand for the modules of their names. It imports nothing yet."""
    if not sources.items() <= _importers[-1].sources.items():
        _importers[-1].replace(sources)


def is_fresh(module: str) -> bool:
    """Whether it was imported within this scope, so that the caller has had no chance to change it."""
    return sys.modules.get(module) is not _importers[-1].before.get(module)


def find(module: str, folder: Path | None = None) -> Sources:
    """The module, and all that it imports from beside it. Nothing for an installed one."""
    copied = {name: source for name, source in _importers[-1].sources.items() if source.is_copy}
    if module in copied:
        return _with_imports(module, copied.get)
    for home in [folder, *_homes(module)]:
        if home and _read(module, home):
            return _with_imports(module, lambda name: _read(name, home))  # noqa: B023
    return {}


def as_imported(module: str) -> Sources:
    """As `find`, but without any edit made since `load` imported the module."""
    seen = getattr(getattr(sys.modules.get(module), "__spec__", None), "loader_state", None)
    return _with_imports(module, seen.get) if isinstance(seen, dict) else find(module)


def is_imported(module: str) -> bool:
    """Whether Python has the module, from the source that `as_imported` gives."""
    sources = as_imported(module) if module in sys.modules else None
    return sources is not None and not any(_is_stale(name, sources) for name in sources)


def write_copy(sources: Sources, folder: Path) -> None:
    for source in sources.values():
        file = folder / source.path
        if not (file.is_file() and file.read_bytes() == source.text):
            file.parent.mkdir(parents=True, exist_ok=True)
            files.write_atomic(file, source.text)


def read_copy(folder: Path, homes: Mapping[str, str]) -> Sources:
    """Only the modules in `homes`, which has the folder that each was copied from."""
    return {
        name: dataclasses.replace(source, home=Path(home), is_copy=True)
        for name, home in homes.items()
        if (source := _read(name, folder))
    }


def is_installed(file: str | Path) -> bool:
    """Whether the file is Python's, a library's or ours."""
    path = Path(file)
    is_in_site = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_in_site or path.is_relative_to(_OURS) or path.is_relative_to(_PYTHONS)


def _homes(module: str) -> list[Path]:
    """The folders in which Python finds the module's top-level package."""
    try:
        spec = importlib.util.find_spec(_top(module))
    except ValueError:  # it was made in memory
        return []
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return [Path(place).parent for place in places or () if place]


def _read(module: str, home: Path) -> Source | None:
    stem, home = Path(*module.split(".")), home.resolve()
    for path in (stem / "__init__.py", stem.with_suffix(".py")):
        if (home / path).is_file():
            is_taken = _top(module) in (*sys.stdlib_module_names, "__main__", "coherl")
            if not (is_taken or any(map(is_installed, _homes(module)))):
                return Source((home / path).read_bytes(), path, home, False, home / path)
    return None


def _with_imports(module: str, read: Callable[[str], Source | None]) -> Sources:
    found: Sources = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name in found or not (source := read(name)):
            continue
        found[name] = source
        pending += _imports(source)
        for folder in source.path.parents[:-1]:
            package = ".".join(folder.parts)
            pending.append(package)
            if not read(package):  # a folder without an __init__.py
                path = folder / "__init__.py"
                found[package] = Source(b"", path, source.home, source.is_copy, source.home / path)
    return dict(sorted(found.items()))


@functools.lru_cache(1024)  # a sweep asks for each of its runs
def _imports(source: Source) -> list[str]:
    """Each name that it may import, within functions too, and as in Gymnasium's "module:Class"."""
    names = []
    for node in ast.walk(ast.parse(source.text, source.read_from)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = source.path.parts[: -node.level] if node.level else ()
            base = [*package, *filter(None, [node.module])]
            names += [".".join(base), *(".".join([*base, alias.name]) for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names += re.findall(r"\A(\w{1,99}(?:\.\w{1,99})*):\w+\Z", node.value)
    return [name for name in names if name]


def _is_stale(name: str, sources: Sources) -> bool:
    """Whether Python has a module of this name that came from other source."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec and isinstance(seen := spec.loader_state, dict):
        return any(seen[each] != sources[each] for each in seen.keys() & sources.keys())
    if not (spec and spec.origin):
        return False
    file, bytecode = sources[name].home / sources[name].path, Path(spec.cached or "")
    # The caller imported it, and Python wrote its bytecode then.
    is_dated = bytecode.is_file() and not sys.dont_write_bytecode
    return Path(spec.origin).resolve() != file.resolve() or (
        is_dated and bytecode.stat().st_mtime < file.stat().st_mtime
    )


def _forget(packages: set[str]) -> None:
    for name in [name for name in sys.modules if _top(name) in packages]:
        del sys.modules[name]


def _registry() -> dict[str, Any]:
    """Gymnasium's, without the time that importing it takes."""
    return getattr(sys.modules.get("gymnasium"), "registry", {})


def _top(module: str) -> str:
    return module.partition(".")[0]
