import csv
import functools
import html
import json
import re
import types

import pytest

from coherl import upgrade
from coherl.drawing import canvas
from coherl.gin_text import presets, syntax
from coherl.report import figures

_SETTINGS = {
    "Run.alpha": "0.0", "Run.seed": "0", "Agent.regularizer": "@LogSumExp()", "Agent.penalty_scale": "1.0",
    "Offline.data": "'data'", "Offline.percent": "5.0", "Offline.iteration_updates": "6250000",
    "Online.iteration_steps": "250000", "Probe.states": "1000", "Probe.cutoff": "1e-05", "Probe.data": "None",
}  # fmt: skip


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def make_run(runs):
    """Writes a run's folder. A metric is a list with a value per iteration; a number is its value in both of two."""

    def make(
        name,
        game="Pong",
        *,
        alpha=0.0,
        seed=0,
        agent="iqn",
        settings=(),
        record=(),
        planned=None,
        **metrics,
    ):
        metrics = {"eval_return": 1.0, "d_eff": 500.0, "rank": 7, "states": 1000} | metrics
        length = max(
            (len(values) for values in metrics.values() if isinstance(values, list)), default=2
        )
        columns = {
            key: values if isinstance(values, list) else [values] * length
            for key, values in metrics.items()
        }
        own = {
            "Run.alpha": repr(float(alpha)),
            "Run.seed": str(seed),
            "Run.iterations": str(planned or length),
        }
        data = {"fingerprint": f"of {game}"}
        content = {
            "format_version": upgrade.RUN.version,
            "attempts": [],
            "mode": "offline",
            "game": game,
            "dataset": data,
            "probe_dataset": data,
        }
        bound = {key: syntax.to_text(value) for key, value in presets.get(agent).values.items()}
        content |= {"settings": _SETTINGS | bound | own | dict(settings), **dict(record)}
        lines = [
            {"iteration": i} | {key: values[i] for key, values in columns.items()}
            for i in range(length)
        ]
        (runs / name).mkdir(parents=True)
        (runs / name / "run.json").write_text(json.dumps(content))
        (runs / name / "metrics.jsonl").write_text(
            "".join(json.dumps(line) + "\n" for line in lines)
        )
        return runs / name

    return make


@pytest.fixture
def report(coherl, runs, tmp_path, monkeypatch):
    """Runs the command. Figures are built and kept by name: those of `only`, or "all". Each takes a while.

    They are rendered only with `draw`, which takes seconds.
    """

    def run(*arguments, paths=(runs,), only=(), draw=False):
        built, saved, all_of = {}, canvas.saved, figures.all_of

        def chosen(analysis):
            def build(name, draw):
                if figure := draw():
                    built[name] = figure
                return figure

            return {
                name: functools.partial(build, name, draw)
                for name, draw in all_of(analysis).items()
                if only == "all" or name in only
            }

        def keep(figure):
            return saved(figure) if draw else (b"", b"")

        with monkeypatch.context() as patch:
            patch.setattr(canvas, "saved", keep)
            patch.setattr(canvas, "_DOTS_PER_INCH", 30)
            # Embedding TrueType fonts is the slowest step.
            patch.setitem(canvas._STYLE, "pdf.fonttype", 3)
            patch.setattr(figures, "all_of", chosen)
            coherl("report", *paths, "--out", tmp_path / "out" / "report.html", *arguments)
        page, folder = (
            (tmp_path / "out" / "report.html").read_text(),
            tmp_path / "out" / "report_files",
        )

        def table(name, **where):
            with (folder / f"{name}.csv").open(newline="", encoding="utf-8") as file:
                return [row for row in csv.DictReader(file) if where.items() <= row.items()]

        assert all(f'id="{name}"' in page for name in built)
        text = html.unescape(re.sub(r"<[^>]*>", "", page))
        return types.SimpleNamespace(
            page=page, text=text, table=table, folder=folder, figures=built,
            labels=list(dict.fromkeys(row["group"] for row in table("runs"))),
        )  # fmt: skip

    return run
