"""What a job decides when Slurm warns it. The signals themselves are tested against a real Slurm."""

import time

import pytest

from coherl.errors import UserError
from coherl.sweeps import slurm
from coherl.sweeps.jobs import Job


def test_a_run_whose_iteration_never_fits_the_limit_is_not_requeued_for_ever(tmp_path):
    def requeued(task, seconds):
        task._start = time.monotonic() - seconds, 0
        return task.checkpoint().function

    task = slurm._Task([Job(tmp_path)], limit_seconds=600)
    for seconds in (480, 10, 10, 10, 480):  # an early preemption does not count
        task = requeued(task, seconds)
    with pytest.raises(UserError, match="Raise --time_minutes"):
        requeued(task, 480)
    (tmp_path / "run.json").touch()
    (tmp_path / "metrics.jsonl").write_text('{"iteration": 0}\n')
    assert requeued(task, 480).stalls == 0
