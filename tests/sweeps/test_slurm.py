"""Against the real Slurm that .ci/slurm starts. It has three CPUs, its arrays hold three jobs, and its queue 29."""

import ast
import os
import subprocess
import time

import pytest

import coherl
from coherl.sweeps import status

from support import FIXTURES, metrics, same_arrays

pytestmark = pytest.mark.slurm

SLURM = ["--executor", "slurm"]
AWKWARD = 'it\'s "$HOME" `touch x`; \\n %j # é\n'


def slurm(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def queue(fields="%i"):
    return sorted(slurm("squeue", "--array", "--noheader", f"--format={fields}").splitlines())


def job_ids(sweep):
    return [run["note"].split()[1] for run in sweep.status()]


@pytest.fixture(autouse=True)
def _empty_queue():
    # These tests cancel jobs, so they must never meet a cluster that someone uses.
    if os.environ.get("SLURM_CONF", "") != os.environ.get("COHERL_TEST_SLURM"):
        pytest.skip("run by .ci/slurm")
    yield
    if left := queue():
        slurm("scancel", *left)
    while queue():
        time.sleep(0.2)


def test_settings_reach_slurm_and_nothing_is_queued_twice(sweep, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "999")  # as inside a job
    bindings = (
        "sweep.seeds = [0, 1, 2, 3]",
        "Slurm.cpus = 2",
        'Slurm.options = ["--comment=it\'s a; $test"]',
    )
    flags = [*SLURM, "--partition", "closed", "--gpus", 1, "--memory_gb", 1.5, "--time_minutes", 90]
    assert sweep(*bindings, flags=flags).out == "4 runs: 4 queued\n"
    assert queue("%P %C %m %l %b %k") == ["closed 2 1.50G 1:30:00 gres:gpu:1 it's a; $test"] * 4
    first = queue()
    assert sorted(job_ids(sweep)) == first
    assert len(set(queue("%F"))) == 2

    with monkeypatch.context() as patch:
        patch.setenv("SQUEUE_PARTITION", "main")
        sweep(*bindings, flags=flags)
        assert sweep(*bindings).out == "4 runs: 4 queued\n"  # nor does the local executor take them
    assert "other settings" in sweep(*bindings, "Agent.gamma = 0.5", flags=flags, status=2).err
    assert queue() == first

    slurm("scontrol", "hold", first[0])
    obstacles = {run.entry.job_id: run.entry.obstacle for run in status.of_folder(sweep.base_dir)}
    assert "is held" in obstacles[first[0]]

    slurm("scancel", first[1])
    assert "its Slurm job ended early" in sweep(flags=["--status"]).out
    sweep(*bindings, "sweep.seeds = [0, 1, 2, 3, 4]", flags=flags)
    assert len(queue()) == 5
    assert set(first) - set(queue()) == {first[1]}


def test_python_submits_too(tmp_path):
    asked = {"executor": "slurm", "partition": "closed", "time_minutes": 90}
    runs = coherl.sweep(tmp_path, gin_files=FIXTURES / "sweep" / "lab.gin", **asked)
    assert (list(runs.state), queue("%P %l")) == (["queued"], ["closed 1:30:00"])


def test_a_pack_gets_its_cores_and_memory_and_the_users_variables_count(sweep, monkeypatch):
    given = {"PARTITION": "closed", "TIMELIMIT": "2:00:00", "GRES": "gpu:1", "JOB_NAME": "mine"}
    for name, value in given.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    assert sweep(flags=SLURM).out == "1 run: 1 queued\n"
    # Five runs would take six cores, which the node lacks.
    flags = [*SLURM, "--pack", 5, "--time_minutes", 5]
    sweep("sweep.seeds = [1, 2, 3, 4, 5]", flags=flags)
    assert queue("%P %C %m %l %b") == [
        "closed 2 5G 2:00:00 gres:gpu:1",
        "closed 3 7G 5:00 gres:gpu:1",
    ]


def test_a_refused_submission_is_explained_and_leaves_the_runs_waiting(sweep, tmp_path):
    refusal = sweep("sweep.seeds = [0, 1]", flags=[*SLURM, "--partition", "absent"], status=2).err
    assert "Invalid partition" in refusal
    assert sweep.states() == [("waiting", 0)] * 2
    sweep.base_dir = tmp_path / "100%j"
    assert "Rename --base_dir" in sweep(flags=SLURM, status=2).err


def test_a_failed_run_stops_no_other_and_text_stays_text(sweep, tmp_path, monkeypatch):
    (tmp_path / "safetensors.py").write_text(
        "raise SystemExit('imported from the working directory')"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")  # as some clusters do for all users
    sweep.base_dir = tmp_path / "my 'runs' \"$HOME\"; #5%s"
    summary = sweep(
        f"lab.Noted.note = {AWKWARD!r}",
        "sweep.Environment.game = ['lab:Broken-v0', 'CartPole-v1']",
        flags=[*SLURM, "--wait"],
        status=1,
    ).out
    bad, good = sweep.status()
    assert (
        f"{bad['name']} failed: RuntimeError: this game is broken\n  Log: {bad['log']}" in summary
    )
    assert "Traceback" in (sweep.base_dir / bad["name"] / "train.log").read_text()
    assert good["state"] == "finished"
    assert ast.literal_eval(sweep.settings(good["name"])["lab.Noted.note"]) == AWKWARD


def test_a_run_that_is_timed_out_preempted_and_killed_equals_an_unbroken_one(
    sweep, hold, tmp_path, request
):
    flags = [*SLURM, "--iterations", 5, "--alpha", 0.5, "--time_minutes", 60]
    sweep(flags=flags)
    sweep.until([("running", 1)])
    (job,) = job_ids(sweep)

    # The limit is now within the two minutes of warning. Slurm looks at limits every 30 seconds.
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    sweep.until([("queued", 1)])
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    sweep(flags=flags)
    assert queue() == [job]
    sweep.until([("running", 2)])

    slurm("sbatch", "--partition=urgent", "--cpus-per-task=3", "--output=/dev/null", "--wrap=true")
    sweep.until([("running", 3)])
    assert "Restarts=2" in slurm("scontrol", "show", "job", job)

    slurm("scancel", "--signal=KILL", job)
    sweep.until([("failed", 3)])
    assert os.path.exists(sweep.status()[0]["log"])
    hold.unlink()
    assert sweep(flags=[*flags, "--wait"]).out == "1 run: 1 finished\n"

    broken = sweep.base_dir / sweep.status()[0]["name"]
    assert (broken / "train.log").read_text().count("Resuming") == 3
    request.getfixturevalue("started")
    sweep.base_dir = tmp_path / "unbroken"
    sweep(flags=["--iterations", 5, "--alpha", 0.5])
    assert metrics(broken) == metrics(sweep.base_dir / broken.name)
    assert same_arrays(broken, sweep.base_dir / broken.name)


def test_a_pack_is_one_job_and_waits_for_room_in_a_full_queue(sweep):
    def filled():
        slurm("sbatch", "--hold", "--output=/dev/null", "--wrap=true")
        return len(slurm("squeue", "--array", "--noheader", "--states=all").splitlines())

    while filled() < 28:
        pass
    fillers = queue()
    seeds, flags = "sweep.seeds = [0, 1, 2]", [*SLURM, "--pack", 2]
    assert "no room" in sweep(seeds, flags=flags, status=1).err
    assert [state for state, _ in sweep.states()][1:] == ["waiting"] * 2

    slurm("scancel", *fillers)  # they count until Slurm forgets them, seconds later
    output = sweep(seeds, flags=[*flags, "--wait"])
    assert output.out == "3 runs: 3 finished\n"
    assert output.err.count("Submitted") == output.err.count("Submitted 2 runs") == 1
    assert len(list((sweep.base_dir / ".slurm").glob("*.log"))) == 2
