"""Reproduce the paper's tabular experiments, or run them on your own Markov chain."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coherl import __version__
from coherl.commands import flags
from coherl.errors import require, suggest

if TYPE_CHECKING:
    from coherl.theory import Basis, Chain
    from coherl.theory.experiments import Protocol

FORMAT_VERSION = 1
_FIGURE_3 = ("successor", "krylov", "bisimulation", "random")
_DEFAULT_FEATURES = ("successor", "krylov", "random")
_BOUND_KS = (1, 5, 21)  # none cuts a tie on the tori
_CHAIN_HELP = (
    "a transition matrix (.npy, sparse .npz or CSV), a grid drawn in a text file, a toy-text id such as "
    "FrozenLake-v1, four-rooms, or a graph's name"
)

Files = dict[str, str | bytes]
Summary = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    graphs = actions.add_parser("graphs", help="Figures 2 and 7: successor features on seven graphs")
    rooms = actions.add_parser("four-rooms", help="Figure 3: four representations of four rooms")
    bound = actions.add_parser("bound", help="Theorem 1 against many trials")
    analyze = actions.add_parser("analyze", help="risks, bounds and the best k on your own chain")
    analyze.add_argument("chain", metavar="CHAIN", help=_CHAIN_HELP)
    bound.add_argument("--chain", metavar="CHAIN", help=f"{_CHAIN_HELP}; default all seven graphs")
    rooms.set_defaults(chain="four-rooms", features=list(_FIGURE_3))

    def add(to: list[argparse.ArgumentParser], flag: str, placeholder: str, text: str, **options: Any) -> None:
        for action in to:
            default = "; default %(default)s" * ("default" in options)
            action.add_argument(f"--{flag}", metavar=placeholder, help=text + default, **options)

    every, fitting = [graphs, rooms, bound, analyze], [graphs, rooms, analyze]
    add(every, "out", "DIR", "the folder for the figures and tables", required=True)
    add([graphs, bound, analyze], "states", "S", "the size of a named graph; default 400", type=flags.positive)
    add(every, "gamma", "G", "the discount, in [0, 1)", type=float, default=0.99)
    add([bound, analyze], "policy", "FILE", "[S, A] probabilities or [S] actions, for toy-text; default uniform")
    add(
        [rooms, bound, analyze], "rewards", "R",
        "one_hot, all_ones, gaussian or a file [S]; default the chain's own, or else gaussian",
    )  # fmt: skip
    add(
        [analyze], "features", "F",
        f"{', '.join(_FIGURE_3)}, tabular or a file [S, k]; default {' '.join(_DEFAULT_FEATURES)}", nargs="+",
    )  # fmt: skip
    add([rooms, analyze], "k", "K", "the most features to try; default n / 2, at most S", type=flags.positive)
    add([bound], "k", "K", "the numbers of features; default 1 5 21", type=flags.positive, nargs="+")
    add(fitting, "samples", "N", "labelled states in a run", type=flags.positive, default=300)
    add([analyze], "sampling", "FILE", "the distribution [S] of the sampled states; default uniform")
    add(fitting, "runs", "N", "runs behind each median", type=flags.positive, default=10)
    add([bound], "trials", "N", "trials for each chain, k and n", type=flags.positive, default=200, dest="runs")
    for to, default in ((fitting, "rollouts"), ([bound], "gaussian")):
        text = "rollouts, or gaussian for true values plus noise"
        add(to, "labels", "KIND", text, choices=("rollouts", "gaussian"), default=default)
    add(every, "sigma", "X", "the noise of gaussian labels; default 0.1", type=float)
    add([rooms, bound, analyze], "delta", "P", "the chance that the bound may fail", type=float, default=0.05)
    add([rooms, analyze], "error", "E", "find the n at which the bound promises this excess risk", type=float)
    add(every, "seed", "S", "the random seed", type=flags.natural, default=0)
    for action in (rooms, bound, analyze):
        action.add_argument("--bump", action="store_true", help="in a grid, try all four moves and stay put at a wall")
    for action in every:
        flags.add_json(action)


def run(args: argparse.Namespace) -> None:
    from coherl import files, progress
    from coherl.theory.experiments import Protocol

    out = Path(args.out).expanduser()
    nearest = next(folder for folder in (out, *out.resolve().parents) if folder.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"Cannot write into {nearest}. Choose another --out.")
    require(args.sigma is None or args.labels == "gaussian", "--sigma goes with --labels gaussian.")
    given = {name: value for name in ("sigma", "delta") if (value := getattr(args, name, None)) is not None}
    protocol = Protocol(args.runs, args.labels, seed=args.seed, **given)

    contents, summary = {"graphs": _graphs, "bound": _bound}.get(args.action, _compare)(args, protocol)
    settings = {name: value for name, value in vars(args).items() if name not in ("command_function", "json", "out")}
    record = {"format_version": FORMAT_VERSION, "coherl": __version__, "settings": settings, "summary": summary}
    contents[f"{_stem(args)}.json"] = json.dumps(record, indent=1) + "\n"
    out.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        files.write_atomic(out / name, content)
    progress.say(f"Wrote {', '.join(contents)} in {out}.")
    _show(summary, args)


def _stem(args: argparse.Namespace) -> str:
    return "analysis" if args.action == "analyze" else args.action.replace("-", "_")


def _show(summary: Summary, args: argparse.Namespace) -> None:
    if args.json or args.action == "bound":
        flags.show(summary, args)
        return
    for name, block in summary.items():
        print(f"\n[{name}]")
        flags.show(block, args)


def _caption(args: argparse.Namespace, protocol: "Protocol", *facts: str) -> str:
    labels = "rollouts" if protocol.labels == "rollouts" else f"labels with Gaussian noise of {protocol.sigma:g}"
    return ", ".join([*facts, f"gamma = {args.gamma:g}", labels])


def _graphs(args: argparse.Namespace, protocol: "Protocol") -> tuple[Files, Summary]:
    from coherl.theory import experiments, figures, summaries

    chains = _all_graphs(args)
    spectra, risks = experiments.graphs(chains, args.samples, protocol)
    caption = _caption(args, protocol, f"S = {chains['star'].states}", f"n = {args.samples}", f"{args.runs} runs")
    contents: Files = {
        "spectra.csv": figures.as_csv(spectra),
        "risks.csv": figures.as_csv(risks),
        "figure2.png": figures.figure2(spectra, risks, caption),
        "figure7.png": figures.figure7(risks, caption),
    }
    return contents, summaries.best_of_graphs(risks)


def _compare(args: argparse.Namespace, protocol: "Protocol") -> tuple[Files, Summary]:
    from coherl.theory import checks, experiments, figures, summaries

    chain, rewards = _rewarded(_chain(args), args.rewards)
    representations = _representations(args, chain)
    args.k = args.k or min(max(args.samples // 2, 1), checks.most_features(chain.states))
    sampling = _read(args.sampling, chain, vector=True) if getattr(args, "sampling", None) else None
    table = experiments.compare(
        chain, representations, args.samples, args.k, protocol,
        rewards=rewards, sampling=sampling, error=args.error,
    )  # fmt: skip
    facts = f"S = {chain.states:,}", f"{rewards or 'given'} rewards", f"n = {args.samples:,}", f"{args.runs} runs"
    image = figures.comparison(table, chain.layout, _caption(args, protocol, Path(args.chain).name, *facts))
    picture = "figure3.png" if args.action == "four-rooms" else "analysis.png"
    return {f"{_stem(args)}.csv": figures.as_csv(table), picture: image}, summaries.advice(table)


def _bound(args: argparse.Namespace, protocol: "Protocol") -> tuple[Files, Summary]:
    from coherl.theory import experiments, figures, summaries

    require(args.chain or not (args.policy or args.bump), "--policy and --bump go with --chain.")
    chains = {_label(args.chain): _chain(args)} if args.chain else _all_graphs(args)
    rewards = None
    for name in chains:
        chains[name], rewards = _rewarded(chains[name], args.rewards)
    states = next(iter(chains.values())).states
    args.k = sorted(set(args.k or (min(k, states) for k in _BOUND_KS)))
    cases, trials = experiments.check_bound(chains, args.k, protocol, rewards=rewards)
    summary = {"delta": protocol.delta} | summaries.looseness(cases)
    verdict = f"Theorem 1 at delta = {protocol.delta:g} failed in {summary['failures']:,} of {len(trials):,} trials"
    contents: Files = {
        "bound.csv": figures.as_csv(cases),
        "bound_trials.csv": figures.as_csv(trials),
        "bound.png": figures.bound_check(cases, _caption(args, protocol, verdict, f"S = {states:,}")),
    }
    return contents, summary


def _all_graphs(args: argparse.Namespace) -> dict[str, "Chain"]:
    from coherl.theory import worlds

    return {name: worlds.graph(name, args.states or worlds.STATES, gamma=args.gamma) for name in worlds.GRAPHS}


def _chain(args: argparse.Namespace) -> "Chain":
    """The chain that `args.chain` names. The names of the built-in ones come before files."""
    from coherl.theory import reading, worlds

    name, states, policy = args.chain, getattr(args, "states", None), getattr(args, "policy", None)
    names = (*worlds.GRAPHS, "four-rooms")
    is_file = name not in names and Path(name).expanduser().exists()
    is_env = not is_file and re.fullmatch(r"[\w/-]+-v\d+", name)
    require(
        name in names or is_file or is_env,
        f"{name} is not a file, a toy-text id such as FrozenLake-v1, or one of {', '.join(names)}."
        + suggest(name, names),
    )
    require(not states or name in worlds.GRAPHS, f"--states goes with a named graph, not with {name}.")
    require(not policy or is_env, f"--policy goes with a toy-text environment, not with {name}.")
    require(not args.bump or not (is_env or name in worlds.GRAPHS), f"--bump goes with a grid, not with {name}.")
    if is_file:
        return worlds.load(name, gamma=args.gamma, bump=args.bump)
    if name == "four-rooms":
        return worlds.four_rooms(gamma=args.gamma, bump=args.bump)
    if not is_env:
        return worlds.graph(name, states or worlds.STATES, gamma=args.gamma)
    env = worlds.make_env(name)
    if policy:
        policy = reading.read_array(Path(policy).expanduser(), len(worlds.transition_table(env)))
    return worlds.toy_text(env, policy, gamma=args.gamma)


def _rewarded(chain: "Chain", rewards: str | None) -> tuple["Chain", str | None]:
    """The chain, and the kind of reward to draw for it; None if it now has its own."""
    from coherl.theory.chains import REWARDS

    if rewards is None:
        return chain, "gaussian" if chain.rewards is None else None
    if rewards in REWARDS:
        return chain, rewards
    _require_file(rewards, REWARDS)
    return chain.with_rewards(_read(rewards, chain, vector=True)), None


def _representations(args: argparse.Namespace, chain: "Chain") -> dict[str, "Basis | None"]:
    from coherl.theory import bases
    from coherl.theory.experiments import REPRESENTATIONS

    chosen: dict[str, Basis | None] = {}
    for name in dict.fromkeys(args.features or _DEFAULT_FEATURES):
        if name in REPRESENTATIONS:
            chosen[name] = None
            continue
        _require_file(name, tuple(REPRESENTATIONS))
        matrix = _read(name, chain)
        require(
            matrix.shape[:1] == (chain.states,),
            f"{name} has shape {matrix.shape}, but features need a row for each of the {chain.states:,} states.",
        )
        label = _label(name)
        require(
            label not in (*chosen, *REPRESENTATIONS), f"Two representations would be called {label}. Rename a file."
        )
        basis = bases.features(matrix.reshape(chain.states, 1) if matrix.ndim == 1 else matrix)
        chosen[label] = basis.top(args.k or len(basis.k))
    return chosen


def _label(path: str) -> str:
    """A file's name, without the characters that a spreadsheet or a figure would read as markup.

    >>> _label("data/=2+$x$ ü.npy")
    '2__x__ü.npy'
    """
    return re.sub(r"[^\w.-]", "_", Path(path).name).lstrip("_-") or "file"


def _require_file(name: str, names: tuple[str, ...]) -> None:
    require(
        Path(name).expanduser().is_file(), f"{name} is not a file, or one of {', '.join(names)}.{suggest(name, names)}"
    )


def _read(name: str, chain: "Chain", *, vector: bool = False) -> Any:
    from coherl.theory import reading

    return reading.read_array(Path(name).expanduser(), chain.states, vector=vector)
