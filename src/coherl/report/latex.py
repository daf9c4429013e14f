"""The final values as a LaTeX table of games by groups. It needs the package booktabs, and no other."""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence

from coherl.drawing.markup import number
from coherl.report.analysis import Analysis
from coherl.report.stats import Estimate

_INLINE_UP_TO = 3  # groups; with more, an interval goes below its value
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi mathit{o} pi rho varsigma sigma tau "
    "upsilon phi chi psi omega"
)
_ESCAPES = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{chr(0x3B1 + index): f"$\\{name}$" for index, name in enumerate(_GREEK.split())},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", '"': r'\texttt{"}', "`": r"\textasciigrave{}",
}  # fmt: skip


def final(analysis: Analysis) -> str:
    groups, window = analysis.groups, analysis.window
    is_inline = len(groups) <= _INLINE_UP_TO
    lines = [
        r"% Needs \usepackage{booktabs}. Brackets hold 95% bootstrap intervals.",
        f"% Each game's mean {analysis.outcome} over runs, at iterations {window[0]} to {window[-1]}.",
        rf"\begin{{tabular}}{{l{'r' * len(groups)}}}",
        r"\toprule",
        _row(["Game", *(_wrapped(group.label, 22 if is_inline else 12) for group in groups)]),
        r"\midrule",
    ]
    for game, means in analysis.game_means.items():
        lines += _rows(escaped(game), [means.get(group) for group in groups], is_inline)
    if iqms := analysis.final_iqms[analysis.performance]:
        name = "IQM score" if analysis.performance == "score" else "IQM"
        counts = sorted({len(iqm.games) for iqm in iqms.values()})
        if counts != [len(analysis.games)]:
            name += f" ({' or '.join(map(str, counts))} of {len(analysis.games)} games)"
        estimates = [iqms[group].estimate if group in iqms else None for group in groups]
        lines += [r"\midrule", *_rows(name, estimates, is_inline)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def escaped(text: str) -> str:
    r"""In braces, or a row that starts with [ or * would change the command before it.

    >>> print(escaped("[a_b] -- 5% \\input"))
    {[a\_b] -{}- 5\% \textbackslash{}input}
    """
    line = "".join(_ESCAPES.get(c, c) if c.isprintable() else " " for c in text)
    return "{" + re.sub("-(?=-)", "-{}", line) + "}"


def _rows(name: str, estimates: Sequence[Estimate | None], is_inline: bool) -> Iterator[str]:
    values = [_number(float(each.value)) if each else "--" for each in estimates]
    intervals = [_interval(each) for each in estimates]
    if is_inline or not any(intervals):
        yield _row([name, *(f"{a} {b}".strip() for a, b in zip(values, intervals, strict=True))])
    else:
        yield _row([name, *values]) + "[-2pt]"
        yield _row(["", *intervals])


def _interval(estimate: Estimate | None) -> str:
    if estimate is None or math.isnan(estimate.low):
        return ""
    return rf"{{\scriptsize [{_number(float(estimate.low))}, {_number(float(estimate.high))}]}}"


def _number(value: float) -> str:
    return number(value).replace(",", r"\,").replace("-", "$-$") or "--"


def _wrapped(label: str, columns: int) -> str:
    lines = [escaped(line) for line in textwrap.wrap(label, columns, break_long_words=False)]
    if len(lines) == 1:
        return lines[0]
    return r"\begin{tabular}[b]{@{}r@{}}" + r"\\".join(lines) + r"\end{tabular}"


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
