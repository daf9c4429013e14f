"""Compare runs on one HTML page, with its figures as PDF and its numbers as CSV."""

import argparse
from pathlib import Path

from coherl.commands import flags
from coherl.support.messages import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="DIR", help="searched for runs and for Dopamine's results")
    add("--out", default="report.html", metavar="FILE", help="the page; a folder goes beside it")
    add("--games", nargs="+", metavar="G", help="show only these games")
    add("--baselines", nargs="+", metavar="NAME", help="show only these published agents")
    add("--plot", nargs="+", metavar="NAME", help="values from metrics.jsonl to plot")
    add("--returns", choices=("eval", "train"), help="default eval, if all runs have them")
    add("--iteration", type=flags.natural, metavar="I", help="take final values here")
    add("--last", type=flags.positive, default=1, metavar="N", help="average over N iterations")


def run(args: argparse.Namespace) -> None:
    from coherl.report import analysis, caveats, finding, groups, page

    out = Path(args.out).expanduser()
    page.require_writable(out)
    paths = [Path(path).expanduser() for path in args.paths]
    found = finding.find(paths, args.games, args.baselines, args.plot)
    result = analysis.analyse(groups.form(found.runs, args.returns), args.iteration, args.last)
    notes = caveats.all_of(result, found)
    page.write(result, notes, out)
    for note in filter(None, (caveats.demonstration(result), *notes)):
        log.info(f"Note: {note}")
    print(f"Wrote {out}, with its figures and numbers in {page.folder_of(out)}.")
