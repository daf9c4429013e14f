"""Measure speed and memory on this machine, beside Dopamine if it is given."""

import argparse
import json
from pathlib import Path

from coherl import bench
from coherl.commands import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", nargs="+", choices=bench.SUITES, default=bench.SUITES, metavar="SUITE", help=", ".join(bench.SUITES)
    )
    parser.add_argument(
        "--dopamine",
        type=Path,
        metavar="PYTHON",
        help="the Python of `make .venv-dopamine`, to time in turn with coherl",
    )
    parser.add_argument(
        "--rounds", type=flags.positive, default=3, metavar="N", help="timings behind each median; default 3"
    )
    parser.add_argument(
        "--seconds", type=flags.positive, default=10, metavar="S", help="length of each timing of a rate; default 10"
    )
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from coherl.bench import harness

    figures = harness.run(args.only, args.rounds, args.seconds, args.dopamine)
    if args.json:
        print(json.dumps({"hardware": harness.hardware(), "figures": [figure.as_json() for figure in figures]}))
    else:
        flags.show(harness.hardware(), args)
        print("", *figures, sep="\n")
