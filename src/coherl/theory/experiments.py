"""The experiments behind `coherl theory`. Each returns tables: lists of rows, as they go into a CSV file."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from coherl.errors import require
from coherl.support import progress
from coherl.theory import bases, bounds, checks, metric, montecarlo, spectral
from coherl.theory.bases import Basis
from coherl.theory.chains import REWARDS, Chain

Table = list[dict[str, Any]]
Builder = Callable[[Chain, int, Any], Basis]  # of a chain, k and a seed

MAX_RUNS = 10_000
MULTIPLES = (1, 3, 10)  # of the least n that meets Theorem 1's condition
REPRESENTATIONS: dict[str, Builder] = {
    "successor": lambda chain, k, seed: spectral.successor(chain, k),
    "krylov": lambda chain, k, seed: bases.krylov(chain, k),
    "bisimulation": lambda chain, k, seed: metric.bisimulation(chain, k),
    "random": lambda chain, k, seed: bases.random_features(chain.states, k, seed=seed),
    "tabular": lambda chain, k, seed: bases.tabular(chain.states),
}
_REDRAWN = ("krylov", "bisimulation", "random")  # these follow the rewards or the seed
_REWARD, _SAMPLE, _FEATURES = range(3)  # independent random streams


@dataclass(frozen=True)
class Protocol:
    """How an experiment draws its data."""

    runs: int
    labels: str
    sigma: float = montecarlo.SIGMA  # of Gaussian labels
    delta: float = bounds.DELTA
    seed: int = 0

    def __post_init__(self) -> None:
        require(
            1 <= self.runs <= MAX_RUNS,
            f"The number of runs must be from 1 to {MAX_RUNS:,}, not {self.runs:,}.",
        )
        checks.require_sigma(self.sigma)
        checks.require_delta(self.delta)

    def rewarded(self, chain: Chain, rewards: str | None, run: int) -> Chain:
        """The chain with its own rewards, for None, or with this run's draw of a named kind."""
        if rewards is None:
            return chain
        return chain.with_rewards(rewards, seed=(self.seed, _REWARD, run))

    def sample(self, chain: Chain, n: int, run: int, sampling: Any = None) -> montecarlo.Sample:
        seed = (self.seed, _SAMPLE, run)
        return montecarlo.sample(
            chain, n, labels=self.labels, sigma=self.sigma, sampling=sampling, seed=seed
        )

    def noise_level(self, chain: Chain) -> float:
        return self.sigma if self.labels == "gaussian" else chain.return_sigma


def graphs(chains: Mapping[str, Chain], n: int, protocol: Protocol) -> tuple[Table, Table]:
    """Figures 2 and 7: the spectra for every k, and the risks for k up to n / 2 under each kind of reward."""
    spectra, risks = [], []
    for chain in chains.values():
        checks.feature_count(None, chain.states)
        montecarlo.require_affordable(
            chain, n, protocol.labels, len(chains) * len(REWARDS) * protocol.runs
        )
    with progress.track("graphs", len(chains) * len(REWARDS) * protocol.runs, "runs") as advance:
        for name, chain in chains.items():
            full = spectral.successor(chain)
            spectra += _rows(
                graph=name,
                k=full.k,
                singular_value=full.singular_values,
                d_eff=full.d_eff,
                tied=full.tied,
            )
            basis = full.top(min(max(n // 2, 1), chain.states))
            for rewards in REWARDS:
                runs = []
                for run in range(protocol.runs):
                    task = protocol.rewarded(chain, rewards, run)
                    risk = montecarlo.excess_risk(basis, task.values, protocol.sample(task, n, run))
                    runs.append(
                        _risk_columns(risk)
                        | {"heuristic": bounds.heuristic(basis, task.values, n).total}
                    )
                    advance(1)
                risks += _rows(
                    graph=name, rewards=rewards, k=basis.k, tied=basis.tied, **_medians(runs)
                )
    return spectra, risks


def compare(
    chain: Chain,
    representations: Mapping[str, Basis | None],
    n: int,
    k: int,
    protocol: Protocol,
    *,
    rewards: str | None,
    sampling: Any = None,
    error: float | None = None,
) -> Table:
    """Figure 3 for any chain: each representation's risk and bounds for every k, as medians over the runs.

    Args:
        representations: by name, a basis, or None for one of `REPRESENTATIONS`.
        error: adds the n that the theorem needs to promise this excess risk.
    """
    montecarlo.require_affordable(chain, n, protocol.labels, protocol.runs)
    checks.feature_count(k, chain.states)
    checks.distribution(sampling, chain.states)
    require(
        error is None or 0 < error < np.inf,
        f"The target error must be finite and above 0, not {error}.",
    )
    if "bisimulation" in representations:
        metric.require_tractable(chain)
    if "tabular" in representations:
        checks.require_dense(chain.states, "The tabular representation")

    current = {name: basis for name, basis in representations.items() if basis is not None}
    runs: dict[str, list[dict[str, np.ndarray]]] = {name: [] for name in representations}
    with progress.track("representations", protocol.runs * len(representations), "fits") as advance:
        for run in range(protocol.runs):
            task = protocol.rewarded(chain, rewards, run)
            data, sigma = protocol.sample(task, n, run, sampling), protocol.noise_level(task)
            for name, given in representations.items():
                is_stale = name == "random" or (name in _REDRAWN and rewards == "gaussian")
                if given is None and (name not in current or is_stale):
                    current[name] = REPRESENTATIONS[name](task, k, (protocol.seed, _FEATURES, run))
                runs[name].append(
                    _measure(current[name], task, data, sigma, protocol.delta, sampling, error)
                )
                advance(1)

    table = []
    for name, measured in runs.items():
        columns = _medians(measured)
        columns["tied"] = columns["tied"] > 0
        table += _rows(
            representation=name, k=np.arange(len(columns["tied"])) + 1, **columns,
            condition_holds=n >= columns["min_samples"],
        )  # fmt: skip
    return table


def _measure(
    basis: Basis,
    task: Chain,
    data: montecarlo.Sample,
    sigma: float,
    delta: float,
    sampling: Any,
    error: float | None,
) -> dict[str, np.ndarray]:
    n, values = len(data.states), task.values
    bound = bounds.theorem2(basis, values, n, sampling=sampling, sigma=sigma, delta=delta)
    columns = {
        "tied": basis.tied,
        "d_eff": basis.d_eff,
        **_risk_columns(montecarlo.excess_risk(basis, values, data, sampling=sampling)),
        **_bound_columns(bound),
        "min_samples": bound.min_samples,
    }
    if sampling is None:  # the paper gives the heuristic for uniform sampling alone
        columns["heuristic"] = bounds.heuristic(basis, values, n).total
    if error is not None:
        columns["samples_needed"] = bounds.samples_needed(
            basis, values, error, sigma=sigma, delta=delta, sampling=sampling
        )
    return columns


def check_bound(
    chains: Mapping[str, Chain], ks: Sequence[int], protocol: Protocol, *, rewards: str | None
) -> tuple[Table, Table]:
    """Theorem 1 against trials with the successor features where its condition holds: the cases, and the trials."""
    plan = []
    for name, chain in chains.items():
        task = protocol.rewarded(chain, rewards, 0)
        full = spectral.successor(task, max(ks))
        for basis in map(full.top, ks):
            least = bounds.theorem1(
                basis, task.values, 1, sigma=0, delta=protocol.delta
            ).min_samples[-1]
            plan += [(name, task, basis, multiple * int(least)) for multiple in MULTIPLES]
    for _, task, _, n in plan:
        montecarlo.require_affordable(task, n, protocol.labels, protocol.runs * len(plan))

    cases, trials = [], []
    with progress.track("bound", len(plan) * protocol.runs, "trials") as advance:
        for index, (name, task, basis, n) in enumerate(plan):
            bound = bounds.theorem1(
                basis, task.values, n, sigma=protocol.noise_level(task), delta=protocol.delta
            )
            best = montecarlo.Projection.of(basis, task.values, None)
            estimation = np.empty(protocol.runs)
            for trial in range(protocol.runs):
                estimation[trial] = best.risk(
                    protocol.sample(task, n, index * protocol.runs + trial)
                ).estimation[-1]
                advance(1)
            case = {"chain": name, "k": len(basis.k), "n": n}
            cases.append(
                case
                | {"tied": basis.tied[-1], "d_eff": basis.d_eff[-1]}
                | _verdict(bound, estimation, task)
            )
            excess = bound.approximation[-1] + estimation
            trials += _rows(
                **case, trial=np.arange(protocol.runs), excess_risk=excess, estimation=estimation
            )
    return [
        {key: np.asarray(value).item() for key, value in case.items()} for case in cases
    ], trials


def _verdict(bound: bounds.Bound, estimation: np.ndarray, task: Chain) -> dict[str, Any]:
    """How the estimation errors [trials] at the bound's last k compare with it."""
    approximation, allowed = bound.approximation[-1], bound.estimation[-1]
    # Without noise or misfit the bound is 0, and the error rounding.
    rounding = 1e-20 * np.square(task.values).max()
    return {
        "approximation": approximation,
        **{name: column[-1] for name, column in _bound_columns(bound).items()},
        "bound_estimation": allowed,
        "estimation": np.median(estimation),
        "estimation_max": estimation.max(),
        "excess_risk": approximation + np.median(estimation),
        "trials": len(estimation),
        "failures": np.count_nonzero(estimation > allowed + rounding),
    }


def _risk_columns(risk: montecarlo.Risk) -> dict[str, np.ndarray]:
    return dataclasses.asdict(risk) | {"excess_risk": risk.excess}


def _bound_columns(bound: bounds.Bound) -> dict[str, np.ndarray]:
    terms = ("misfit", "noise", "worst_state")
    return {"bound": bound.total} | {f"bound_{term}": getattr(bound, term) for term in terms}


def _medians(runs: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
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


def _rows(**columns: Any) -> Table:
    """Rows from columns of one length. A scalar fills its column."""
    lists = [column.tolist() for column in np.broadcast_arrays(*columns.values())]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
