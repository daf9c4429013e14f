"""The recipe for data like DQN-Replay, shrunk, and the paper's files on what it makes."""

import json

from coherl import config, replay
from coherl.sweeps import grid, local, worker

from support import SMALL_BATCH, TINY, metrics


def test_the_recipe_logs_50_million_steps_of_every_game_of_the_paper():
    settings = config.load(files=["dqn_replay.gin"]).settings
    assert settings.run.iterations * settings.online.iteration_steps == 50_000_000
    assert settings.agent == config.load("dqn").settings.agent
    ours, papers = (
        [game.value for game in grid.read(files=[file]).axes["Environment.game"]]
        for file in ("dqn_replay_sweep.gin", "paper_offline.gin")
    )
    assert ours == papers


def test_a_sweep_of_logs_serves_as_data_and_as_probe_data(coherl, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "run", lambda due, _: [worker.train([s.job]) for (s,) in due])
    logs, runs = tmp_path / "logs", tmp_path / "runs"
    # Both have six actions, so they share what is compiled.
    games = "--gin_bindings", "sweep.games = ['Pong', 'Qbert']", SMALL_BATCH
    small = (
        "Online.replay_frames = 80",
        "Online.warmup_steps = 76",
        "Environment.max_episode_steps = 20",  # an iteration plays its last episode out
    )
    recipe = "--gin_files", "dqn_replay_sweep.gin", *TINY, "--steps", 40
    coherl("sweep", "--base_dir", logs, *recipe, *games, *small)
    (pong,) = logs.glob("*Pong*")
    assert len(replay.load(pong)) == 80

    paper = (
        "--agent",
        "dqn_adam",
        "--gin_files",
        "paper_offline.gin",
        *TINY,
        "--iterations",
        1,
        "--steps",
        2,
    )
    data = "--data", logs, "--probe_data", logs, "--percent", 100, "--probe_states", 32
    coherl("sweep", "--base_dir", runs, *paper, *data, "--alpha", 0, "--seed", 0, *games)
    for game in ("Pong", "Qbert"):
        (run,), (log,) = runs.glob(f"*{game}*"), logs.glob(f"*{game}*/experience")
        record = json.loads((run / "run.json").read_text())
        assert record["dataset"]["path"] == record["probe_dataset"]["path"] == str(log)
        assert metrics(run)[0]["d_eff"] > 0

    (pong / "metrics.jsonl").write_text("")
    again = "sweep", "--dry_run", "--base_dir", runs, *paper, *data, *games
    assert "has done 0 of 2 iterations" in coherl(*again, status=2).err
    assert "still growing" in coherl("data", "info", pong, status=2).err
    coherl(*again, "Run.allow_missing_shards = True")
    assert "still growing" in coherl("probe", *runs.glob("*Pong*"), "--data", pong).err
