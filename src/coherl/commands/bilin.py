"""Run BiLin-UCB on a model, check that the model is a bilinear class, or run a study over seeds."""

import argparse
import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import Any

from coherl import __version__
from coherl.commands import flags
from coherl.errors import UserError
from coherl.support import files
from coherl.support.messages import log

FORMAT_VERSION = 1
STUDY_SEEDS = 10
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
# heading: field of a record
_COLUMNS = {
    "iteration": "iteration",
    "trajectories": "trajectories",
    "claimed": "claimed_value",
    "sampled": "sampled_value",
    "feasible": "feasible",
    "exact": "value",
    "potential": "potential",
    "info_gain": "information_gain",
}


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

    if args.study:
        _refuse(args, (*OPTIONS, *LEARNER, "check"), "--study")
    else:
        _refuse(args, ("seeds",), "--model")
    if args.check:
        _refuse(args, (*LEARNER, "out", "continuous"), "--check")
        check = bilinear.check(bilinear.make(args.model, args.seed, **_given(args, OPTIONS)))
        flags.show(dataclasses.asdict(check), args)
        return 0 if check.passed else 1

    out = None if args.out is None else Path(args.out).expanduser()
    with files.new_folder(out) if out else contextlib.nullcontext() as folder:
        result = _study(args, folder) if args.study else _learn(args, folder)
        if folder:
            header = {"format_version": FORMAT_VERSION, "coherl": __version__}
            files.write_json(folder / "result.json", header | result)
    if args.json:
        flags.show(result, args)
    elif args.study:
        import pandas as pd

        table = pd.DataFrame(result["rows"], dtype=object).drop(columns="trials")
        print(table.map(_cell).to_string(index=False))
    else:
        del result["history"], result["options"]
        flags.show(result, args)
    return 0


def _learn(args: argparse.Namespace, folder: Path | None) -> dict[str, Any]:
    import numpy as np

    from coherl import bilinear

    stream = sys.stderr if args.json else sys.stdout

    def show(record: bilinear.Record) -> None:
        if record.iteration == 0:
            print(*(f"{heading:>12}" for heading in _COLUMNS), file=stream)
        cells = (_cell(getattr(record, name)) for name in _COLUMNS.values())
        print(*(f"{cell:>12}" for cell in cells), file=stream, flush=True)

    problem = bilinear.make(args.model, args.seed, **_given(args, OPTIONS))
    result = bilinear.run(problem, seed=args.seed, on_iteration=show, **_given(args, LEARNER))
    print(file=stream)
    if result.infeasible:
        log.info("No hypothesis is feasible: the class lacks the truth, or --radius is too small.")
    if folder:
        from coherl.bilinear import plots  # Matplotlib takes longer to load than most runs take

        arrays: dict[str, Any] = problem.world.arrays(problem.policy(result.best))
        np.save(folder / "policy.npy", arrays.pop("policy"))
        np.savez_compressed(folder / "model.npz", horizon=problem.world.horizon, **arrays)
        plots.plot_run(result, f"{args.model}, seed {args.seed}", folder)
    summary = {"model": args.model, "seed": args.seed, "options": _given(args, OPTIONS + LEARNER)}
    return summary | {"dimension": problem.dimension} | result.summary()


def _study(args: argparse.Namespace, folder: Path | None) -> dict[str, Any]:
    from coherl.bilinear import plots, studies

    seeds = range(args.seed, args.seed + (args.seeds or STUDY_SEEDS))
    rows = studies.run(args.study, seeds)
    if folder:
        plots.plot_study(args.study, rows, folder)
    return {"study": args.study, "seeds": list(seeds), "rows": rows}


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 1e6 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else value or "-"


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: getattr(args, name) for name in names}
    return {name: each for name, each in values.items() if each is not None and each is not False}


def _refuse(args: argparse.Namespace, names: tuple[str, ...], beside: str) -> None:
    for name in _given(args, names):
        raise UserError(f"--{name} does not go with {beside}. Leave it out.")
