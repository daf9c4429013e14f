"""Measure the effective dimension of a run's features, or of a matrix in a .npy file."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coherl.commands import flags, trained_run
from coherl.errors import UserError, require

if TYPE_CHECKING:
    from coherl.config.saved import SavedRun
    from coherl.probe import Result
    from coherl.replay import Dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="RUN|FEATURES.npy",
        help="a run's folder, a Dopamine run or checkpoint, or an array [states, units]",
    )
    parser.add_argument("--data", metavar="DIR", help="draw the states from this dataset; default the run's own")
    parser.add_argument("--percent", type=float, metavar="P", help="the part of the dataset to draw from")
    parser.add_argument("--states", type=flags.positive, metavar="N", help="default the run's, or every row of a file")
    parser.add_argument(
        "--cutoff", type=float, metavar="C", help="rank cut-off, as a share of the largest singular value; default 1e-5"
    )
    trained_run.add_arguments(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from coherl.dopamine import checkpoints

    target = Path(args.target).expanduser()
    require(target.exists(), f"{target} does not exist. Name a run's folder or a .npy file.")
    is_run = target.is_dir() or checkpoints.recognize(target)
    flags.show((_of_run if is_run else _of_file)(target, args).summary(), args)


def _of_file(path: Path, args: argparse.Namespace) -> "Result":
    import numpy as np

    from coherl import dimension, probe, progress

    for flag in ("data", "percent", "iteration", "game", "gin_files", "gin_bindings"):
        require(getattr(args, flag) in (None, []), f"--{flag} goes with a run's folder, not with a file of features.")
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
    from coherl.loops import inputs, probing, settings
    from coherl.replay import dataset, formats

    source = formats.open_source(args.data) if args.data else None
    trained = trained_run.open_run(path, args, likely_game=source.game if source else None)
    agent, spec = trained.settings.agent, trained.spec
    count, units = (
        args.states or trained.settings.probe.states or settings.Probe.states,
        agent.network(spec).torso.width,
    )
    if source:
        source = inputs.for_game(source, str(trained.settings.environment.game), spec)
        data = dataset.from_source(source, 100.0 if args.percent is None else args.percent)
    elif trained.record:
        data = _own_data(trained, trained.record, args.percent)
    else:
        require(args.percent is None, "--percent is a part of a dataset. Name one with --data.")
        data = _own_play(trained, count, units)
    cutoff = trained.settings.probe.cutoff if args.cutoff is None else args.cutoff
    return probing.choose(data, count, units).measure(agent, spec, trained.params, cutoff)


def _own_data(trained: "SavedRun", record: dict[str, Any], percent: float | None) -> "Dataset":
    """The states that the run was probed on."""
    from coherl.loops import inputs
    from coherl.replay import dataset, formats

    used = record["probe_dataset"] or record["dataset"]
    folder, own_percent = (used["path"], used["percent"]) if used else (trained.folder.probe_states, 100.0)
    require(formats.exists(folder), f"The run has no states to probe at {folder}. Name a dataset with --data.")
    source = inputs.for_game(formats.open_source(folder), record["game"], trained.spec)
    chosen = (used or {}).get("selection", {"rule": "rows", "seed": 0})
    data = dataset.from_source(
        source, own_percent if percent is None else percent, selection=chosen["rule"], selection_seed=chosen["seed"]
    )
    require(
        percent or not used or data.fingerprint == used["fingerprint"],
        f"The data in {folder} has changed since the run used it. To probe it all the same, name it with --data.",
    )
    return data


def _own_play(trained: "SavedRun", count: int, units: int) -> "Dataset":
    """Fresh play at the training epsilon, which is what the agent's replay last held."""
    import tempfile

    from coherl import probe, progress, replay
    from coherl.loops.collect import collect

    probe.require_enough_states(count, units)
    progress.say("The probe will use states from this agent's own play. To compare agents, give all the same --data.")
    with tempfile.TemporaryDirectory(prefix="coherl-") as scratch:
        folder = Path(scratch) / "play"
        collect(folder, trained.environment(), count, 0, trained.policy(), trained.settings.online.epsilon)
        return replay.load(folder)
