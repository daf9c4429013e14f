"""A sweep counts and pools only what it should, and says what it will cost."""

import json
import shutil

import pytest

from coherl.learners import replays
from coherl.sweeps import local, status, worker
from coherl.sweeps.jobs import Job


def record_play(coherl, folder, seed):
    shutil.rmtree(folder, ignore_errors=True)
    coherl("collect", "--game", "CartPole-v1", "--steps", 100, "--seed", seed, "--out", folder)


def test_other_data_at_the_same_path_is_not_pooled(coherl, sweep, started, tmp_path):
    flags = ["--data", tmp_path / "data", "--game", "CartPole-v1", "--steps", 3]
    record_play(coherl, tmp_path / "data", seed=0)
    sweep(flags=flags)
    record_play(coherl, tmp_path / "data", seed=1)
    for seeds in ("[0, 1]", "[1]"):
        assert "now holds other data" in sweep(f"sweep.seeds = {seeds}", flags=flags, status=2).err
    (tmp_path / "link").symlink_to(tmp_path / "data")
    for spelling in ("link", "runs/../data"):
        respelled = ["--data", tmp_path / spelling, *flags[2:], "--seed", 1]
        assert "now holds other data" in sweep(flags=respelled, status=2).err
    record_play(coherl, tmp_path / "data", seed=0)  # new files with the first content
    sweep("sweep.seeds = [0, 1]", flags=flags)
    assert len(started) == 2


def test_a_seed_on_data_at_another_path_draws_a_warning(coherl, sweep, started, tmp_path):
    def notices(data, seed):
        flags = ["--data", tmp_path / data, "--game", "CartPole-v1", "--steps", 3, "--seed", seed]
        return sweep(flags=flags).err

    record_play(coherl, tmp_path / "data", seed=0)
    record_play(coherl, tmp_path / "other", seed=1)
    assert "another path" not in notices("data", 0) + notices("data", 1)
    assert "also holds 2 runs on data at another path" in notices("other", 2)
    assert len(started) == 3


def test_the_status_names_idle_flags_and_damaged_metrics(sweep, started):
    sweep()
    assert "--seed has no effect" in sweep(flags=["--status", "--seed", 1]).err
    with (sweep.base_dir / started[0] / "metrics.jsonl").open("a") as metrics:
        metrics.write("null\n")
    assert "metrics.jsonl is damaged" in sweep(flags=["--status"]).out
    sweep()
    assert sweep.states() == [("finished", 2)]


def test_a_waiting_run_does_not_start_on_data_that_was_replaced(
    coherl, sweep, tmp_path, monkeypatch
):
    def run(due, _):
        for seed, (found,) in enumerate(due, 1):
            worker.train([found.job])
            record_play(coherl, tmp_path / "data", seed)

    record_play(coherl, tmp_path / "data", seed=0)
    monkeypatch.setattr(local, "run", run)
    flags = ["--data", tmp_path / "data", "--game", "CartPole-v1", "--steps", 3]
    assert (
        "has changed since the sweep checked"
        in sweep("sweep.seeds = [0, 1]", flags=flags, status=1).out
    )
    assert sweep.states() == [("finished", 2), ("failed", 0)]


def test_a_run_that_is_deleted_while_it_trains_stays_deleted(sweep, started, monkeypatch):
    update = replays.update

    def deleting(*arguments):
        shutil.rmtree(sweep.base_dir / started[0], ignore_errors=True)
        return update(*arguments)

    monkeypatch.setattr(replays, "update", deleting)
    sweep("sweep.seeds = [0, 1]", flags=["--pack", 2], status=1)
    assert [run["name"] for run in sweep.status()] == started[1:]
    assert sweep.states() == [("finished", 2)]
    assert not (sweep.base_dir / started[0]).exists()


def test_damaged_runs_do_not_fail_their_pack(sweep, started):
    bindings, flags = ("sweep.seeds = [0, 1, 2, 3]", "Online.log_experience = True"), ["--pack", 4]
    sweep(*bindings, flags=[*flags, "--iterations", 1])
    runs = [sweep.base_dir / name for name in started]
    shutil.rmtree(runs[0] / "experience")
    (runs[1] / "run.json").write_text('{"format_version": 1}')
    record = json.loads((runs[2] / "run.json").read_text())
    (runs[2] / "run.json").write_text(
        json.dumps({name: record[name] for name in record.keys() - {"rom_md5"}})
    )
    sweep(*bindings, flags=flags, status=1)
    assert sweep.states() == [("failed", 1)] * 3 + [("finished", 2)]
    causes = ("experience is missing", "run.json is damaged", "run.json is damaged", "")
    assert all(cause in run["note"] for cause, run in zip(causes, sweep.status(), strict=True))


def test_the_dry_run_foretells_the_disk_and_the_replays_can_be_dropped(sweep, started):
    def used_bytes():
        return sum(path.stat().st_size for path in sweep.base_dir.rglob("*") if path.is_file())

    def foretold_bytes(*more):
        return json.loads(sweep(*bindings, *more, flags=["--dry_run", "--json"]).out)["disk_bytes"]

    bindings = (
        "MlpTorso.width = 256",
        "Online.iteration_steps = 600",
        "Online.replay_frames = 1200",
    )
    bindings += ("Online.warmup_steps = 10_000",)
    assert "Run.keep_final_replay = False drops" in sweep(*bindings, flags=["--dry_run"]).err
    sweep(*bindings)
    assert foretold_bytes() == pytest.approx(used_bytes(), rel=0.1)
    sweep(*bindings, "Run.keep_final_replay = False")
    assert foretold_bytes("Run.keep_final_replay = False") == pytest.approx(used_bytes(), rel=0.15)
    assert len(started) == 1


def test_the_time_left_goes_by_the_measured_rates(tmp_path):
    def progress(lines):
        (tmp_path / "run.json").touch()
        texts = [json.dumps({"iteration": number} | line) for number, line in enumerate(lines)]
        (tmp_path / "metrics.jsonl").write_text("\n".join(texts))
        return Job(tmp_path).progress()

    def run(state, done, unix_times):
        measured = progress([{"unix_time": float(time)} for time in unix_times])
        return status.Status(Job(tmp_path), state, measured._replace(iterations=done), 10)

    requeued = run("running", 4, [0, 600, 90_000, 90_600])
    statuses = [
        requeued,
        run("running", 8, [0, 1800]),
        run("finished", 10, [0, 1200]),
        run("waiting", 0, []),
    ]
    assert [each.seconds_left for each in statuses] == [3600, 3600, 0, None]
    assert (
        status.time_left(statuses)
        == "At the measured rates, 5:20:00 of training remain: 2:40:00 with 2 runs at a time."
    )
    assert "1:00:00" in status.table(statuses)[1]
    assert status.time_left(statuses[2:3]) is status.time_left(statuses[3:]) is None
