"""A whole report over made-up runs in the shape of the paper's online study: 5 agents, 60 games, 5 seeds."""

import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coherl import games, upgrade
from coherl.bench.harness import Context, Figure, peak_megabytes
from coherl.gin_text import presets
from coherl.runs.folder import RunFolder

_GAMES, _SEEDS, _ITERATIONS, _STATES = 60, 5, 200, 2**15
_UNSHOWN = (
    "td_loss", "penalty", "d_eff_fraction", "coherence", "steps", "updates", "steps_per_second", "train_episodes",
    "eval_episodes", "eval_steps", "cutoff", "d_eff_absolute", "rank_absolute", "dead_units", "leverage_max",
    "unix_time", "mean_q", "gradient_norm", "weight_norm", "srank", "dormant_fraction",
)  # fmt: skip


def measure(context: Context) -> Iterator[Figure]:
    runs, peaks = context.scratch / "report-runs", []
    name = f"report over {_write_runs(runs):,} runs of {_ITERATIONS} iterations"

    def seconds() -> float:
        start = time.perf_counter()
        peaks.append(peak_megabytes(_report, runs, context.scratch / "report.html"))
        return time.perf_counter() - start

    yield Figure(f"{name}, in a fresh process", context.medians(seconds)[0], "s")
    yield Figure(f"{name}: peak memory of the process", max(peaks), "MB")


def _report(runs: Path, out: Path) -> None:
    from coherl.report import analysis, caveats, finding, groups, writing

    found = finding.find([runs])
    result = analysis.analyse(groups.form(found.runs))
    writing.write(result, caveats.all_of(result, found), out)


def _write_runs(root: Path) -> int:
    from coherl import config

    settings = {agent: config.load(agent).bindings() for agent in presets.NAMES[:5]}
    names = sorted(games.names(), key=lambda game: games.human_normalized(game, 0) is None)
    cells = list(itertools.product(enumerate(settings), names[:_GAMES], range(_SEEDS)))
    rng = np.random.default_rng(0)
    for (skill, agent), game, seed in cells:
        folder = RunFolder(root / f"{agent}-{game}-{seed}")
        folder.path.mkdir(parents=True)
        rows = [{"shard": str(shard), "start": 0, "stop": 50_000} for shard in range(50)]
        record = {
            "format_version": upgrade.RUN.version, "mode": "online", "game": game, "dataset": None, "attempts": [],
            "probe_dataset": {"fingerprint": game, "rows": rows}, "settings": settings[agent] | {"Run.seed": str(seed)},
        }  # fmt: skip
        # Not through the folder's writer, whose syncs and event files would take longer than the report.
        folder.record_path.write_text(json.dumps(record))
        folder.metrics_path.write_text(
            "".join(json.dumps(line) + "\n" for line in _lines(game, skill, rng))
        )
    return len(cells)


def _lines(game: str, skill: int, rng: np.random.Generator) -> Iterator[dict[str, float]]:
    """As long as a real run's lines, and as noisy: smooth curves would be quicker to draw."""

    def curve(start: float, end: float) -> np.ndarray:
        learned = 1 - np.exp(-np.arange(_ITERATIONS) / 40)
        luck, noise = rng.lognormal(0, 0.15), rng.lognormal(0, 0.06, _ITERATIONS)
        return start + (end - start) * learned * luck * noise

    at_zero = games.human_normalized(game, 0) or 0.0
    at_one = games.human_normalized(game, 1) or 1e-3
    returns = (curve(0, 0.8 + 0.25 * skill) - at_zero) / (at_one - at_zero)
    leverage = np.clip(curve(0.9, 0.6 - 0.07 * skill), 0.02, 1)
    columns = {name: rng.random(_ITERATIONS) for name in _UNSHOWN} | {
        "train_return": returns, "eval_return": returns, "d_eff": leverage * _STATES, "rank": curve(200, 350) // 1,
        "d_eff_ridge": leverage * curve(0.5, 0.3) * _STATES, "rare_units": curve(30, 10).round().clip(0),
        "leverage_p50": curve(0.004, 0.008), "leverage_p90": curve(0.01, 0.02), "leverage_p99": leverage / 6,
    }  # fmt: skip
    for iteration, values in enumerate(np.column_stack(list(columns.values())).tolist()):
        yield {"iteration": iteration, "states": _STATES, **dict(zip(columns, values, strict=True))}
