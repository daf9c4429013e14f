"""What the report knows about one run, whoever trained it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from coherl.errors import UserError, require
from coherl.gin_text.syntax import from_text
from coherl.runs import attempts, identity, logged
from coherl.runs.folder import RunFolder

MAX_ITERATIONS = 100_000
UNKNOWN_GAME = "unknown game"
RETURNS = {"eval_return": "evaluation return", "train_return": "training return"}
PROBED = (
    "d_eff_fraction",
    "rank",
    "d_eff_ridge_fraction",
    "leverage_p50",
    "leverage_p90",
    "leverage_p99",
    "rare_units",
)
PLOTTED = ("td_loss", "mean_q", "srank", "dormant_fraction")  # unless others are asked for
_PER_STATE = ("d_eff", "d_eff_ridge")  # shown as fractions of the number of states


@dataclass(frozen=True, eq=False)
class LoggedRun:
    name: str
    game: str
    curves: dict[str, np.ndarray]  # by metric, a value per iteration; NaN where there is none
    mode: str = "online"
    iteration_length: int | None = None  # agent steps or, offline, updates
    planned_iterations: int | None = None
    settings: dict[str, str] = field(default_factory=dict)  # gin name: gin text
    preset: str | None = None  # the first release recorded none
    family: str | None = None  # for Dopamine's runs, which record no settings: their group's name
    published_as: str = ""  # the agent's name in Dopamine's published curves
    data: str | None = None  # the training data's fingerprint
    probe_data: str | None = None  # the probed data's; None if the run probed its own play
    probe_states: int | None = None
    changes: tuple[str, ...] = ()  # of its code or its evaluation, made when it was resumed
    spec: str | None = None  # how it saw its game
    data_path: str | None = None
    # Where RL Unplugged's rewards stood: one of `replay.formats.source.Rewards`, or "unknown". None for other data.
    rewards: str | None = None
    logged_names: frozenset[str] = frozenset()  # of all its numbers, with or without a curve here
    plotted: tuple[str, ...] = ()  # those of its curves that get a panel of their own

    @property
    def iterations(self) -> int:
        return max(map(len, self.curves.values()), default=0)

    @property
    def is_unfinished(self) -> bool:
        return self.iterations < (self.planned_iterations or 0)

    @property
    def seed(self) -> str | None:
        return self.settings.get("Run.seed")


def as_curves(lines: dict[int, dict[str, Any]], metrics: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Lines of metrics by iteration, as curves. A metric that no line has is left out."""
    require(
        all(type(iteration) is int and 0 <= iteration < MAX_ITERATIONS for iteration in lines),
        f"its iterations are not whole numbers from 0 to {MAX_ITERATIONS - 1:,}",
    )
    table = np.full((len(metrics), max(lines, default=-1) + 1), np.nan)
    for curve, metric in zip(table, metrics, strict=True):
        curve[list(lines)] = np.array([line.get(metric) for line in lines.values()], float)
    table[np.isinf(table)] = np.nan
    return {
        metric: curve
        for metric, curve in zip(metrics, table, strict=True)
        if np.isfinite(curve).any()
    }


def with_known_rewards(runs: list[LoggedRun]) -> list[LoggedRun]:
    """Where one run found a folder's rewards early, runs that took them as stored had them early."""
    early = {run.data_path for run in runs if run.rewards == "moved"}

    def known(run: LoggedRun) -> LoggedRun:
        was_early = run.rewards in ("unknown", None) and run.data_path in early
        return replace(run, rewards="unchecked") if was_early else run

    return list(map(known, runs))


def _rewards(dataset: dict[str, Any]) -> str | None:
    if "rewards" in dataset:
        return dataset["rewards"]
    # The first release took all rewards as stored, and did not record what converted data came from.
    by_format = {"rl-unplugged": "unchecked", "tfds": "unchecked", "coherl": "unknown"}
    return by_format.get(dataset.get("format", ""))


def read(folder: RunFolder, name: str, to_plot: Sequence[str] | None = None) -> LoggedRun:
    """Without `to_plot`, it takes `PLOTTED` and whatever the run's own parts have logged."""
    record, lines = folder.record(), folder.metrics()
    try:
        settings = identity.for_pooling(record)
        # The curve of "iteration" tells how far a run without returns or probes has come.
        probed = [name for name in PROBED if not name.endswith("_fraction")]
        names = _numbers_in(lines)
        if to_plot is None:
            to_plot = (*PLOTTED, *sorted(filter(logged.is_of_a_part, names)))
        plotted = tuple(name for name in to_plot if name in names - {"iteration"})
        wanted = ("iteration", *RETURNS, *_PER_STATE, *probed, *plotted)
        curves = as_curves({line["iteration"]: line for line in lines}, wanted)
        # Fewer states than were asked for are probed if the data has no more.
        states = max((line.get("states") or 0 for line in lines), default=0)
        states = states or _number(settings, "Probe.states")
        curves |= {
            f"{name}_fraction": curves[name] / states for name in _PER_STATE if name in curves
        }
        require(0 <= _number(settings, "Run.alpha") <= 1, "alpha is outside [0, 1]")
        is_offline = record["mode"] == "offline"
        length = "Offline.iteration_updates" if is_offline else "Online.iteration_steps"
        preset = record.get("preset")
        return LoggedRun(
            name,
            str(record["game"]),
            curves,
            mode="offline" if is_offline else "online",
            iteration_length=int(_number(settings, length)),
            planned_iterations=int(_number(settings, "Run.iterations")),
            settings=settings,
            preset=preset if isinstance(preset, str) else None,
            data=(record.get("dataset") or {}).get("fingerprint"),
            probe_data=(record.get("probe_dataset") or {}).get("fingerprint"),
            probe_states=int(states) if "d_eff_fraction" in curves else None,
            changes=tuple(attempts.changes_in_mid_run(record)),
            spec=json.dumps(record.get("spec"), sort_keys=True),
            data_path=(record.get("dataset") or {}).get("path"),
            rewards=_rewards(record.get("dataset") or {}),
            logged_names=names,
            plotted=plotted,
        )
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(
            f"{folder.path} has a damaged run.json or metrics.jsonl ({reason})."
        ) from error


def _numbers_in(lines: list[dict[str, Any]]) -> frozenset[str]:
    """The names whose latest value is a number."""
    latest: dict[str, Any] = {}
    for line in lines:
        latest |= {name: value for name, value in line.items() if value is not None}
    return frozenset(name for name, value in latest.items() if isinstance(value, int | float))


def _number(settings: dict[str, str], name: str) -> float:
    value = from_text(settings[name])
    require(type(value) in (int, float), f"{name} is not a number")
    return value
