"""Measure speed and memory on this machine, beside Dopamine if it is given."""

import argparse
import json
from pathlib import Path

from coherl import bench
from coherl.commands import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, suites, quick = parser.add_argument, ", ".join(bench.SUITES), ", ".join(bench.QUICK_SUITES)
    add("--only", nargs="+", choices=bench.SUITES, metavar="SUITE", help=suites)
    add("--dopamine", type=Path, metavar="PYTHON", help="that of `make .venv-dopamine`, to compare")
    add("--rounds", type=flags.positive, metavar="N", help="timings behind each median; default 3")
    add("--seconds", type=flags.positive, metavar="S", help="length of a rate's timing; default 10")
    add("--quick", action="store_true", help=f"one timing of 3 s for each figure of {quick}")
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from coherl.bench import harness

    suites, rounds, seconds = (bench.QUICK_SUITES, 1, 3) if args.quick else (bench.SUITES, 3, 10)
    figures = harness.run(
        args.only or suites, args.rounds or rounds, args.seconds or seconds, args.dopamine
    )
    if args.json:
        rows = [figure.as_json() for figure in figures]
        print(json.dumps({"hardware": harness.hardware(), "figures": rows}))
    else:
        flags.show(harness.hardware(), args)
        print("", *figures, sep="\n")
