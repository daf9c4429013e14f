"""The report as one HTML page, with no script and nothing loaded from elsewhere."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from urllib.parse import quote

import numpy as np

from coherl import __version__
from coherl.drawing import canvas, markup
from coherl.drawing.markup import Html, details, number, table, tag
from coherl.report import caveats, figures, stats, tables
from coherl.report.analysis import Analysis
from coherl.report.caveats import counted, listed
from coherl.report.groups import Group


def render(
    analysis: Analysis,
    notes: list[str],
    images: dict[str, bytes],
    folder: str,
    files: Iterable[str],
) -> str:
    """`images` are PNGs by the name of their figure; `files` lie in `folder`, beside the page."""
    captions = _captions(analysis)

    def figure(name: str) -> list[Html]:
        if name not in images:
            return []
        caption = tag("figcaption", captions[name], " ", _link(folder, f"{name}.pdf", "PDF"))
        return [tag("figure", markup.image(images[name], captions[name]), caption, id=name)]

    def by_game(metric: str) -> list[Html]:
        shown = figure(f"games_{metric}")
        return shown and [tag("h3", figures.title(analysis, metric)), *shown]

    sections: dict[str, list[Html]] = {
        "Over training": figure("overview"),
        "Final values": [*_final_values(analysis), *figure("final")],
        "Behind the maximum": figure("diagnostics"),
        "Other logged values": figure("logged"),
        "Against alpha": figure("alpha") + figure("games_alpha"),
        "Profiles and probability of improvement": figure("profiles") + figure("improvement"),
        "Score against effective dimension": [
            part
            for metric in analysis.correlations
            for part in (*_claim(analysis, metric), *figure(f"correlation_{metric}"))
        ]
        + list(_correlations(analysis)),
        "By game": by_game("return") + by_game("d_eff_fraction") + by_game("rank"),
        "Runs and settings": [*_settings(analysis), _runs(analysis)],
    }
    warnings = _warnings(caveats.demonstration(analysis), notes)
    return markup.page(
        _title(analysis), _summary(analysis), warnings, sections, _footer(analysis, folder, files)
    )


def _title(analysis: Analysis) -> str:
    ours = [group for group in analysis.groups if group.settings]
    agents = dict.fromkeys(group.agent for group in ours)
    modes = " and ".join(sorted({group.runs[0].mode for group in ours})).capitalize()
    games = listed(analysis.games)
    if len(analysis.games) > 3:
        games = counted(len(analysis.games), "game")
    return f"{modes} {listed(agents)} on {games}" if ours else f"Dopamine on {games}"


def _summary(analysis: Analysis) -> str:
    sizes = sorted({f"{run.probe_states:,}" for run in analysis.runs if run.probe_states})
    text = f"{counted(len(analysis.runs), 'run')} in {counted(len(analysis.groups), 'group')}."
    if sizes:
        text += f" The probe measures the last hidden layer on N = {' or '.join(sizes)} states."
    return text


def _warnings(banner: str | None, notes: list[str]) -> Iterator[Html]:
    if banner:
        yield markup.banner(banner)
    if notes:
        yield tag(
            "aside",
            tag("b", "Read with care"),
            tag("ul", (tag("li", note) for note in notes)),
            class_="caveats",
        )


def _captions(analysis: Analysis) -> dict[str, str]:
    is_single = len(analysis.runs) == len(analysis.groups)
    pooled = "runs" if len(analysis.games) == 1 else "games and runs"
    iqm = f"the interquartile mean (IQM) over {pooled}"
    lines = f"Lines are {iqm}, and bands are 95% stratified bootstrap intervals where there are several seeds."
    if len(analysis.games) == 1 and is_single:
        lines = "Each line is one run."
    elif len(analysis.games) == 1:
        lines += " Single runs are in a lighter colour."
    returns = figures.title(analysis, "return").lower()
    score = f" The score is the {returns}, scaled so that random play has 0 and the human tester 1."
    if reference := analysis.scale.reference:
        score = f" The score is the {returns}, scaled so that the mean of “{reference.label}” peaks at 1 in each game."
    dimension = " d_eff / N is the largest leverage of any state: the paper ties a low value to generalization."
    dots = "Each dot is one run's final values."
    if len(analysis.games) > 1:
        dots += " The left panel compares runs within a game, with dots spread slightly; pooling games confounds them."
    by_game = "The mean over runs, with single runs in a lighter colour."
    overview = lines
    if analysis.curves["score"] and len(analysis.games) > 1:
        overview += score
    if analysis.curves["rank"]:
        overview += dimension
    return {
        "overview": overview,
        "final": "Final values"
        + ("." if is_single else f": {iqm}, with 95% intervals where there are several seeds."),
        "diagnostics": "A maximum is fragile: one unit that fires on one state takes d_eff / N to 1. The quantiles "
        "show the leverage of ordinary states, the ridge value discounts faint directions, and a rare unit fires on "
        f"fewer than ten states. {lines}",
        "logged": f"Values from metrics.jsonl, as they were logged. --plot chooses others. {lines}",
        "alpha": "Final values of groups that differ in alpha alone"
        + ("." if is_single else f": {iqm}, with 95% intervals where there are several seeds."),
        "games_alpha": f"Final {returns} in each game: the mean over runs, with a bar from the lowest to the highest.",
        "profiles": "Performance profiles of the final score, with 95% bands. A higher curve is better.",
        "improvement": f"The chance that a run of one group ends with a higher {returns} than a run of the other, on "
        "a game drawn from those that both have, with 95% intervals. It does not say by how much.",
        **{f"correlation_{metric}": dots for metric in analysis.correlations},
        **{f"games_{metric}": by_game for metric in ("return", "d_eff_fraction", "rank")},
    }


def _final_values(analysis: Analysis) -> Iterator[Html]:
    first, last = analysis.window[0], analysis.window[-1]
    when = f"Each run's mean over iterations {first} to {last}"
    if first == last:
        when = f"At iteration {last}"
    has_seeds = len(analysis.runs) > len(analysis.groups)
    pooled = ": the IQM, with its 95% interval where there is one" if has_seeds else ""
    yield tag("p", f"{when}{pooled}.")
    wanted = ("return", "score", "d_eff_fraction", "d_eff_ridge_fraction", "leverage_p99", "rank")
    shown = {metric: iqms for metric in wanted if (iqms := analysis.final_iqms.get(metric))}
    rows = []
    for group in analysis.groups:
        seeds = Counter(run.game for run in group.runs if run.iterations > last).values() or [0]
        span = f"{min(seeds)} to {max(seeds)}" if max(seeds) > min(seeds) else f"{min(seeds)}"
        values = [
            _interval(iqms[group].estimate) if group in iqms else "none" for iqms in shown.values()
        ]
        rows.append([_name(analysis, group), span, *values])
    headings = (
        figures.title(analysis, metric).removeprefix("Effective dimension, ") for metric in shown
    )
    yield table(["Group", "Seeds", *headings], rows)


def _claim(analysis: Analysis, metric: str) -> Iterator[Html]:
    found = analysis.correlations[metric]
    name = figures.NAMES[metric]
    if metric == "d_eff_fraction":
        yield tag(
            "p",
            "The paper finds that higher scores go with a lower effective dimension: a negative correlation.",
        )
    elif len(found.games) < stats.MIN_CORRELATED_RUNS:
        return
    rho, low, high = found.within_games
    undefined = [game for game, own in found.by_game.items() if np.isnan(own.value)]
    games = len(found.by_game) - len(undefined)
    if not games:
        needs = f"at least {stats.MIN_CORRELATED_RUNS} runs of one game that differ in both return and {name}"
        claim = "a link with rank" if metric == "rank" else "that"
        yield tag("p", f"These runs cannot test {claim}: a rank correlation needs {needs}.")
        return
    verdict = "It has no interval, since some group has a single seed."
    if np.isfinite(low):
        if low <= 0 <= high:
            side = "includes 0"
        elif metric == "rank":  # the paper's claim is about effective dimension
            side = "excludes 0"
        else:
            side = "agrees with the paper" if high < 0 else "goes against the paper"
        verdict = f"Its 95% interval, {low:.2f} to {high:.2f}, {side}."
    scope = ""
    if len(found.by_game) > 1:
        scope = f", taken within each game and averaged over {counted(games, 'game')},"
    text = [
        f"Spearman's rank correlation of final return with {name}{scope} is ",
        tag("b", f"{rho:.2f}"),
        f". {verdict}",
    ]
    if undefined:
        text.append(
            f" It is undefined in {listed(undefined)}, with too few runs or none that differ."
        )
    if len(found.by_game) > 1 and np.isfinite(found.pooled):
        text.append(
            f" With all games pooled it is {found.pooled:.2f}, but that figure is confounded by game: games differ in "
            "both score and dimension, whatever the agent."
        )
    yield tag("p", text)


def _correlations(analysis: Analysis) -> Iterator[Html]:
    shown = {
        name: found
        for name, found in analysis.correlations.items()
        if np.isfinite(found.within_games.value)
    }
    if not shown or len(analysis.games) == 1:
        return

    def row(name: str, estimates: Iterable[stats.Estimate | None]) -> list[str]:
        return [
            name,
            *(_interval(rho) if rho and np.isfinite(rho.value) else "none" for rho in estimates),
        ]

    rows = [row("Mean over games", (found.within_games for found in shown.values()))]
    rows += [
        row(game, (found.by_game.get(game) for found in shown.values())) for game in analysis.games
    ]
    header = ["Game", *(f"With {figures.NAMES[metric]}" for metric in shown)]
    summary = "Spearman's correlation of final return, with 95% intervals"
    yield details(summary, table(header, rows), is_open=len(rows) <= 12)


def _settings(analysis: Analysis) -> Iterator[Html]:
    ours = [group for group in analysis.groups if group.settings]
    shared = {
        name: text
        for group in ours[:1]
        for name, text in group.settings.items()
        if all(g.settings.get(name) == text for g in ours)
    }
    rows = []
    for group in ours:
        preset = group.preset
        told = shared.keys() | (preset.values.keys() if preset else ())
        own = {name: text for name, text in group.settings.items() if name not in told}
        title = preset.title if preset else "none"
        departures = preset.departures(group.settings) if preset else {}
        rows.append(
            [_name(analysis, group), title, _bindings(departures) or "none", _bindings(own)]
        )
    if rows:
        by_group = table(
            ["Group", "Nearest preset", "Departures from it", "Other settings of its own"], rows
        )
        yield details("Settings by group", by_group)
        yield details("Settings that all groups share", table(["Setting", "Value"], shared.items()))


def _bindings(settings: dict[str, str]) -> str:
    return "; ".join(f"{name} = {text}" for name, text in settings.items())


def _runs(analysis: Analysis) -> Html:
    metrics = ("return", "score", "d_eff_fraction", "rank")
    rows = [
        [
            run.name, _name(analysis, group), run.game, run.seed or "",
            f"{run.iterations} of {run.planned_iterations}" if run.is_unfinished else f"{run.iterations}",
            tables.status(run),
            *(number(analysis.finals[metric][group][row]) for metric in metrics),
        ]
        for group in analysis.groups
        for row, run in enumerate(group.runs)
    ]  # fmt: skip
    header = [
        "Run",
        "Group",
        "Game",
        "Seed",
        "Iterations",
        "Status",
        "Return",
        "Score",
        "d_eff / N",
        "Rank",
    ]
    return details(f"All {counted(len(rows), 'run')}", table(header, rows), is_open=len(rows) <= 12)


def _footer(analysis: Analysis, folder: str, files: Iterable[str]) -> Iterator[Html]:
    has_published = any(run.published_as for run in analysis.runs)
    links = Html(", ".join(_link(folder, name, name) for name in files if name.endswith(".csv")))
    yield tag("p", f"The numbers are in {folder}, beside this page: ", links, ".")
    yield tag(
        "p",
        f"Made by coherl {__version__}. Effective dimension follows Le Lan et al. 2022, and the statistics Agarwal "
        f"et al. 2021, with {stats.RESAMPLES:,} resamples.",
        " The published curves are Dopamine's (Castro et al. 2018)." if has_published else "",
    )


def _interval(estimate: stats.Estimate) -> Html:
    value, low, high = map(number, estimate)
    return tag("span", value, [" ", tag("small", f"({low} to {high})")] if low else [])


def _link(folder: str, file: str, text: str) -> Html:
    return tag("a", text, href=quote(os.fsencode(f"./{folder}/{file}")))


def _name(analysis: Analysis, group: Group) -> Html:
    colour = canvas.pen(analysis.groups.index(group))["color"]
    return tag("span", tag("span", class_="swatch", style=f"background:{colour}"), group.label)
