"""The experiments of `coherl theory`: from its flags to tables, figures and a summary."""

import dataclasses
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from coherl.errors import UserError, require, suggest
from coherl.support import progress
from coherl.theory import bases, bounds, checks, figures, metric, montecarlo, spectral, worlds
from coherl.theory.chains import REWARDS, Chain

Columns = dict[str, np.ndarray]  # [K] each
# The content of each file, the summary, and the k that was used.
Outcome = tuple[list[str | bytes], dict[str, Any], int | list[int] | None]

_BOUND_KS = (1, 5, 21)  # none cuts a tie on the tori
_MULTIPLES = (1, 3, 10)  # of the least n that meets Theorem 1's condition
_REWARD, _SAMPLE, _FEATURES = range(3)  # independent random streams
Flags = dict[str, Any]  # by name, as docs/theory.md lists them; each action has only its own

REPRESENTATIONS: dict[str, Callable[[Chain, int, Any], bases.Basis]] = {
    "successor": lambda chain, k, seed: spectral.successor(chain, k),
    "krylov": lambda chain, k, seed: bases.krylov(chain, k),
    "bisimulation": lambda chain, k, seed: metric.bisimulation(chain, k),
    "random": lambda chain, k, seed: bases.random_features(chain.states, k, seed=seed),
    "tabular": lambda chain, k, seed: bases.tabular(chain.states),
}


def graphs(flags: Flags) -> Outcome:
    """Figures 2 and 7: the spectra for every k, and the risks for k up to n / 2 under each kind of reward."""
    chains = {name: chain_of(name, flags) for name in worlds.GRAPHS}
    n, spectra, risks, summary = flags["samples"], [], [], {}
    with progress.track("graphs", len(chains) * len(REWARDS) * flags["runs"], "runs") as advance:
        for name, chain in chains.items():
            full = spectral.successor(chain)
            spectrum = {"k": full.k, "singular_value": full.singular_values, "d_eff": full.d_eff}
            spectra.append(pd.DataFrame({"graph": name, **spectrum, "tied": full.tied}))
            basis = full.top(min(max(n // 2, 1), chain.states))
            for rewards in REWARDS:
                runs = []
                for run in range(flags["runs"]):
                    task = _rewarded(chain, rewards, flags, run)
                    risk = montecarlo.excess_risk(basis, task.values, _sample(task, n, flags, run))
                    heuristic = bounds.heuristic(basis, task.values, n)
                    runs.append(_risk_columns(risk) | {"heuristic": heuristic.total})
                    advance(1)
                keys = {"graph": name, "rewards": rewards, "k": basis.k, "tied": basis.tied}
                risks.append(pd.DataFrame(keys | _medians(runs)))
                if rewards == "gaussian":
                    summary[name] = _advice(risks[-1])
    by_k, by_reward = pd.concat(spectra, ignore_index=True), pd.concat(risks, ignore_index=True)
    caption = _caption(f"S = {chain.states}, n = {n}, {flags['runs']} runs", flags)
    images = figures.figure2(by_k, by_reward, caption), figures.figure7(by_reward, caption)
    return [_csv(by_k), _csv(by_reward), *images], summary, None


def compare(flags: Flags) -> Outcome:
    """Figure 3 for any chain: each representation's risk and bounds for every k, as medians over the runs."""
    chain, rewards = rewarded(chain_of(flags["chain"], flags), flags["rewards"])
    chosen, n, error = representations(flags, chain), flags["samples"], flags["error"]
    k = flags["k"] or min(max(n // 2, 1), checks.most_features(chain.states))
    nu = flags.get("sampling") and checks.read_array(flags["sampling"], chain.states, vector=True)
    # These follow the run's rewards or its seed. The others are built once.
    redrawn = ("krylov", "bisimulation", "random") if rewards == "gaussian" else ("random",)
    runs: dict[str, list[Columns]] = {name: [] for name in chosen}
    with progress.track("representations", flags["runs"] * len(chosen), "fits") as advance:
        for run in range(flags["runs"]):
            task = _rewarded(chain, rewards, flags, run)
            data = _sample(task, n, flags, run, nu)
            terms: Any = {"sampling": nu, "sigma": _noise(task, flags), "delta": flags["delta"]}
            for name, basis in chosen.items():
                if basis is None or name in redrawn:
                    seed = (flags["seed"], _FEATURES, run)
                    basis = chosen[name] = REPRESENTATIONS[name](task, k, seed)
                bound = bounds.theorem2(basis, task.values, n, **terms)
                row = {"k": basis.k, "tied": basis.tied, "d_eff": basis.d_eff}
                row |= _risk_columns(montecarlo.excess_risk(basis, task.values, data, sampling=nu))
                row |= _bound_columns(bound) | {"min_samples": bound.min_samples}
                if nu is None:  # the paper gives the heuristic for uniform sampling alone
                    row["heuristic"] = bounds.heuristic(basis, task.values, n).total
                if error is not None:
                    row["samples_needed"] = bounds.samples_needed(
                        basis, task.values, error, **terms
                    )
                runs[name].append(row)
                advance(1)
    parts = [pd.DataFrame({"representation": name} | _medians(runs[name])) for name in runs]
    table = pd.concat(parts, ignore_index=True)
    table = table.assign(tied=table.tied > 0, condition_holds=table.min_samples <= n)
    summary = {name: _advice(rows) for name, rows in table.groupby("representation", sort=False)}
    facts = f"{Path(flags['chain']).name}, S = {chain.states:,}, {rewards or 'given'} rewards"
    caption = _caption(f"{facts}, n = {n:,}, {flags['runs']} runs", flags)
    return [_csv(table), figures.comparison(table, chain.layout, caption)], summary, k


def check_bound(flags: Flags) -> Outcome:
    """Theorem 1 against trials with the successor features, where its condition holds."""
    is_plain = not (flags["policy"] or flags["bump"])
    require(flags["chain"] or is_plain, "--policy and --bump go with --chain.")
    plan, delta, runs = [], flags["delta"], flags["runs"]
    for name in [flags["chain"]] if flags["chain"] else worlds.GRAPHS:
        chain, rewards = rewarded(chain_of(name, flags), flags["rewards"])
        chain = _rewarded(chain, rewards, flags, run=0)
        ks = sorted(set(flags["k"] or (min(k, chain.states) for k in _BOUND_KS)))
        for basis in map(spectral.successor(chain, max(ks)).top, ks):
            n = int(bounds.theorem1(basis, chain.values, 1, sigma=0, delta=delta).min_samples[-1])
            montecarlo.require_affordable(chain, n * max(_MULTIPLES), flags["labels"])
            plan += [(label_of(name), chain, basis, times * n) for times in _MULTIPLES]

    rows, trials, draws = [], [], itertools.count()
    with progress.track("bound", len(plan) * runs, "trials") as advance:
        for name, chain, basis, n in plan:
            bound = bounds.theorem1(basis, chain.values, n, sigma=_noise(chain, flags), delta=delta)
            best, errors = montecarlo.Projection(basis, chain.values), np.empty(runs)
            for trial in range(runs):
                errors[trial] = best.risk(_sample(chain, n, flags, next(draws))).estimation[-1]
                advance(1)
            case, approximation = {"chain": name, "k": len(basis.k), "n": n}, best.approximation[-1]
            risks = {"excess_risk": approximation + errors, "estimation": errors}
            trials.append(pd.DataFrame({**case, "trial": range(runs), **risks}))
            by_k = {"tied": basis.tied, "d_eff": basis.d_eff, "approximation": bound.approximation}
            by_k |= _bound_columns(bound) | {"bound_estimation": bound.estimation}
            case |= {column: values[-1] for column, values in by_k.items()}
            case |= {"estimation": np.median(errors), "estimation_max": errors.max()}
            case |= {"excess_risk": approximation + np.median(errors), "trials": runs}
            # Without noise or misfit the bound is 0, and the error rounding.
            allowed = bound.estimation[-1] + 1e-20 * np.square(chain.values).max()
            rows.append(case | {"failures": np.count_nonzero(errors > allowed)})

    cases = pd.DataFrame(rows)
    total, failures = len(cases) * runs, int(cases.failures.sum())
    summary = {"delta": delta, "cases": len(cases), "trials": total, "failures": failures}
    summary["worst_failure_rate"] = float(cases.failures.max() / runs)
    for name, bounded, measured in (
        ("bound_over_risk", cases.bound, cases.excess_risk),
        ("bound_over_estimation", cases.bound_estimation, cases.estimation),
    ):
        ratios = (bounded / measured)[measured > 0]
        for label in ("min", "median", "max"):
            summary[f"{name}_{label}"] = float(ratios.agg(label)) if len(ratios) else None
    facts = f"Theorem 1 at delta = {delta:g} failed in {failures:,} of {total:,} trials"
    image = figures.bound_check(cases, _caption(f"{facts}, S = {chain.states:,}", flags))
    return [_csv(cases), _csv(pd.concat(trials)), image], summary, ks


def _rewarded(chain: Chain, rewards: str | None, flags: Flags, run: int) -> Chain:
    """The chain with its own rewards, for None, or with this run's draw of a named kind."""
    return chain.with_rewards(rewards, seed=(flags["seed"], _REWARD, run)) if rewards else chain


def _sample(chain: Chain, n: int, flags: Flags, run: int, nu: Any = None) -> montecarlo.Sample:
    labels, sigma, seed = flags["labels"], flags["sigma"], (flags["seed"], _SAMPLE, run)
    return montecarlo.sample(chain, n, labels=labels, sigma=sigma, sampling=nu, seed=seed)


def _noise(chain: Chain, flags: Flags) -> float:
    return flags["sigma"] if flags["labels"] == "gaussian" else chain.return_sigma


def _risk_columns(risk: montecarlo.Risk) -> Columns:
    return dataclasses.asdict(risk) | {"excess_risk": risk.excess}


def _bound_columns(bound: bounds.Bound) -> Columns:
    terms = ("misfit", "noise", "worst_state")
    return {"bound": bound.total} | {f"bound_{term}": getattr(bound, term) for term in terms}


def _medians(runs: list[Columns]) -> dict[str, Any]:
    """Each column's median over the runs, for the k that all of them reach, and an interval for the excess risk's.

    Its ends are the order statistics that hold the median with at least 95% confidence; under 6 runs, the range.

    >>> _medians([{"excess_risk": [risk]} for risk in range(1, 11)])
    {'excess_risk': array([5.5]), 'excess_risk_low': array([2.]), 'excess_risk_high': array([9.])}
    """
    count = min(len(run["excess_risk"]) for run in runs)
    stacked = {name: np.array([run[name][:count] for run in runs], np.float64) for name in runs[0]}
    ranks = np.count_nonzero(special.bdtr(np.arange(len(runs)), len(runs), 0.5) <= 0.025)
    ordered, outside = np.sort(stacked["excess_risk"], axis=0), max(int(ranks) - 1, 0)
    medians = {name: np.median(values, axis=0) for name, values in stacked.items()}
    low, high = ordered[outside], ordered[-1 - outside]
    return medians | {"excess_risk_low": low, "excess_risk_high": high}


def _advice(rows: pd.DataFrame) -> dict[str, Any]:
    """The k that does best, and those that the bounds in the table favour."""
    k, risk = _lowest(rows, "excess_risk")
    advice = {"best_k": k, "excess_risk": risk, "heuristic_k": _lowest(rows, "heuristic")[0]}
    if "bound" in rows:
        advice["bound_k"], advice["bound"] = _lowest(rows[rows.condition_holds], "bound")
    if "samples_needed" in rows:
        k, needed = _lowest(rows, "samples_needed")
        advice |= {"samples_needed": k and int(np.ceil(needed)), "samples_needed_k": k}
    return advice


def _lowest(rows: pd.DataFrame, column: str) -> tuple[Any, Any]:
    """The first k with the least finite value in a column, and that value; or None and None."""
    if column not in rows or not np.isfinite(rows[column]).any():
        return None, None
    row = rows.iloc[rows[column].argmin()]
    return int(row.k), float(row[column])


def _csv(table: pd.DataFrame) -> str:
    truths = dict.fromkeys(table.select_dtypes(bool), int)
    return table.astype(truths).to_csv(index=False, float_format="%.12g")


def _caption(facts: str, flags: Flags) -> str:
    noisy = f"labels with Gaussian noise of {flags['sigma']:g}"
    labels = noisy if flags["labels"] == "gaussian" else "rollouts"
    return f"{facts}, gamma = {flags['gamma']:g}, {labels}"


def chain_of(name: str, flags: Flags) -> Chain:
    """The names of the built-in chains come before files."""
    gamma, bump, policy = flags["gamma"], flags.get("bump", False), flags.get("policy")
    states, is_graph = flags.get("states"), name in worlds.GRAPHS
    is_env = re.fullmatch(r"[\w/-]+-v\d+", name) and not Path(name).exists()
    require(not states or is_graph, f"--states goes with a named graph, not with {name}.")
    require(not policy or is_env, f"--policy goes with a toy-text environment, not with {name}.")
    require(not bump or not (is_env or is_graph), f"--bump goes with a grid, not with {name}.")
    if is_graph:
        return worlds.graph(name, states or worlds.STATES, gamma=gamma)
    if name == "four-rooms":
        return worlds.four_rooms(gamma=gamma, bump=bump)
    if is_env:
        policy = checks.read_array(policy, len(worlds.transition_table(name))) if policy else None
        return worlds.toy_text(name, policy, gamma=gamma)
    _require_file(name, (*worlds.GRAPHS, "four-rooms", "FrozenLake-v1"))
    return worlds.load(name, gamma=gamma, bump=bump)


def rewarded(chain: Chain, rewards: str | None) -> tuple[Chain, str | None]:
    """The chain, and the kind of reward to draw for it; None if it now has its own."""
    if rewards is None:
        return chain, "gaussian" if chain.rewards is None else None
    if rewards in REWARDS:
        return chain, rewards
    _require_file(rewards, REWARDS)
    chain = chain.with_rewards(checks.read_array(rewards, chain.states, vector=True))
    largest = checks.MAX_SIZE * (1 - chain.gamma)
    require(abs(chain.required_rewards()).max() <= largest, f"Scale the rewards under {largest:g}.")
    return chain, None


def representations(flags: Flags, chain: Chain) -> dict[str, bases.Basis | None]:
    """By name, a file's basis, or None for one of `REPRESENTATIONS`."""
    chosen: dict[str, bases.Basis | None] = {}
    for name in dict.fromkeys(flags["features"] or ("successor", "krylov", "random")):
        if name in REPRESENTATIONS:
            chosen[name] = None
            continue
        _require_file(name, tuple(REPRESENTATIONS))
        matrix, label, rows = checks.read_array(name, chain.states), label_of(name), chain.states
        require(matrix.shape[:1] == (rows,), f"{name} needs a row for each of the {rows:,} states.")
        require(label not in (*chosen, *REPRESENTATIONS), f"{label} is taken. Rename {name}.")
        basis = bases.features(matrix.reshape(rows, 1) if matrix.ndim == 1 else matrix)
        chosen[label] = basis.top(flags["k"] or len(basis.k))
    return chosen


def label_of(path: str) -> str:
    """A file's name, without the characters that a spreadsheet or a figure would read as markup.

    >>> label_of("data/=2+$x$ ü.npy")
    '2__x__ü.npy'
    """
    return re.sub(r"[^\w.-]", "_", Path(path).name).lstrip("_-") or "file"


def _require_file(name: str, names: tuple[str, ...]) -> None:
    hint = suggest(name, names)
    if not Path(name).expanduser().exists():
        raise UserError(f"{name} is not a file, or one of {', '.join(names)}.{hint}")
