"""The jobs of `coherl theory`: from its settings to a folder of tables and figures."""

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from coherl import __version__
from coherl.errors import require
from coherl.support import files
from coherl.support.messages import log
from coherl.theory import checks, experiments, figures, inputs, montecarlo, summaries
from coherl.theory.experiments import Protocol
from coherl.theory.inputs import Request

FORMAT_VERSION = 1
_BOUND_KS = (1, 5, 21)  # none cuts a tie on the tori

Files = dict[str, str | bytes]


class _Outcome(NamedTuple):
    contents: Files
    summary: dict[str, Any]
    k: int | list[int] | None = None  # as used, for the record


def run(settings: dict[str, Any], out: Path) -> dict[str, Any]:
    """Does the job that `settings`, the flags by name, describe. Writes nothing until all is made."""
    nearest = next(folder for folder in (out, *out.resolve().parents) if folder.exists())
    require(
        nearest.is_dir() and os.access(nearest, os.W_OK),
        f"Cannot write into {nearest}. Choose another --out.",
    )
    given = {
        name: value for name, value in settings.items() if value is not None and name != "command"
    }
    if given["action"] == "bound":
        given["ks"] = given.pop("k", ())
    request = Request(**given)
    _require_inputs_kept(request, out)
    require(
        request.sigma is None or request.labels == "gaussian",
        "--sigma goes with --labels gaussian.",
    )
    sigma = montecarlo.SIGMA if request.sigma is None else request.sigma
    protocol = Protocol(request.runs, request.labels, sigma, request.delta, request.seed)
    if 0 < 1 - request.gamma < 1e-12:
        lost = -math.log10(1 - request.gamma)
        log.warning(f"with gamma so near 1, the values lose about {lost:.0f} of their 16 digits.")

    job = {"graphs": _graphs, "bound": _bound, "four-rooms": _compare, "analyze": _compare}[
        request.action
    ]
    contents, summary, k = job(request, protocol)
    used = settings | {"k": k} if k else settings
    record = {
        "format_version": FORMAT_VERSION,
        "coherl": __version__,
        "settings": used,
        "summary": summary,
    }
    contents[f"{request.stem}.json"] = json.dumps(record, indent=1) + "\n"
    out.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        files.write_atomic(out / name, content)
    log.info(f"Wrote {', '.join(contents)} in {out}.")
    return summary


def _require_inputs_kept(request: Request, out: Path) -> None:
    tables = [out / f"{request.stem}.csv"]
    if request.action == "bound":
        tables.append(out / "bound_trials.csv")
    written = {os.path.realpath(table) for table in tables}
    named = (request.chain, request.policy, request.rewards, request.sampling, *request.features)
    for name in filter(None, named):
        require(
            os.path.realpath(Path(name).expanduser()) not in written,
            f"The results would replace {name}, which is an input. Choose another --out.",
        )


def _caption(request: Request, protocol: Protocol, *facts: str) -> str:
    labels = "rollouts"
    if protocol.labels != "rollouts":
        labels = f"labels with Gaussian noise of {protocol.sigma:g}"
    return ", ".join([*facts, f"gamma = {request.gamma:g}", labels])


def _graphs(request: Request, protocol: Protocol) -> _Outcome:
    chains = inputs.all_graphs(request)
    spectra, risks = experiments.graphs(chains, request.samples, protocol)
    caption = _caption(
        request,
        protocol,
        f"S = {chains['star'].states}",
        f"n = {request.samples}",
        f"{request.runs} runs",
    )
    contents: Files = {
        "spectra.csv": figures.as_csv(spectra),
        "risks.csv": figures.as_csv(risks),
        "figure2.png": figures.figure2(spectra, risks, caption),
        "figure7.png": figures.figure7(risks, caption),
    }
    return _Outcome(contents, summaries.best_of_graphs(risks))


def _compare(request: Request, protocol: Protocol) -> _Outcome:
    chain, rewards = inputs.rewarded(inputs.chain_of(request), request.rewards)
    representations = inputs.representations(request, chain)
    k = request.k or min(max(request.samples // 2, 1), checks.most_features(chain.states))
    sampling = inputs.read_for(request.sampling, chain, vector=True) if request.sampling else None
    table = experiments.compare(
        chain, representations, request.samples, k, protocol,
        rewards=rewards, sampling=sampling, error=request.error,
    )  # fmt: skip
    facts = (
        f"S = {chain.states:,}",
        f"{rewards or 'given'} rewards",
        f"n = {request.samples:,}",
        f"{request.runs} runs",
    )
    image = figures.comparison(
        table, chain.layout, _caption(request, protocol, Path(request.chain).name, *facts)
    )
    picture = "figure3.png" if request.action == "four-rooms" else "analysis.png"
    return _Outcome(
        {f"{request.stem}.csv": figures.as_csv(table), picture: image}, summaries.advice(table), k
    )


def _bound(request: Request, protocol: Protocol) -> _Outcome:
    require(
        request.chain or not (request.policy or request.bump),
        "--policy and --bump go with --chain.",
    )
    if request.chain:
        chains = {inputs.label_of(request.chain): inputs.chain_of(request)}
    else:
        chains = inputs.all_graphs(request)
    rewards = None
    for name in chains:
        chains[name], rewards = inputs.rewarded(chains[name], request.rewards)
    states = next(iter(chains.values())).states
    ks = sorted(set(request.ks or (min(k, states) for k in _BOUND_KS)))
    cases, trials = experiments.check_bound(chains, ks, protocol, rewards=rewards)
    summary = {"delta": protocol.delta} | summaries.looseness(cases)
    verdict = f"Theorem 1 at delta = {protocol.delta:g} failed in {summary['failures']:,} of {len(trials):,} trials"
    contents: Files = {
        "bound.csv": figures.as_csv(cases),
        "bound_trials.csv": figures.as_csv(trials),
        "bound.png": figures.bound_check(
            cases, _caption(request, protocol, verdict, f"S = {states:,}")
        ),
    }
    return _Outcome(contents, summary, ks)
