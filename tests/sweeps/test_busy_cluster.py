"""What jobs ask for, and a cluster with a limit on submitted jobs, held jobs and a slow controller.

The limit needs an accounting database, so Slurm's commands are stood in for here. Their messages are Slurm 22.05's.
"""

import json
import os
import re
import shutil
import subprocess
import time
import types

import pytest
from submitit.core import core, utils

from coherl.sweeps import squeue, status
from coherl.sweeps.jobs import Attempt, under

SLURM = ["--executor", "slurm"]
SEEDS = "sweep.seeds = [0, 1, 2, 3, 4, 5, 6]"
REFUSAL = (
    "sbatch: error: {}\nsbatch: error: Batch job submission failed: Job violates accounting/QOS policy "
    "(job submit limit, user's size and/or time limits)"
)

# What `scontrol --oneliner show` prints, shortened.
SHOWN = {
    "partition": "PartitionName=small Default=NO State=UP\nPartitionName=main Default=YES State=UP",
    "node": "NodeName=a CPUTot=2 Gres=(null) RealMemory=4000 State=IDLE Partitions=small BootTime=None\n"
    "NodeName=b CPUTot=64 Gres=gpu:4 RealMemory=512000 State=IDLE Partitions=main,gpu BootTime=None",
}


class Cluster:
    """Time passes only while `--wait` sleeps: then the next of `events` happens, or else the oldest job finishes."""

    def __init__(self, base_dir):
        self.base_dir = base_dir
        self.max_jobs, self.refusal = 100, REFUSAL.format("AssocMaxSubmitJobLimit")
        self.state = "PENDING|Priority"
        self.timeouts = 0  # of the next calls of squeue
        self.events = []
        self.queue, self.submitted, self.longest_queue = [], 0, 0

    def sbatch(self, command, **_):
        with open(command[1]) as file:
            script = file.read()
        self.options = dict(re.findall(r"#SBATCH --([\w-]+)=?(.*)", script))
        self.srun = re.search("srun .*", script)[0]
        self.variables = {name for name in os.environ if name.startswith(("SBATCH_", "SLURM_"))}
        array = re.search(r"--array=0-(\d+)", script)
        size = int(array[1]) + 1 if array else 1
        if len(self.queue) + size > self.max_jobs:
            raise utils.FailedJobError(self.refusal)
        self.queue += [(re.search(r"--job-name=(\S+)", script)[1], index) for index in range(size)]
        self.submitted += size
        self.longest_queue = max(self.longest_queue, len(self.queue))
        return lambda: f"Submitted batch job {self.submitted}"

    def run(self, command, timeout, **_):
        if command[0] == "squeue" and self.timeouts:
            self.timeouts -= 1
            raise subprocess.TimeoutExpired(command, timeout)
        lines = [f"{name}|{index}|{name}_{index}|{self.state}" for name, index in self.queue]
        text = "\n".join(lines) if command[0] == "squeue" else SHOWN.get(command[-1], "")
        return types.SimpleNamespace(stdout=text)

    def sleep(self, _):
        if self.events:
            self.events.pop(0)()
            return
        oldest = self.queue.pop(0)
        for job in under(self.base_dir):
            if (attempt := job.attempt()) and (attempt.slurm_name, attempt.slurm_index) == oldest:
                lines = [json.dumps({"iteration": iteration}) + "\n" for iteration in (0, 1)]
                (job.path / "run.json").touch()
                (job.path / "metrics.jsonl").write_text("".join(lines))
                job.write_outcome(is_complete=True)


@pytest.fixture
def cluster(sweep, monkeypatch):
    cluster = Cluster(sweep.base_dir)
    for name in [name for name in os.environ if name.startswith(("SBATCH_", "SLURM_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(utils, "CommandFunction", cluster.sbatch)
    monkeypatch.setattr(core.PicklingExecutor, "_throttle", lambda _: None)
    monkeypatch.setattr(
        squeue, "subprocess", types.SimpleNamespace(**vars(subprocess) | {"run": cluster.run})
    )
    clock = types.SimpleNamespace(monotonic=time.monotonic, sleep=cluster.sleep)
    for module in (squeue, status):
        monkeypatch.setattr(module, "time", clock)
    return cluster


@pytest.mark.parametrize(
    ("flags", "cores", "lowest_gb", "highest_gb"),
    [
        ([], 2, 8, 12),  # a replay of a million raw frames is 7 GB
        (["--pack", 5], 6, 37, 50),
        (["--pack", 5, "--gpus", 1], 6, 5, 10),  # the replays are on the card
        (["--pack", 5, "--seed", 0], 2, 8, 12),
        (["--pack", 5, "--partition", "small"], 2, 0, 0),  # all that its nodes have
    ],
)
def test_a_job_asks_for_what_its_pack_needs(sweep, cluster, flags, cores, lowest_gb, highest_gb):
    bindings = "sweep.seeds = [0, 1, 2, 3, 4]", "Online.compress_replay = False"
    sweep(*bindings, files=[], flags=[*SLURM, "--game", "Pong", *flags])
    assert cluster.options["cpus-per-task"] == str(cores)
    assert f"--cpus-per-task={cores}" in cluster.srun
    assert lowest_gb <= int(cluster.options["mem"].removesuffix("G")) <= highest_gb


# The variables that are set, the settings, the variables that reach sbatch, and options of the script.
REQUESTS = [
    ("PARTITION=small CONSTRAINT=a100", [], "PARTITION CONSTRAINT", {"partition": None, "cpus-per-task": "2"}),
    ("PARTITION=small", ["partition = 'gpu'"], "", {"partition": "gpu", "cpus-per-task": "4"}),
    ("ACCOUNT=a QOS=b", ["options = ['--account=c']"], "QOS", {"account": "c"}),
    ("JOB_NAME=a OUTPUT=b NO_REQUEUE=1 WAIT=1 ARRAY_INX=1-9 SIGNAL=HUP", [], "", {"time": "1440"}),
    ("MEM_PER_CPU=1G CPUS_PER_GPU=9", [], "MEM_PER_CPU CPUS_PER_GPU", {"mem": None, "cpus-per-task": None}),
    ("MEM_PER_CPU=1G CPUS_PER_GPU=9", ["memory_gb = 2", "cpus = 9"], "", {"mem": "2048M", "cpus-per-task": "9"}),
    ("", ["options = ['--mem-per-gpu=9G', '--exclusive']"], "", {"mem": None, "cpus-per-task": None}),
    ("", ["memory_gb = 0", "cpus = 0"], "", {"mem": None, "cpus-per-task": None}),
    ("GPUS_PER_NODE=2", [], "GPUS_PER_NODE", {"gres": None}),
    ("GPUS_PER_NODE=2", ["gpus = 1", "options = ['--gres=disk:9']"], "", {"gres": "disk:9,gpu:1"}),
    ("TIMELIMIT=1-02:00:00", [], "", {"time": "1560"}),
    ("TIMELIMIT=1-02:00:00", ["time_minutes = 5"], "", {"time": "5"}),
]  # fmt: skip


@pytest.mark.parametrize(("variables", "settings", "passed", "options"), REQUESTS)
def test_settings_outrank_the_users_variables_and_those_the_defaults(
    sweep, cluster, monkeypatch, variables, settings, passed, options
):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1")  # as inside a job
    for variable in variables.split():
        monkeypatch.setenv(*f"SBATCH_{variable}".split("="))
    bindings = [f"Slurm.{setting}" for setting in settings]
    said = sweep("sweep.seeds = [0, 1, 2]", *bindings, flags=[*SLURM, "--pack", 3]).err
    assert cluster.variables == {f"SBATCH_{name}" for name in passed.split()}
    assert {name: cluster.options.get(name) for name in options} == options
    assert ("no GPU" in said) == ("gres" not in options)


@pytest.mark.parametrize(
    ("room", "limit"),
    [
        (0, "AssocMaxSubmitJobLimit"),
        (3, "QOSMaxSubmitJobPerUserLimit"),
        (6, "AssocGrpSubmitJobsLimit"),
    ],
)
def test_what_fits_is_submitted_and_the_rest_by_the_next_call(sweep, cluster, room, limit):
    cluster.max_jobs, cluster.refusal = room, REFUSAL.format(limit)
    notice = sweep(SEEDS, flags=SLURM, status=1).err
    assert f"no room for {7 - room} more" in notice
    assert limit in notice
    assert sweep.states() == [("queued", 0)] * room + [("waiting", 0)] * (7 - room)
    assert len(list((sweep.base_dir / ".slurm").iterdir())) == len(
        {name for name, _ in cluster.queue}
    )
    cluster.max_jobs = 7
    assert sweep(SEEDS, flags=SLURM).out == "7 runs: 7 queued\n"
    assert cluster.submitted == 7


def test_another_limit_is_a_refusal(sweep, cluster):
    cluster.max_jobs, cluster.refusal = 0, REFUSAL.format("QOSMaxWallDurationPerJobLimit")
    assert "QOSMaxWallDurationPerJobLimit" in sweep(SEEDS, flags=[*SLURM, "--wait"], status=2).err


@pytest.mark.parametrize(("flags", "longest_queue"), [([], 3), (["--workers", 2], 2)])
def test_waiting_submits_each_run_once_as_room_appears(sweep, cluster, flags, longest_queue):
    cluster.max_jobs = 0
    cluster.events = [lambda: None, lambda: setattr(cluster, "max_jobs", 3)]
    assert sweep(SEEDS, flags=[*SLURM, "--wait", *flags]).out == "7 runs: 7 finished\n"
    assert (cluster.submitted, cluster.longest_queue) == (7, longest_queue)


def test_waiting_leaves_a_run_that_was_taken_or_deleted_meanwhile(sweep, cluster):
    def meddle():
        *_, taken, deleted = under(sweep.base_dir)
        taken.write_attempt(Attempt(1.0, failure="it failed elsewhere"))
        shutil.rmtree(deleted.path)

    cluster.max_jobs, cluster.events = 2, [meddle]
    assert "5 finished" in sweep(SEEDS, flags=[*SLURM, "--wait"], status=1).out
    assert cluster.submitted == 5


def test_waiting_outlasts_a_silent_controller(sweep, cluster):
    sweep(flags=SLURM)
    cluster.timeouts = 3
    cluster.events = [lambda: None] * 2
    # It has never answered.
    assert "squeue failed" in sweep(flags=["--status", "--wait"], status=2).err

    cluster.timeouts = 1
    cluster.events = [lambda: None, lambda: setattr(cluster, "timeouts", 5), *[lambda: None] * 5]
    output = sweep(flags=["--status", "--wait"])
    assert output.out.endswith("1 run: 1 finished\n")
    assert output.err.count("Still waiting") == 1


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ("PENDING|JobHeldUser", "scontrol release"),
        ("PENDING|launch failed requeued held", "scontrol release"),
        ("SPECIAL_EXIT|None", "scontrol release"),
        ("PENDING|PartitionTimeLimit", "Cancel it"),
        ("PENDING|DependencyNeverSatisfied", "Cancel it"),
        ("PENDING|QOSMaxWallDurationPerJobLimit", "Cancel it"),
        ("PENDING|ReqNodeNotAvail, Reserved for maintenance", "back in service"),
        ("PENDING|QOSMaxJobsPerUserLimit", None),
        ("PENDING|QOSUsageThreshold", None),
        ("PENDING|Reservation", None),
    ],
)
def test_waiting_says_once_why_a_job_does_not_start(sweep, cluster, state, advice):
    cluster.state, cluster.events = state, [lambda: None] * 3
    warnings = [
        line for line in sweep(flags=[*SLURM, "--wait"]).err.splitlines() if "Warning" in line
    ]
    assert [advice in warning for warning in warnings] == ([True] if advice else [])
