"""What the report knows about one run, whoever trained it."""

import functools
import itertools
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from coherl.dimension import RANK_CUTOFF
from coherl.errors import UserError, require
from coherl.gin_text.syntax import from_text
from coherl.runs import identity
from coherl.runs.folder import RunFolder

MAX_ITERATIONS = 100_000
UNKNOWN_GAME = "unknown game"
RETURNS = {"eval_return": "evaluation return", "train_return": "training return"}
# The probe's measures that are set against the return. The report leads with the first, and shows the second beside it.
MEASURES = ("d_eff_fraction", "rank", "d_eff_ridge_fraction")
_DIAGNOSTICS = (
    "d_eff_ridge_fraction",
    "leverage_p50",
    "leverage_p90",
    "leverage_p99",
    "rare_units",
)
PROBED = tuple(dict.fromkeys([*MEASURES, "d_eff_fraction", "rank", *_DIAGNOSTICS]))
_PER_STATE = ("d_eff", "d_eff_ridge")  # shown as fractions of the number of states


class Data(NamedTuple):
    fingerprint: str
    path: str


@dataclass(frozen=True, eq=False)
class LoggedRun:
    name: str
    game: str
    curves: dict[str, np.ndarray]  # by metric, a value per iteration; NaN where there is none
    mode: str = "online"
    iteration_length: int | None = None  # agent steps or, offline, updates
    planned_iterations: int | None = None
    settings: dict[str, str] = field(default_factory=dict)  # gin name: gin text
    recorded: dict[str, str] = field(default_factory=dict)  # the same, with whole paths
    preset: str | None = None
    family: str | None = None  # for Dopamine's runs, which record no settings: their group's name
    published_as: str = ""  # the agent's name in Dopamine's published curves
    code: identity.Checksums = field(default_factory=dict)  # of the user's own
    parent_seeds: tuple[str, ...] = ()  # of the run whose weights it started from, and so on
    datasets: dict[str, Data] = field(default_factory=dict)  # by the setting that names them
    # What the runs of one game must share, beside their settings.
    facts: dict[str, str | None] = field(default_factory=dict)
    has_datas_rom: bool = False  # whether it plays the ROM that its data was made with
    data: str | None = None  # the training data's fingerprint
    probe_data: str | None = None  # the probed data's; None if the run probed its own play
    probe_states: int | None = None
    changes: tuple[str, ...] = ()  # of its code or its evaluation, made when it was resumed
    # Where RL Unplugged's rewards stood: one of `data.formats.source.Rewards`. None for other data.
    rewards: str | None = None
    logged_names: tuple[str, ...] = ()  # of its numbers, even those that are always null

    @functools.cached_property
    def iterations(self) -> int:
        return max(map(len, self.curves.values()), default=0)

    @property
    def is_unfinished(self) -> bool:
        return self.iterations < (self.planned_iterations or 0)

    @property
    def status(self) -> str:
        if self.is_unfinished:
            return "unfinished"
        return "finished" if self.planned_iterations else ""

    @property
    def seed(self) -> str | None:
        return self.settings.get("Run.seed")

    @property
    def seeds(self) -> tuple[str, ...]:
        """All that makes it another draw than the rest of its group. Dopamine's logs record none."""
        return (self.seed, *self.parent_seeds) if self.seed else ()

    @property
    def plays_a_variant(self) -> bool:
        """Another mode or difficulty, of which no human score tells."""
        names = "Environment.mode", "Environment.difficulty"
        return any(self.settings.get(name, "None") != "None" for name in names)

    @property
    def cutoff(self) -> str:
        """The probe runs the network in float32, so the default is float32's."""
        return self.settings.get("Probe.cutoff", "None").replace("None", repr(RANK_CUTOFF))

    @property
    def probed_on(self) -> str:
        if self.probe_data in (None, self.data):
            return "training data" if self.probe_data else "own play"
        return "default states" if self.settings.get("Probe.data") == "None" else "other data"


def as_curves(lines: dict[int, dict[str, Any]], metrics: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Lines of metrics by iteration, as curves. A metric that no line has is left out."""
    are_valid = all(type(each) is int and 0 <= each < MAX_ITERATIONS for each in lines)
    require(are_valid, f"its iterations are not whole numbers below {MAX_ITERATIONS:,}")
    table = np.full((len(metrics), max(lines, default=-1) + 1), np.nan)
    # Most lines hold just these, in this order, and are quicker to read whole.
    rows = (x.values() if tuple(x) == metrics else map(x.get, metrics) for x in lines.values())
    values = np.array(list(itertools.chain(*rows)), float)
    table[:, list(lines)] = values.reshape(len(lines), len(metrics)).T
    table[np.isinf(table)] = np.nan
    has_values = np.isfinite(table).any(axis=1)
    return dict(itertools.compress(zip(metrics, table, strict=True), has_values))


def read(folder: RunFolder, name: str) -> LoggedRun:
    record, lines = folder.record(), folder.metrics()
    try:
        settings = identity.for_pooling(record)
        # The curve of "iteration" tells how far a run without returns or probes has come.
        keys = dict.fromkeys(itertools.chain(*lines))
        names = tuple(key for key in keys if key in (*RETURNS, *PROBED) or _is_number(lines, key))
        curves = as_curves({line["iteration"]: line for line in lines}, names)
        # Fewer states than were asked for are probed if the data has no more.
        states = max((line.get("states") or 0 for line in lines), default=0)
        states = states or _number(settings, "Probe.states")
        curves |= {
            f"{name}_fraction": curves[name] / states for name in _PER_STATE if name in curves
        }
        require(0 <= _number(settings, "Run.alpha") <= 1, "alpha is outside [0, 1]")
        is_offline = record["mode"] == "offline"
        length = "Offline.iteration_updates" if is_offline else "Online.iteration_steps"
        data, probed_data = (record.get(key) or {} for key in ("dataset", "probe_dataset"))
        ancestors = list(identity.ancestors(record))
        return LoggedRun(
            name,
            str(record["game"] or UNKNOWN_GAME),
            curves,
            mode="offline" if is_offline else "online",
            iteration_length=int(_number(settings, length)),
            planned_iterations=int(_number(settings, "Run.iterations")),
            settings=settings,
            recorded=record["settings"],
            preset=str(record.get("preset")),
            code=identity.code_for_pooling(record) if record.get("code") else {},
            parent_seeds=tuple(each["settings"]["Run.seed"] for each in ancestors),
            datasets=_datasets(data, probed_data, ancestors),
            facts={
                "ROM": record.get("rom_md5"),
                "spec": json.dumps(record.get("spec"), sort_keys=True),
                "environment": settings.get("Environment.env_spec"),
                "rewards": str(data.get("rewards") in ("moved", "aligned")),
            },
            has_datas_rom=record.get("rom_md5") == data.get("rom_md5"),
            data=data.get("fingerprint"),
            probe_data=probed_data.get("fingerprint"),
            probe_states=int(states) if "d_eff_fraction" in curves else None,
            changes=tuple(identity.changes_in_mid_run(record)),
            rewards=data.get("rewards"),
            logged_names=names,
        )
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{folder.path} has a damaged record or metrics ({error!r}).") from error


def _is_number(lines: list[dict[str, Any]], key: str) -> bool:
    latest = next((line[key] for line in reversed(lines) if line.get(key) is not None), 0)
    return isinstance(latest, int | float)


def _datasets(
    data: dict[str, Any], probed: dict[str, Any], ancestors: list[dict[str, Any]]
) -> dict[str, Data]:
    records = {"Offline.data": data}
    if probed.get("fingerprint") != data.get("fingerprint"):
        records["Probe.data"] = probed
    for depth, ancestor in enumerate(ancestors, 1):  # whose data is recorded by its path alone
        if path := from_text(ancestor["settings"]["Offline.data"]):
            records["parent's " * depth + "data"] = {"fingerprint": path, "path": path}
    return {
        name: Data(str(each["fingerprint"]), str(each.get("path", "")))
        for name, each in records.items()
        if each
    }


def _number(settings: dict[str, str], name: str) -> float:
    value = from_text(settings[name])
    require(type(value) in (int, float), f"{name} is not a number")
    return value
