"""Compare runs on one HTML page, with its figures as PDF and its numbers as CSV."""

import argparse
from pathlib import Path

from coherl.commands import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        metavar="DIR",
        help="searched for runs, Dopamine's logs and its published curves",
    )
    add(
        "--out",
        default="report.html",
        metavar="FILE",
        help="the page; the rest goes in a folder beside it",
    )
    add("--games", nargs="+", metavar="G", help="show only these games")
    add(
        "--baselines",
        nargs="+",
        metavar="NAME",
        help="of Dopamine's published curves, show only these agents",
    )
    add(
        "--plot",
        nargs="+",
        metavar="NAME",
        help="values from metrics.jsonl to plot; default td_loss, mean_q, srank, dormant_fraction "
        "and those of your own parts",
    )
    add(
        "--returns",
        choices=("eval", "train"),
        help="default evaluation returns, if all runs have them",
    )
    add(
        "--iteration",
        type=flags.natural,
        metavar="I",
        help="take final values here; default where all groups have got",
    )
    add(
        "--last",
        type=flags.positive,
        default=1,
        metavar="N",
        help="a final value is the mean of N iterations; default 1",
    )


def run(args: argparse.Namespace) -> None:
    from coherl.report import analysis, caveats, finding, groups, writing
    from coherl.support.messages import log

    out = Path(args.out).expanduser()
    writing.require_writable(out)
    paths = [Path(path).expanduser() for path in args.paths]
    found = finding.find(paths, args.games, args.baselines, args.plot)
    result = analysis.analyse(groups.form(found.runs, args.returns), args.iteration, args.last)
    notes = caveats.all_of(result, found)
    writing.write(result, notes, out)
    for note in filter(None, (caveats.demonstration(result), *notes)):
        log.info(f"Note: {note}")
    print(
        f"Wrote {out}, with its figures as PDF and its numbers as CSV in {writing.folder_of(out)}."
    )
