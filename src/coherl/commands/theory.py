"""Reproduce the paper's tabular experiments, or run them on your own Markov chain."""

import argparse
from pathlib import Path
from typing import Any

from coherl.commands import flags

_FIGURE_3 = ("successor", "krylov", "bisimulation", "random")
_CHAIN_HELP = (
    "a transition matrix (.npy, sparse .npz or CSV), a grid drawn in a text file, a toy-text id such as "
    "FrozenLake-v1, four-rooms, or a graph's name"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    graphs = actions.add_parser(
        "graphs", help="Figures 2 and 7: successor features on seven graphs"
    )
    rooms = actions.add_parser("four-rooms", help="Figure 3: four representations of four rooms")
    bound = actions.add_parser("bound", help="Theorem 1 against many trials")
    analyze = actions.add_parser("analyze", help="risks, bounds and the best k on your own chain")
    analyze.add_argument("chain", metavar="CHAIN", help=_CHAIN_HELP)
    bound.add_argument("--chain", metavar="CHAIN", help=f"{_CHAIN_HELP}; default all seven graphs")
    rooms.set_defaults(chain="four-rooms", features=list(_FIGURE_3))

    def add(
        to: list[argparse.ArgumentParser], flag: str, placeholder: str, text: str, **options: Any
    ) -> None:
        for action in to:
            default = "; default %(default)s" if "default" in options else ""
            action.add_argument(f"--{flag}", metavar=placeholder, help=text + default, **options)

    every, fitting = [graphs, rooms, bound, analyze], [graphs, rooms, analyze]
    add(every, "out", "DIR", "the folder for the figures and tables", required=True)
    add(
        [graphs, bound, analyze],
        "states",
        "S",
        "the size of a named graph; default 400",
        type=flags.positive,
    )
    add(every, "gamma", "G", "the discount, in [0, 1)", type=float, default=0.99)
    add(
        [bound, analyze],
        "policy",
        "FILE",
        "[S, A] probabilities or [S] actions, for toy-text; default uniform",
    )
    add(
        [rooms, bound, analyze], "rewards", "R",
        "one_hot, all_ones, gaussian or a file [S]; default the chain's own, or else gaussian",
    )  # fmt: skip
    add(
        [analyze], "features", "F",
        f"{', '.join(_FIGURE_3)}, tabular or a file [S, k]; default successor krylov random", nargs="+",
    )  # fmt: skip
    add(
        [rooms, analyze],
        "k",
        "K",
        "the most features to try; default n / 2, at most S",
        type=flags.positive,
    )
    add(
        [bound], "k", "K", "the numbers of features; default 1 5 21", type=flags.positive, nargs="+"
    )
    add(fitting, "samples", "N", "labelled states in a run", type=flags.positive, default=300)
    add(
        [analyze], "sampling", "FILE", "the distribution [S] of the sampled states; default uniform"
    )
    add(fitting, "runs", "N", "runs behind each median", type=flags.positive, default=10)
    add(
        [bound],
        "trials",
        "N",
        "trials for each chain, k and n",
        type=flags.positive,
        default=200,
        dest="runs",
    )
    for to, default in ((fitting, "rollouts"), ([bound], "gaussian")):
        text = "rollouts, or gaussian for true values plus noise"
        add(to, "labels", "KIND", text, choices=("rollouts", "gaussian"), default=default)
    add(every, "sigma", "X", "the noise of gaussian labels; default 0.1", type=float)
    add(
        [rooms, bound, analyze],
        "delta",
        "P",
        "the chance that the bound may fail",
        type=float,
        default=0.05,
    )
    add(
        [rooms, analyze],
        "error",
        "E",
        "find the n at which the bound promises this excess risk",
        type=float,
    )
    add(every, "seed", "S", "the random seed", type=flags.natural, default=0)
    for action in (rooms, bound, analyze):
        action.add_argument(
            "--bump",
            action="store_true",
            help="in a grid, try all four moves and stay put at a wall",
        )
    for action in every:
        flags.add_json(action)


def run(args: argparse.Namespace) -> None:
    from coherl.theory import jobs

    settings = {
        name: value
        for name, value in vars(args).items()
        if name not in ("command_function", "json", "out")
    }
    summary = jobs.run(settings, Path(args.out).expanduser())
    if args.json or args.action == "bound":
        flags.show(summary, args)
        return
    for name, block in summary.items():
        print(f"\n[{name}]")
        flags.show(block, args)
