"""Run BiLin-UCB on a model, check that the model is a bilinear class, or run a study over seeds."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coherl import __version__, files
from coherl.commands import flags
from coherl.errors import require

if TYPE_CHECKING:
    from coherl.bilinear import Record

FORMAT_VERSION = 1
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
# heading: field of a record
COLUMNS = {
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
    what.add_argument(
        "--model",
        metavar="NAME",
        help="linear-bandit, linear-bellman-complete, linear-mixture, linear-mdp, block-mdp, factored-mdp, lqr or "
        "combination-lock",
    )
    what.add_argument("--study", choices=("defaults", "scaling", "lock"), help="run a study over seeds")
    parser.add_argument("--seed", type=flags.natural, default=0, metavar="S", help="the seed, or a study's first")
    parser.add_argument("--seeds", type=flags.positive, metavar="N", help=f"seeds in a study; default {STUDY_SEEDS}")
    parser.add_argument("--check", action="store_true", help="test the definition exactly, in place of a run")
    parser.add_argument("--out", metavar="DIR", help="a new folder for plots, results, the model and the policy")
    flags.add_json(parser)

    learner = parser.add_argument_group("the learner (each model has its own defaults)")
    learner.add_argument("--iterations", type=flags.positive, metavar="T", help="optimistic choices to make")
    learner.add_argument("--batch_size", type=flags.positive, metavar="M", help="trajectories in an iteration")
    learner.add_argument("--radius", type=float, metavar="R", help="default from a concentration bound")
    model = parser.add_argument_group("the model")
    for name, text in SIZES.items():
        model.add_argument(f"--{name}", type=flags.positive, metavar="N", help=text)
    model.add_argument("--continuous", action="store_true", default=None, help="linear-bandit: search the unit ball")


def run(args: argparse.Namespace) -> int:
    if args.study:
        _refuse(args, (*OPTIONS, *LEARNER, "check"), "--study")
        require((args.seeds or 0) <= MAX_SEEDS, f"A study takes at most {MAX_SEEDS:,} seeds. Lower --seeds.")
    else:
        _refuse(args, ("seeds",), "--model")
    if args.check:
        _refuse(args, (*LEARNER, "out", "continuous"), "--check")
        return _check(args)

    with contextlib.ExitStack() as stack:
        folder = None
        if args.out is not None:
            out = Path(args.out).expanduser()
            files.require_vacant(out)
            folder = stack.enter_context(files.staged_folder(out))
        result = (_study if args.study else _learn)(args, folder)
        if folder:
            files.write_json(
                folder / "result.json", {"format_version": FORMAT_VERSION, "coherl": __version__, **result}
            )

    if args.study and not args.json:
        _show_table([{name: value for name, value in row.items() if name != "trials"} for row in result["rows"]])
    else:
        flags.show(
            {name: value for name, value in result.items() if args.json or name not in ("history", "options")}, args
        )
    return 0


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None and value is not False}


def _refuse(args: argparse.Namespace, names: tuple[str, ...], beside: str) -> None:
    given = _given(args, names)
    require(not given, f"--{next(iter(given), '')} does not go with {beside}. Leave it out.")


def _check(args: argparse.Namespace) -> int:
    from coherl import bilinear

    check = bilinear.check(bilinear.make(args.model, args.seed, **_given(args, OPTIONS)))
    flags.show(check.summary(), args)
    return 0 if check.passed else 1


def _learn(args: argparse.Namespace, folder: Path | None) -> dict[str, Any]:
    import numpy as np

    from coherl import bilinear

    options = _given(args, OPTIONS)
    problem = bilinear.make(args.model, args.seed, **options)
    stream = sys.stderr if args.json else sys.stdout

    def show(record: "Record") -> None:
        if record.iteration == 0:
            print(*(f"{heading:>12}" for heading in COLUMNS), file=stream)
        print(*(f"{_cell(getattr(record, name)):>12}" for name in COLUMNS.values()), file=stream, flush=True)

    result = bilinear.run(problem, seed=args.seed, on_iteration=show, **_given(args, LEARNER))
    print(file=stream)
    if result.infeasible:
        print(
            f"No hypothesis is feasible after iteration {result.history[-1].iteration}: the class is not realizable, "
            f"or the radius {result.radius:.3g} is too small. Returning the best policy so far. Try a larger --radius.",
            file=sys.stderr,
        )
    if folder:
        from coherl.bilinear import plots

        arrays: dict[str, Any] = problem.world.arrays(problem.policy(result.best))
        np.save(folder / "policy.npy", arrays.pop("policy"))
        np.savez_compressed(folder / "model.npz", horizon=problem.world.horizon, **arrays)
        plots.plot_run(result, f"{args.model}, seed {args.seed}", folder)
    settings = {"model": args.model, "seed": args.seed, "options": {**options, **_given(args, LEARNER)}}
    return {**settings, "dimension": problem.dimension, **result.summary()}


def _study(args: argparse.Namespace, folder: Path | None) -> dict[str, Any]:
    from coherl.bilinear import studies

    seeds = range(args.seed, args.seed + (args.seeds or STUDY_SEEDS))
    rows = studies.run(args.study, seeds)
    if folder:
        from coherl.bilinear import plots

        plots.plot_study(args.study, rows, folder)
    return {"study": args.study, "seeds": list(seeds), "rows": rows}


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 1e6 else f"{value:.3g}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else value


def _show_table(rows: list[dict[str, Any]]) -> None:
    lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
