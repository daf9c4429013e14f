"""Run BiLin-UCB on a model, check that the model is a bilinear class, or run a study over seeds."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from coherl.commands import flags
from coherl.errors import require

STUDY_SEEDS = 10
MAX_SEEDS = 10_000
MODELS = (
    "linear-bandit, linear-bellman-complete, linear-mixture, linear-mdp, block-mdp, factored-mdp, lqr or "
    "combination-lock"
)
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
    what.add_argument("--model", metavar="NAME", help=MODELS)
    what.add_argument("--study", choices=("defaults", "scaling", "lock"), help="a study over seeds")
    count: Any = {"type": flags.positive, "metavar": "N"}
    parser.add_argument("--seed", type=flags.natural, default=0, help="a run's, or a study's first")
    parser.add_argument("--seeds", help=f"seeds in a study; default {STUDY_SEEDS}", **count)
    parser.add_argument("--check", action="store_true", help="test the definition, and do not run")
    parser.add_argument("--out", metavar="DIR", help="a new folder for plots, model and results")
    flags.add_json(parser)

    learner = parser.add_argument_group("the learner (each model has its own defaults)")
    learner.add_argument("--iterations", help="T, the optimistic choices to make", **count)
    learner.add_argument("--batch_size", help="m, the trajectories in an iteration", **count)
    learner.add_argument("--radius", type=float, help="R; default from a concentration bound")
    model = parser.add_argument_group("the model")
    for name, text in SIZES.items():
        model.add_argument(f"--{name}", help=text, **count)
    model.add_argument("--continuous", action="store_true", help="linear-bandit: the unit ball")


def run(args: argparse.Namespace) -> int:
    from coherl import bilinear
    from coherl.bilinear import jobs

    out = None if args.out is None else Path(args.out).expanduser()
    if args.study:
        _refuse(args, (*OPTIONS, *LEARNER, "check"), "--study")
        seeds = args.seeds or STUDY_SEEDS
        require(seeds <= MAX_SEEDS, f"A study takes at most {MAX_SEEDS:,} seeds. Lower --seeds.")
        result = jobs.study(args.study, range(args.seed, args.seed + seeds), out)
        print(json.dumps(result, allow_nan=False) if args.json else jobs.as_table(result["rows"]))
        return 0

    _refuse(args, ("seeds",), "--model")
    sizes = _given(args, OPTIONS)
    if args.check:
        _refuse(args, (*LEARNER, "out", "continuous"), "--check")
        check = bilinear.check(bilinear.make(args.model, args.seed, **sizes))
        flags.show(check.summary(), args)
        return 0 if check.passed else 1

    stream = sys.stderr if args.json else sys.stdout
    result = jobs.learn(args.model, args.seed, sizes, _given(args, LEARNER), out, stream)
    if not args.json:
        del result["history"], result["options"]
    flags.show(result, args)
    return 0


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: getattr(args, name) for name in names}
    return {name: each for name, each in values.items() if each is not None and each is not False}


def _refuse(args: argparse.Namespace, names: tuple[str, ...], beside: str) -> None:
    given = _given(args, names)
    require(not given, f"--{next(iter(given), '')} does not go with {beside}. Leave it out.")
