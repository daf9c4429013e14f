"""The experiments behind `coherl theory`. Each returns tables, as they go into CSV files."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from coherl.errors import require
from coherl.support import progress
from coherl.theory import bases, bounds, metric, montecarlo, spectral
from coherl.theory.bases import Basis
from coherl.theory.chains import REWARDS, Chain

Columns = dict[str, np.ndarray]  # [K] each

MAX_RUNS = 10_000
MULTIPLES = (1, 3, 10)  # of the least n that meets Theorem 1's condition
REPRESENTATIONS: dict[str, Callable[[Chain, int, Any], Basis]] = {
    "successor": lambda chain, k, seed: spectral.successor(chain, k),
    "krylov": lambda chain, k, seed: bases.krylov(chain, k),
    "bisimulation": lambda chain, k, seed: metric.bisimulation(chain, k),
    "random": lambda chain, k, seed: bases.random_features(chain.states, k, seed=seed),
    "tabular": lambda chain, k, seed: bases.tabular(chain.states),
}
_REWARD, _SAMPLE, _FEATURES = range(3)  # independent random streams


@dataclasses.dataclass(frozen=True)
class Protocol:
    """How an experiment draws its data."""

    runs: int
    labels: str
    sigma: float  # of Gaussian labels
    seed: int

    def __post_init__(self) -> None:
        require(self.runs <= MAX_RUNS, f"Runs must be from 1 to {MAX_RUNS:,}, not {self.runs:,}.")

    def rewarded(self, chain: Chain, rewards: str | None, run: int) -> Chain:
        """The chain with its own rewards, for None, or with this run's draw of a named kind."""
        return chain.with_rewards(rewards, seed=(self.seed, _REWARD, run)) if rewards else chain

    def sample(self, chain: Chain, n: int, run: int, sampling: Any = None) -> montecarlo.Sample:
        seed = (self.seed, _SAMPLE, run)
        return montecarlo.sample(
            chain, n, labels=self.labels, sigma=self.sigma, sampling=sampling, seed=seed
        )

    def noise_level(self, chain: Chain) -> float:
        return self.sigma if self.labels == "gaussian" else chain.return_sigma


def graphs(chains: Mapping[str, Chain], n: int, protocol: Protocol) -> list[pd.DataFrame]:
    """Figures 2 and 7: the spectra for every k, and the risks for k up to n / 2 under each kind of reward."""
    spectra, risks, total_runs = [], [], len(chains) * len(REWARDS) * protocol.runs
    with progress.track("graphs", total_runs, "runs") as advance:
        for name, chain in chains.items():
            montecarlo.require_affordable(chain, n, protocol.labels, total_runs)
            full = spectral.successor(chain)
            spectrum = {"k": full.k, "singular_value": full.singular_values, "d_eff": full.d_eff}
            spectra.append(_table(graph=name, **spectrum, tied=full.tied))
            basis = full.top(min(max(n // 2, 1), chain.states))
            for rewards in REWARDS:
                runs = []
                for run in range(protocol.runs):
                    task = protocol.rewarded(chain, rewards, run)
                    risk = montecarlo.excess_risk(basis, task.values, protocol.sample(task, n, run))
                    heuristic = bounds.heuristic(basis, task.values, n)
                    runs.append(_risk_columns(risk) | {"heuristic": heuristic.total})
                    advance(1)
                risks.append(
                    _table(
                        graph=name, rewards=rewards, k=basis.k, tied=basis.tied, **_medians(runs)
                    )
                )
    return [pd.concat(spectra, ignore_index=True), pd.concat(risks, ignore_index=True)]


def compare(
    chain: Chain,
    representations: Mapping[str, Basis | None],
    n: int,
    k: int,
    protocol: Protocol,
    *,
    rewards: str | None,
    sampling: Any,
    delta: float,
    error: float | None,
) -> pd.DataFrame:
    """Figure 3 for any chain: each representation's risk and bounds for every k, as medians over the runs.

    Args:
        representations: by name, a basis, or None for one of `REPRESENTATIONS`.
        error: adds the n that the theorem needs to promise this excess risk.
    """
    montecarlo.require_affordable(chain, n, protocol.labels, protocol.runs)

    def measure(basis: Basis, task: Chain, data: montecarlo.Sample) -> Columns:
        terms: Any = {"sampling": sampling, "sigma": protocol.noise_level(task), "delta": delta}
        bound = bounds.theorem2(basis, task.values, n, **terms)
        risk = montecarlo.excess_risk(basis, task.values, data, sampling=sampling)
        columns = {"k": basis.k, "tied": basis.tied, "d_eff": basis.d_eff} | _risk_columns(risk)
        columns |= _bound_columns(bound) | {"min_samples": bound.min_samples}
        if sampling is None:  # the paper gives the heuristic for uniform sampling alone
            columns["heuristic"] = bounds.heuristic(basis, task.values, n).total
        if error is not None:
            columns["samples_needed"] = bounds.samples_needed(basis, task.values, error, **terms)
        return columns

    # These follow the run's rewards or its seed. The others are built once.
    redrawn = ("krylov", "bisimulation", "random") if rewards == "gaussian" else ("random",)
    current = {name: basis for name, basis in representations.items() if basis is not None}
    runs: dict[str, list[Columns]] = {name: [] for name in representations}
    with progress.track("representations", protocol.runs * len(representations), "fits") as advance:
        for run in range(protocol.runs):
            task = protocol.rewarded(chain, rewards, run)
            data = protocol.sample(task, n, run, sampling)
            for name in representations:
                if name not in current or name in redrawn:
                    current[name] = REPRESENTATIONS[name](task, k, (protocol.seed, _FEATURES, run))
                runs[name].append(measure(current[name], task, data))
                advance(1)
    parts = [_table(representation=name, **_medians(each)) for name, each in runs.items()]
    table = pd.concat(parts, ignore_index=True)
    return table.assign(tied=table.tied > 0, condition_holds=table.min_samples <= n)


def check_bound(
    chains: Mapping[str, Chain], ks: Sequence[int], protocol: Protocol, delta: float
) -> list[pd.DataFrame]:
    """Theorem 1 against trials with the successor features where its condition holds: the cases, and the trials."""
    plan, total_trials = [], len(chains) * len(ks) * len(MULTIPLES) * protocol.runs
    for name, chain in chains.items():
        for basis in map(spectral.successor(chain, max(ks)).top, ks):
            least = int(
                bounds.theorem1(basis, chain.values, 1, sigma=0, delta=delta).min_samples[-1]
            )
            montecarlo.require_affordable(
                chain, least * max(MULTIPLES), protocol.labels, total_trials
            )
            plan += [(name, chain, basis, multiple * least) for multiple in MULTIPLES]

    cases, trials, draws = [], [], itertools.count()
    with progress.track("bound", total_trials, "trials") as advance:
        for name, chain, basis, n in plan:
            sigma = protocol.noise_level(chain)
            bound = bounds.theorem1(basis, chain.values, n, sigma=sigma, delta=delta)
            best = montecarlo.Projection.of(basis, chain.values, None)
            estimation = np.empty(protocol.runs)
            for trial in range(protocol.runs):
                estimation[trial] = best.risk(protocol.sample(chain, n, next(draws))).estimation[-1]
                advance(1)
            case = {"chain": name, "k": len(basis.k), "n": n}
            cases.append(case | _verdict(basis, bound, estimation, chain))
            risks = {"excess_risk": bound.approximation[-1] + estimation, "estimation": estimation}
            trials.append(_table(**case, trial=range(protocol.runs), **risks))
    return [pd.DataFrame(cases), pd.concat(trials, ignore_index=True)]


def _verdict(
    basis: Basis, bound: bounds.Bound, estimation: np.ndarray, chain: Chain
) -> dict[str, Any]:
    """How the estimation errors [trials] at the last k compare with the bound."""
    approximation, allowed = bound.approximation[-1], bound.estimation[-1]
    # Without noise or misfit the bound is 0, and the error rounding.
    rounding = 1e-20 * np.square(chain.values).max()
    return {
        "tied": basis.tied[-1],
        "d_eff": basis.d_eff[-1],
        "approximation": approximation,
        **{name: column[-1] for name, column in _bound_columns(bound).items()},
        "bound_estimation": allowed,
        "estimation": np.median(estimation),
        "estimation_max": estimation.max(),
        "excess_risk": approximation + np.median(estimation),
        "trials": len(estimation),
        "failures": np.count_nonzero(estimation > allowed + rounding),
    }


def _risk_columns(risk: montecarlo.Risk) -> Columns:
    return dataclasses.asdict(risk) | {"excess_risk": risk.excess}


def _bound_columns(bound: bounds.Bound) -> Columns:
    terms = ("misfit", "noise", "worst_state")
    return {"bound": bound.total} | {f"bound_{term}": getattr(bound, term) for term in terms}


def _medians(runs: list[Columns]) -> Columns:
    """Each column's median over the runs, for the k that all of them reach, and an interval for the excess risk's."""
    count = min(len(run["excess_risk"]) for run in runs)
    stacked = {name: np.array([run[name][:count] for run in runs], np.float64) for name in runs[0]}
    low, high = median_interval(stacked["excess_risk"])
    medians = {name: np.median(values, axis=0) for name, values in stacked.items()}
    return medians | {"excess_risk_low": low, "excess_risk_high": high}


def median_interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order statistics of [runs, ...] that hold the median with at least 95% confidence; under 6 runs, the range.

    >>> [int(end) for end in median_interval(np.arange(1, 11))]
    [2, 9]
    """
    ranks = np.count_nonzero(special.bdtr(np.arange(len(values)), len(values), 0.5) <= 0.025)
    ordered, outside = np.sort(values, axis=0), max(int(ranks) - 1, 0)
    return ordered[outside], ordered[-1 - outside]


def _table(**columns: Any) -> pd.DataFrame:
    return pd.DataFrame(columns)
