"""The page, and the probe of an agent on a dataset."""

import base64
import io
import json
import re

import jax
import numpy as np
import pytest
from PIL import Image

from coherl import probe, replay
from coherl.agents import core
from coherl.batch import Spec
from coherl.cli import main
from coherl.data import store
from coherl.data.rows import CUT, TERMINAL, Columns, Rows
from coherl.probe import matrix
from coherl.report import probe_page
from coherl.training import probing, saved
from coherl.training.trained import Run

from support import TINY, metrics

pytestmark = pytest.mark.filterwarnings("error", "ignore::coherl.probe.ProbeWarning")


def images(page):
    return [
        np.array(Image.open(io.BytesIO(base64.b64decode(data))))
        for data in re.findall(r'base64,([^"]+)', page)
    ]


def test_the_page_of_a_file(coherl, tmp_path):
    features = np.random.default_rng(0).normal(size=(600, 8))
    features[:, 3] = np.arange(600) == 555
    path, out = tmp_path / "<b>&é.npy", tmp_path / "new" / "page.html"
    np.save(path, features)
    assert (
        json.loads(coherl("probe", path, "--out", out, "--states", 590, "--json").out)["states"]
        == 590
    )
    page = out.read_text()
    assert "<h1>Effective dimension of &lt;b&gt;&amp;é.npy</h1>" in page
    assert "unit 3 fires on 1 of 590 states, and alone gives state 555" in page
    assert "</tr><tr><td>555</td><td>1.00</td>" in page  # the row in the file, not in the sample
    assert "Roy and Vetterli 2007" in page
    assert len(images(page)) == 1
    assert not re.search(r"<script|https?:", page)


@pytest.mark.parametrize(
    "features", [np.zeros((5, 2)), np.ones((1, 1)), np.eye(40)[:, :1] * 1e-200]
)
def test_degenerate_features_get_a_page(coherl, tmp_path, features):
    np.save(tmp_path / "x.npy", features)
    coherl("probe", tmp_path / "x.npy", "--out", tmp_path / "x.html")
    assert len(images((tmp_path / "x.html").read_text())) == features.any()


def test_the_figures_show_the_numbers():
    features = np.random.default_rng(0).normal(size=(400, 4)) * [1, 1e-2, 1e-4, 1e-7]
    whole, result = matrix.of(features), probe.effective_dimension(features)
    histogram, spectrum, cutoffs, sizes = probe_page.draw(whole, result).axes
    assert sum(bar.get_height() for bar in histogram.patches) == 400
    assert spectrum.lines[0].get_ydata() == pytest.approx([1, 1e-2, 1e-4, 1e-7], rel=0.2)
    edges, steps = cutoffs.lines[0].get_data()
    assert cutoffs.lines[0].get_drawstyle() == "steps-post"
    for cutoff in (0.1, 1e-3, 1e-5, 1e-9):
        assert steps[edges > cutoff][-1] == pytest.approx(
            probe.effective_dimension(features, cutoff=cutoff).d_eff
        )
    assert sizes.lines[1].get_xydata()[-1] == pytest.approx([400, result.d_eff])


def test_states_of_other_environments_are_shown():
    board = np.zeros((3, 3, 4, 1), bool)
    board[0, 0, 0] = board[2, 1, 1] = True
    (picture,) = images(probe_page._state(board))
    assert (picture[0, 0].tolist(), picture[2, 1].tolist()) == (
        [0x00, 0x72, 0xB2],
        [0xD5, 0x5E, 0x00],
    )
    assert picture.any(axis=-1).sum() == 2
    assert probe_page._state(np.array([[0.5], [-2.0]])) == "<code>0.5, -2</code>"


@pytest.fixture(scope="module")
def run(breakout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probed") / "run"
    flags = ["--agent", "dqn", *TINY, "--iterations", "1", "--steps", "2", "--probe_states", "300"]
    assert main(["train", "--base_dir", str(folder), "--data", str(breakout), *flags]) == 0
    return folder


def features_of(trained, states):
    return np.float64(Run(trained).features(states))


@pytest.mark.filterwarnings("default")
def test_the_page_of_a_run_shows_the_frames_of_highest_leverage(coherl, run, breakout, tmp_path):
    coherl("probe", run, "--out", tmp_path / "page.html")
    data = replay.load(breakout)
    states = data.states(probing.choose(data, 300, 16).rows)
    result = probe.effective_dimension(features_of(saved.open_run(run), states))
    strip = images((tmp_path / "page.html").read_text())[2][..., 0]  # after the two figures
    shown = np.stack([strip[:, 85 * age :][:, :84] for age in range(4)], axis=-1)
    assert result.leverage[(states == shown).all(axis=(1, 2, 3))].max() == pytest.approx(
        result.leverage.max(), 1e-4
    )
    logged = metrics(run)[0]
    for name in ("srank", "feature_rank", "effective_rank", "dormant_fraction", "feature_norm"):
        assert logged[name] == pytest.approx(getattr(result, name), rel=1e-4)
    assert logged["feature_dot"] > 0
    assert "goes with a file" in coherl("probe", run, "--key", "a", status=2).err


@pytest.mark.filterwarnings("default")
def test_the_dot_product_pairs_only_true_successors(run, breakout):
    trained, data = saved.open_run(run), replay.load(breakout)
    chosen = probing.choose(data, 10**6, 16)
    pairs = [
        (batch.state[real], batch.next_state[real])
        for batch in data.transitions()
        for real in [batch.discount > 0]
    ]
    now, later = (features_of(trained, np.concatenate(part)) for part in zip(*pairs, strict=True))
    assert len(now) < len(chosen.rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probing, "_PAIRS", 10**6)
        result = chosen.examine(trained.settings.agent, trained.spec, trained.params, 1e-5).result
    assert result.feature_dot == pytest.approx((now * later).sum(axis=1).mean(), rel=1e-6)
    assert result.feature_dot != pytest.approx((now * now).sum(axis=1).mean(), rel=1e-5)


def test_training_warns_once_and_has_no_dot_product_without_successors(
    run, tmp_path, monkeypatch, capsys
):
    frames = np.float32(np.random.default_rng(0).normal(size=(200, 16)))
    frames[1:, 0] = 0
    flags, spec = np.resize(np.uint8([CUT, TERMINAL]), 200), Spec(2, (16,), "float32", 1)
    with store.Writer(tmp_path, spec, None) as writer:
        writer.append(Rows(frames, Columns(np.zeros(200), np.zeros(200), flags)))
        writer.commit({})

    def states_as_features(agent, spec, names, params, states):
        features = {"features": states[..., 0]}
        return core.View(None, None, features, jax.tree.map(np.abs, features))

    monkeypatch.setattr(core, "view", states_as_features)
    trained, chosen = saved.open_run(run), probing.choose(replay.load(tmp_path), 200, 16)
    for _ in range(2):
        summary = chosen.measure(trained.settings.agent, trained.spec, None, trained.settings.probe)
        assert (summary["rare_unit_sets_max"], summary["feature_dot"]) == (1, None)
    assert capsys.readouterr().err.count("unit 0 fires on 1 of 200") == 1
