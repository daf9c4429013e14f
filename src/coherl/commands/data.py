"""Describe a dataset, or convert it to coherl's own format."""

import argparse
from pathlib import Path

from coherl.commands import flags
from coherl.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    info = actions.add_parser("info", help="show a dataset's format, game, size and returns")
    info.add_argument("source", metavar="DIR")
    flags.add_json(info)
    convert = actions.add_parser("convert", help="write a dataset in coherl's format, which opens at once")
    convert.add_argument("source", metavar="SRC")
    convert.add_argument("destination", metavar="DST")
    for action in (info, convert):
        action.add_argument(
            "--percent", type=float, default=100.0, metavar="P", help="keep the leading P%% of each shard"
        )


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from coherl import files
    from coherl.replay import dataset, formats, rows

    require(0 < args.percent <= 100, f"--percent must be above 0 and at most 100, not {args.percent}.")
    source = formats.open_source(args.source)
    if args.action == "convert":
        destination = Path(args.destination).expanduser()
        files.require_vacant(destination)
        with files.staged_folder(destination) as scratch:
            dataset.write(source, source.select(args.percent), scratch)
        return
    data = dataset.from_source(source, args.percent)
    returns = data.episode_returns()
    result = {
        "format": data.format,
        "game": data.game,
        "shards": len(data.spans),
        "frames": len(data),
        "episodes": int(np.count_nonzero(data.columns.flags & rows.FIRST)),
        "whole_episodes": len(returns),
        "mean_return": float(returns.mean()) if len(returns) else None,
        "memory_bytes": data.nbytes,
        "raw_bytes": len(data) * data.spec.frame_bytes,
    }
    flags.show(result, args)
