"""Compare runs on one HTML page, with its figures as PDF and its numbers as CSV and LaTeX."""

import argparse
import functools
from pathlib import Path

from coherl.commands import flags
from coherl.errors import require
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
    repeated = functools.partial(add, action="append", default=[])
    repeated(
        "--group", nargs="+", metavar=("LABEL", "NAME"), help="show this group, under one name"
    )
    add("--baseline", metavar="GROUP", help="compare all other groups with this one")
    repeated("--correlate", nargs=2, metavar=("X", "Y"), help="correlate two logged values")
    add("--width_inches", type=float, default=10.5, metavar="W", help="of the PDFs; default 10.5")


def run(args: argparse.Namespace) -> None:
    from coherl.report import analysis, caveats, finding, groups, page

    require(2.5 <= args.width_inches <= 20, "--width_inches must be from 2.5 to 20.")
    for words in args.group:
        advice = "Quote each, and repeat --group for each group."
        require(len(words) <= 2, f"--group takes a label and at most one name. {advice}")
    out = Path(args.out).expanduser()
    page.require_writable(out)
    paths = [Path(path).expanduser() for path in args.paths]
    found = finding.find(paths, args.games, args.baselines)
    formed = groups.form(found.runs, args.returns, [(words[0], words[-1]) for words in args.group])
    pairs = [(x, y) for x, y in args.correlate]
    result = analysis.analyse(
        formed,
        args.iteration,
        args.last,
        baseline=args.baseline,
        to_plot=args.plot,
        to_correlate=pairs,
    )
    notes = caveats.all_of(result, found)
    page.write(result, notes, out, args.width_inches)
    for note in filter(None, (caveats.demonstration(result), *notes)):
        log.info(f"Note: {note}")
    print(f"Wrote {out}, with its figures and numbers in {page.folder_of(out)}.")
