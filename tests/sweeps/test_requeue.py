"""What a job decides when Slurm warns it. The signals themselves are tested against a real Slurm."""

import os
import time
import types

import pytest

from coherl.errors import UserError
from coherl.sweeps import slurm, worker
from coherl.sweeps.jobs import Job


def test_a_run_whose_iteration_never_fits_the_limit_is_not_requeued_for_ever(tmp_path, monkeypatch):
    clock = types.SimpleNamespace(time=time.time, monotonic=lambda: 0)
    monkeypatch.setattr(slurm, "time", clock)
    monkeypatch.setattr(slurm, "os", types.SimpleNamespace(**vars(os) | {"dup2": lambda *_: None}))
    monkeypatch.setattr(worker, "train", lambda _: 0)

    def requeued(task, seconds, metrics=""):
        clock.monotonic = lambda: 0
        task()
        clock.monotonic = lambda: seconds
        (tmp_path / "metrics.jsonl").write_text(metrics)
        return task.checkpoint().function

    (tmp_path / "run.json").touch()
    task = slurm.Task([Job(tmp_path)], limit_seconds=600)
    for seconds in (480, 10, 10, 10, 480):  # an early preemption does not count
        task = requeued(task, seconds)
    with pytest.raises(UserError, match="Raise --time_minutes"):
        requeued(task, 480)
    assert requeued(task, 480, '{"iteration": 0}\n').stalls == 0
