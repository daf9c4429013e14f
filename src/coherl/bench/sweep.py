"""A dry run of the paper's 1,500 online runs, from the start of the command to its end."""

import json
from collections.abc import Iterator
from pathlib import Path

from coherl.bench.harness import Context, Figure, output_of, seconds_of
from coherl.runs.folder import RunFolder
from coherl.sweeps import grid, plan
from coherl.sweeps.cells import Cells

_FILE = "paper_online.gin"


def measure(context: Context) -> Iterator[Figure]:
    new, finished = context.scratch / "new-sweep", context.scratch / "finished-sweep"
    _make_up_finished_runs(finished)
    new_seconds, finished_seconds = context.medians(
        lambda: seconds_of(_dry_run, new, "1500 runs"),
        lambda: seconds_of(_dry_run, finished, "1500 runs: 1500 finished"),
    )
    yield Figure("dry run of 1,500 runs", new_seconds, "s")
    yield Figure("dry run of 1,500 finished runs of 200 iterations", finished_seconds, "s")


def _dry_run(base_dir: Path, expected: str) -> None:
    listed = output_of("sweep", "--base_dir", base_dir, "--gin_files", _FILE, "--dry_run")
    assert listed.splitlines()[-1] == expected


def _make_up_finished_runs(base_dir: Path) -> None:
    """Folders with what a dry run reads, at the size of real ones."""
    base_dir.mkdir()
    cells = Cells(grid.read(files=[_FILE]))
    statuses = plan.place(cells, base_dir)
    plan.write_jobs(cells, statuses)
    names = ["train_return", "eval_return", *(f"other_number_{n}" for n in range(18))]
    line = dict.fromkeys(names, 1 / 3)
    metrics = "".join(json.dumps({"iteration": index} | line) + "\n" for index in range(200))
    record = {"mode": "online", "game": "", "spec": {}} | dict.fromkeys(
        ["rom_md5", "dataset", "probe_dataset"]
    )
    for cell, status in zip(cells.cells, statuses, strict=True):
        folder = RunFolder(status.job.path)
        folder.write_start(cell.config.text(), record | {"settings": cell.bindings})
        folder.metrics_path.write_text(metrics)
        (folder.checkpoints / "000199").mkdir(parents=True)
