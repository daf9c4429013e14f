"""Reproduce the paper's tabular experiments, or run them on your own Markov chain."""

import argparse
import os
from pathlib import Path
from typing import Any

from coherl import __version__
from coherl.commands import flags
from coherl.errors import require
from coherl.support import files
from coherl.support.messages import log

FORMAT_VERSION = 1
_ACTIONS = {
    "graphs": "Figures 2 and 7: successor features on seven graphs",
    "four-rooms": "Figure 3: four representations of four rooms",
    "bound": "Theorem 1 against many trials",
    "analyze": "risks, bounds and the best k on your own chain",
}
# In the order of the experiment's contents, with the record last.
_FILES = {
    "graphs": ["spectra.csv", "risks.csv", "figure2.png", "figure7.png", "graphs.json"],
    "four-rooms": ["four_rooms.csv", "figure3.png", "four_rooms.json"],
    "bound": ["bound.csv", "bound_trials.csv", "bound.png", "bound.json"],
    "analyze": ["analysis.csv", "analysis.png", "analysis.json"],
}
_FIGURE_3 = ["successor", "krylov", "bisimulation", "random"]
_CHAIN = "a transition matrix (.npy, .npz, CSV), a grid in a text file, a toy-text id, four-rooms or a graph's name"
_HELP = {
    "out": "the folder for the figures and tables",
    "states": "the size of a named graph; default 400",
    "gamma": "the discount, in [0, 1)",
    "policy": "a file of [S, A] probabilities or [S] actions, for toy-text; default uniform",
    "bump": "in a grid, try all four moves and stay put at a wall",
    "rewards": "one_hot, all_ones, gaussian or a file [S]; default the chain's own, or else gaussian",
    "features": f"{', '.join(_FIGURE_3)}, tabular or a file [S, k]; default successor krylov random",
    "k": "the most features to try, by default n / 2 and at most S; for bound, each number to try, by default 1 5 21",
    "samples": "labelled states in a run",
    "sampling": "a file with the distribution [S] of the sampled states; default uniform",
    "runs": "runs behind each median",
    "trials": "trials for each chain, k and n",
    "labels": "rollouts, or gaussian for true values plus noise",
    "sigma": "the noise of gaussian labels; default 0.1",
    "delta": "the chance that the bound may fail",
    "error": "find the n at which the bound promises this excess risk",
    "seed": "the random seed",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    every = [actions.add_parser(name, help=text) for name, text in _ACTIONS.items()]
    graphs, rooms, bound, analyze = every
    analyze.add_argument("chain", metavar="CHAIN", help=_CHAIN)
    bound.add_argument("--chain", help=f"{_CHAIN}; default all seven graphs")
    rooms.set_defaults(chain="four-rooms", features=_FIGURE_3)

    def add(name: str, to: list[argparse.ArgumentParser], **options: Any) -> None:
        default = "; default %(default)s" if "default" in options else ""
        for action in to:
            action.add_argument(f"--{name}", help=_HELP[name] + default, **options)

    add("out", every, required=True, metavar="DIR")
    add("states", [graphs, bound, analyze], type=flags.positive)
    add("gamma", every, type=float, default=0.99)
    add("policy", [bound, analyze])
    add("bump", [rooms, bound, analyze], action="store_true")
    add("rewards", [rooms, bound, analyze])
    add("features", [analyze], nargs="+")
    add("k", [rooms, analyze], type=flags.positive)
    add("k", [bound], type=flags.positive, nargs="+")
    add("samples", [graphs, rooms, analyze], type=flags.positive, default=300)
    add("sampling", [analyze])
    add("runs", [graphs, rooms, analyze], type=flags.positive, default=10)
    add("trials", [bound], type=flags.positive, default=200, dest="runs", metavar="TRIALS")
    add("labels", [graphs, rooms, analyze], choices=("rollouts", "gaussian"), default="rollouts")
    add("labels", [bound], choices=("rollouts", "gaussian"), default="gaussian")
    add("sigma", every, type=float)
    add("delta", [rooms, bound, analyze], type=float, default=0.05)
    add("error", [rooms, analyze], type=float)
    add("seed", every, type=flags.natural, default=0)
    for action in every:
        flags.add_json(action)


def run(args: argparse.Namespace) -> None:
    from coherl.theory import experiments, montecarlo

    ours = ("command_function", "json", "out")
    settings = {name: value for name, value in vars(args).items() if name not in ours}
    out, names = Path(args.out).expanduser(), _FILES[args.action]
    nearest = next(folder for folder in (out, *out.resolve().parents) if folder.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"Cannot write into {nearest}.")
    require(args.sigma is None or args.labels == "gaussian", "--sigma goes with --labels gaussian.")
    recorded, written = dict(settings), {os.path.realpath(out / name) for name in names}
    for flag in filter(settings.get, ("chain", "policy", "rewards", "sampling", "features")):
        paths = settings[flag] if flag == "features" else [settings[flag]]
        for path in map(os.path.expanduser, paths):
            require(os.path.realpath(path) not in written, f"{path} is an input. Change --out.")
        # Results get shared, and the folders of their inputs can name the user.
        short = [Path(path).name for path in paths]
        recorded[flag] = short if flag == "features" else short[0]

    experiment = {"graphs": experiments.graphs, "bound": experiments.check_bound}
    settings["sigma"] = montecarlo.SIGMA if args.sigma is None else args.sigma
    contents, summary, k = experiment.get(args.action, experiments.compare)(settings)
    record = {"format_version": FORMAT_VERSION, "coherl": __version__}
    record |= {"settings": recorded | {"k": k} if k else recorded, "summary": summary}
    out.mkdir(parents=True, exist_ok=True)
    for name, content in zip(names[:-1], contents, strict=True):
        files.write_atomic(out / name, content)
    files.write_json(out / names[-1], record)
    log.info(f"Wrote {', '.join(names)} in {out}.")
    if args.json or args.action == "bound":
        flags.show(summary, args)
        return
    for name, block in summary.items():
        print(f"\n[{name}]")
        flags.show(block, args)
