"""The jobs of `coherl theory`: from its flags to a folder of tables and figures."""

import json
import os
from pathlib import Path
from typing import Any

import pandas as pd

from coherl import __version__
from coherl.errors import require
from coherl.support import files
from coherl.support.messages import log
from coherl.theory import checks, experiments, figures, inputs, montecarlo, summaries
from coherl.theory.experiments import Protocol
from coherl.theory.inputs import Flags

FORMAT_VERSION = 1
_BOUND_KS = (1, 5, 21)  # none cuts a tie on the tori
_FILE_FLAGS = ("chain", "policy", "rewards", "sampling", "features")

# A job's tables and figures, its summary, and the k that it used.
Outcome = tuple[list[str | bytes], dict[str, Any], int | list[int] | None]


def run(flags: Flags, out: Path) -> dict[str, Any]:
    """Does the job that the flags describe, and returns its summary. Writes nothing until all is made."""
    job, names = _JOBS[flags["action"]]
    _require_writable(flags, out, names)
    sigma, labels = flags["sigma"], flags["labels"]
    require(sigma is None or labels == "gaussian", "--sigma goes with --labels gaussian.")
    sigma = montecarlo.SIGMA if sigma is None else sigma
    contents, summary, k = job(flags, Protocol(flags["runs"], labels, sigma, flags["seed"]))

    used = flags | {name: _file_names(flags[name]) for name in _FILE_FLAGS if flags.get(name)}
    record = {
        "format_version": FORMAT_VERSION,
        "coherl": __version__,
        "settings": used | {"k": k} if k else used,
        "summary": summary,
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, content in zip(names, [*contents, json.dumps(record, indent=1) + "\n"], strict=True):
        files.write_atomic(out / name, content)
    log.info(f"Wrote {', '.join(names)} in {out}.")
    return summary


def _require_writable(flags: Flags, out: Path, names: list[str]) -> None:
    nearest = next(folder for folder in (out, *out.resolve().parents) if folder.exists())
    require(
        nearest.is_dir() and os.access(nearest, os.W_OK),
        f"Cannot write into {nearest}. Choose another --out.",
    )
    written = {os.path.realpath(out / name) for name in names}
    for given in filter(None, map(flags.get, _FILE_FLAGS)):
        for name in given if isinstance(given, list) else [given]:
            require(
                os.path.realpath(Path(name).expanduser()) not in written,
                f"The results would replace {name}, which is an input. Choose another --out.",
            )


def _file_names(paths: str | list[str]) -> str | list[str]:
    """Results get shared, and the folders of their inputs can name the user."""
    return Path(paths).name if isinstance(paths, str) else [Path(path).name for path in paths]


def _csv(table: pd.DataFrame) -> str:
    truths = dict.fromkeys(table.select_dtypes(bool), int)
    return table.astype(truths).to_csv(index=False, float_format="%.12g")


def _caption(facts: str, flags: Flags, protocol: Protocol) -> str:
    noisy = f"labels with Gaussian noise of {protocol.sigma:g}"
    labels = noisy if protocol.labels == "gaussian" else "rollouts"
    return f"{facts}, gamma = {flags['gamma']:g}, {labels}"


def _graphs(flags: Flags, protocol: Protocol) -> Outcome:
    chains, n = inputs.all_graphs(flags), flags["samples"]
    spectra, risks = experiments.graphs(chains, n, protocol)
    facts = f"S = {chains['star'].states}, n = {n}, {protocol.runs} runs"
    caption = _caption(facts, flags, protocol)
    images = figures.figure2(spectra, risks, caption), figures.figure7(risks, caption)
    return [_csv(spectra), _csv(risks), *images], summaries.best_of_graphs(risks), None


def _compare(flags: Flags, protocol: Protocol) -> Outcome:
    chain, rewards = inputs.rewarded(inputs.chain_of(flags), flags["rewards"])
    chosen, n = inputs.representations(flags, chain), flags["samples"]
    k = flags["k"] or min(max(n // 2, 1), checks.most_features(chain.states))
    sampling = flags.get("sampling") and inputs.read_for(flags["sampling"], chain, vector=True)
    table = experiments.compare(
        chain, chosen, n, k, protocol,
        rewards=rewards, sampling=sampling, delta=flags["delta"], error=flags["error"],
    )  # fmt: skip
    facts = (
        f"{_file_names(flags['chain'])}, S = {chain.states:,}, {rewards or 'given'} rewards, n = {n:,}, "
        f"{protocol.runs} runs"
    )
    image = figures.comparison(table, chain.layout, _caption(facts, flags, protocol))
    return [_csv(table), image], summaries.advice(table), k


def _bound(flags: Flags, protocol: Protocol) -> Outcome:
    if flags["chain"]:
        chains = {inputs.label_of(flags["chain"]): inputs.chain_of(flags)}
    else:
        require(not (flags["policy"] or flags["bump"]), "--policy and --bump go with --chain.")
        chains = inputs.all_graphs(flags)
    for name, chain in chains.items():
        chains[name] = protocol.rewarded(*inputs.rewarded(chain, flags["rewards"]), run=0)
    ks, delta = sorted(set(flags["k"] or (min(k, chain.states) for k in _BOUND_KS))), flags["delta"]
    cases, trials = experiments.check_bound(chains, ks, protocol, delta)
    summary = {"delta": delta} | summaries.looseness(cases)
    facts = (
        f"Theorem 1 at delta = {delta:g} failed in {summary['failures']:,} of {len(trials):,} trials, "
        f"S = {chain.states:,}"
    )
    image = figures.bound_check(cases, _caption(facts, flags, protocol))
    return [_csv(cases), _csv(trials), image], summary, ks


# For each action: its job, and the files for what that returns, with the record last.
_JOBS = {
    "graphs": (_graphs, ["spectra.csv", "risks.csv", "figure2.png", "figure7.png", "graphs.json"]),
    "four-rooms": (_compare, ["four_rooms.csv", "figure3.png", "four_rooms.json"]),
    "bound": (_bound, ["bound.csv", "bound_trials.csv", "bound.png", "bound.json"]),
    "analyze": (_compare, ["analysis.csv", "analysis.png", "analysis.json"]),
}
