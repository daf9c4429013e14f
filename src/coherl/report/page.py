"""The report: one HTML page that runs and loads nothing, and beside it a folder of PDF figures and CSV tables."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

import numpy as np
from matplotlib.figure import Figure

from coherl import __version__
from coherl.drawing import canvas, markup
from coherl.drawing.markup import Html, details, number, table, tag
from coherl.errors import listed, require
from coherl.report import caveats, figures, latex, parallel, stats, tables
from coherl.report.analysis import Analysis
from coherl.report.caveats import counted
from coherl.report.groups import Group
from coherl.report.run import MEASURES
from coherl.support import files, progress
from coherl.support.messages import log

_POOLED = "the interquartile mean (IQM) over games and runs, with 95% intervals where there are several seeds"
# By heading, and then by the name of the figure.
_CAPTIONS = {
    "Over training": {
        "overview": f"Lines are {_POOLED}. Any lighter lines are single runs. d_eff / N is the largest leverage of any "
        "state: the paper ties a low value to generalization.",
    },
    "Final values": {"final": f"Final values: {_POOLED}."},
    "Behind the maximum": {
        "diagnostics": "A maximum is fragile: one unit that fires on one state takes d_eff / N to 1. The quantiles "
        "show the leverage of ordinary states, the ridge value discounts faint directions, and a rare unit fires on "
        f"fewer than ten states. Lines are {_POOLED}.",
    },
    "Other logged values": {"logged": f"--plot chooses others. Lines are {_POOLED}."},
    "Against alpha": {
        "alpha": f"Final values of groups that differ in alpha alone: {_POOLED}.",
        "games_alpha": "Final values in each game: the mean over runs, with a bar from the lowest to the highest.",
    },
    "Profiles and probability of improvement": {
        "profiles": "Performance profiles of the final score, with 95% bands. A higher curve is better.",
        "improvement": "The chance that a run of one group ends better than a run of the other, on a "
        "game drawn from those that both have, with 95% intervals. It does not say by how much.",
    },
}
_DOTS = "Each dot is one run's final values. Percentiles are within a game, and spread slightly."
_PIXELS_PER_INCH = 150  # at most, so that a narrow figure is not blown up


def folder_of(out: Path) -> Path:
    return out.with_name(f"{out.stem}_files")


def require_writable(out: Path) -> None:
    is_html = out.suffix.lower() in (".html", ".htm") and not out.is_dir()
    require(is_html, f"--out {out} must name an HTML file, such as report.html.")
    existing = next(path for path in (folder_of(out), *out.parents) if path.exists())
    is_writable = existing.is_dir() and os.access(existing, os.W_OK)
    require(is_writable, f"{existing} is not a folder that can be written to. Change --out.")


def write(
    analysis: Analysis, notes: list[str], out: Path, width_inches: float = canvas.WIDTH_INCHES
) -> None:
    """Makes everything before it writes anything, so that a failure leaves an earlier report whole."""
    folder, images = folder_of(out), {}
    texts = tables.all_of(analysis) | {"final.tex": latex.final(analysis)}
    # A folder's name need not be UTF-8.
    beside = {name: text.encode(errors="replace") for name, text in texts.items()}
    wanted = dict(reversed(figures.all_of(analysis).items()))  # the slowest first
    jobs = [functools.partial(_saved, draw, width_inches) for draw in wanted.values()]
    with progress.track("Drawing", len(jobs), "figures") as advance:
        for saved, name in zip(parallel.results_of(jobs, len(analysis.runs)), wanted, strict=True):
            if saved:
                images[name], beside[f"{name}.pdf"] = saved
            advance(1)
    text = render(
        analysis, notes, dict(reversed(images.items())), folder.name, beside, width_inches
    )

    folder.mkdir(parents=True, exist_ok=True)
    for name, content in beside.items():
        files.write_atomic(folder / name, content)
    _remove_outdated(
        out, [path for path in sorted(folder.glob("*.pdf")) if _is_undrawn(path.stem, images)]
    )
    files.write_atomic(out, text.encode(errors="replace"))


def _saved(draw: Callable[[], Figure | None], width_inches: float) -> tuple[bytes, bytes] | None:
    with canvas.report_style(width_inches):
        return canvas.saved(figure) if (figure := draw()) else None


def _is_undrawn(name: str, images: dict[str, bytes]) -> bool:
    is_ours = name.startswith(("correlation_", "games_")) or any(
        name in c for c in _CAPTIONS.values()
    )
    return is_ours and name not in images


def _remove_outdated(out: Path, undrawn: list[Path]) -> None:
    """An earlier report's figure must not pass for one of these runs. It is ours if the earlier page links to it."""
    earlier_page = out.read_bytes() if out.is_file() else b""
    for figure in filter(Path.exists, undrawn):
        if f"/{figure.name}".encode() in earlier_page:
            figure.unlink()
        else:
            log.warning(f"{figure} is not part of this report, and was left as it is.")


def render(
    analysis: Analysis,
    notes: list[str],
    images: dict[str, bytes],
    folder: str,
    files: Iterable[str],
    width_inches: float,
) -> str:
    """`images` are PNGs by the name of their figure; `files` lie in `folder`, beside the page."""

    def link(file: str) -> Html:
        return tag("a", file, href=quote(os.fsencode(f"./{folder}/{file}")))

    def figure(name: str, caption: str) -> Html:
        below = tag("figcaption", caption, " ", link(f"{name}.pdf"))
        width = f"max-width:{round(width_inches * _PIXELS_PER_INCH)}px"
        picture = tag("div", markup.image(images[name], caption), style=width)
        return tag("figure", picture, below, id=name)

    sections = {
        heading: [figure(name, text) for name, text in captions.items() if name in images]
        for heading, captions in _CAPTIONS.items()
    }
    sections["Final values"][:0] = _final_values(analysis)
    dots = [figure(name, _DOTS) for name in images if name.startswith("correlation_")]
    sections["Correlations"] = [*_correlations(analysis), *dots]
    sections["By game"] = [
        figure(name, "Each game's mean, with single runs lighter.")
        for name in images
        if name.startswith("games_") and name != "games_alpha"
    ]
    sections["Runs and settings"] = [*_settings(analysis), _runs(analysis)]
    warnings = [markup.banner(text)] if (text := caveats.demonstration(analysis)) else []
    if notes:
        items = tag("ul", (tag("li", note) for note in notes))
        warnings.append(tag("aside", tag("b", "Read with care"), items, class_="caveats"))
    links = Html(", ".join(link(name) for name in files if not name.endswith(".pdf")))
    sources = (
        f"Made by coherl {__version__}. Effective dimension follows Le Lan et al. 2022, and the statistics Agarwal "
        f"et al. 2021, with {stats.RESAMPLES:,} resamples. Published curves are Dopamine's (Castro et al. 2018)."
    )
    footer = [tag("p", f"The numbers are in {folder}: ", links, "."), tag("p", sources)]
    return markup.page(_title(analysis), _summary(analysis), warnings, sections, footer)


def _title(analysis: Analysis) -> str:
    ours = [group for group in analysis.groups if group.settings]
    agents = dict.fromkeys(group.agent for group in ours)
    modes = " and ".join(sorted({group.runs[0].mode for group in ours})).capitalize()
    games = listed(analysis.games, most=3)
    return f"{modes} {listed(agents)} on {games}" if ours else f"Dopamine on {games}"


def _summary(analysis: Analysis) -> str:
    sizes = sorted({f"{run.probe_states:,}" for run in analysis.runs if run.probe_states})
    text = f"{counted(len(analysis.runs), 'run')} in {counted(len(analysis.groups), 'group')}."
    if sizes:
        text += f" The probe measures the last hidden layer on N = {' or '.join(sizes)} states."
    if analysis.scale.anchors and analysis.scale.is_relative:
        peak = "peak" if len(analysis.scale.baselines) == 1 else "average peak"
        text += f" In each game, a score of 1 is the {peak} of the mean return of {caveats.baseline(analysis)}."
    elif analysis.scale.anchors:
        text += " A score of 0 is random play's return, and 1 the human tester's."
    return text


def _final_values(analysis: Analysis) -> Iterator[Html]:
    first, last = analysis.window[0], analysis.window[-1]
    when = f"At iteration {last}" if first == last else f"Means of iterations {first} to {last}"
    yield tag("p", f"{when}: {_POOLED}.")
    wanted = (analysis.outcome, "score", *MEASURES, "leverage_p99")
    shown = {metric: iqms for metric in wanted if (iqms := analysis.final_iqms.get(metric))}
    rows = []
    for group in analysis.groups:
        seeds = Counter(run.game for run in group.runs if run.iterations > last).values() or [0]
        span = f"{min(seeds)} to {max(seeds)}" if max(seeds) > min(seeds) else f"{min(seeds)}"
        values = [_interval(i[group].estimate) if group in i else "none" for i in shown.values()]
        rows.append([_name(analysis, group), span, *values])
    yield table(["Group", "Seeds", *(figures.title(analysis, metric) for metric in shown)], rows)


def _correlations(analysis: Analysis) -> Iterator[Html]:
    found = analysis.correlations.values()
    if not found:
        return
    yield tag(
        "p",
        "The paper finds that higher scores go with a lower effective dimension: a negative correlation. Spearman's "
        f"needs {stats.MIN_CORRELATED_RUNS} runs of a game that differ, and its 95% interval several seeds of each.",
    )
    rows = [[game, *(_interval(c.by_game.get(game)) for c in found)] for game in analysis.games]
    if len(analysis.games) > 1:
        rows[:0] = [
            ["Mean over games", *(_interval(each.within_games) for each in found)],
            ["All games pooled, which is confounded by game", *(number(c.pooled) for c in found)],
        ]
    titles = ((figures.title(analysis, name) for name in pair) for pair in analysis.correlations)
    header = ["Final values", *(f"{y} against {x}" for x, y in titles)]
    yield details("Rank correlations", table(header, rows), is_open=len(rows) <= 12)


def _settings(analysis: Analysis) -> Iterator[Html]:
    ours = [group for group in analysis.groups if group.settings]
    if not ours:
        return
    shared = dict(sorted(set.intersection(*(set(group.settings.items()) for group in ours))))
    rows = []
    for group in ours:
        told = shared.keys() | (group.preset.values if group.preset else ())
        own = {name: text for name, text in group.settings.items() if name not in told}
        texts = ("; ".join(map(" = ".join, each.items())) for each in (group.departures, own))
        rows.append([_name(analysis, group), group.agent, *texts])
    header = ["Group", "Nearest preset", "Departures from it", "Other settings of its own"]
    yield details("Settings by group", table(header, rows))
    yield details("Settings that all groups share", table(["Setting", "Value"], shared.items()))


def _runs(analysis: Analysis) -> Html:
    metrics = (analysis.outcome, "score", *figures.HEADLINE)
    rows = []
    for group in analysis.groups:
        for row, run in enumerate(group.runs):
            finals = (number(analysis.finals[metric][group][row]) for metric in metrics)
            about = (run.game, run.seed or "", str(run.iterations), run.status)
            rows.append([run.name, _name(analysis, group), *about, *finals])
    titles = (figures.title(analysis, metric) for metric in metrics)
    header = ["Run", "Group", "Game", "Seed", "Iterations", "Status", *titles]
    return details(f"All {counted(len(rows), 'run')}", table(header, rows), is_open=len(rows) <= 12)


def _interval(estimate: stats.Estimate | None) -> str:
    if estimate is None or np.isnan(estimate.value):
        return "none"
    value, low, high = map(number, estimate)
    return tag("span", value, [" ", tag("small", f"({low} to {high})")] if low else [])


def _name(analysis: Analysis, group: Group) -> Html:
    colour = canvas.pen(analysis.groups.index(group))["color"]
    return tag("span", tag("span", class_="swatch", style=f"background:{colour}"), group.label)
