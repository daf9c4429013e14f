"""Describe, check or convert a dataset, or see to the cache of imported data."""

import argparse
import time
from pathlib import Path
from typing import TYPE_CHECKING

from coherl.commands import flags
from coherl.errors import UserError, require, suggest
from coherl.support.messages import log

if TYPE_CHECKING:
    from coherl.data.formats.source import Source
    from coherl.data.selection import Selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    info = actions.add_parser("info", help="show a dataset's game, size, returns and memory")
    check = actions.add_parser("check", help="replay Atari episodes, and say what does not agree")
    convert = actions.add_parser("convert", help="write a dataset in coherl's format; resumable")
    cache = actions.add_parser("cache", help="list the data that is kept decoded between runs")
    for add in (info.add_argument, check.add_argument, convert.add_argument):
        add("source", metavar="DATA", help="a folder, tfds:NAME or minari:ID")
        add("--game", metavar="G", help="the Atari game, for data that does not tell")
        add("--allow_missing_shards", action="store_true", help="accept unfinished data")
    for add in (info.add_argument, convert.add_argument):
        add("--percent", type=float, default=100.0, metavar="P", help="keep P%% of each shard")
        rules = "rows (the default), episodes, random_episodes or random_shards"
        add("--selection", default="rows", metavar="RULE", help=f"what --percent counts: {rules}")
        add("--selection_seed", type=flags.natural, default=0, metavar="S", help="of random rules")
    for add in (check.add_argument, convert.add_argument):
        add("--rom", metavar="PATH", help="the ROM to replay on, or its folder")
    for action in (info, check, cache):
        flags.add_json(action)
    info.add_argument("--verify", action="store_true", help="read all files; measure exactly")
    cache.add_argument("--clear", action="store_true", help="remove all that is not in use")
    add = check.add_argument
    add("--episodes", type=flags.positive, default=3, metavar="N", help="how many; default 3")
    add("--steps", type=flags.positive, default=5000, metavar="N", help="of each; default 5000")
    add = convert.add_argument
    add("destination", metavar="DST", help="a new folder")
    add("--workers", type=flags.positive, metavar="N", help="default one a core, up to 8")
    add("--stored_rewards", action="store_true", help="keep RL Unplugged's, even if a row early")
    add("--undecided_rewards", choices=("move", "keep"), help="if the emulator cannot place them")


def run(args: argparse.Namespace) -> int | None:
    return {"info": _info, "check": _check, "convert": _convert, "cache": _cache}[args.action](args)


def _info(args: argparse.Namespace) -> None:
    from coherl.data import summary
    from coherl.envs import roms

    selection, source = _selection(args), _source(args)
    flags.show(summary.summarize(source, selection, verify=args.verify), args)
    if source.game and (mismatch := roms.mismatch(source.game, source.rom_md5)):
        log.warning(mismatch)


def _check(args: argparse.Namespace) -> int:
    from coherl.data import checking

    report = checking.check(_source(args), args.episodes, args.steps, args.rom)
    if args.json:
        flags.show(report, args)
    else:
        flags.show({k: v for k, v in report.items() if k not in ("is_sound", "findings")}, args)
        print("", *report["findings"], sep="\n")
    return 0 if report["is_sound"] else 1


def _convert(args: argparse.Namespace) -> None:
    from coherl.data import alignment, copying, steps, store
    from coherl.support import files

    selection, destination = _selection(args), Path(args.destination).expanduser()
    files.require_vacant(destination)
    source = alignment.settled(
        _source(args),
        align=not args.stored_rewards,
        rom=args.rom,
        undecided=args.undecided_rewards,
        setting="--undecided_rewards",
    )
    if destination.resolve().is_relative_to(Path(args.source).expanduser().resolve()):
        log.warning(f"{destination} lies inside the source, so name the original as {source.path}.")
    copying.convert(source, selection, destination, args.workers)
    frames = steps.count(store.read(destination, verify_up_to_bytes=0).columns.flags)
    log.info(f"Wrote {frames:,} frames to {destination}.")


def _cache(args: argparse.Namespace) -> None:
    from coherl.data import cache

    root, limit = cache.folder(), cache.limit_bytes()
    entries = cache.clear(root) if args.clear else cache.entries(root)
    total = sum(entry.size_bytes for entry in entries)
    if args.json:
        listed = [entry._asdict() | {"path": str(entry.path)} for entry in entries]
        whole = {"folder": str(root), "size_bytes": total, "limit_bytes": limit}
        flags.show(whole | {"entries": listed}, args)
    else:
        for entry in entries:
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
            print(f"{used}  {entry.size_bytes / 1e9:8.3f} GB  {entry.about}")
        print(f"{root} holds {total / 1e9:.3f} GB, and its limit is {limit / 1e9:g} GB.")
    if args.clear and entries:
        log.info("What is left may be in use, or this file system cannot tell.")


def _selection(args: argparse.Namespace) -> "Selection":
    from coherl.data.selection import Selection

    if args.selection_seed and not args.selection.startswith("random"):
        flags.warn_of_idle(args, ("selection_seed",), f"--selection is {args.selection}")
    return Selection(args.percent, args.selection, args.selection_seed)


def _source(args: argparse.Namespace) -> "Source":
    from coherl import games
    from coherl.data import formats

    game = args.game and games.find(args.game)
    if args.game and not game:
        raise UserError(f"{args.game} is not an Atari game.{suggest(args.game, games.names())}")
    source, is_allowed = formats.open_source(args.source), args.allow_missing_shards
    formats.require_all_shards(source, "add --allow_missing_shards", is_allowed=is_allowed)
    if game:
        source = source.of_game(game)
        require(source.game == game, f"{source.path} is from {source.game}, not {game}.")
    return source
