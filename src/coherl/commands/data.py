"""Describe a dataset, or convert it to coherl's own format."""

import argparse
from pathlib import Path

from coherl.commands import flags
from coherl.errors import require, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    info = actions.add_parser(
        "info", help="show a dataset's format, game, size, returns and memory"
    )
    info.add_argument("source", metavar="DIR", help="a folder, or tfds:NAME")
    info.add_argument(
        "--verify",
        action="store_true",
        help="read every file to its end, and measure memory exactly",
    )
    flags.add_json(info)
    convert = actions.add_parser(
        "convert", help="write a dataset in coherl's format; run it again to resume"
    )
    convert.add_argument("source", metavar="SRC", help="a folder, or tfds:NAME")
    convert.add_argument("destination", metavar="DST", help="a new folder")
    convert.add_argument(
        "--workers",
        type=flags.positive,
        metavar="N",
        help="shards read at once; default one a core, up to 8",
    )
    for action in (info, convert):
        action.add_argument(
            "--percent",
            type=float,
            default=100.0,
            metavar="P",
            help="keep the leading P%% of each shard",
        )
        action.add_argument(
            "--selection",
            default="rows",
            metavar="RULE",
            help="what --percent counts: rows (the default), episodes, random_episodes or random_shards",
        )
        action.add_argument(
            "--selection_seed",
            type=flags.natural,
            default=0,
            metavar="S",
            help="of the random rules; default 0",
        )
        action.add_argument(
            "--game", metavar="G", help="the Atari game, for data that does not tell"
        )


def run(args: argparse.Namespace) -> None:
    from coherl import envs, games
    from coherl.replay import copying, formats, store, summary
    from coherl.replay.selection import Selection
    from coherl.support import files, progress

    require(
        0 < args.percent <= 100, f"--percent must be above 0 and at most 100, not {args.percent}."
    )
    selection = Selection(args.percent, args.selection, args.selection_seed)
    if args.selection_seed and not args.selection.startswith("random"):
        flags.warn_of_idle(args, ("selection_seed",), f"--selection is {args.selection}")
    game = args.game and games.find(args.game)
    require(
        game or not args.game,
        f"{args.game} is not an Atari game.{suggest(args.game or '', games.names())}",
    )
    if args.action == "convert":
        destination = Path(args.destination).expanduser()
        files.require_vacant(destination)
    source = formats.open_source(args.source)
    if game:
        source = source.of_game(game)
        require(
            source.game == game, f"The data in {source.path} is from {source.game}, not {game}."
        )
    if args.action == "convert":
        if destination.resolve().is_relative_to(Path(args.source).expanduser().resolve()):
            progress.say(
                f"Warning: {destination} lies inside {args.source}, which will then hold two datasets. "
                f"From now on, name the original as {source.path}."
            )
        copying.convert(source, selection, destination, args.workers)
        frames = store.read(destination, verify_up_to_bytes=0).manifest["rows"]
        progress.say(f"Wrote {frames:,} frames to {destination}.")
    else:
        flags.show(summary.summarize(source, selection, verify=args.verify), args)
        if source.game:
            envs.warn_of_other_rom(source.game, source.rom_md5)
