"""Measure the effective dimension of a run's features, or of any model's features in a file."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coherl.commands import flags
from coherl.errors import require
from coherl.support.messages import log

if TYPE_CHECKING:
    import numpy as np

    from coherl.probe import Result
    from coherl.probe.matrix import Matrix
    from coherl.training.probing import ProbeStates

_RUN_FLAGS = (
    "data",
    "percent",
    "iteration",
    "game",
    "gin_files",
    "gin_bindings",
    "layer",
    "save_features",
)
_FILE_FLAGS = ("key", "next", "next_key", "header_lines", "skip_columns")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    features = "[states, units] as .npy, .npz, .safetensors or CSV"
    add("target", metavar="RUN|FEATURES", help=f"a run or Dopamine's checkpoint, or {features}")
    add("--data", metavar="DIR", help="draw the states from this dataset; default the run's own")
    add("--percent", type=float, metavar="P", help="the part of the dataset to draw from")
    add("--states", type=flags.positive, metavar="N", help="default the run's, or all of a file's")
    add("--cutoff", type=float, metavar="C", help="rank cut-off; default 1e-5, or more if rounded")
    add("--out", type=Path, metavar="PAGE.html", help="also write a page that explains the result")
    add("--layer", metavar="NAME", help="the run's layer to probe; default features")
    add("--save_features", type=Path, metavar="FILE.npy", help="also write the run's features")
    add = parser.add_argument_group("for a file of features").add_argument
    add("--key", metavar="NAME", help="the array to read from .npz or .safetensors")
    add("--next", metavar="FILE", help="the features of each state's successor, for feature_dot")
    add("--next_key", metavar="NAME", help="their array, in --next or else in FEATURES")
    add("--header_lines", type=flags.natural, metavar="N", help="lines of CSV above the numbers")
    text = "columns of CSV that are no features, by name or by position from 1"
    add("--skip_columns", action="extend", nargs="+", default=[], metavar="COLUMN", help=text)
    flags.add_trained_run(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from coherl import dimension
    from coherl.dopamine import checkpoints
    from coherl.probe import formats

    target = Path(args.target).expanduser()
    require(target.exists(), f"{target} does not exist. Name a run's folder or a file of features.")
    is_run = target.is_dir() or (
        checkpoints.recognize(target) and not formats.looks_like_safetensors(target)
    )
    other = "a file of features" if is_run else "a run's folder"
    for flag in _FILE_FLAGS if is_run else _RUN_FLAGS:
        require(getattr(args, flag) in (None, []), f"--{flag} goes with {other}.")
    dimension.require_cutoff(args.cutoff)
    if args.out:
        from coherl.report import page

        page.require_writable(args.out.expanduser())
    if is_run:
        _probe_run(target, args)
    else:
        _probe_file(target, args)


def _probe_file(path: Path, args: argparse.Namespace) -> None:
    from coherl.probe import formats, measuring

    layout = {"header_lines": args.header_lines, "skip_columns": args.skip_columns}
    features, successors = formats.read(path, args.key, **layout), None
    if args.next or args.next_key:
        successors = formats.read(Path(args.next or path).expanduser(), args.next_key, **layout)
    features, result = measuring.measure_sample(features, successors, args.states, args.cutoff)
    _show(path.resolve().name, features, result, {}, None, None, args)


def _probe_run(path: Path, args: argparse.Namespace) -> None:
    import numpy as np

    from coherl.agents.networks import FEATURES
    from coherl.data import formats
    from coherl.probe import fitting, matrix
    from coherl.support import files
    from coherl.training import saved

    layer, copy = args.layer or FEATURES, args.save_features and args.save_features.expanduser()
    if copy:
        require(copy.suffix == ".npy", f"--save_features writes a .npy file, and {copy} is none.")
        require(copy.parent.is_dir(), f"--save_features: there is no folder {copy.parent}.")
    source = formats.open_source(args.data) if args.data else None
    if source and source.shortfall:  # any states can be probed, and nothing resumes on them
        log.warning(f"{source.path} {source.shortfall} Probing what is there.")
    trained = flags.open_run(path, args, likely_game=source.game if source else None)
    states = saved.probe_states(trained, source, args.percent, args.states, layer)
    cutoff = trained.settings.probe.cutoff if args.cutoff is None else args.cutoff
    found = states.examine(trained.settings.agent, trained.spec, trained.params, cutoff, layer)
    if copy:
        with files.staged_file(copy) as draft, draft.open("wb") as file:
            np.save(file, found.features)
    title = path.resolve().name
    if trained.iteration is not None:
        title += f", iteration {trained.iteration}"
    if args.layer:
        title += f", {layer}"
    features, returns = matrix.of(found.features), None
    more: dict[str, Any] = found.dormancy
    if layer == FEATURES:  # the fits of a convolution's thousands of units would take gigabytes
        returns = states.returns(trained.settings.agent)
        more = fitting.summary(features, found.result, returns) | more
    _show(title, features, found.result, more, states, returns, args)


def _show(
    title: str,
    features: "Matrix",
    result: "Result",
    more: dict[str, Any],
    states: "ProbeStates | None",
    returns: "np.ndarray | None",
    args: argparse.Namespace,
) -> None:
    from coherl.probe import diagnostics

    summary = result.summary() | more
    flags.show(summary if args.json else diagnostics.explained(summary), args)
    if result.cutoff_note:
        log.info(result.cutoff_note)
    for warning in result.warnings:
        log.warning(warning)
    if args.out:
        from coherl.report import probe_page

        shown = probe_page.States(states.rows_in_whole, states.decode) if states else None
        probe_page.write(args.out.expanduser(), title, features, result, shown, more, returns)
        log.info(f"Wrote {args.out}")
