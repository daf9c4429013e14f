"""Reproduce the paper's tabular experiments, or run them on your own Markov chain."""

import argparse
from pathlib import Path
from typing import Any

from coherl.commands import flags

_ACTIONS = {
    "graphs": "Figures 2 and 7: successor features on seven graphs",
    "four-rooms": "Figure 3: four representations of four rooms",
    "bound": "Theorem 1 against many trials",
    "analyze": "risks, bounds and the best k on your own chain",
}
_FIGURE_3 = ["successor", "krylov", "bisimulation", "random"]
_CHAIN = (
    "a transition matrix (.npy, sparse .npz or CSV), a grid drawn in a text file, a toy-text id such as "
    "FrozenLake-v1, four-rooms, or a graph's name"
)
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
    from coherl.theory import jobs

    ours = ("command_function", "json", "out")
    settings = {name: value for name, value in vars(args).items() if name not in ours}
    summary = jobs.run(settings, Path(args.out).expanduser())
    if args.json or args.action == "bound":
        flags.show(summary, args)
        return
    for name, block in summary.items():
        print(f"\n[{name}]")
        flags.show(block, args)
