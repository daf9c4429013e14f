"""What a grid expands to, and what is refused before anything runs."""

import re
import shutil

import pytest

from coherl import config, games
from coherl.errors import UserError
from coherl.sweeps import grid
from coherl.sweeps.cells import Cells

ONLINE = {"Offline.align_rewards": False}  # as training settles it for a run without data
PONG = {"files": [], "flags": ["--game", "Pong"]}


def cells(*bindings, files=(), agent=None):
    return Cells(grid.read(agent, files, bindings), allow_no_data=True).cells


def test_a_dry_run_lists_the_product_and_writes_nothing(sweep):
    bindings = (
        "sweep.agents = ['dqn', 'miqn']",
        "sweep.games = ['ms_pacman']",
        "sweep.alphas = [0, 1e-2]",
    )
    assert sweep(*bindings, files=[], flags=["--dry_run", "--seed", 7]).out.splitlines() == [
        "dqn_MsPacman_alpha=0_seed=7",
        "dqn_MsPacman_alpha=0.01_seed=7",
        "miqn_MsPacman_alpha=0_seed=7",
        "miqn_MsPacman_alpha=0.01_seed=7",
        "4 runs",
    ]
    assert not sweep.base_dir.exists()


def test_names_survive_a_new_value_and_a_new_axis(sweep):
    first = sweep.names("sweep.alphas = [0.1]", **PONG)
    second = sweep.names("sweep.alphas = [0, 0.1]", "sweep.seeds = [0, 1]", **PONG)
    third = sweep.names(
        "sweep.Agent.gamma = [0.9, 0.99]", "sweep.alphas = [0, 0.1]", "sweep.seeds = [0, 1]", **PONG
    )
    assert set(first) < set(second) < set(third)
    assert set(third) - set(second) == {f"{name}_Agent.gamma=0.9" for name in second}


def test_a_flag_or_a_later_binding_narrows_an_axis_and_keeps_the_names(sweep):
    options = {"files": ["alpha_sweep.gin"]}
    whole = sweep.names("sweep.Agent.n_step = [1, 3]", **options)
    narrowed = sweep.names(
        "sweep.Agent.n_step = [1, 3]",
        "agents.Agent.n_step = 1",
        flags=["--game", "pong", "--seed", 3],
        **options,
    )
    assert narrowed == [
        name for name in whole if "Pong" in name and "seed=3_Agent.n_step=1" in name
    ]
    assert len(narrowed) == 4


def test_arms_move_settings_together_on_top_of_the_axes():
    arms = "{'Run.alpha': 0}, {'Agent.regularizer': @Leverage()}, {'Run.alpha': %A, 'agents.Agent.penalty_scale': 2}"
    bindings = (
        "A = 0.5",
        "Agent.penalty_scale = 3",
        f"sweep.arms = [{arms}]",
        "sweep.alphas = [0.1, 0.2]",
    )
    found = cells(*bindings, files=["cartpole.gin"])
    names = ("Run.alpha", "Agent.regularizer", "Agent.penalty_scale")
    assert [[cell.bindings[name] for name in names] for cell in found] == [
        ["0.0", "@LogSumExp()", "3.0"], ["0.1", "@Leverage()", "3.0"], ["0.2", "@Leverage()", "3.0"],
        ["0.5", "@LogSumExp()", "2.0"],
    ]  # fmt: skip
    assert [cell.name.partition("-v1_")[2] for cell in found[::3]] == [
        "alpha=0_seed=0", "alpha=0.5_seed=0_Agent.penalty_scale=2"
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["sweep.arms = []"], "must be a list of dicts"),
        (["sweep.arms = [{'alpha': 0.1}]"], "must be a list of dicts"),
        (["sweep.arms = [{'Run.alpah': 0.1}]"], "Did you mean Run.alpha?"),
        (["sweep.arms = [{'Environment.game': 'Pong'}]"], "an arm cannot set Environment.game"),
        (["sweep.arms = [{}, {'Leverage.power': 8}]"], "no run uses Leverage.power"),
        (["sweep.arms = [{'Run.alpha': 0.1}]", "Run.alpha = 0"], "comes after sweep.arms"),
    ],
)
def test_mistaken_arms_are_refused(bindings, message):
    with pytest.raises(UserError, match=message):
        cells(*bindings, files=["cartpole.gin"])


def test_each_cell_is_what_train_would_load():
    found = cells(
        "sweep.agents = ['dqn', 'rainbow']", "sweep.Agent.gamma = [0.5]", files=["cartpole.gin"]
    )
    for cell, agent in zip(found, ["dqn", "rainbow"], strict=True):
        alone = config.load(agent, ["cartpole.gin"], ["Agent.gamma = 0.5"], ONLINE)
        assert cell.bindings == alone.bindings()


@pytest.mark.parametrize(
    ("agent", "binding"),
    [
        ("dqn", "JaxDQNAgent.loss_type = 'mse'"),
        ("rainbow", "JaxRainbowAgent.num_atoms = 11"),
        (None, "create_agent.agent_name = 'jax_rainbow'"),
    ],
)
def test_dopamines_names_mean_what_they_do_in_train(agent, binding):
    bindings = [binding, "Environment.game = 'Pong'", "Agent.torso = @NatureTorso()"]
    (cell,) = cells("sweep.seeds = [3]", *[f"sweep.agents = ['{agent}']"] * bool(agent), *bindings)
    assert cell.bindings == config.load(agent, [], bindings, ONLINE | {"Run.seed": 3}).bindings()


def test_macros_feed_axes_and_can_be_axes():
    found = cells(
        "GAMES = ['Pong', %OTHER]", "OTHER = 'Qbert'", "sweep.games = %GAMES",
        "Quantile.online_samples = %N", "Quantile.target_samples = %N", "sweep.N = [4, 8]",
    )  # fmt: skip
    assert [cell.name for cell in found][1:3] == [
        "iqn_Pong_alpha=0_seed=0_N=8",
        "iqn_Qbert_alpha=0_seed=0_N=4",
    ]
    heads = [cell.config.settings.agent.head for cell in found]
    assert [(head.online_samples, head.target_samples) for head in heads] == [(4, 4), (8, 8)] * 2


def test_cells_with_the_same_settings_run_once(sweep):
    bindings = (
        "sweep.agents = ['dqn', 'iqn']",
        "sweep.Adam.eps = [1, 2]",
        "sweep.alphas = [0, 0.0]",
    )
    assert sweep.names(*bindings, **PONG) == [
        "dqn_Pong_alpha=0_seed=0",  # it has no Adam
        "iqn_Pong_alpha=0_seed=0_Adam.eps=1",
        "iqn_Pong_alpha=0_seed=0_Adam.eps=2",
    ]


def test_an_axis_reaches_the_default_torso():
    found = cells("sweep.games = ['Pong']", "sweep.NatureTorso.width = [64, 512]")
    assert [(cell.name, cell.config.settings.agent.torso.width) for cell in found] == [
        ("iqn_Pong_alpha=0_seed=0_NatureTorso.width=64", 64),
        ("iqn_Pong_alpha=0_seed=0", 512),
    ]


def test_an_axis_reaches_a_subclass(tmp_path):
    (tmp_path / "own_adam.py").write_text("from coherl import agents\nclass Own(agents.Adam): pass")
    (tmp_path / "own.gin").write_text("import own_adam\nAgent.optimizer = @own_adam.Own()")
    found = cells("sweep.games = ['Pong']", "sweep.Adam.eps = [1, 2]", files=[tmp_path / "own.gin"])
    assert [(cell.name[-10:], cell.config.settings.agent.optimizer.eps) for cell in found] == [
        ("Adam.eps=1", 1),
        ("Adam.eps=2", 2),
    ]


def test_a_subclass_of_the_presets_head_is_still_that_agent(tmp_path):
    (tmp_path / "own_head.py").write_text(
        "from coherl import agents\nclass Own(agents.Quantile): pass"
    )
    (tmp_path / "own.gin").write_text("import own_head\nAgent.head = @own_head.Own()")
    found = cells(
        "sweep.games = ['Pong']", "sweep.agents = ['iqn', 'miqn']", files=[tmp_path / "own.gin"]
    )
    assert [cell.bindings["own_head.Own.munchausen"] for cell in found] == ["None", "@Munchausen()"]
    with pytest.raises(UserError, match="runs named dqn would be of another agent"):
        cells("sweep.games = ['Pong']", "sweep.agents = ['dqn']", files=[tmp_path / "own.gin"])


def test_ids_that_differ_in_sticky_actions_never_share_a_folder(sweep):
    both = "sweep.games = ['PongNoFrameskip-v0', 'PongNoFrameskip-v4']"
    assert "Two runs would be named" in sweep(both, files=[], status=2).err


@pytest.mark.parametrize(
    ("bindings", "idle"),
    [
        (["include 'offline.gin'", "sweep.Online.epsilon = [0.1, 0.2]"], ["Online.epsilon"]),
        (["include 'offline.gin'", "Offline.iteration_updates = 9"], []),
        (["Probe.states = 0", "sweep.Probe.cutoff = [0.1, 0.2]"], ["Probe.cutoff"]),
        (["Quantile.kappa = 2", "Categorical.atoms = 3"], ["Categorical.atoms"]),
        (["Agent.penalty_scale = 2"], ["Agent.penalty_scale"]),
        (["Agent.penalty_scale = 2", "sweep.alphas = [0, 0.1]"], []),
        (
            ["include 'cartpole.gin'", "Categorical.atoms = %N", "sweep.N = [3, 4]"],
            ["Categorical.atoms", "N"],
        ),
        (
            ["sweep.Agent.n_step = [1, 2]", "sweep.arms = [{'Agent.n_step': 5}]"],
            ["the axis of Agent.n_step"],
        ),
    ],
)
def test_a_sweep_says_once_what_none_of_its_runs_uses(capsys, bindings, idle):
    cells(
        "sweep.games = ['Pong']", "sweep.agents = ['dqn', 'iqn']", "sweep.seeds = [0, 1]", *bindings
    )
    assert re.findall("Warning: (.*) has no effect on any run", capsys.readouterr().err) == idle


@pytest.mark.parametrize("agent", config.AGENTS)
def test_a_run_is_named_after_the_agent_that_its_files_make(sweep, agent, breakout):
    flags = ["--game", "Breakout", *(["--data", breakout] if agent in ("bc", "bcq") else [])]
    assert sweep.names(files=[f"{agent}.gin"], flags=flags) == [f"{agent}_Breakout_alpha=0_seed=0"]


def test_any_text_makes_a_distinct_safe_name(sweep):
    notes = ["a b", "a/b", "a;b", "../..", "é", "è", "x" * 300, "y" + "x" * 300]
    names = sweep.names(f"sweep.lab.Noted.note = {notes!r}")
    assert len(set(names)) == len(notes)
    assert all(name.isascii() and len(name) < 120 and not set(name) & set("/ ;") for name in names)


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["sweep.alpha = [0.1]"], "There are sweep.agents, sweep.games, sweep.alphas"),
        (["sweep.seeds = 5"], "must be a list with at least one value"),
        (["sweep.seeds = []"], "at least one value"),
        (["sweep.seeds = %SEEDS"], "%SEEDS is not defined"),
        (["sweep.seeds = [0, 1.5]"], "Run.seed must be a whole number"),
        (["sweep.alphas = [0.1, 2]"], "Run.alpha must lie in [0, 1]"),
        (["sweep.games = ['Pong', 'Brekout']"], "Did you mean Breakout?"),
        (["sweep.agents = ['dqn', 'rainbo']"], "Did you mean rainbow?"),
        (["sweep.agents = [None]"], "takes quoted names"),
        (["sweep.Adam.learning_rat = [1]"], "Did you mean Adam.learning_rate?"),
        (["sweep.RMSProp.decay = [0.9, 0.8]"], "no run uses RMSProp.decay"),
        (
            ["sweep.agents = ['iqn', 'rainbow']", "include 'iqn.gin'"],
            "runs named rainbow would be of another agent",
        ),
        (
            ["sweep.agents = ['miqn']", "include 'iqn.gin'"],
            "Quantile.munchausen overrides the preset",
        ),
        (
            [f"sweep.seeds = {[*range(200)]}", f"sweep.Agent.n_step = {[*range(1, 200)]}"],
            "limited to 20,000",
        ),
        (
            ["sweep.agents = ['iqn', 'dqn']", "JaxImplicitQuantileAgent.kappa = 2"],
            "a setting of another agent",
        ),
        (["Slurm.partiton = 'a'"], "Did you mean partition?"),
        (["Slurm.gpus = -1"], "Slurm.gpus must be at least 0"),
        (["Slurm.cpus = 1.5"], "Slurm.cpus must be a whole number"),
        (["Slurm.partition = 'a\\nb'"], "Slurm.partition must be"),
        (["Slurm.options = ['--job-name=x']"], "Slurm.options must be"),
        (["include 'offline.gin'"], "Give --data"),
    ],
)
def test_a_mistake_anywhere_in_the_grid_stops_it_before_it_starts(sweep, bindings, message):
    assert message in sweep("Environment.game = 'Pong'", *bindings, files=[], status=2).err
    assert not sweep.base_dir.exists()


def test_slurm_must_be_asked_for_and_be_there(sweep, monkeypatch):
    assert "--gpus needs --executor slurm" in sweep(flags=["--gpus", 1], status=2).err
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert "Cannot find sbatch" in sweep(flags=["--executor", "slurm"], status=2).err


def test_train_sends_a_sweep_file_to_sweep(coherl, tmp_path):
    refusal = coherl(
        "train", "--base_dir", tmp_path / "run", "--gin_files", "paper_online.gin", status=2
    )
    assert "Use `coherl sweep`" in refusal.err


@pytest.mark.parametrize(
    ("file", "runs", "alphas", "iterations"),
    [("alpha_sweep.gin", 100, 4, 100), ("paper_offline.gin", 170, 2, 200)],
)
def test_the_offline_files_are_iqn_offline_on_a_grid(sweep, file, runs, alphas, iterations):
    found = cells(files=[file])
    assert len(found) == runs
    assert f"# {runs} runs" in (config.syntax.SHIPPED / file).read_text()
    assert len({cell.bindings["Run.alpha"] for cell in found}) == alphas
    values = {"Offline.data": None, "Environment.game": "Asterix", "Run.alpha": 0}
    values |= {"Offline.align_rewards": True, "Run.iterations": iterations}
    alone = config.load(None, ["iqn_offline.gin"], ["Agent.torso = @NatureTorso()"], values)
    assert found[0].bindings == alone.bindings()
    listed = sweep(files=[file], flags=["--dry_run", "--agent", "rainbow", "--seed", 0])
    assert listed.out.startswith("rainbow_Asterix")
    assert "No data was checked" in listed.err


def test_the_online_file_has_every_agent_on_the_sixty_games():
    found = cells(files=["paper_online.gin"])
    assert len({cell.name for cell in found}) == 1500
    assert {cell.name.rsplit("_", 3)[0] for cell in found} == set(config.presets.NAMES[:5])
    played = {cell.config.settings.environment.game for cell in found}
    assert len(played) == 60
    assert sum(games.human_normalized(game, 0) is not None for game in played) == 55


class TestData:
    @pytest.fixture
    def root(self, tmp_path, breakout):
        shutil.copytree(breakout, tmp_path / "data" / "break_out")
        return tmp_path / "data"

    def refusal(self, sweep, root, *flags):
        message = sweep(files=["alpha_sweep.gin"], flags=["--data", root, *flags], status=2).err
        assert not sweep.base_dir.exists()
        return message

    def test_is_found_by_any_spelling_and_may_be_the_dataset_itself(self, root):
        for data in (root, root / "break_out"):
            (cell,) = cells(
                "sweep.games = ['Breakout']", f"Offline.data = '{data}'", f"Probe.data = '{root}'"
            )
            settings = cell.config.settings
            assert settings.offline.data == settings.probe.data == str(root / "break_out")

    def test_may_be_an_axis_that_a_later_file_requires(self, root, breakout):
        found = cells(
            f"sweep.Offline.data = ['{root}', '{breakout}']",
            "include 'offline.gin'",
            "sweep.games = ['Breakout']",
        )
        assert [cell.config.settings.offline.data for cell in found] == [
            str(root / "break_out"),
            str(breakout),
        ]

    def test_tells_the_game_if_nothing_else_does(self, sweep, root):
        assert sweep.names(files=[], flags=["--data", root / "break_out"]) == [
            "iqn_Breakout_alpha=0_seed=0"
        ]
        shutil.copytree(root / "break_out", root / "Pong")
        refusal = sweep(files=[], flags=["--data", root], status=2).err
        assert "break_out" in refusal
        assert "Pong" in refusal

    @pytest.mark.parametrize("flags", [(), ("--dry_run",)])
    def test_every_missing_game_is_named(self, sweep, root, flags):
        assert "no dataset for Asterix, Pong, Qbert, Seaquest" in self.refusal(sweep, root, *flags)
        assert "absent has no dataset" in self.refusal(sweep, root / "absent", *flags)

    def test_one_dataset_never_serves_several_games(self, sweep, root):
        assert "no dataset for Asterix, Breakout" in self.refusal(sweep, root / "break_out")

    def test_of_another_game_or_twice_there_is_refused(self, sweep, root):
        shutil.copytree(root / "break_out", root / "Pong")
        assert "is from Breakout, not Pong" in self.refusal(sweep, root, "--game", "Pong")
        (root / "Breakout").mkdir()
        assert "both named after Breakout" in self.refusal(sweep, root, "--game", "Breakout")
