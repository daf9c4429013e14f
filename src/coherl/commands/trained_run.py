"""The flags by which `eval` and `probe` open a trained run, ours or Dopamine's."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from coherl.commands import flags

if TYPE_CHECKING:
    from coherl.training.saved import SavedRun


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_saved_run(parser)
    parser.add_argument("--rom", metavar="PATH", help="play this ROM, or the game's in this folder")
    group = parser.add_argument_group("for Dopamine's checkpoints, which hold no settings")
    group.add_argument("--game", metavar="G", help="default the one that the data or path names")
    flags.add_gin(group)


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
