"""Measure the effective dimension of a run's features, or of a matrix in a .npy file."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from coherl.commands import flags
from coherl.errors import UserError, require

if TYPE_CHECKING:
    from coherl.probe import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="RUN|FEATURES.npy", help="a run's folder, or an array [states, units]")
    parser.add_argument("--data", metavar="DIR", help="draw the states from this dataset; default the run's own")
    parser.add_argument("--percent", type=float, metavar="P", help="the part of the dataset to draw from")
    parser.add_argument("--states", type=flags.positive, metavar="N", help="default the run's, or every row of a file")
    parser.add_argument(
        "--cutoff", type=float, metavar="C", help="rank cut-off, as a share of the largest singular value; default 1e-5"
    )
    flags.add_saved_run(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    target = Path(args.target).expanduser()
    require(target.exists(), f"{target} does not exist. Name a run's folder or a .npy file.")
    flags.show((_of_run if target.is_dir() else _of_file)(target, args).summary(), args)


def _of_file(path: Path, args: argparse.Namespace) -> "Result":
    import numpy as np

    from coherl import dimension, probe, progress

    for flag in ("data", "percent", "iteration"):
        require(getattr(args, flag) is None, f"--{flag} goes with a run's folder, not with a file of features.")
    try:
        features = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise UserError(f"{path} is not a whole .npy array of numbers. Save the features with numpy.save.") from error
    if args.states and features.ndim == 2:
        if args.states > len(features):
            progress.say(f"{path} has only {len(features):,} states: using them all.")
        else:
            features = features[np.sort(np.random.default_rng(0).choice(len(features), args.states, replace=False))]
    return probe.effective_dimension(features, cutoff=dimension.RANK_CUTOFF if args.cutoff is None else args.cutoff)


def _of_run(path: Path, args: argparse.Namespace) -> "Result":
    from coherl.config import saved
    from coherl.loops import inputs, probing, settings
    from coherl.replay import dataset, formats

    trained = saved.open_run(path, args.iteration, allow_imports=args.allow_imports)
    agent, spec = trained.settings.agent, trained.spec
    used = trained.record["probe_dataset"] or trained.record["dataset"]
    if args.data:
        folder, percent = args.data, 100.0
    elif used:
        folder, percent = used["path"], used["percent"]
    else:
        folder, percent = trained.folder.probe_states, 100.0
    require(
        args.data or Path(folder).is_dir(), f"The run has no states to probe at {folder}. Name a dataset with --data."
    )
    source = inputs.for_game(formats.open_source(folder), trained.record["game"], spec)
    data = dataset.from_source(source, percent if args.percent is None else args.percent)
    require(
        args.data or args.percent or not used or data.fingerprint == used["fingerprint"],
        f"The data in {folder} has changed since the run used it. To probe it all the same, name it with --data.",
    )
    count = args.states or trained.settings.probe.states or settings.Probe.states
    states = probing.choose(data, count, agent.network(spec).torso.width)
    cutoff = trained.settings.probe.cutoff if args.cutoff is None else args.cutoff
    return states.measure(agent, spec, trained.params, cutoff)
