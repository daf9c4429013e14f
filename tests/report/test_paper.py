"""What goes into a paper: the figures' size and type, the groups' names and pens, the baseline, and final.tex."""

import itertools
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from coherl import games
from coherl.drawing import canvas
from coherl.report import analysis, figures, finding, groups

ALPHAS = (0, 1e-05, 0.0001, 0.001, 0.01, 0.1, 0.3, 0.5)
GAMES = ("MontezumaRevenge", "JourneyEscape", "SpaceInvaders", *sorted(games.names())[:4])


def sweep(make_run, alphas=ALPHAS[:2], names=("Pong", "Boxing")):
    rng = np.random.default_rng(0)
    for game, alpha, seed in itertools.product(names, alphas, (0, 1)):
        returns, losses = (rng.random((2, 12)) * [[-30_000], [0.0004]]).tolist()
        make_run(
            f"{game}{alpha}-{seed}",
            game,
            alpha=alpha,
            seed=seed,
            eval_return=returns,
            td_loss=losses,
        )


def drawn_texts(figure, monkeypatch):
    """Each text that matplotlib really draws, with its box in pixels."""
    found, draw = [], Text.draw

    def note(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text():
            found.append((text, text.get_window_extent(renderer)))

    with monkeypatch.context() as patch:
        patch.setattr(Text, "draw", note)
        FigureCanvasAgg(figure).draw()
    return found


@pytest.mark.parametrize(
    ("width", "alphas", "names"), [(3.25, ALPHAS, GAMES), (5.5, ALPHAS[:2], GAMES[:1])]
)
def test_text_is_legible_inside_the_figure_and_covers_nothing(
    make_run, runs, monkeypatch, width, alphas, names
):
    sweep(make_run, alphas, names)
    long_name = "A method with a name that is far too long for one line of a narrow column's legend"
    chosen = [
        (f"alpha = {alpha:g}", f"{long_name} {alpha}"[-95 if alpha == 0 else -12 :].strip())
        for alpha in alphas
    ]
    result = analysis.analyse(groups.form(finding.find([runs]).runs, chosen=chosen))
    for name, draw in figures.all_of(result).items():
        with canvas.report_style(width):
            if name.endswith("rank") or not (figure := draw()):
                continue
            texts = drawn_texts(figure, monkeypatch)
        assert figure.get_figwidth() == width
        assert min(text.get_fontsize() for text, _ in texts) >= 7
        assert {panel.get_title("left").replace("\n", "") for panel in figure.axes} <= {"", *names}
        for text, box in texts:
            assert figure.bbox.count_contains(box.corners()) == 4, (name, text)
            assert not box.count_overlaps([panel.bbox for panel in figure.axes]), (name, text)
            assert box.count_overlaps([other for _, other in texts]) == 1, (name, text)


def test_a_pdf_has_the_width_and_embeds_its_font(make_run, coherl, runs, monkeypatch):
    make_run("a")
    all_of = figures.all_of
    monkeypatch.setattr(figures, "all_of", lambda result: {"overview": all_of(result)["overview"]})
    coherl("report", runs, "--out", runs / "r.html", "--width_inches", 3.25)
    pdf = (runs / "r_files" / "overview.pdf").read_bytes()
    assert re.search(rb"/MediaBox \[ 0 0 234 ", pdf)
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf


def test_groups_are_chosen_ordered_named_and_keep_their_pens(make_run, report):
    sweep(make_run, ALPHAS[:3])
    chosen = ["--group", "alpha=0.0001", "Ours", "--group", "alpha = 0"]
    made = report(*chosen, only=["overview", "games_return", "alpha", "final", "profiles"])
    assert made.labels == ["Ours", "alpha = 0"]
    looks = {}
    for figure in made.figures.values():
        for legend in figure.legends:
            for text, line in zip(legend.texts, legend.legend_handles, strict=True):
                look = line.get_color(), line.get_linestyle(), line.get_marker()
                assert looks.setdefault(text.get_text(), look) == look
    assert looks.keys() == set(made.labels)
    assert made.figures["final"].axes[0].lines[1].get_marker() == looks["Ours"][2]
    in_grey = {(canvas.pen(index)["linestyle"], canvas.pen(index)["marker"]) for index in range(8)}
    assert [len(set(each)) for each in zip(*in_grey, strict=True)] == [8, 8]


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_tie_for_the_baseline_does_not_depend_on_names(make_run, report, names):
    for game, (name, peak) in itertools.product(("X", "Y"), zip(names, (2, 6), strict=True)):
        make_run(f"{game}{name}", game, settings={"Agent.note": repr(name)}, eval_return=peak)
    made = report()
    assert [row["return_at_1"] for row in made.table("normalization")] == ["4", "4"]
    assert "--baseline names one" in made.text

    made = report("--baseline", f"note = {names[1]}")
    assert [row["return_at_1"] for row in made.table("normalization")] == ["6", "6"]
    assert [(r["over"], r["probability"]) for r in made.table("improvement")] == [
        (f"note = {names[1]}", "0")
    ]
    assert "--baseline names one" not in made.text


def test_a_part_that_a_group_lacks_is_not_in_its_label(make_run, report):
    plain = {"Agent.activation": "None", "Agent.hooks": "()"}
    for name, own in enumerate(
        [{}, {"Agent.activation": "@LayerNorm()"}, {"Agent.hooks": "(@ReDo(),)"}]
    ):
        make_run(f"{name}", settings=plain | own)
    assert sorted(report().labels) == ["IQN", "activation = LayerNorm", "hooks = ReDo"]


def test_the_latex_table_has_each_games_mean_and_the_aggregate(make_run, report):
    for game, seed in itertools.product(("Pong", "Boxing"), (0, 1)):
        make_run(f"{game}{seed}", game, seed=seed, eval_return=[-20.0, 2000.0][seed])
    make_run("one", alpha=0.1, eval_return=14.6)
    lines = (report().folder / "final.tex").read_text().splitlines()
    assert lines[-6:-2] == [
        r"{Boxing} & 990 {\scriptsize [$-$20.0, 2\,000]} & -- \\",
        r"{Pong} & 990 {\scriptsize [$-$20.0, 2\,000]} & 14.6 \\",
        r"\midrule",
        r"IQM score (1 of 2 games) & 28.6 {\scriptsize [0.0198, 57.2]} & 1.00 \\",
    ]


def test_names_stay_text_in_a_real_latex(make_run, report):
    sweep(make_run, ALPHAS[:4], ["[x]_1", "*y"])
    names = [r"\input{x}", "5%&#$", "<a|b>--c", '\N{GREEK SMALL LETTER ALPHA} ~^"`é']
    flags = [
        x
        for a, name in zip(ALPHAS, names, strict=False)
        for x in ("--group", f"alpha = {a:g}", name)
    ]
    folder = report(*flags).folder
    if not all(map(shutil.which, ("pdflatex", "pdftotext"))):
        pytest.skip("needs LaTeX and Poppler")
    if subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).returncode:
        pytest.skip("needs booktabs")
    paper = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{final}\end{document}"
    )
    (folder / "paper.tex").write_text(paper)
    subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=folder, check=True, stdin=subprocess.DEVNULL
    )
    text = subprocess.check_output(["pdftotext", folder / "paper.pdf", "-"], text=True)
    assert all(name in text for name in (*names[:3], "[x]", "*y"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_several_cores_make_the_same_report(make_run, runs, tmp_path):
    sweep(make_run)
    script = f"""
from coherl import cli
from coherl.report import figures, parallel
all_of = figures.all_of
figures.all_of = lambda result: {{name: all_of(result)[name] for name in ("alpha", "profiles")}}
parallel.cores.usable = lambda: [0, 1]
for name, parallel._FROM_RUNS in (("one", 99), ("two", 1)):
    assert not cli.main(["report", {os.fspath(runs)!r}, "--out", name + "/r.html"])
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    one, two = (
        {f.name: f.read_bytes() for f in (tmp_path / name).rglob("*.*")} for name in ("one", "two")
    )
    assert "alpha.pdf" in one
    assert one == two
