"""Run BiLin-UCB on a model, check that the model is a bilinear class, or run a study over seeds."""

import argparse
import sys
from pathlib import Path
from typing import Any

from coherl.commands import flags
from coherl.errors import require

STUDY_SEEDS = 10
MAX_SEEDS = 10_000
SIZES = {
    "states": "states; for lqr, coordinates of the state",
    "actions": "actions; for lqr, coordinates of the action",
    "dimension": "the dimension d",
    "horizon": "steps in a trajectory",
    "hypotheses": "the size of the class",
}
OPTIONS = (*SIZES, "continuous")
LEARNER = ("iterations", "batch_size", "radius")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "--model",
        metavar="NAME",
        help="linear-bandit, linear-bellman-complete, linear-mixture, linear-mdp, block-mdp, factored-mdp, lqr or "
        "combination-lock",
    )
    what.add_argument(
        "--study", choices=("defaults", "scaling", "lock"), help="run a study over seeds"
    )
    parser.add_argument(
        "--seed", type=flags.natural, default=0, metavar="S", help="the seed, or a study's first"
    )
    parser.add_argument(
        "--seeds", type=flags.positive, metavar="N", help=f"seeds in a study; default {STUDY_SEEDS}"
    )
    parser.add_argument(
        "--check", action="store_true", help="test the definition exactly, in place of a run"
    )
    parser.add_argument(
        "--out", metavar="DIR", help="a new folder for plots, results, the model and the policy"
    )
    flags.add_json(parser)

    learner = parser.add_argument_group("the learner (each model has its own defaults)")
    learner.add_argument(
        "--iterations", type=flags.positive, metavar="T", help="optimistic choices to make"
    )
    learner.add_argument(
        "--batch_size", type=flags.positive, metavar="M", help="trajectories in an iteration"
    )
    learner.add_argument(
        "--radius", type=float, metavar="R", help="default from a concentration bound"
    )
    model = parser.add_argument_group("the model")
    for name, text in SIZES.items():
        model.add_argument(f"--{name}", type=flags.positive, metavar="N", help=text)
    model.add_argument(
        "--continuous",
        action="store_true",
        default=None,
        help="linear-bandit: search the unit ball",
    )


def run(args: argparse.Namespace) -> int:
    if args.study:
        _refuse(args, (*OPTIONS, *LEARNER, "check"), "--study")
        require(
            (args.seeds or 0) <= MAX_SEEDS,
            f"A study takes at most {MAX_SEEDS:,} seeds. Lower --seeds.",
        )
    else:
        _refuse(args, ("seeds",), "--model")
    if args.check:
        _refuse(args, (*LEARNER, "out", "continuous"), "--check")
        return _check(args)

    from coherl.bilinear import jobs

    out = None if args.out is None else Path(args.out).expanduser()
    if args.study:
        result = jobs.study(
            args.study, range(args.seed, args.seed + (args.seeds or STUDY_SEEDS)), out
        )
    else:
        stream = sys.stderr if args.json else sys.stdout
        result = jobs.learn(
            args.model, args.seed, _given(args, OPTIONS), _given(args, LEARNER), out, stream
        )

    if args.study and not args.json:
        print(jobs.as_table(result["rows"]))
    else:
        flags.show(
            {
                name: value
                for name, value in result.items()
                if args.json or name not in ("history", "options")
            },
            args,
        )
    return 0


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {
        name: value
        for name in names
        if (value := getattr(args, name)) is not None and value is not False
    }


def _refuse(args: argparse.Namespace, names: tuple[str, ...], beside: str) -> None:
    given = _given(args, names)
    require(not given, f"--{next(iter(given), '')} does not go with {beside}. Leave it out.")


def _check(args: argparse.Namespace) -> int:
    from coherl import bilinear

    check = bilinear.check(bilinear.make(args.model, args.seed, **_given(args, OPTIONS)))
    flags.show(check.summary(), args)
    return 0 if check.passed else 1
