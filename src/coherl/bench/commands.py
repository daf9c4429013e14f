"""Whole commands in fresh processes: the start of training, and a report and a dry run of the paper's online study."""

import functools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from coherl import games, upgrade
from coherl.bench.harness import COMMAND, Context, Figure, in_fresh_process, output_of, seconds_of
from coherl.errors import require
from coherl.gin_text import presets

_FLAGS = "--agent=dqn_adam --iterations=1 --steps=1 --eval_steps=0 --probe_states=0"
_STUDY, _ITERATIONS, _STATES = "paper_online.gin", 200, 2**15
_UNSHOWN = (
    "td_loss", "penalty", "d_eff_fraction", "coherence", "steps", "updates", "steps_per_second", "train_episodes",
    "eval_episodes", "eval_steps", "cutoff", "d_eff_absolute", "rank_absolute", "dead_units", "leverage_max",
    "unix_time", "mean_q", "gradient_norm", "weight_norm", "srank", "dormant_fraction",
)  # fmt: skip


def startup(context: Context) -> Iterator[Figure]:
    """From the command to the end of the first update, for offline DQN with the real network."""
    timings = [lambda: _ours(context)]
    if context.dopamine:
        timings.append(lambda: _dopamines(context))
    cold, *_ = (timing() for timing in timings)  # which fills both programs' caches
    yield Figure("first update, with an empty compilation cache", cold, "s")
    ours, theirs, *_ = *context.medians(*timings), None
    yield Figure("first update, with a warm compilation cache", ours, "s", theirs, "Dopamine")


def _ours(context: Context) -> float:
    """Up to the line that ends an iteration of one update, so a checkpoint is included."""
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(context.scratch / "compiled")}
    with tempfile.TemporaryDirectory(dir=context.scratch) as run:
        flags = [f"--base_dir={run}", f"--data={context.play()}", *_FLAGS.split()]
        command = [*COMMAND, "train", *flags]
        start = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
            lines = [(line, time.perf_counter() - start) for line in process.stderr or ()]
    output = "".join(line for line, _ in lines)
    require(process.returncode == 0, f"Training failed: {output[-300:]}")
    return next(seconds for line, seconds in lines if line.startswith("Iteration 0 done"))


def _dopamines(context: Context) -> float:
    """It plays 40 steps, and loads no data."""
    flags = ["offline", "--agent=dqn_adam", "--fill=40", "--first-update"]
    with context.dopamine_script(*flags) as next_result:
        return seconds_of(next_result)


def report(context: Context) -> Iterator[Figure]:
    runs, peaks = made_up_runs(context.scratch), []

    def once() -> None:
        peaks.append(in_fresh_process(_report, runs, context.scratch / "report.html")[1])

    name = f"report over 1,500 runs of {_ITERATIONS} iterations"
    yield Figure(f"{name}, in a fresh process", context.median_seconds(once), "s")
    yield Figure(f"{name}: peak memory of the process", max(peaks), "MB")
    seconds = context.medians(
        *(functools.partial(_fresh_seconds, f, runs) for f in (_table, _parse))
    )
    name = f"coherl.results over 1,500 runs of {_ITERATIONS} iterations, in a fresh process"
    yield Figure(name, seconds[0], "s", seconds[1], "reading and parsing metrics.jsonl")


def _fresh_seconds(function: Callable[[Path], None], runs: Path) -> float:
    return in_fresh_process(function, runs)[0]


def _table(runs: Path) -> None:
    """What `coherl.results` does, with its imports."""
    from coherl.report import finding, groups, scores, tidy

    formed = groups.form(finding.find([runs]).runs)
    tidy.table(formed, scores.scale(formed))


def _parse(runs: Path) -> None:
    for path in runs.rglob("metrics.jsonl"):
        for line in path.read_bytes().splitlines():
            json.loads(line)


def _report(runs: Path, out: Path) -> None:
    from coherl.report import analysis, caveats, finding, groups, page

    found = finding.find([runs])
    result = analysis.analyse(groups.form(found.runs))
    page.write(result, caveats.all_of(result, found), out)


def sweep(context: Context) -> Iterator[Figure]:
    def dry_run(base_dir: Path, expected: str) -> None:
        listed = output_of("sweep", "--base_dir", base_dir, "--gin_files", _STUDY, "--dry_run")
        assert listed.splitlines()[-1] == expected

    seconds = context.median_seconds(dry_run, context.scratch / "new-sweep", "1500 runs")
    yield Figure("dry run of 1,500 runs", seconds, "s")
    finished = made_up_runs(context.scratch)
    seconds = context.median_seconds(dry_run, finished, "1500 runs: 1500 finished")
    yield Figure(f"dry run of 1,500 finished runs of {_ITERATIONS} iterations", seconds, "s")


def made_up_runs(scratch: Path, gin_file: str = _STUDY) -> Path:
    """A finished sweep, with what a report and a dry run read at its real size. It is made once for both."""
    from coherl.sweeps import cells, grid, plan  # which load JAX, unlike the report

    if (base_dir := scratch / "finished-sweep").exists():
        return base_dir
    base_dir.mkdir()
    planned, rng = cells.Cells(grid.read(files=[gin_file])), np.random.default_rng(0)
    statuses = plan.place(planned, base_dir)
    plan.write_jobs(planned, statuses)
    rows = [{"shard": str(shard), "start": 0, "stop": 50_000} for shard in range(50)]
    for cell, status in zip(planned.cells, statuses, strict=True):
        game, preset = str(cell.config.settings.environment.game), str(cell.config.preset())
        record = dict.fromkeys(["id", "rom_md5", "dataset", "spaces"]) | {
            "format_version": upgrade.RUN.version, "mode": "online", "game": game, "preset": preset, "spec": {},
            "probe_dataset": {"fingerprint": game, "rows": rows}, "settings": cell.bindings, "defaults": {},
            "code": cell.code.record(), "attempts": [],
        }  # fmt: skip
        lines = _lines(game, presets.NAMES.index(preset), rng)
        # Not through the folder's writer, whose syncs and event files would take longer than the report.
        status.job.record_path.write_text(json.dumps(record))
        status.job.config_path.write_text(cell.config.text())
        status.job.metrics_path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        (status.job.checkpoints / f"{_ITERATIONS - 1:06d}").mkdir(parents=True)
    return base_dir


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
