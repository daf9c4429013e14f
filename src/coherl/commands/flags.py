"""Flags and output that several commands share."""

import argparse
import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coherl.gin_text import presets, short_flags
from coherl.support.messages import log

if TYPE_CHECKING:
    from coherl.training.saved import SavedRun


def add_settings(parser: argparse.ArgumentParser) -> None:
    agents = ", ".join(presets.NAMES)
    parser.add_argument("--agent", metavar="NAME", help=f"one of {agents}; default iqn")
    add_gin(parser)
    for name, flag in short_flags.SHORT_FLAGS.items():
        text = f"{flag.help} ({', '.join(flag.binds)})"
        parser.add_argument(f"--{name}", type=flag.kind, metavar=flag.placeholder, help=text)


def add_gin(parser: argparse._ActionsContainer) -> None:
    add = functools.partial(parser.add_argument, action="extend", nargs="+", default=[])
    add("--gin_files", metavar="F", help="gin files, by path or shipped name")
    add("--gin_bindings", metavar="B", help="bindings such as 'Agent.gamma = 0.9'")


def values(args: argparse.Namespace) -> dict[str, Any]:
    """The short flags that were given, by gin name."""
    return short_flags.values(vars(args))


def warn_of_idle(args: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    """Says that these flags have no effect, if they were given."""
    for name in names:
        if getattr(args, name) is not None:
            log.warning(f"--{name} has no effect: {reason}.")


def add_saved_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--iteration", type=natural, metavar="I", help="a kept iteration; default the newest")
    add("--rom", metavar="PATH", help="play this ROM, or the game's in this folder")
    add("--allow_imports", action="store_true", help="import the modules that the run names")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def show(result: dict[str, Any], args: argparse.Namespace) -> None:
    """Prints a result as JSON, or as aligned lines."""
    if args.json:
        print(json.dumps(result, allow_nan=False))
        return
    for name, value in result.items():
        print(f"{name:<{max(map(len, result))}}  {_readable(value)}")


def _readable(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_readable, value))
    if isinstance(value, float):
        return f"{value:.6g}"
    return "-" if value is None else str(value)


def _whole_number(text: str, minimum: int) -> int:
    if not text.replace("_", "").isdecimal() or int(text) < minimum:
        message = f"expected a whole number of at least {minimum}, not {text!r}"
        raise argparse.ArgumentTypeError(message)
    return int(text)


natural = functools.partial(_whole_number, minimum=0)
positive = functools.partial(_whole_number, minimum=1)


def add_trained_run(
    parser: argparse.ArgumentParser,
    title: str = "for Dopamine's checkpoints, which hold no settings",
) -> None:
    add_saved_run(parser)
    group = parser.add_argument_group(title)
    group.add_argument("--game", metavar="G", help="default the one that the data or path names")
    add_gin(group)


def open_run(
    path: str | Path, args: argparse.Namespace, likely_game: str | None = None
) -> "SavedRun":
    from coherl.gin_text import syntax
    from coherl.training import saved

    gin = syntax.read(args.gin_files, args.gin_bindings)
    return saved.open_run(
        path,
        args.iteration,
        allow_imports=args.allow_imports,
        game=args.game,
        rom=args.rom,
        gin=gin,
        likely_game=likely_game,
    )
