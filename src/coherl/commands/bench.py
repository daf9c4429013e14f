"""Measure speed and memory on this machine, beside Dopamine if it is given."""

import argparse
import json
from pathlib import Path

from coherl import bench
from coherl.commands import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", nargs="+", choices=bench.SUITES, metavar="SUITE", help=", ".join(bench.SUITES)
    )
    parser.add_argument(
        "--dopamine",
        type=Path,
        metavar="PYTHON",
        help="the Python of `make .venv-dopamine`, to time in turn with coherl",
    )
    parser.add_argument(
        "--rounds", type=flags.positive, metavar="N", help="timings behind each median; default 3"
    )
    parser.add_argument(
        "--seconds",
        type=flags.positive,
        metavar="S",
        help="length of each timing of a rate; default 10",
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help=f"one timing of 3 s for each figure of {', '.join(bench.QUICK_SUITES)}",
    )
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from coherl.bench import harness

    suites, rounds, seconds = (bench.QUICK_SUITES, 1, 3) if args.quick else (bench.SUITES, 3, 10)
    figures = harness.run(
        args.only or suites, args.rounds or rounds, args.seconds or seconds, args.dopamine
    )
    if args.json:
        print(
            json.dumps(
                {
                    "hardware": harness.hardware(),
                    "figures": [figure.as_json() for figure in figures],
                }
            )
        )
    else:
        flags.show(harness.hardware(), args)
        print("", *figures, sep="\n")
